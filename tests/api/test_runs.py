from contextlib import asynccontextmanager
from decimal import Decimal
from functools import partial

import pytest

from perdure import Agent, Context, Runtime, StoreError, tool, workflow
from perdure.hooks import RedactPII
from perdure.store import rows
from perdure.testing import ScriptedModel, call
from tests.api.shop import PROGRAMS, agent
from tests.api.site import events, refusal, up_to
from tests.serving import until
from tests.world import Tap


def test_a_run_is_accepted_read_and_listed(each_store):
    ada = each_store.ada
    response = ada.post("/runs", json={"agent": "support", "input": "a\x00b"})
    accepted = response.json()
    assert (response.status_code, accepted.keys()) == (202, {"id", "status", "conversation"})
    assert response.headers["location"].endswith(f"/runs/{accepted['id']}")
    run = ada.finish(accepted["id"])
    assert (run["status"], run["output"], run["user"], run["pending"]) == ("completed", "You said a\x00b", "ada", [])
    assert run["usage"]["output_tokens"] > 0

    failed = ada.ask("fail")
    first = ada.read("/runs", limit=1)
    assert [item["id"] for item in first["items"]] == [failed["id"]]
    assert [item["id"] for item in ada.read("/runs", cursor=first["next"])["items"]] == [run["id"]]
    assert len(ada.read("/runs", status="failed", error_code="bad_request", agent="support")["items"]) == 1
    assert each_store.operator.read("/runs", user="bob")["items"] == []


def test_a_misspelt_filter_does_not_select_everything(site):
    for name in "user_id", "userId", "User", "statuss", "status[]", "agent_name":
        assert refusal(site.operator.get("/runs", params={name: "bob"})) == (422, "invalid"), name
    assert site.operator.get("/runs", params={"_": "1", "format": "json", "ts": "2"}).status_code == 200


def test_a_key_used_twice_gives_the_same_run_or_a_conflict(each_store):
    def post(caller, input):
        return caller.post("/runs", json={"agent": "support", "input": input}, headers={"idempotency-key": "k"})

    run = post(each_store.ada, "Hi").json()["id"]
    assert post(each_store.ada, "Hi").json()["id"] == run
    assert refusal(post(each_store.ada, "Bye")) == (409, "conflict")
    assert post(each_store.user("bob"), "Hi").json()["id"] != run


def test_a_customer_cannot_approve_their_own_refund(each_store):
    ada, operator = each_store.ada, each_store.operator
    run = ada.start("use refund")
    (pending,) = ada.pending(run)
    path = f"/runs/{run}/approvals/{pending['call_id']}"
    for body in {"approve": True}, {"approve": False}, {"approve": True, "arguments": {"query": "all"}}:
        assert refusal(ada.post(path, json=body)) == (403, "forbidden")
    assert ada.pending(run) == [pending]
    assert ada.read("/approvals")["items"] == []
    assert [item["call_id"] for item in operator.read("/approvals")["items"]] == [pending["call_id"]]

    decision = {"approve": True, "arguments": {"query": "half"}}
    assert [operator.post(path, json=decision).status_code for _ in range(2)] == [200, 200]
    assert refusal(operator.post(path, json={"approve": False})) == (409, "conflict")
    assert ada.finish(run)["output"] == "Done."
    data = {event["type"]: event["data"] for event in operator.read(f"/runs/{run}/events")["items"]}
    assert (data["tool.completed"]["result"], data["approval.decided"]["by"]) == ("ada got half", "operator")


def test_a_fork_does_not_inherit_an_approval_that_it_could_spend_again(site):
    run = site.ada.start("use refund")
    site.operator.post(f"/runs/{run}/approvals/{site.ada.pending(run)[0]['id']}", json={"approve": True})
    site.ada.finish(run)
    (at,) = [e["seq"] for e in site.ada.read(f"/runs/{run}/events")["items"] if e["type"] == "approval.decided"]
    fork = site.ada.post(f"/runs/{run}/fork", json={"at": at}).json()["id"]
    assert site.ada.pending(fork)[0]["needs"] == "operator"


def test_a_user_consents_to_a_childs_call_on_the_root_but_cannot_edit_it(site):
    run = site.ada.start("use share", "desk")
    (pending,) = site.ada.pending(run)
    assert (pending["arguments"], pending["needs"]) == ({"query": "home"}, "user")
    assert refusal(site.ada.get(f"/runs/{pending['run']}")) == (404, "not_found")
    path = f"/runs/{run}/approvals/{pending['id']}"
    assert refusal(site.ada.post(path, json={"approve": True, "arguments": {}})) == (403, "forbidden")
    assert site.ada.post(path, json={"approve": True}).status_code == 200
    assert site.ada.finish(run)["output"] == "Done."


def test_approvals_are_paged_and_each_decision_reaches_its_own_call(each_store):
    ada = each_store.ada
    run = ada.start("use share share share")
    until(lambda: len(ada.pending(run)) == 3)
    first = ada.read("/approvals", limit=2)
    ids = [item["id"] for item in first["items"] + ada.read("/approvals", cursor=first["next"])["items"]]
    ada.post(f"/runs/{run}/approvals/{ids.pop(1)}", json={"approve": False, "reason": "No."})
    assert sorted(item["id"] for item in ada.pending(run)) == sorted(ids)


def test_a_question_takes_one_of_its_options(site):
    run = site.ada.start("user", "survey")
    (pending,) = site.ada.pending(run)
    assert (pending["question"], pending["options"]) == ("Which colour?", ["red", "blue"])
    path = f"/runs/{run}/answers/{pending['id']}"
    assert refusal(site.ada.post(path, json={"answer": "green"})) == (422, "bad_answer")
    assert site.ada.post(path, json={"answer": "red"}).status_code == 200
    assert site.ada.finish(run)["output"] == "red"


def test_cancel_keeps_the_text_and_retry_takes_over(each_store, slow, gate):
    ada = each_store.ada
    run = ada.start(slow, conversation="c")
    with ada.follow(f"/runs/{run}/events") as stream:
        up_to(stream, "text.delta")
    assert ada.read(f"/runs/{run}", wait=0.05)["status"] == "running"
    ada.post(f"/runs/{run}/cancel")
    assert ada.finish(run)["status"] == "cancelled"
    last = ada.read("/conversations/c")["messages"][-1]
    assert (last["content"], last["interrupted"]) == ("Hel", True)
    gate.touch()
    retry = ada.post(f"/runs/{run}/retry").json()["id"]
    assert (ada.finish(retry)["output"], ada.finish(run)["retried_by"]) == ("Hello there.", retry)
    assert refusal(ada.post(f"/runs/{retry}/retry")) == (409, "conflict")


def test_pause_resume_and_a_message(site):
    run = site.ada.start("use share")
    (pending,) = site.ada.pending(run)
    assert site.operator.post(f"/runs/{run}/pause").json()["status"] == "paused"
    assert site.ada.post(f"/runs/{run}/messages", json={"message": "more"}).status_code == 204
    site.ada.post(f"/runs/{run}/approvals/{pending['id']}", json={"approve": True})
    assert site.ada.read(f"/runs/{run}")["status"] == "paused"
    site.operator.post(f"/runs/{run}/resume")
    assert site.ada.finish(run)["output"] == "You said more"
    assert refusal(site.ada.post(f"/runs/{run}/messages", json={"message": "late"})) == (409, "conflict")


def test_a_user_cannot_signal_fork_or_retry_a_workflow(site):
    run = site.ada.start("user", "survey", conversation="c")
    steer = {"agent": "survey", "input": "x", "conversation": "c", "on_busy": "steer"}
    for path, body in ("messages", {"message": "x"}), ("fork", {}), ("retry", {}):
        assert refusal(site.ada.post(f"/runs/{run}/{path}", json=body)) == (403, "forbidden")
    assert refusal(site.ada.post("/runs", json=steer)) == (403, "forbidden")


def test_a_busy_conversation(site, slow):
    run = site.ada.start(slow, conversation="c")
    body = {"agent": "support", "input": "Hi", "conversation": "c", "on_busy": "reject"}
    assert refusal(site.ada.post("/runs", json=body)) == (409, "busy")
    assert site.ada.start(conversation="c", on_busy="steer") == run
    assert site.ada.ask(conversation="c", on_busy="interrupt")["status"] == "completed"
    assert site.ada.finish(run)["status"] == "cancelled"


def test_conversations_are_listed_read_renamed_and_erased(each_store):
    ada, path = each_store.ada, "/conversations/a%2Fb"
    runs = [ada.ask(text, conversation=id)["id"] for text, id in [("One", "a/b"), ("Two", "a/b"), ("Three", "z")]]
    first = ada.read("/conversations", limit=1)
    listed = first["items"] + ada.read("/conversations", cursor=first["next"])["items"]
    assert [(item["id"], item["title"], item["turns"]) for item in listed] == [("z", "Three", 1), ("a/b", "One", 2)]
    latest = ada.read(path, limit=3)
    messages = ada.read(path, cursor=latest["next"])["messages"] + latest["messages"]
    assert [message["content"] for message in messages] == ["One", "You said One", "Two", "You said Two"]
    assert ada.patch(path, json={"title": "New"}).json()["title"] == "New"
    assert each_store.operator.read(path, user="ada")["title"] == "New"
    assert ada.delete(path).status_code == 204
    assert [ada.get(f"/runs/{run}").status_code for run in runs] == [404, 404, 200]


def test_a_page_of_messages_reads_only_its_own_turns(site, monkeypatch):
    runs = [site.ada.ask(f"Number {number}", conversation="long")["id"] for number in range(6)]
    read, to_events = set(), rows.to_events

    def noting(found):
        read.update(event.run for event in to_events(found))
        return to_events(found)

    monkeypatch.setattr(rows, "to_events", noting)
    assert [message["run"] for message in site.ada.read("/conversations/long", limit=2)["messages"]] == [runs[-1]] * 2
    assert runs[-1] in read
    assert not read & set(runs[:4])


def test_feedback_replaces_the_callers_own(each_store):
    path = f"/runs/{each_store.ada.start()}/feedback"
    for caller, score in (each_store.ada, -1), (each_store.ada, 1), (each_store.operator, -1):
        assert caller.post(path, json={"score": score}).status_code == 204
    assert each_store.ada.read(path)["items"] == [{"by": "user", "score": 1, "comment": None}]
    assert len(each_store.operator.read(path)["items"]) == 2


def test_files_are_uploaded_attached_downloaded_and_erased(each_store):
    ada = each_store.ada
    file = ada.upload(b"<script>\x00\xff", "../é.html")
    raw = ada.post("/files?name=b.png", content=b"png").json()
    assert (raw["media_type"], raw["size"]) == ("image/png", 3)
    download = ada.get(f"/files/{file}")
    assert download.content == b"<script>\x00\xff"
    assert download.headers["content-disposition"] == "attachment; filename*=UTF-8''%C3%A9.html"
    assert "sandbox" in download.headers["content-security-policy"]
    first = ada.read("/files", limit=1)
    listed = first["items"] + ada.read("/files", cursor=first["next"])["items"]
    assert {item["id"] for item in listed} == {file, raw["id"]}

    assert ada.ask("Look", files=[raw["id"]], conversation="c")["output"] == "You said Look [b.png]"
    said = ada.read("/conversations/c")["messages"][0]["content"]
    assert said == ["Look", {"type": "media", "media_type": "image/png", "name": "b.png"}]
    stolen = each_store.user("bob").post("/runs", json={"agent": "support", "input": "Look", "files": [file]})
    assert refusal(stolen) == (404, "not_found")
    assert [ada.delete(f"/files/{file}").status_code for _ in range(2)] == [204, 404]


@pytest.mark.parametrize("route", ["start", "steer", "send", "fork"])
def test_a_masked_upload_goes_with_the_last_conversation_that_has_it_though_the_request_was_cut_off(
    shared_database, open_site, route, monkeypatch
):
    last_write = []

    @asynccontextmanager
    async def around(name):
        yield
        if name in last_write:
            raise StoreError("Nothing follows this commit, as when the server is killed.")

    Tap.install(around, monkeypatch.setattr)
    ada = open_site([agent("support", access="users", hooks=[RedactPII()])], shared_database).ada
    file, unused = (ada.upload(b"I am ada@example.com", "ada@example.com.txt") for _ in range(2))
    ada.ask(files=[file], conversation="first")
    ada.pending(run := ada.start("use refund", conversation="last"))
    start = {"agent": "support", "input": "Look", "conversation": "last"}
    path, body = {
        "start": ("/runs", start),
        "steer": ("/runs", start | {"on_busy": "steer"}),
        "send": (f"/runs/{run}/messages", {"message": "Look"}),
        "fork": (f"/runs/{run}/fork", {"input": "Look"}),
    }[route]
    last_write += "submit", "send", "guarded"
    assert refusal(ada.post(path, json=body | {"files": [file]})) == (503, "store_unavailable")

    ada.delete("/conversations/first").raise_for_status()
    assert ada.get(f"/files/{file}").status_code == 200
    for conversation in ada.read("/conversations")["items"]:
        ada.delete(f"/conversations/{conversation['id']}").raise_for_status()
    assert [item["id"] for item in ada.read("/files")["items"]] == [unused]


def test_files_that_were_uploaded_again_for_a_repeated_request_go_with_its_run(shared_database, open_site):
    ada = open_site([agent("support", access="users", hooks=[RedactPII()])], shared_database).ada
    for _ in range(2):
        body = {"agent": "support", "input": "Look", "conversation": "c", "files": [ada.upload(b"ada@example.com")]}
        ada.post("/runs", json=body, headers={"idempotency-key": "k"}).raise_for_status()
    ada.delete("/conversations/c").raise_for_status()
    assert ada.read("/files")["items"] == []


@pytest.mark.parametrize("conversation", ["c", None])
def test_what_an_operator_uploaded_for_a_user_is_erased_with_them(shared_database, open_site, conversation):
    operator = open_site(database=shared_database).operator
    hers, shared = operator.upload(b"receipt"), operator.upload(b"terms")
    operator.ask(files=[hers, shared], user="ada", conversation="c")
    operator.ask(files=[shared], user="bob")
    with Runtime(database=shared_database) as runtime:
        runtime.sync(runtime.erase(user="ada", conversation=conversation))
    assert [item["id"] for item in operator.read("/files")["items"]] == [shared]


def test_bad_requests_get_problem_documents(site):
    run, form = site.ada.ask()["id"], {"content-type": "multipart/form-data; boundary=x"}
    by_url = [{"type": "media", "media_type": "image/png", "url": f"{site.url}/health"}]
    for response, expected in [
        (site.ada.get("/nothing"), (404, "not_found")),
        (site.ada.get("/runs/a%00b"), (404, "not_found")),
        (site.ada.put("/runs"), (405, "method_not_allowed")),
        (site.ada.post("/runs", content=b"{"), (400, "bad_json")),
        (site.ada.post("/runs", content=b"\xff"), (400, "bad_json")),
        (site.ada.post("/runs", json={"agent": "support"}), (422, "bad_input")),
        (site.ada.post("/runs", json={"agent": "support", "input": "x", "history": []}), (422, "invalid")),
        (site.ada.post("/runs", json={"agent": "support", "input": "x", "conversation": "\x00"}), (422, "invalid")),
        (site.ada.post("/runs", json={"agent": "support", "input": "x", "user": "bob"}), (403, "forbidden")),
        (site.ada.post("/runs", json={"agent": "support", "input": by_url}), (422, "usage")),
        (site.ada.post("/runs", json={"agent": "desk", "input": {"photos": by_url}}), (422, "usage")),
        (site.ada.get("/runs?tenant=other"), (403, "forbidden")),
        (site.ada.get(f"/runs/{run}?wait=nan"), (422, "invalid")),
        (site.ada.get(f"/runs/{run}/events", headers={"last-event-id": "x"}), (400, "bad_position")),
        (site.ada.get("/conversations?cursor=x"), (400, "bad_position")),
        (site.ada.post("/files", content=b"junk", headers=form), (400, "bad_form")),
        (site.ada.post("/files", files=[("file", b"a"), ("file", b"b")]), (400, "bad_form")),
        (site.ada.post("/files", content=b""), (422, "bad_file")),
    ]:
        assert refusal(response) == expected, response.request.url


def test_a_decimal_in_an_input_or_an_edit_keeps_its_digits(open_site):
    @tool(approval=True)
    def pay(amount: Decimal, rate: float) -> str:
        return f"{amount} {rate}"

    @workflow
    async def typed(ctx: Context, amount: Decimal, rate: float) -> str:
        return pay(amount, rate)

    @workflow
    async def untyped(ctx: Context, amount, rate):
        return pay(amount, rate)

    def reply(request):
        return request.messages[-1].results[0].text if request.messages[1:] else call(pay, amount=1, rate=1)

    operator = open_site([typed, untyped, Agent("payer", model=ScriptedModel(respond=reply), tools=[pay])]).operator
    post = partial(operator.post, headers={"content-type": "application/json"})
    amount = "1.234567890123456789"
    given = f'{{"amount": {amount}, "rate": 0.{"3" * 20}}}'
    for name, got in ("typed", amount), ("untyped", float(amount)):
        run = post("/runs", content=f'{{"agent": "{name}", "input": {given}}}').json()["id"]
        assert operator.finish(run)["output"] == f"{got} {1 / 3}"
    (pending,) = operator.pending(run := operator.start("Pay", "payer"))
    post(f"/runs/{run}/approvals/{pending['id']}", content=f'{{"approve": true, "arguments": {given}}}')
    assert f"{amount} {1 / 3}" in operator.finish(run)["output"]


def test_half_a_surrogate_pair_is_replaced(site):
    run = site.ada.post("/runs", content=rb'{"agent": "support", "input": "\ud83d"}').json()["id"]
    assert site.ada.finish(run)["output"] == "You said \ufffd"


def test_metrics_count_routes_and_runs_but_name_no_caller(site):
    run = site.ada.start("use refund")
    site.ada.pending(run)
    text = site.operator.get("/metrics").text
    assert 'perdure_http_requests_total{route="POST /runs",status="202"} 1.0' in text
    assert 'perdure_runs{program="support",status="waiting"} 1.0' in text
    assert "perdure_open_requests 1.0" in text
    assert run not in text


def test_a_server_that_executes_nothing_streams_a_workers_runs(shared_database, open_site, slow, gate):
    ada = open_site(database=shared_database, concurrency=0).ada
    body, accept = {"agent": "support", "input": slow}, {"accept": "text/event-stream"}
    with ada.stream("POST", "/runs", json=body, headers=accept) as response:
        stream = events(response.iter_lines())
        assert ada.read(f"/runs/{next(stream)['run']}", wait=0.1)["status"] == "queued"
        with Runtime(PROGRAMS, database=shared_database):
            assert up_to(stream, "text.delta")[-1]["data"] == {"text": "Hel"}
            gate.touch()
            assert list(stream)[-1]["data"]["output"] == "Hello there."


@pytest.mark.parametrize("shared_database", ["postgres"], indirect=True)
def test_a_database_outage_is_a_503_that_names_no_host(each_store, postgres):
    postgres.stop()
    try:
        response = each_store.nobody.get("/ready")
        assert each_store.nobody.get("/health").status_code == 200
    finally:
        postgres.start()
    assert refusal(response) == (503, "store_unavailable")
    assert str(postgres.port) not in response.text
    until(lambda: each_store.nobody.get("/ready").status_code == 200)
