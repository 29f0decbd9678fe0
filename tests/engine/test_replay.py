"""A workflow's body runs many times. It must see the same world each time, also after a deploy."""

import asyncio
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from pydantic import BaseModel

from perdure import Agent, Context, Limits, OutcomeUnknown, RunFailed, Runtime, StepFailed, UsageError, workflow
from perdure.testing import ScriptedModel
from tests.world import Gate, asked, data_of, output, reaches, until


@pytest.fixture
def replayed(database):
    """Runs a body, parks, and runs it again. Returns what it gave each time."""

    async def replayed(body):
        seen = []

        @workflow
        async def twice(ctx: Context) -> None:
            seen.append(await body(ctx))
            await ctx.receive()

        async with Runtime([twice], database=database) as runtime:
            replayed.run = run = await runtime.submit(twice)
            await reaches(run, "waiting")
            await run.send("Again.")
            await output(run)
            replayed.journal = await run.journal()
        assert len(seen) == 2
        return seen

    return replayed


async def failure_of(database, body, **options):
    @workflow
    async def doomed(ctx: Context) -> None:
        await body(ctx)

    async with Runtime([doomed], database=database, **options) as runtime:
        with pytest.raises(RunFailed) as failed:
            await output(await runtime.submit(doomed))
    return failed.value


class Invoice(BaseModel):
    total: Decimal
    due: datetime


@dataclass
class Point:
    x: int


async def test_a_step_gives_the_same_types_live_and_on_replay(replayed):
    invoice = Invoice(total=Decimal("1.50"), due=datetime(2030, 1, 2, tzinfo=UTC))

    def typed() -> Invoice:
        return invoice

    async def points() -> list[Point]:
        return [Point(1)]

    async def body(ctx):
        untyped = await ctx.step("untyped", lambda: {1: (invoice.due,)})
        return await ctx.step("typed", typed), await ctx.step("points", points), untyped

    assert await replayed(body) == [(invoice, [Point(1)], {"1": ["2030-01-02T00:00:00Z"]})] * 2


async def test_changing_a_steps_result_does_not_change_the_journal(replayed):
    async def body(ctx):
        items = await ctx.step("items", lambda: [1])
        items.append(2)
        return items

    assert await replayed(body) == [[1, 2]] * 2


async def test_a_failed_step_raises_the_same_error_live_and_on_replay(replayed):
    tries = []

    def broken():
        tries.append(1)
        raise KeyError("account")

    async def body(ctx):
        with pytest.raises(StepFailed) as failed:
            await ctx.step("broken", broken)
        return failed.value.type, failed.value.code, str(failed.value)

    live, replay = await replayed(body)
    assert live == replay
    assert (live[:2], tries) == (("KeyError", "step_failed"), [1])


async def test_times_ids_and_emitted_events_are_made_once(replayed):
    async def body(ctx):
        for number in 1, 2:
            ctx.emit("progress", number)
        return await ctx.now(), await ctx.uuid(), await ctx.uuid()

    live, replay = await replayed(body)
    assert live == replay
    assert live[1] != live[2]
    assert [event.data["value"] for event in replayed.journal if event.type == "custom"] == [1, 2]


async def test_state_is_at_each_point_what_it_was_the_first_time(replayed):
    def count(ctx):
        ctx.state["n"] += 1
        ctx.state.pop("fresh", None)

    async def body(ctx):
        ctx.state.update(n=0, fresh=True)
        seen = [dict(ctx.state)]
        for _ in range(2):
            await ctx.step("count", count, ctx)
            ctx.state["n"] *= 10
            seen.append(dict(ctx.state))
        return seen

    assert await replayed(body) == [[{"n": 0, "fresh": True}, {"n": 10}, {"n": 110}]] * 2


def backwards():
    """A step for items 0 and 1, of which the later finishes first. A replay goes through them in order."""
    gate = Gate()

    async def fetch(item):
        if item == 0:
            await gate.through()
        return f"page {item}"

    return fetch, gate


async def test_concurrent_branches_keep_their_own_results_whichever_is_faster(replayed):
    fetch, gate = backwards()

    async def body(ctx):
        async def branch(item):
            page = await ctx.step("fetch", fetch, item)
            saved = await ctx.step("save", lambda: f"saved {page}")
            gate.open()
            return saved

        return await ctx.gather(branch(0), branch(1))

    assert await replayed(body) == [["saved page 0", "saved page 1"]] * 2


async def test_state_that_the_steps_of_branches_count_in_is_the_same_on_replay(replayed):
    fetch, gate = backwards()

    async def body(ctx):
        async def count():
            ctx.state["done"] = ctx.state.get("done", 0) + 1

        async def branch(item):
            await ctx.step("fetch", fetch, item)
            await ctx.step("count", count)
            gate.open()

        await ctx.map(branch, [0, 1])
        return ctx.state["done"]

    assert await replayed(body) == [2, 2]


async def test_state_in_a_branch_outside_a_step_is_a_clear_error(database):
    @workflow
    async def racy(ctx):
        async def branch(item):
            ctx.state["last"] = item

        await ctx.map(branch, [0, 1])

    async with Runtime([racy], database=database) as runtime:
        with pytest.raises(RunFailed, match="only in a step"):
            await (await runtime.submit(racy)).result()


async def test_plain_gather_of_steps_gives_the_right_results(replayed):
    fetch, gate = backwards()

    async def body(ctx):
        steps = ctx.step("fetch", fetch, 0), ctx.step("fetch", fetch, 1), ctx.step("open", open_gate)
        return (await asyncio.gather(*steps))[:2]

    async def open_gate():
        gate.open()

    assert await replayed(body) == [["page 0", "page 1"]] * 2


async def test_plain_gather_of_branches_is_a_clear_error(database):
    async def body(ctx):
        async def branch(item):
            return await ctx.step("fetch", str, item)

        await asyncio.gather(branch(0), branch(1))

    assert "ctx.gather" in str(await failure_of(database, body))


async def test_map_keeps_to_its_limit_and_its_order(replayed):
    inside, peaks = set(), []

    async def work(item):
        inside.add(item)
        await until(lambda: len(inside) == 3 or peaks)
        peaks.append(len(inside))
        await asyncio.sleep(0)
        inside.remove(item)
        return -item

    async def body(ctx):
        return await ctx.map(lambda item: ctx.step("work", work, item), range(10), limit=3)

    assert await replayed(body) == [[-item for item in range(10)]] * 2
    assert (max(peaks), len(peaks)) == (3, 10)


@pytest.mark.parametrize("sibling", ["waits", "fails"])
async def test_a_step_is_not_cut_off_by_a_sibling(database, gate, sibling):
    @workflow
    async def both(ctx: Context) -> list:
        other = ctx.ask("Go on?") if sibling == "waits" else ctx.step("fails", int, "x")
        return await ctx.gather(other, ctx.step("slow", gate.through))

    async with Runtime([both], database=database) as runtime:
        run = await runtime.submit(both)
        await gate.reached()
        await until(run.pending if sibling == "waits" else lambda: data_of(run, "step.failed"))
        await asyncio.sleep(0.05)  # room for it to park or fail, which it must not
        assert await run.status() == "running"
        gate.open()
        await reaches(run, "waiting" if sibling == "waits" else "failed")
        assert [step["result"] for step in await data_of(run, "step.completed")] == ["through"]


async def test_a_body_that_catches_everything_cannot_work_on_after_parking(database):
    ran = []

    @workflow
    async def stubborn(ctx: Context) -> str:
        try:
            answer = await ctx.ask("Send it?")
        except BaseException:
            answer = "assumed"
        await ctx.step("send", ran.append, answer)
        return answer

    async with Runtime([stubborn], database=database) as runtime:
        run = await runtime.submit(stubborn)
        await run.answer((await asked(run)).id, "yes")
        assert (await output(run), ran) == ("yes", ["yes"])


async def test_a_deploy_may_add_and_reorder_steps_and_gets_no_old_yes_for_a_new_question(shared_database):
    ran = []

    def do(name):
        ran.append(name)
        return name

    @workflow(name="job")
    async def before(ctx: Context) -> None:
        await ctx.step("a", do, "a")
        await ctx.step("b", do, "b")
        await ctx.ask("Send the letter?")
        await ctx.receive()

    @workflow(name="job")
    async def after(ctx: Context) -> list:
        results = [await ctx.step(name, do, name) for name in ("new", "b", "a")]
        return [*results, await ctx.ask("Delete the account?"), await ctx.ask("Send the letter?")]

    async with Runtime([before], database=shared_database) as old:
        run = await old.submit("job")
        await run.answer((await asked(run)).id, "yes")
        await reaches(run, "waiting")
    async with Runtime([after], database=shared_database) as new:
        run = await new.get(run.id)
        await run.send("Wake up.")
        await run.answer((await asked(run)).id, "no")
        assert await output(run) == ["new", "b", "a", "no", "yes"]
    assert ran == ["a", "b", "new"]


async def test_a_step_replayed_with_other_arguments_fails_the_run(database):
    amounts = iter([10, 20])

    @workflow
    async def drifting(ctx: Context) -> None:
        await ctx.step("charge", str, next(amounts))
        await ctx.receive()

    async with Runtime([drifting], database=database) as runtime:
        run = await runtime.submit(drifting)
        await reaches(run, "waiting")
        await run.send("Again.")
        await reaches(run, "failed")
        assert (await run.info()).error_code == "replay_diverged"


@pytest.mark.parametrize(("once", "expected"), [(False, ("through", 2)), (True, ("unknown", 1))])
async def test_a_step_that_was_cut_off_runs_again_unless_it_is_once(shared_database, gate, once, expected):
    @workflow
    async def job(ctx: Context) -> str:
        try:
            return await ctx.step("send", gate.through, once=once)
        except OutcomeUnknown:
            return "unknown"

    async with Runtime([job], database=shared_database, limits=Limits(shutdown_seconds=0.01)) as old:
        run = await old.submit(job)
        await gate.reached()
    gate.open()
    async with Runtime([job], database=shared_database) as new:
        assert (await output(await new.get(run.id)), gate.arrivals) == expected


async def test_input_and_output_are_typed_and_a_bad_input_is_refused_at_submit(database):
    @workflow
    async def shift(ctx: Context, point: Point, by: int = 1) -> Point:
        return Point(point.x + by)

    async with Runtime([shift], database=database) as runtime:
        assert await output(await runtime.submit(shift, {"point": Point(1)})) == Point(2)
        with pytest.raises(UsageError, match="point"):
            await runtime.submit(shift, {"point": "nowhere"})


async def test_a_wait_inside_a_step_is_a_clear_error(database):
    async def body(ctx):
        async def inner():
            await ctx.sleep(1)

        await ctx.step("outer", inner)

    assert "cannot be used in a tool, a hook or a step" in str(await failure_of(database, body))


async def test_running_an_agent_in_the_body_is_a_clear_error(database):
    agent = Agent(model=ScriptedModel("Paid for on every replay."))
    assert "ctx.call" in str(await failure_of(database, lambda ctx: agent.run("Hi.")))
    assert agent.model.requests == []


async def test_a_runaway_workflow_stops_at_the_limit_on_events(database):
    async def body(ctx):
        while True:
            await ctx.uuid()

    assert (await failure_of(database, body, limits=Limits(events_per_run=50))).code == "limit_exceeded"


@pytest.mark.parametrize("error", [SystemExit(1), asyncio.CancelledError(), StopIteration()], ids=repr)
async def test_an_unusual_exception_fails_its_run_and_not_the_worker(database, error):
    def raises():
        raise error

    assert (await failure_of(database, lambda ctx: ctx.step("raises", raises))).code == "step_failed"


async def test_a_deploy_that_adds_a_child_does_not_hand_it_an_older_childs_output(shared_database):
    @workflow
    async def shout(ctx: Context, text: str) -> str:
        return text.upper()

    def release(*texts):
        @workflow
        async def job(ctx: Context) -> list:
            outputs = [await ctx.call(shout, text) for text in texts]
            await ctx.receive()
            return outputs

        return Runtime([job], database=shared_database)

    async with release("old") as old:
        run = await old.submit("job")
        await until(lambda: data_of(run, "step.started"))
    async with release("new", "old") as new:
        run = await new.get(run.id)
        await run.send("Go on.")
        (ending,) = await asyncio.gather(output(run), return_exceptions=True)
    assert getattr(ending, "code", ending) in (["NEW", "OLD"], "replay_diverged")


async def test_a_deploy_that_adds_a_branch_does_not_repeat_the_steps_of_the_others(shared_database):
    ran = []

    async def audit(ctx):
        await ctx.step("audit", ran.append, "audit")

    async def charge(ctx):
        await ctx.step("charge", ran.append, "charge", once=True)

    def release(*branches):
        @workflow
        async def job(ctx: Context) -> None:
            await ctx.gather(*(branch(ctx) for branch in branches))
            await ctx.receive()

        return Runtime([job], database=shared_database)

    async with release(charge) as old:
        await reaches(run := await old.submit("job"), "waiting")
    async with release(audit, charge) as new:
        run = await new.get(run.id)
        await run.send("Go on.")
        await asyncio.gather(output(run), return_exceptions=True)  # failing loudly would be safe too
    assert ran.count("charge") == 1
