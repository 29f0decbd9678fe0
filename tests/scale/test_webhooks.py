"""A receiver hears of each ending and each request at least once, signed, and learns nothing of their content."""

import asyncio
import base64
from contextlib import AsyncExitStack

import pytest
import standardwebhooks
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from perdure import Abort, Agent, Context, Retry, Runtime, UsageError, Webhook, tool, workflow
from perdure.engine import webhooks
from perdure.testing import call
from tests.world import asked, output, rounds, until

SECRET = "whsec_" + base64.b64encode(bytes(range(32))).decode()


class Receiver:
    def __init__(self):
        self.ids, self.heard, self.paths = [], [], set()
        self.replies = []
        """Statuses to answer with before 204. None never answers."""

    async def handle(self, request):
        self.heard.append(standardwebhooks.Webhook(SECRET).verify(await request.read(), dict(request.headers)))
        self.ids.append(request.headers["webhook-id"])
        self.paths.add(request.path)
        status = self.replies.pop(0) if self.replies else 204
        return web.Response(status=status or await asyncio.Future(), headers={"location": "/elsewhere"})

    async def hears(self, count):
        await until(lambda: len(self.heard) >= count)
        return [(message["type"], message["data"]["run"]) for message in self.heard]


@pytest.fixture
async def receivers(monkeypatch):
    monkeypatch.setattr(webhooks, "_POLL_SECONDS", 0.02)
    monkeypatch.setenv("no_proxy", "*")
    async with AsyncExitStack() as stack:
        pair = Receiver(), Receiver()
        for each in pair:
            server = await stack.enter_async_context(RawTestServer(each.handle, host="127.0.0.1"))
            each.webhook = Webhook(str(server.make_url("/hook/t0ken")), SECRET)
        yield pair


@pytest.fixture
def receiver(receivers):
    return receivers[0]


@workflow
async def job(ctx: Context, input=None):
    if input == "fail":
        raise Abort("private", code="outage")
    return await ctx.ask("private") if input == "ask" else "private"


async def test_endings_and_requests_are_signed_and_hold_no_content(database, receiver):
    @tool(approval=True)
    async def refund(order: str) -> str:
        return "private"

    clerk = Agent("clerk", model=rounds([call(refund, order="private")]), tools=[refund])

    @workflow
    async def desk(ctx: Context, input: str) -> str:
        return await ctx.call(clerk, input)

    async with Runtime([desk, clerk, job], database=database, webhooks=[receiver.webhook]) as runtime:
        run = await runtime.submit(desk, "private", metadata={"private": 1})
        approval = await asked(run)
        await receiver.hears(1)
        await run.approve(approval.id)
        await receiver.hears(2)
        failed = await runtime.submit(job, "fail", retry=Retry(seconds=3600))
        assert await receiver.hears(3) == [
            ("approval.requested", approval.run),
            ("run.completed", run.id),
            ("run.failed", failed.id),
        ]
    request, _, failure = [message["data"] for message in receiver.heard]
    assert request == {"run": approval.run, "root": run.id, "program": "clerk", "id": approval.id, "needs": "operator"}
    assert (failure["error_code"], failure["will_retry"]) == ("outage", True)
    assert "private" not in str(receiver.heard)


async def test_each_receiver_hears_once_however_many_runtimes_deliver(shared_database, receivers):
    options = {"database": shared_database, "webhooks": [each.webhook for each in receivers]}
    async with Runtime([job], **options) as first, Runtime([job], **options) as second:
        runs = await asyncio.gather(*[runtime.submit(job) for runtime in (first, second) * 20])
        for each in receivers:
            await each.hears(40)
    for each in receivers:
        assert sorted(await each.hears(40)) == sorted(("run.completed", run.id) for run in runs)


async def test_a_failed_delivery_backs_off_keeps_its_id_and_follows_no_redirect(database, receiver, clock, caplog):
    receiver.replies = [500, 307, 429]
    async with Runtime([job], database=database, webhooks=[receiver.webhook]) as runtime:
        await runtime.submit(job)
        for tries, seconds in enumerate([2, 4, 8], 1):
            await until(lambda seconds=seconds: f"Next try in {seconds} s" in caplog.text)
            await runtime.erase(user="nobody")  # a write, which comes after the one that set the next try
            assert len(receiver.ids) == tries
            clock.advance(seconds + 0.001)
        await receiver.hears(4)
    assert receiver.ids == receiver.ids[:1] * 4
    assert receiver.paths == {"/hook/t0ken"}
    assert "t0ken" not in caplog.text


async def test_a_receiver_that_hangs_delays_no_other_and_is_served_after_a_restart(shared_database, receivers, clock):
    slow, quick = receivers
    slow.replies = [None]
    runtime = Runtime([job], database=shared_database, webhooks=[slow.webhook, quick.webhook])
    async with runtime:
        await runtime.submit(job)
        await slow.hears(1)
        await runtime.submit(job)
        await quick.hears(2)
        assert len(slow.heard) == 1
    clock.advance(60)
    async with runtime:
        await slow.hears(3)
    assert sorted(slow.ids) == sorted([slow.ids[0], *set(quick.ids)])


@pytest.mark.parametrize("away", [False, True])
async def test_a_cancel_by_a_runtime_without_webhooks_is_reported(shared_database, receiver, away):
    async with Runtime(database=shared_database, concurrency=0) as client, AsyncExitStack() as stack:
        runtime = await stack.enter_async_context(Runtime([job], database=shared_database, webhooks=[receiver.webhook]))
        run = await client.submit("job", delay=3600)
        if away:
            await stack.aclose()
        await run.cancel()
        if away:
            await stack.enter_async_context(runtime)
        assert await receiver.hears(1) == [("run.cancelled", run.id)]


async def test_a_delivery_is_given_up_after_three_days(shared_database, receiver, clock):
    runtime = Runtime([job], database=shared_database, webhooks=[receiver.webhook])
    receiver.replies = [500]
    async with runtime:
        await runtime.submit(job)
        await receiver.hears(1)
    clock.advance(days=4)
    async with runtime:
        await output(fresh := await runtime.submit(job))
        assert (await receiver.hears(2))[1:] == [("run.completed", fresh.id)]


@pytest.mark.parametrize(
    ("url", "secret"),
    [
        *(
            (url, SECRET)
            for url in (None, "t0ken", "file:///t0ken", "http://[t0ken", "http://a:t0ken/", "http://a..b/t0ken")
        ),
        *(("http://127.0.0.1/", secret) for secret in (None, "", "whsec_t0ken", "whsec_c2hvcnQ=", "é" * 40)),
    ],
)
def test_a_bad_url_or_secret_is_refused_without_being_shown(url, secret):
    with pytest.raises(UsageError) as caught:
        Webhook(url, secret)
    assert "t0ken" not in str(caught.value)
