"""A write that is late, refused or unanswered, and an attempt that has been replaced, disturb nothing."""

import asyncio
from contextlib import asynccontextmanager, nullcontext, suppress

import pytest

from perdure import (
    Agent,
    Context,
    Message,
    NotFound,
    Reply,
    RunFailed,
    Runtime,
    StepFailed,
    StoreError,
    Text,
    tool,
    workflow,
)
from perdure.engine import relations
from perdure.store import leases, lifecycle, rows, submissions
from perdure.store.claims import Claimant
from perdure.store.transaction import Notice
from perdure.testing import ScriptedModel, call
from tests.world import Gate, Tap, asked, children, data_of, outcomes, output, reaches, rounds, until


@pytest.fixture
def tap(monkeypatch):
    """Decorates a generator that is given the name of each write, and yields to let it through."""
    return lambda around: Tap.install(asynccontextmanager(around), monkeypatch.setattr)


def take_over(tx, run_id):
    lifecycle.settle(tx, rows.lock(tx, run_id), None)


def lease_again(tx):
    """As when the same worker has claimed it again, and has not had the answer."""
    tx.run("UPDATE perdure_runs SET epoch = epoch + 1")


async def test_an_attempt_does_not_live_on_a_later_lease_of_its_worker(shared_database, gate):
    agent = Agent(model=rounds(call("through")), tools=[gate.through])
    async with Runtime([agent], database=shared_database, lease_seconds=3600) as runtime:
        run = await runtime.submit(agent, "Go.")
        await gate.reached()
        await runtime.write(lease_again)
        holder = Claimant((await runtime.read(rows.get, run.id)).worker, 3600)
        assert await runtime.write(leases.renew, holder, {run.id: 1}) == set()
        runtime.notice(Notice(anything=True))
        await until(lambda: not runtime._worker.attempts)


async def test_a_claim_that_is_answered_after_its_lease_starts_no_model_call(shared_database, tap):
    @tap
    async def around(name):
        yield
        if name == "submit":
            await runtime.write(lambda tx: tx.run("DELETE FROM perdure_runs"))
            await asyncio.sleep(0.1)  # leases go by real time

    agent = Agent(model=ScriptedModel("Paid for twice."))
    async with Runtime([agent], database=shared_database, lease_seconds=0.1) as runtime:
        await runtime.submit(agent, "Go.")
        await runtime.drain()
    assert agent.model.requests == []


async def test_a_replaced_suspect_does_not_mark_its_successor_as_alone(shared_database):
    async with Runtime(database=shared_database, concurrency=0) as runtime:
        for run in rows.RunRow("a", "p", "a", 1, status="running", epoch=2), rows.RunRow("b", "p", "b", 1, epoch=1):
            await runtime.write(rows.insert, run, [])
            await runtime.write(leases.mark_alone, run.id, 1)
            assert not (await runtime.read(rows.get, run.id)).alone


async def test_a_replaced_attempt_stores_nothing_once_its_successor_has_finished(shared_database, gate):
    entries = []

    @workflow
    async def job(ctx: Context) -> None:
        entries.append(ctx.storage.entries("e"))
        if len(entries) == 1:
            await gate.through()
        await ctx.step("set", entries[-1].set, "k", "new")

    async with Runtime([job], database=shared_database) as runtime:
        run = await runtime.submit(job)
        await gate.reached()
        await runtime.write(take_over, run.id)
        await output(run)
        with pytest.raises(NotFound, match="taken over"):
            await entries[0].set("k", "old")
        await entries[1].set("late", "from a hook")
        assert await entries[1].items() == {"k": "new", "late": "from a hook"}


async def test_an_observer_can_store_what_it_heard_after_the_run_has_gone_on(database):
    entries = []

    class Observer:
        def on_event(self, ctx, event):
            if event.type == "run.waiting":
                entries.append(ctx.storage.entries("e"))

    agent = Agent(model=rounds(call("act")), tools=[tool(name="act", approval=True)(lambda: "ok")], hooks=[Observer()])
    async with Runtime([agent], database=database) as runtime:
        run = await runtime.submit(agent, "Go.", user="u")
        await until(entries.copy)
        await run.approve((await asked(run)).id)
        await output(run)
        await entries[0].set("k", "waited")
        await runtime.erase(user="u")
        with pytest.raises(NotFound):
            await entries[0].set("k", "back")


async def test_a_run_that_parks_as_a_write_is_refused_stores_no_event_without_its_effect(shared_database, tap):
    attempts, failed = [], []

    @tap
    async def around(name):
        if name == "append" and not failed:
            failed.append(await until(lambda: attempts[0].sealed))
            raise RuntimeError("No outage, so it is not sent again.")
        yield

    @workflow
    async def child(ctx: Context) -> str:
        return "done"

    @workflow
    async def parent(ctx: Context) -> str:
        attempts.append(ctx.attempt)
        return await ctx.call(child)

    async with Runtime([parent, child], database=shared_database, lease_seconds=3600) as runtime:
        run = await runtime.submit(parent)
        with pytest.raises(RunFailed, match="No outage"):
            await output(run)
        assert await data_of(run, "child.started") == []
        assert await output(await run.retry()) == "done"


async def test_a_held_child_that_the_database_refuses_never_starts(database, monkeypatch):
    helper = Agent("helper", model=ScriptedModel("Paid for."))

    async def consult() -> str:
        return (await helper.run("Help.")).output

    monkeypatch.setattr(submissions, "start_children", lambda tx, children: 1 / 0)
    agent = Agent(model=rounds(call(consult)), tools=[consult])
    async with Runtime([agent], database=database) as runtime:
        await reaches(run := await runtime.submit(agent, "Go."), "failed")
        await runtime.drain()
        assert (await outcomes(run), helper.model.requests) == (["unknown"], [])


@pytest.mark.parametrize("ending", ["completed", "failed", "cancelled"])
async def test_an_observer_hears_each_event_once_when_the_answers_to_releases_are_lost(
    shared_database, monkeypatch, gate, ending
):
    heard, lost = [], set()

    async def append(self, write):
        receipt = await self._database.append(write)
        if write.release and write.epoch not in lost:
            lost.add(write.epoch)
            await until(lambda: len(lost) == 2)  # by when the next attempt has come and gone
            raise StoreError("The connection was lost.")
        return receipt

    class Observer:
        def on_event(self, ctx, event):
            heard.append(event)

    async def answer(request):
        await gate.through()
        return "Done." if ending == "completed" else ValueError()

    Tap.install(nullcontext, monkeypatch.setattr)
    monkeypatch.setattr(Tap, "append", append)
    act = tool(name="act", approval=True)(lambda: "ok")
    agent = Agent(model=ScriptedModel(call("act"), answer), tools=[act], hooks=[Observer()])
    async with Runtime([agent], database=shared_database) as runtime:
        run = await runtime.submit(agent, "Go.")
        await run.approve((await asked(run)).id)
        await gate.reached()
        await run.cancel() if ending == "cancelled" else gate.open()
        await reaches(run, ending)
        await runtime.drain()
        assert sorted(heard, key=lambda event: event.seq) == await run.journal()


async def test_deps_are_closed_when_the_last_write_fails(shared_database, tap):
    closed = []

    @tap
    async def around(name):
        if name == "append" and any(attempt.sealed for attempt in runtime._worker.attempts.values()):
            raise RuntimeError("No outage, so it is not sent again.")
        yield

    async def deps(ctx):
        yield
        closed.append(True)

    @workflow
    async def job(ctx: Context) -> None:
        await ctx.step("step", int)

    async with Runtime([job], database=shared_database, deps=deps, lease_seconds=3600) as runtime:
        await runtime.submit(job)
        await until(lambda: closed)


async def test_a_held_child_is_cancelled_if_its_caller_gives_up_before_it_is_stored(shared_database, gate):
    helper = Agent("helper", model=rounds(call("through")), tools=[gate.through])

    async def consult(ctx: Context) -> str:
        asking = asyncio.create_task(helper.run("Help."))
        await asyncio.sleep(0)
        assert await ctx.events("child.started")
        asking.cancel()
        return "gave up"

    agent = Agent(model=rounds(call(consult)), tools=[consult])
    async with Runtime([agent], database=shared_database) as runtime:
        run = await runtime.submit(agent, "Go.")
        assert await output(run) == "gave up"
        try:
            await reaches(*await children(runtime, run), "cancelled")
        finally:
            gate.open()


async def test_a_held_child_gets_its_approval_from_ask(database):
    async def pay() -> str:
        return "paid"

    helper = Agent("helper", model=rounds(call(pay)), tools=[pay], approval=True)

    async def consult() -> str:
        return (await helper.run("Help.", ask=lambda pending: True)).output

    agent = Agent(model=rounds(call(consult)), tools=[consult])
    async with Runtime([agent], database=database) as runtime:
        assert await output(await runtime.submit(agent, "Go.")) == "paid"


async def test_a_submit_that_is_sent_again_takes_no_slot_that_is_no_longer_free(shared_database, tap, gate):
    submits = []

    @workflow
    async def job(ctx: Context, what: str) -> None:
        if what == "spawn":
            await ctx.spawn(job, "follow")
        elif what == "follow":
            await reaches(first, "completed")
            await ctx.step("follow", relations.follow_up, ctx.attempt, "key", "news", 1)
        elif what == "fill":
            await ctx.step("fill", gate.through)

    @tap
    async def around(name):
        if name == "submit":
            submits.append(name)
            if len(submits) == 2:
                await runtime.submit(job, "fill")
                raise StoreError("The database is away.")
        yield

    async with Runtime([job], database=shared_database, concurrency=2) as runtime:
        first = await runtime.submit(job, "spawn", conversation="c")
        await gate.reached()
        await until(lambda: len(submits) == 4)
        gate.open()
        await runtime.drain()
        assert runtime._worker._slots_taken == 0


class Speaker:
    """A model whose replies are lists of text to stream, gates to wait at, and a call."""

    name = "speaker"

    def __init__(self, *replies):
        self._replies = list(replies)

    async def respond(self, request):
        pieces, parts = self._replies.pop(0), ()
        for piece in pieces:
            if isinstance(piece, str):
                request.on_delta("text.delta", piece)
            elif isinstance(piece, Gate):
                await piece.through()
            else:
                parts = (piece,)
        return Reply(Message("assistant", (Text("".join(p for p in pieces if isinstance(p, str))), *parts)))


async def replies(run):
    return [Message.from_json(data["message"]).text for data in await data_of(run, "model.completed")]


async def test_live_text_that_lands_after_its_reply_is_dropped(shared_database, tap, gate):
    sent, landed = Gate(), []

    @tap
    async def around(name):
        if name == "write":
            sent.open()
            await gate.reached()
        yield
        landed.append(name)

    agent = Agent(model=Speaker(["Once.", sent, call("through")]), tools=[gate.through])
    async with Runtime([agent], database=shared_database) as runtime:
        run = await runtime.submit(agent, "Go.")
        await until(lambda: "write" in landed)
        await run.cancel()
        await reaches(run, "cancelled")
        assert await replies(run) == ["Once."]


async def test_a_cancel_keeps_the_text_that_the_store_had_missed(shared_database, tap, gate):
    refused = Gate()

    @tap
    async def around(name):
        if name == "write" and not gate.arrivals:
            refused.open()
            raise StoreError("The database is away.")
        yield

    agent = Agent(model=Speaker(["Once upon", refused, " a time", gate]))
    async with Runtime([agent], database=shared_database) as runtime:
        run = await runtime.submit(agent, "Go.")
        await gate.reached()
        await run.cancel()
        await reaches(run, "cancelled")
        assert await replies(run) == ["Once upon a time"]


@pytest.mark.parametrize("lost", [False, True])
async def test_a_run_waits_out_an_outage_to_store_but_never_stores_twice(shared_database, tap, lost):
    down = [True, True]

    @tap
    async def around(name):
        if name == "fenced" and down and not lost and down.pop():
            raise StoreError("The database is away.")
        yield
        if name == "fenced" and lost:
            raise StoreError("The connection was lost.")

    @workflow
    async def job(ctx: Context) -> int:
        entries = ctx.storage.entries("e")
        with suppress(StepFailed):
            await ctx.step("count", entries.update, "k", lambda n: (n or 0) + 1)
        return await ctx.step("read", entries.get, "k")

    async with Runtime([job], database=shared_database) as runtime:
        run = await runtime.submit(job)
        assert (await output(run), len(await data_of(run, "step.failed"))) == (1, lost)


async def test_a_run_waits_out_an_outage_to_use_another_runs_handle(shared_database, monkeypatch, tap):
    refusing = set()

    @tap
    async def around(name):
        if name in refusing:
            refusing.remove(name)
            raise StoreError("The database is away.")
        yield

    async def read(self, operation, *args):
        async with self._around(operation.__name__):
            return await self._database.read(operation, *args)

    @workflow
    async def job(ctx: Context, other: str) -> list:
        handle = await ctx.get_run(other)
        refusing.update(["once", "pending"])
        await handle.cancel()
        return await handle.pending()

    monkeypatch.setattr(Tap, "read", read, raising=False)
    async with Runtime([job], database=shared_database) as runtime:
        other = await runtime.submit(job, "never", delay=3600)
        assert await output(await runtime.submit(job, other.id)) == []
        assert (await other.status(), refusing) == ("cancelled", set())
