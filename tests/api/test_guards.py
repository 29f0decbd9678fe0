import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from perdure.api import Quota
from perdure.testing import Clock
from tests.api.site import Site, refusal
from tests.serving import KEY, until

SHOP = "https://shop.test"


def post(caller, input="Hi", agent="support", headers=None, **fields):
    return caller.post("/runs", json={"agent": agent, "input": input, **fields}, headers=headers)


def test_rate_limits_and_the_cap_on_runs_hold_across_processes(shared_database, door_process, open_site, slow):
    quota = {"messages_per_minute": None, "messages_per_day": 5}
    here = open_site(database=shared_database, quota=Quota(**quota))
    with door_process(QUOTA=json.dumps(quota)) as process, Site(process.url) as there, ThreadPoolExecutor(8) as pool:
        raced = list(pool.map(lambda site: post(site.ada, slow), [here, there] * 2))
        assert sorted(response.status_code for response in raced) == [202, 202, 202, 429]
        # Were these counted as messages, the last ones would be refused for that.
        assert {refusal(post(site.ada)) for site in [here, there] * 3} == {(429, "too_many_runs")}
        run = next(response.json()["id"] for response in raced if response.is_success)
        assert refusal(there.ada.post(f"/runs/{run}/fork")) == (429, "too_many_runs")

        bobs = [site.user("bob") for site in (here, there)]
        raced = list(pool.map(lambda bob: post(bob, conversation="c"), bobs * 4))
        assert sorted(response.status_code for response in raced) == [202] * 5 + [429] * 3
        assert post(there.user("bob", "other")).status_code == 202
        assert {post(there.operator, user="bob").status_code for _ in range(6)} == {202}


def test_a_limit_says_when_to_come_back_and_still_answers_a_repeated_key(open_site):
    ada = open_site(quota=Quota(messages_per_minute=1, messages_per_day=2)).ada
    with Clock() as clock:
        run = post(ada, headers={"idempotency-key": "k"}).json()["id"]
        refused = post(ada, headers={"idempotency-key": "other"})
        assert (refusal(refused), refused.headers["retry-after"]) == ((429, "rate_limited"), "60")
        assert post(ada, headers={"idempotency-key": "k"}).json()["id"] == run
        assert ada.post(f"/runs/{run}/fork").status_code == 429
        assert ada.post(f"/runs/{run}/messages", json={"message": "Hi"}).status_code == 429
        clock.advance(61)
        assert post(ada).status_code == 202
        clock.advance(61)
        assert int(post(ada).headers["retry-after"]) > 80_000


def test_a_run_that_waits_for_a_person_is_not_executing(open_site):
    ada = open_site(quota=Quota(executing_runs=1)).ada
    ada.pending(ada.start("use refund"))
    assert ada.ask()["status"] == "completed"


@pytest.mark.parametrize(
    ("quota", "code"),
    [
        ({"messages_per_day": 1}, "rate_limited"),
        ({"anonymous_messages_per_day": 1}, "rate_limited"),
        ({"executing_runs": 1}, "too_many_runs"),
    ],
)
def test_a_new_session_brings_no_new_allowance(open_site, slow, quota, code):
    site = open_site(quota=replace(Quota(sessions_per_minute=2), **quota))
    site.anonymous().start(slow, "greeter")
    assert refusal(post(site.anonymous(), agent="greeter")) == (429, code)
    assert site.nobody.post("/sessions").status_code == 429
    assert post(site.ada).status_code == 202


def test_the_limiter_can_be_replaced(open_site):
    asked = []

    class Strict:
        async def spend(self, allowances):
            asked.extend(allowances)
            return 6.5

    site = open_site(limiter=Strict(), quota=Quota())
    assert post(site.ada).headers["retry-after"] == "7"
    assert post(site.operator).status_code == 202
    assert [(item.most, item.seconds, item.amount) for item in asked] == [(20, 60, 1), (200, 86_400, 1)]


def test_open_streams_are_capped_before_a_run_starts(open_site):
    ada, stream = open_site(quota=Quota(streams=1)).ada, {"accept": "text/event-stream"}
    run = ada.start("use share")
    with ada.follow(f"/runs/{run}/events") as events:
        next(events)
        refused = [ada.get(f"/runs/{run}{end}") for end in ("/events", "?wait=1")]
        refused += [post(ada, headers=stream), ada.post(f"/runs/{run}/fork", headers=stream)]
        assert {refusal(response) for response in refused} == {(429, "too_many_streams")}
        assert len(ada.read("/runs")["items"]) == 1
    until(lambda: ada.get(f"/runs/{run}?wait=0.01").is_success)


def test_a_model_must_be_on_the_allowlist_even_for_an_operator(open_site):
    closed, listed = open_site(concurrency=0), open_site(concurrency=0, models=["openai:small"])
    for caller in closed.ada, closed.operator:
        assert refusal(post(caller, model="openai:small")) == (403, "model_not_allowed")
    run = listed.ada.start(model="openai:small")
    assert listed.operator.read(f"/runs/{run}/events")["items"][0]["data"]["model"] == "openai:small"
    assert refusal(listed.ada.post(f"/runs/{run}/fork", json={"model": "openai:big"})) == (403, "model_not_allowed")


def test_a_body_is_refused_at_its_limit_whether_declared_or_chunked(open_site):
    ada = open_site(body_bytes=1000, file_bytes=2000).ada
    body = b'{"agent": "support", "input": "Hi"}'.ljust(1000)
    for wrap in bytes, lambda content: iter([content[:600], content[600:]]):
        assert ada.post("/runs", content=wrap(body)).status_code == 202
        assert refusal(ada.post("/runs", content=wrap(body + b" "))) == (413, "too_large")
        assert [ada.post("/files", content=wrap(b"x" * size)).status_code for size in (2000, 2001)] == [201, 413]
    assert refusal(post(ada, files=[ada.upload(b"x" * 1500)] * 2)) == (413, "too_large")
    with ada.raw("POST /runs", "content-length: 1000000000") as unsent:
        assert b" 413 " in unsent.recv(100)
    with ada.raw("POST /files", "transfer-encoding: chunked") as endless:
        endless.sendall(b"5000\r\n" + b"x" * 0x5000 + b"\r\n")
        assert b" 413 " in endless.recv(100)


def test_nesting_is_limited(site):
    def nested(depth):
        return site.ada.post("/runs", content=b'{"agent": "support", "input": %s}' % (b"[" * depth + b"]" * depth))

    assert nested(99).status_code == 202
    assert {refusal(nested(depth)) for depth in (101, 500, 100_000)} == {(400, "bad_json")}


def test_a_body_that_stalls_times_out_and_one_that_is_cut_off_is_not_used(open_site):
    ada = open_site(body_seconds=0.1).ada
    with ada.raw("POST /files", "content-length: 100") as cut:
        cut.sendall(b"half")
    with ada.raw("POST /runs", "content-length: 100") as stalled:
        assert b" 408 " in stalled.recv(100)
    assert ada.read("/files")["items"] == []


def test_uploads_are_paid_for_before_they_are_read_and_again_when_attached(open_site):
    site = open_site(file_bytes=500_000, quota=Quota(upload_bytes_per_day=700_000))
    ada, content = site.ada, b"x" * 100_000
    files = [ada.post("/files", content=iter([content])).json()["id"] for _ in range(2)]
    with ada.raw("POST /files", "content-length: 500000", "expect: 100-continue") as held:
        assert b" 100 " in held.recv(100)
        with ada.raw("POST /files", "content-length: 10") as second:
            assert b" 429 " in second.recv(100)
    until(lambda: post(ada, files=files * 2).is_success)
    assert refusal(post(ada, files=files[:1])) == (429, "rate_limited")


def test_another_origin_is_refused_by_default(site):
    for origin in SHOP, "null", f"{site.url}.shop.test":
        response = post(site.ada, headers={"origin": origin})
        assert refusal(response) == (403, "origin_not_allowed")
        assert "access-control-allow-origin" not in response.headers
    assert site.ada.read("/runs")["items"] == []
    assert post(site.ada, headers={"origin": site.url}).status_code == 202


def test_a_listed_origin_gets_cors_even_on_errors(open_site):
    site = open_site(origins=[f"{SHOP}/"])
    page, asked = site.caller(origin=SHOP), {"access-control-request-headers": "authorization"}
    preflight = page.options("/runs", headers={"access-control-request-method": "POST", **asked})
    assert (preflight.status_code, preflight.headers["access-control-allow-headers"]) == (204, "authorization")
    for response in preflight, page.get("/runs"):
        assert (response.headers["access-control-allow-origin"], response.headers["vary"]) == (SHOP, "Origin")
    assert site.caller(KEY, origin="https://other.test").get("/runs").status_code == 403


def test_any_origin_may_send_a_token_but_its_cookies_do_not_count(open_site):
    page = open_site(origins=["*"]).caller(origin=SHOP)
    session = page.post("/sessions")
    assert session.headers["access-control-allow-origin"] == "*"
    assert "access-control-allow-credentials" not in session.headers
    assert page.cookies
    assert page.get("/runs").status_code == 401
    assert page.get("/runs", headers={"authorization": f"Bearer {session.json()['token']}"}).status_code == 200
