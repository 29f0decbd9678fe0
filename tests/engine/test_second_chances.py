"""Cancel, pause, retry and fork. An ended run never changes, and its successors repeat none of its work."""

from contextlib import suppress

import pytest

from perdure import (
    Agent,
    Conflict,
    Context,
    Limits,
    ModelError,
    RunCancelled,
    RunFailed,
    Runtime,
    ToolError,
    UsageError,
    tool,
    workflow,
)
from perdure.testing import ScriptedModel, call
from tests.world import asked, check_history, check_journal, children, outcomes, output, reaches, rounds, said, until


class Till:
    def __init__(self):
        self.paid, self.keys = [], []

    async def pay(self, ctx: Context, order: int) -> str:
        self.paid.append(order)
        self.keys.append(ctx.idempotency_key)
        return f"paid {order}"


@pytest.fixture
def till():
    return Till()


async def test_cancel_needs_no_worker_and_leaves_an_ended_run_alone(database):
    async with Runtime([Agent(model=ScriptedModel())], database=database, concurrency=0) as runtime:
        run = await runtime.submit("agent", "Go.")
        await run.cancel()
        journal = await run.journal()
        assert [event.type for event in journal] == ["run.queued", "run.cancelled"]
        for change in run.cancel, run.pause, run.resume:
            await change()
        assert await run.journal() == journal
        with pytest.raises(RunCancelled):
            await output(run)


async def test_a_pause_lets_the_tool_finish_and_starts_nothing_more(database, gate, till):
    agent = Agent(model=rounds(call("through"), call("pay", order=1)), tools=[gate.through, till.pay])
    async with Runtime([agent], database=database) as runtime:
        run = await runtime.submit(agent, "Go.")
        await gate.reached()
        await run.pause()
        assert await run.status() == "running"
        gate.open()
        await reaches(run, "paused")
        assert (await outcomes(run), till.paid) == (["ok"], [])
        await run.resume()
        assert await output(run) == "paid 1"
    assert gate.arrivals == 1


async def test_a_pause_lets_a_hook_try_a_tool_again_while_other_calls_wait_for_its_place():
    tries = []

    class Again:
        async def around_tool(self, ctx, request, proceed):
            with suppress(ToolError):
                return await proceed(request)
            return await proceed(request)

    async def fetch(ctx: Context, page: int) -> None:
        tries.append(page)
        if len(tries) == 1:
            await until(lambda: ctx.attempt._stopping)
            raise ToolError("Busy.")

    model = ScriptedModel([call(fetch, page=1), call(fetch, page=2)], "Done.")
    agent = Agent("fetches", model=model, tools=[fetch], hooks=[Again()])
    async with Runtime([agent], database="memory:", limits=Limits(parallel_calls=1)) as runtime:
        run = await runtime.submit(agent, "Go")
        await until(lambda: tries)
        await run.pause()
        await reaches(run, "paused")
        assert tries == [1, 1]
        await run.resume()
        assert await output(run) == "Done." and tries == [1, 1, 2]


async def test_a_resume_that_overtakes_its_pause_is_not_lost(database, gate):
    agent = Agent(model=rounds(call("through")), tools=[gate.through])
    async with Runtime([agent], database=database) as runtime:
        run = await runtime.submit(agent, "Go.")
        await gate.reached()
        await run.pause()
        await run.resume()
        gate.open()
        assert await output(run) == "through"


async def test_an_approval_does_not_wake_a_paused_run(database, till):
    agent = Agent(model=rounds(call("pay", order=1)), tools=[till.pay], approval=True)
    async with Runtime([agent], database=database) as runtime:
        run = await runtime.submit(agent, "Go.")
        pending = await asked(run)
        await run.pause()
        await run.approve(pending.id)
        assert (await run.status(), till.paid) == ("paused", [])
        await run.resume()
        assert await output(run) == "paid 1"


async def test_a_retry_inherits_finished_work_and_stands_in_for_the_failed_turn(database, till):
    model = ScriptedModel(call("pay", order=1), ModelError("Bad key.", code="auth"), "Paid.", "Bye.")
    async with Runtime([Agent(model=model, tools=[till.pay])], database=database) as runtime:
        failed = await runtime.submit("agent", "Pay.", conversation="c")
        await reaches(failed, "failed")
        journal = await failed.journal()
        retry = await failed.retry()
        assert await output(retry) == "Paid."
        assert (await failed.retry()).id == retry.id != failed.id
        assert await failed.journal() == journal
        with pytest.raises(Conflict):
            await retry.retry()
        await output(await runtime.submit("agent", "Thanks.", conversation="c"))
        assert (await runtime.usage()).calls == 3
    assert till.paid == [1]
    assert model.requests[1].messages == model.requests[2].messages
    assert said(model.requests[3]) == ["Pay.", "Thanks."]
    check_history(model.requests[3].messages)


async def test_a_retry_does_not_repeat_a_cut_off_call_even_if_the_model_insists(database, gate):
    agent = Agent(model=rounds(call("through"), call("through")), tools=[gate.through])
    async with Runtime([agent], database=database) as runtime:
        run = await runtime.submit(agent, "Go.")
        await gate.reached()
        await run.cancel()
        await reaches(run, "cancelled")
        retry = await run.retry()
        await output(retry)
        assert (await outcomes(retry), gate.arrivals) == (["unknown", "denied"], 1)


async def test_a_retry_keeps_idempotency_keys_and_a_fork_gets_new_ones(database, gate):
    keys = []

    @tool(idempotent=True)
    async def reserve(ctx: Context) -> str:
        keys.append(ctx.idempotency_key)
        return await gate.through()

    async with Runtime([Agent(model=rounds(call(reserve)), tools=[reserve])], database=database) as runtime:
        run = await runtime.submit("agent", "Go.")
        for tries in 1, 2:
            await gate.reached(tries)
            await run.cancel()
            await reaches(run, "cancelled")
            run = await run.retry()
        gate.open()
        await output(run)
        await output(await run.fork(1))
    assert keys[0] == keys[1] == keys[2] != keys[3]


async def test_a_retry_asks_again_for_an_approval_that_was_open(database, till):
    agent = Agent(model=rounds(call("pay", order=1)), tools=[till.pay], approval=True)
    async with Runtime([agent], database=database) as runtime:
        run = await runtime.submit(agent, "Go.")
        await asked(run)
        await run.cancel()
        retry = await run.retry()
        await retry.approve((await asked(retry)).id)
        assert await output(retry) == "paid 1"


async def test_a_retry_redoes_only_the_step_or_child_that_failed(database, till):
    broken = [True]

    def flaky():
        if broken:
            raise ConnectionError("down")
        return "up"

    @workflow
    async def child(ctx: Context) -> str:
        await ctx.step("pay", till.pay, ctx, 2)
        return await ctx.step("flaky", flaky)

    @workflow
    async def parent(ctx: Context) -> list:
        await ctx.step("pay", till.pay, ctx, 1)
        return await ctx.gather(ctx.call(child), ctx.step("flaky", flaky))

    async with Runtime([parent], database=database) as runtime:
        run = await runtime.submit(parent)
        with pytest.raises(RunFailed):
            await output(run)
        with pytest.raises(Conflict, match="root"):
            await (await children(runtime, run))[0].retry()
        broken.clear()
        assert await output(await run.retry()) == ["up", "up"]
    assert till.paid == [1, 2]


@pytest.mark.parametrize("parent_is", ["waiting", "running"])
async def test_a_retry_of_a_cancelled_family_takes_its_children_along(database, gate, till, parent_is):
    @workflow
    async def child(ctx: Context) -> str:
        await ctx.step("pay", till.pay, ctx, 1)
        return await ctx.ask("Go on?")

    @workflow
    async def parent(ctx: Context) -> list:
        return await ctx.gather(ctx.call(child), ctx.step("gate", gate.through))

    if parent_is == "waiting":
        gate.open()
    async with Runtime([parent], database=database) as runtime:
        run = await runtime.submit(parent)
        await until(run.pending)
        await reaches((await children(runtime, run))[0], "waiting")
        await reaches(run, parent_is)
        await run.cancel()
        await reaches(run, "cancelled")
        gate.open()
        retry = await run.retry()
        await reaches(retry, "waiting")
        await retry.answer((await asked(retry)).id, "yes")
        assert await output(retry) == ["yes", "through"]
    assert till.paid == [1]


async def test_a_fork_at_any_event_keeps_whole_rounds_and_does_the_rest_itself(database, till):
    model = rounds([call("pay", order=1), call("pay", order=2)], call("pay", order=3))
    async with Runtime([Agent(model=model, tools=[till.pay])], database=database) as runtime:
        run = await runtime.submit("agent", "Go.")
        journal = (await run.result()).events
        for at in range(1, len(journal) + 1):
            till.paid.clear()
            fork = await run.fork(at)
            assert await output(fork) == "paid 3"
            check_journal(await fork.journal())
            finished = sum(event.type == "tool.completed" for event in journal[:at])
            assert sorted(till.paid) == [[1, 2, 3], [1, 2, 3], [3], []][finished]
        for at in 0, len(journal) + 1:
            with pytest.raises(UsageError):
                await run.fork(at)
        assert await run.journal() == journal


async def test_a_fork_has_the_earlier_turns_and_a_conversation_of_its_own(database):
    agent = Agent(model=ScriptedModel(respond=lambda request: "|".join(said(request))))
    async with Runtime([agent], database=database) as runtime:
        runs = [await runtime.submit(agent, text, conversation="c", user="u") for text in "abc"]
        await output(runs[2])
        fork = await runs[1].fork(message="x")
        assert await output(fork) == "a|b|x"
        assert await output(await fork.fork(message="y")) == "a|b|x|y"
        assert await output(await runtime.submit(agent, "z", conversation=fork.conversation, user="u")) == "a|b|x|z"
        assert await output(await runtime.submit(agent, "d", conversation="c", user="u")) == "a|b|c|d"


async def test_a_fork_needs_consent_to_repeat_a_cut_off_call(database, gate):
    async with Runtime([Agent(model=rounds(call("through")), tools=[gate.through])], database=database) as runtime:
        run = await runtime.submit("agent", "Go.")
        await gate.reached()
        await run.cancel()
        await reaches(run, "cancelled")
        fork = await run.fork(1)
        await fork.deny((await asked(fork)).id)
        assert (await output(fork), gate.arrivals) == ("denied", 1)


async def test_a_fork_does_not_inherit_an_approval_for_a_round_that_it_redoes(database, till):
    agent = Agent(model=rounds(call("pay", order=1)), tools=[till.pay], approval=True)
    async with Runtime([agent], database=database) as runtime:
        run = await runtime.submit(agent, "Go.")
        await run.approve((await asked(run)).id)
        (decided,) = [event for event in (await run.result()).events if event.type == "approval.decided"]
        await asked(await run.fork(decided.seq))
    assert till.paid == [1]


@pytest.mark.parametrize("whose", ["its own", "a child's"])
async def test_a_retry_is_not_tripped_by_a_step_that_was_given_a_run_id(database, whose):
    broken, saved = [True], []

    @workflow
    async def background(ctx: Context) -> None:
        await ctx.receive()

    @workflow
    async def job(ctx: Context) -> str:
        child = await ctx.spawn(background)
        await ctx.step("save", saved.append, ctx.run_id if whose == "its own" else child.id)
        return await ctx.step("flaky", lambda: 1 / 0 if broken else "up")

    async with Runtime([job], database=database) as runtime:
        run = await runtime.submit(job)
        await reaches(run, "failed")
        await reaches((await children(runtime, run))[0], "cancelled")
        broken.clear()
        assert await output(await run.retry()) == "up"
    assert len(saved) == 1


async def test_a_run_and_its_fork_can_both_be_retried_after_one_childs_failure(database):
    broken = [True]

    @workflow
    async def child(ctx: Context) -> str:
        return await ctx.step("flaky", lambda: 1 / 0 if broken else "up")

    @workflow
    async def parent(ctx: Context) -> str:
        return await ctx.call(child)

    async with Runtime([parent], database=database) as runtime:
        await reaches(run := await runtime.submit(parent), "failed")
        await reaches(fork := await run.fork(), "failed")
        broken.clear()
        assert [await output(await failed.retry()) for failed in (run, fork)] == ["up", "up"]


async def test_a_steer_that_a_failing_run_never_read_is_answered_by_its_retry(database, gate):
    async def fail(request):
        await gate.through()
        return ModelError("Bad key.", code="auth")

    model = ScriptedModel(fail, respond=lambda request: "|".join(said(request)))
    async with Runtime([Agent(model=model)], database=database) as runtime:
        run = await runtime.submit("agent", "one")
        await gate.reached()
        await run.send("two")
        gate.open()
        await reaches(run, "failed")
        assert await output(await run.retry()) == "one|two"
