"""Timers, people and queues. A run that waits holds nothing, and every wait ends."""

import asyncio
from datetime import timedelta

import pytest

from perdure import (
    Agent,
    Conflict,
    Context,
    Expired,
    Forbidden,
    ModelError,
    NotFound,
    RunFailed,
    Runtime,
    tool,
    workflow,
)
from perdure.testing import ScriptedModel, call
from tests.world import asked, data_of, outcomes, output, reaches, rounds, until


@workflow
async def quick(ctx: Context) -> str:
    return "done"


@workflow
async def sleeper(ctx: Context) -> str:
    await ctx.sleep(timedelta(days=1))
    return "awake"


@workflow
async def asker(ctx: Context) -> str:
    try:
        return await ctx.ask("Send it?", options=["yes", "no"], timeout=60)
    except Expired:
        return "nobody"


@workflow
async def listener(ctx: Context) -> list:
    heard = []
    try:
        while True:
            heard.append(await ctx.receive(timeout=60))
    except Expired:
        return heard


@workflow
async def parent(ctx: Context) -> str:
    return await ctx.call(sleeper)


@pytest.fixture
def refunds():
    return []


@pytest.fixture
def clerk(refunds):
    @tool(approval=True)
    async def refund(ctx: Context) -> str:
        refunds.append((ctx.user, ctx.tenant, ctx.metadata, ctx.deps))
        return "refunded"

    return Agent("clerk", model=rounds(call(refund)), tools=[refund])


@pytest.fixture
async def runtime(database, clerk, clock):
    async with Runtime([quick, sleeper, asker, listener, parent, clerk], database=database, concurrency=1) as runtime:
        yield runtime


async def settled(runtime):
    """Let the only slot serve a later run of the lowest priority, which gives what is due its go."""
    await output(await runtime.submit(quick, priority="low"))


async def test_waiting_holds_no_slot_and_no_task(runtime):
    tasks = len(asyncio.all_tasks())
    runs = [await runtime.submit(name, "Go.") for name in ("sleeper", "asker", "listener", "parent", "clerk") * 10]
    for run in runs:
        await reaches(run, "waiting")
    await until(lambda: len(asyncio.all_tasks()) <= tasks)
    assert await output(await runtime.submit(quick)) == "done"
    kinds = [(await data_of(run, "run.waiting"))[-1]["for"][0]["type"] for run in runs[:5]]
    assert kinds == ["timer", "question", "message", "child", "approval"]


async def test_a_timer_is_not_restarted_or_cut_short_by_a_wake_up(runtime, clock):
    run = await runtime.submit(sleeper)
    await reaches(run, "waiting")
    clock.advance(hours=23)
    await run.send("Wake up.")
    await reaches(run, "waiting")
    clock.advance(hours=1)
    assert await output(run) == "awake"


async def test_a_delayed_run_starts_on_time_and_not_before(runtime, clock):
    run = await runtime.submit(quick, delay=60, timeout=10)
    clock.advance(59)
    await run.pause()
    await run.resume()
    await settled(runtime)
    assert await run.status() == "queued"
    clock.advance(1)
    assert await output(run) == "done"


async def test_a_deadline_fails_a_waiting_run_and_cancels_its_children(runtime, clock):
    run = await runtime.submit(parent, timeout=60)
    await reaches(run, "waiting")
    clock.advance(60)
    with pytest.raises(RunFailed) as failed:
        await output(run)
    assert failed.value.code == "deadline"
    await reaches(await runtime.get((await data_of(run, "child.started"))[0]["run"]), "cancelled")


async def test_a_deadline_stops_a_run_in_the_middle_of_a_tool(database, clock, gate):
    agent = Agent(model=rounds(call("through")), tools=[gate.through])
    async with Runtime([agent], database=database) as runtime:
        run = await runtime.submit(agent, "Go.", timeout=60)
        await gate.reached()
        clock.advance(60)
        await reaches(run, "failed")
        assert ((await run.info()).error_code, await outcomes(run)) == ("deadline", ["unknown"])


async def test_the_most_urgent_run_goes_first_and_equals_go_in_order(database, gate):
    order = []

    @workflow
    async def job(ctx: Context, name: str) -> None:
        order.append(name)
        await ctx.step("gate", gate.through)

    async with Runtime([job], database=database, concurrency=1) as runtime:
        await runtime.submit(job, "first")
        await gate.reached()
        names = "low 1", "normal 1", "critical 1", "high 1", "normal 2", "critical 2"
        runs = [await runtime.submit(job, name, priority=name.split()[0]) for name in names]
        assert gate.arrivals == 1
        gate.open()
        await output(runs[0])
    assert order == ["first", "critical 1", "critical 2", "high 1", "normal 1", "normal 2", "low 1"]


async def test_a_question_takes_one_answer_from_its_options_and_its_user(runtime):
    run = await runtime.submit(asker, user="u1")
    pending = await asked(run)
    assert (pending.kind, pending.question, pending.options) == ("question", "Send it?", ["yes", "no"])
    with pytest.raises(Conflict, match="one of"):
        await run.answer(pending.id, "maybe")
    with pytest.raises(Forbidden):
        await run.answer(pending.id, "yes", as_user="u2")
    with pytest.raises(NotFound):
        await run.approve(pending.id)
    await run.answer(pending.id, "no", as_user="u1")
    with pytest.raises(Conflict):
        await run.answer(pending.id, "yes")
    assert await output(run) == "no"


async def test_a_string_is_not_offered_letter_by_letter():
    @workflow
    async def careless(ctx: Context) -> str:
        return await ctx.ask("Send it?", options="yes, no")

    async with Runtime([careless], database="memory:") as runtime:
        with pytest.raises(RunFailed, match="must be a list"):
            await output(await runtime.submit(careless))


async def test_a_question_expires(runtime, clock):
    run = await runtime.submit(asker)
    pending = await asked(run)
    clock.advance(60)
    with pytest.raises(Conflict, match="expired"):
        await run.answer(pending.id, "yes")
    assert await output(run) == "nobody"


async def test_an_approval_that_nobody_decides_is_a_denial_after_thirty_days(runtime, clock, refunds):
    run = await runtime.submit("clerk", "Go.")
    pending = await asked(run)
    clock.advance(days=29)
    await settled(runtime)
    assert await run.pending() == [pending]
    clock.advance(days=1)
    assert await output(run) == "denied"
    assert refunds == []


async def test_messages_arrive_once_and_in_order_whenever_they_were_sent(runtime, clock):
    run = await runtime.submit(listener)
    for number in range(20):
        await run.send({"n": number})
        if number % 5 == 4:
            await reaches(run, "waiting")
    clock.advance(60)
    assert await output(run) == [{"n": number} for number in range(20)]
    with pytest.raises(Conflict):
        await run.send("late")


async def test_a_long_retry_after_frees_the_worker(database, clock):
    model = ScriptedModel(ModelError("Slow down.", code="rate_limit", retry_after_seconds=40), "At last.")
    async with Runtime([Agent(model=model), quick], database=database, concurrency=1) as runtime:
        run = await runtime.submit("agent", "Go.")
        await reaches(run, "waiting")
        clock.advance(39)
        await settled(runtime)
        assert len(model.requests) == 1
        clock.advance(1)
        assert await output(run) == "At last."


async def test_an_approval_is_spent_once_however_many_decide_at_once(shared_database, clerk, refunds):
    async with Runtime([clerk], database=shared_database) as one, Runtime([clerk], database=shared_database) as two:
        run = await one.submit(clerk, "Go.")
        pending, stale_tab = await asked(run), await two.get(run.id)
        await asyncio.gather(*(handle.approve(pending.id) for handle in [run, stale_tab] * 5))
        assert await output(run) == "refunded"
        journal = await run.journal()
        await stale_tab.approve(pending.id)
        with pytest.raises(Conflict):
            await stale_tab.deny(pending.id)
        assert await run.journal() == journal
        assert len(await data_of(run, "approval.decided")) == len(refunds) == 1


async def test_an_approval_reaches_only_the_run_that_asked(runtime, refunds):
    mine, theirs = await runtime.submit("clerk", "Go."), await runtime.submit("clerk", "Go.")
    pending = await asked(theirs)
    with pytest.raises(NotFound):
        await mine.approve(pending.id)
    await theirs.cancel()
    with pytest.raises(Conflict):
        await theirs.approve(pending.id)
    assert refunds == []


async def test_a_resumed_run_is_its_submitters_with_deps_built_afresh(shared_database, clerk, refunds):
    log = []

    def deps(name):
        async def build(ctx):
            log.append(f"open {name}")
            yield f"{name} key of {ctx.user}"
            log.append(f"close {name}")

        return build

    async with Runtime([clerk], database=shared_database, deps=deps("old")) as old:
        run = await old.submit(clerk, "Go.", user="u1", tenant="t1", metadata={"plan": "pro"})
        pending = await asked(run)
        await until(lambda: "close old" in log)
    async with Runtime([clerk], database=shared_database, deps=deps("new")) as new:
        run = await new.get(run.id)
        await run.approve(pending.id, by="boss")
        await output(run)
        assert "key of" not in str(await new.export(run.id))
    assert refunds == [("u1", "t1", {"plan": "pro"}, "new key of u1")]
    assert log == ["open old", "close old", "open new", "close new"]


async def test_a_failing_deps_factory_fails_only_its_run(database):
    async with Runtime([quick], database=database, deps=lambda ctx: {"u1": "key"}[ctx.user]) as runtime:
        with pytest.raises(RunFailed, match="KeyError"):
            await output(await runtime.submit(quick, user="u2"))
        assert await output(await runtime.submit(quick, user="u1")) == "done"


@pytest.mark.parametrize("caught", [Exception, BaseException])
async def test_a_hook_that_catches_everything_cannot_swallow_the_wait(database, caught):
    ran = []

    class Persistent:
        async def around_tool(self, ctx, request, proceed):
            for _ in range(3):
                try:
                    return await proceed(request)
                except caught:
                    continue
            return "made up"

    @tool(approval=True)
    async def refund() -> str:
        ran.append(True)
        return "refunded"

    agent = Agent(model=rounds(call(refund)), tools=[refund], hooks=[Persistent()])
    async with Runtime([agent], database=database) as runtime:
        run = await runtime.submit(agent, "Go.")
        pending = await asked(run)
        assert ran == await outcomes(run) == []
        await run.approve(pending.id)
        assert await output(run) == "refunded"
    assert ran == [True]
