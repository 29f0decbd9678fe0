import shutil
import subprocess
import time

import httpx
import pytest

from perdure.api import Identity
from tests.api.site import Site, events, refusal, shown, up_to
from tests.serving import KEY, until


def test_a_reader_that_reconnects_mid_sentence_replaces_its_text(each_store, slow, gate):
    ada = each_store.ada
    path = f"/runs/{ada.start(slow)}/events"
    with ada.follow(path) as stream:
        seen = up_to(stream, "text.delta")
    with ada.follow(f"{path}?after=0", last=[event["id"] for event in seen if event["id"]][-1]) as stream:
        seen += up_to(stream, "text.delta")
        assert shown(seen) == "Hel"
        gate.touch()
        seen += stream
    assert shown(seen) == "Hello there."
    assert all(event["id"] == (event["seq"] and str(event["seq"])) for event in seen)
    numbers = [event["seq"] for event in seen if event["seq"]]
    assert numbers == list(range(1, len(numbers) + 1))


def test_past_the_end_there_is_no_content(site):
    run = site.ada.ask()
    path, last = f"/runs/{run['id']}/events", run["seq"]
    assert site.ada.get(path, headers={"last-event-id": str(last)}).status_code == 204
    assert site.ada.get(path, params={"after": last + 5}).status_code == 204
    with site.ada.follow(f"{path}?after={last - 1}") as stream:
        assert [event["type"] for event in stream] == ["run.completed"]
    page = site.ada.read(path, after=1)
    assert ([event["seq"] for event in page["items"]], page["next"]) == (list(range(2, last + 1)), None)


def test_a_quiet_stream_has_heartbeats_and_tells_proxies_not_to_buffer(open_site):
    ada = open_site(heartbeat_seconds=0.02).ada
    run = ada.start("use share")
    assert refusal(ada.get(f"/runs/{run}/events?after=999")) == (400, "bad_position")
    with ada.stream("GET", f"/runs/{run}/events") as response:
        assert response.headers["x-accel-buffering"] == "no"
        assert "no-transform" in response.headers["cache-control"]
        pings = (line for line in response.iter_lines() if line.startswith(":"))
        assert [next(pings), next(pings)] == [": ping"] * 2


def test_unicode_line_breaks_are_escaped(site):
    text = "a\u2028b\u2029c\x85d\re"
    lines = site.ada.get(f"/runs/{site.ada.start(text)}/events").text.splitlines()
    assert list(events(lines))[-1]["data"]["output"] == f"You said {text}"


@pytest.mark.parametrize("reason", ["age", "token"])
def test_a_stream_ends_so_that_its_caller_is_checked_again(open_site, reason):
    def identify(request):
        return Identity("ada", expires_at=time.time() + 0.2)

    ada = open_site(**{"stream_seconds": 0.2} if reason == "age" else {"identify": identify}).ada
    run = ada.start("use share")
    with ada.follow(f"/runs/{run}/events") as stream:
        assert "run.completed" not in [event["type"] for event in stream]
    assert ada.pending(run)


def test_a_stalled_reader_holds_up_neither_the_run_nor_another_reader(site):
    run = site.ada.start("use share")
    (pending,) = site.ada.pending(run)
    with site.ada.follow(f"/runs/{run}/events") as stalled:
        site.ada.post(f"/runs/{run}/messages", json={"message": "flood"})
        site.ada.post(f"/runs/{run}/approvals/{pending['id']}", json={"approve": True})
        output = site.ada.finish(run)["output"]
        assert len(output) > 16_000_000
        assert list(stalled)[-1]["data"]["output"] == output


def test_a_closed_stream_is_released_and_leaves_its_run_going(site, slow, gate):
    run = site.ada.start(slow)
    with site.ada.follow(f"/runs/{run}/events") as stream:
        next(stream)
        assert "perdure_streams 1.0" in site.operator.get("/metrics").text
    until(lambda: "perdure_streams 0.0" in site.operator.get("/metrics").text)
    gate.touch()
    assert site.ada.finish(run)["status"] == "completed"


def test_a_second_tab_follows_every_turn_and_resumes(shared_database, open_site):
    tab, other = open_site(database=shared_database).ada, open_site(database=shared_database).ada
    path = "/conversations/c/events"
    tab.ask("Zero", conversation="c")
    with tab.follow(path) as stream:
        for caller, text in (tab, "One"), (other, "Two"):
            caller.start(text, conversation="c")
            seen = up_to(stream, "run.completed")
            assert (seen[0]["data"]["input"], seen[-1]["data"]["output"]) == (text, f"You said {text}")
    tab.ask("Three", conversation="c")
    with tab.follow(path, last=seen[-1]["id"]) as stream:
        missed = up_to(stream, "run.completed")
        assert (missed[0]["id"], missed[0]["data"]["input"]) == ("4-1", "Three")
        other.delete("/conversations/c")
        assert list(stream) == []


def test_a_reader_whose_server_is_killed_ends_with_exactly_the_final_text(
    shared_database, door_process, open_site, slow, gate
):
    seen = []
    with door_process(PERDURE_LEASE_SECONDS="1") as process, Site(process.url) as doomed:
        path = f"/runs/{doomed.ada.start(slow)}/events"
        with pytest.raises(httpx.TransportError), doomed.ada.follow(path) as stream:
            seen += up_to(stream, "text.delta")
            process.kill()
            seen += stream
    assert shown(seen) == "Hel"
    with open_site(database=shared_database).ada.follow(path, [e["id"] for e in seen if e["id"]][-1]) as stream:
        seen += up_to(stream, "run.started")
        gate.touch()
        seen += stream
    assert shown(seen) == seen[-1]["data"]["output"] == "Hello there."
    numbers = [event["seq"] for event in seen if event["seq"]]
    assert numbers == list(range(1, len(numbers) + 1))


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_curl_streams_a_run(site):
    headers = ["-H", f"X-API-Key: {KEY}", "-H", "Accept: text/event-stream"]
    command = ["curl", "-sSfN", "--noproxy", "*", *headers, "-d", '{"agent": "support", "input": "Hi"}']
    output = subprocess.check_output([*command, f"{site.url}/runs"], text=True, timeout=60)
    assert list(events(output.splitlines()))[-1]["data"]["output"] == "You said Hi"
