"""Private data through a side door. The operator's view proves that each marker was there to be leaked."""

import re

import pytest

from tests.api.shop import PRIVATE, agent
from tests.api.site import up_to


def markers(*seen):
    return set(re.findall(rf"{PRIVATE}-(\w+)", str(seen)))


def afterwards(caller, run):
    """What each route says of a run of ada's conversation `c` that has ended."""
    paths = ["/runs", f"/runs/{run}", f"/runs/{run}/events?children=true", f"/runs/{run}/feedback", "/approvals"]
    paths += ["/conversations", "/conversations/c?user=ada", "/agents", "/openapi.json"]
    seen = [caller.get(path).raise_for_status().text for path in paths]
    with caller.follow("/conversations/c/events?user=ada", "1-0") as stream:
        seen += up_to(stream, f"run.{caller.finish(run)['status']}")
    return [*seen, caller.post(f"/runs/{run}/cancel").text, caller.read(f"/runs/{run}/events")]


def test_an_end_user_sees_nothing_private_of_an_agent_live_or_later(site):
    ada, operator = site.ada, site.operator
    run = operator.start("use refund", user="ada", conversation="c", metadata={"note": f"{PRIVATE}-metadata"})
    (pending,) = ada.pending(run)
    seen = [pending]
    with ada.follow(f"/runs/{run}/events?children=true") as stream:
        seen += up_to(stream, "run.waiting")
        ada.post(f"/runs/{run}/messages", json={"message": "use lookup broken objects clerk"})
        operator.post(f"/runs/{run}/approvals/{pending['id']}", json={"approve": False, "reason": f"{PRIVATE}-reason"})
        operator.post(f"/runs/{run}/feedback", json={"score": -1, "comment": f"{PRIVATE}-comment"})
        seen += stream
    fork = ada.post(f"/runs/{run}/fork", json={"message": "Hi"}, headers={"accept": "text/event-stream"})

    assert markers(seen, afterwards(ada, run), fork.raise_for_status().text) == set()
    assert markers(afterwards(operator, run)) == {
        *("rules", "thinking", "signature", "argument", "result", "exception", "objection"),
        *("state", "custom", "metadata", "child", "reason", "comment"),
    }
    own = [event for event in seen[1:] if event["run"] == run and event["seq"]]
    assert [event["seq"] for event in own] == list(range(1, len(own) + 1))
    assert {"name": "progress", "value": "Looking"} in [event["data"] for event in own]
    assert "lookup" in [event["data"].get("name") for event in own]
    assert "cost" not in str([seen, ada.finish(run)])


@pytest.mark.parametrize(
    ("program", "input", "planted"),
    [("support", "fail", "provider"), ("desk", "fail", "provider"), ("survey", "crash", "crash")],
)
def test_an_end_user_gets_only_the_code_of_a_failure(site, program, input, planted):
    run = site.ada.ask(input, program, conversation="c")
    assert run["error"].keys() == {"code", "message"}
    assert markers(afterwards(site.ada, run["id"])) == set()
    assert planted in markers(site.operator.finish(run["id"])["error"])


def test_an_end_user_sees_no_steps_signals_or_operators_questions_of_a_workflow(site):
    run = site.ada.start("operator", "survey", conversation="c")
    (pending,) = site.ada.pending(run)
    path = f"/runs/{run}/answers/{pending['id']}"
    refused = site.ada.post(path, json={"answer": "yes"})
    assert refused.status_code == 403
    site.operator.post(f"/runs/{run}/messages", json={"message": f"{PRIVATE}-signal"})
    site.operator.post(path, json={"answer": f"{PRIVATE}-answer"})
    assert site.ada.finish(run)["output"] == "asked"
    assert markers(pending, refused.text, afterwards(site.ada, run)) == set()
    assert markers(afterwards(site.operator, run)) == {"step", "question", "signal", "answer"}


def test_reveal_shows_what_it_names_and_nothing_else(open_site):
    expected = {"thinking": {"thinking"}, "arguments": {"argument"}, "results": {"result"}, "custom": {"custom"}}
    expected["cost"] = set()
    ada = open_site([agent(name, access="users", reveal=[name]) for name in expected]).ada
    for name, revealed in expected.items():
        run = ada.ask("use lookup", name)
        assert markers(ada.get(f"/runs/{run['id']}/events").text) == revealed
        assert ("cost" in run["usage"]) == (name == "cost")


@pytest.mark.parametrize("debug", [False, True])
def test_a_traceback_is_for_operators_and_only_with_debug(open_site, debug, monkeypatch, caplog):
    def fail(*_):
        raise RuntimeError(f"{PRIVATE}-bug")

    site = open_site(**{"debug": True} if debug else {})
    monkeypatch.setattr("perdure.store.owned.files", fail)
    for caller, shown in (site.ada, False), (site.operator, debug):
        response = caller.get("/files")
        assert (response.status_code, bool(markers(response.text))) == (500, shown)
    assert markers(caplog.text) == {"bug"}
