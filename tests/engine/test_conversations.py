"""One active run for each conversation, and nothing shared between owners."""

import asyncio

import pytest

from perdure import Agent, Conflict, Context, RunCancelled, Runtime, UsageError, tool, workflow
from perdure.testing import ScriptedModel, call
from tests.world import asked, check_history, check_journal, outcomes, output, reaches, rounds, said, until


def parrot(gate):
    """Answers with all that the user has said. A message that starts with "slow" first goes through the gate."""

    async def respond(request):
        check_history(request.messages)
        last = request.messages[-1]
        return call("through") if last.text.startswith("slow") else "|".join(said(request))

    return Agent(model=ScriptedModel(respond=respond), tools=[gate.through])


@pytest.fixture
async def runtime(database, gate):
    async with Runtime([parrot(gate)], database=database) as runtime:
        yield runtime
        gate.open()


@pytest.fixture
async def busy(runtime, gate):
    run = await runtime.submit("agent", "slow", conversation="c")
    await gate.reached()
    return run


async def test_a_second_message_waits_its_turn_and_reads_the_first(runtime, busy, gate):
    second = await runtime.submit("agent", "two", conversation="c")
    third = await runtime.submit("agent", "three", conversation="c", priority="critical")
    assert await output(await runtime.submit("agent", "other", conversation="d")) == "other"
    assert [await second.status(), await third.status()] == ["queued", "queued"]
    gate.open()
    assert [await output(run) for run in (busy, second, third)] == ["slow", "slow|two", "slow|two|three"]


async def test_waiting_for_a_turn_behind_one_that_waits_for_a_person_says_so(database, caplog):
    @workflow
    async def polite(ctx: Context, input: str) -> str:
        return await ctx.ask("May I?") if input == "ask" else input

    async with Runtime([polite], database=database) as runtime:
        first = await runtime.submit(polite, "ask", conversation="c")
        await reaches(first, "waiting")
        second = asyncio.create_task((await runtime.submit(polite, "two", conversation="c")).result())
        await until(lambda: f"behind run {first.id}" in caplog.text)
        await first.cancel()
        assert (await second).output == "two"


async def test_a_rejected_message_leaves_no_trace(runtime, busy, gate):
    again = {"conversation": "c", "on_busy": "reject", "idempotency_key": "k"}
    with pytest.raises(Conflict) as refused:
        await runtime.submit("agent", "two", **again)
    assert refused.value.code == "busy"
    gate.open()
    await output(busy)
    assert await output(await runtime.submit("agent", "two", **again)) == "slow|two"


async def test_an_interrupt_cancels_every_earlier_turn_and_leaves_a_valid_history(runtime, busy):
    queued = await runtime.submit("agent", "two", conversation="c")
    assert await output(await runtime.submit("agent", "three", conversation="c", on_busy="interrupt")) == (
        "slow|two|three"
    )
    assert [await busy.status(), await queued.status()] == ["cancelled", "cancelled"]
    assert await outcomes(busy) == ["unknown"]


async def test_a_steer_joins_the_running_turn_once(runtime, busy, gate):
    for _ in range(2):
        steered = await runtime.submit("agent", "two", conversation="c", on_busy="steer", idempotency_key="k")
        assert steered.id == busy.id
    gate.open()
    assert await output(busy) == "slow|two"
    assert await output(await runtime.submit("agent", "three", conversation="c", on_busy="steer")) == "slow|two|three"


async def test_a_steer_during_the_last_model_call_is_answered(database, gate):
    async def respond(request):
        await gate.through()
        return "|".join(said(request))

    async with Runtime([Agent(model=ScriptedModel(respond=respond))], database=database) as runtime:
        run = await runtime.submit("agent", "one", conversation="c")
        await gate.reached()
        await runtime.submit("agent", "two", conversation="c", on_busy="steer")
        gate.open()
        assert await output(run) == "one|two"
        assert [message.text for message in await runtime.history("c")] == ["one", "one", "two", "one|two"]


async def test_no_steer_is_lost_however_it_races_with_the_end_of_a_turn(runtime):
    words = [str(number) for number in range(60)]
    for number, word in enumerate(words):
        run = await runtime.submit("agent", word, conversation="c", on_busy="steer")
        for _ in range(number):
            await asyncio.sleep(0)
    assert await output(run) == "|".join(words)


async def test_cancelling_a_queued_turn_does_not_let_the_next_one_overtake(runtime, busy, gate):
    second, third = [await runtime.submit("agent", text, conversation="c") for text in ("two", "three")]
    await second.cancel()
    await third.pause()
    await third.resume()
    await output(await runtime.submit("agent", "other"))
    assert [await second.status(), await third.status()] == ["cancelled", "queued"]
    gate.open()
    assert (await output(third)).endswith("three")


async def test_a_call_that_never_started_is_cancelled_rather_than_unknown(database, gate):
    @tool(approval=True)
    async def refund() -> str:
        raise AssertionError("nobody approved it")

    model = ScriptedModel([call(refund), call("through")], "Fine.")
    async with Runtime([Agent(model=model, tools=[refund, gate.through])], database=database) as runtime:
        run = await runtime.submit("agent", "one", conversation="c")
        await gate.reached()
        await run.cancel()
        with pytest.raises(RunCancelled):
            await output(run)
        check_journal(await run.journal())
        assert await run.pending() == []
        await output(await runtime.submit("agent", "two", conversation="c"))
    check_history(messages := model.requests[-1].messages)
    assert [result.outcome for result in messages[2].results] == ["cancelled", "unknown"]


async def test_repeating_a_cut_off_call_in_a_later_turn_needs_consent(runtime, busy, gate):
    await busy.cancel()
    await reaches(busy, "cancelled")
    gate.open()
    again = await runtime.submit("agent", "slow again", conversation="c")
    pending = await asked(again)
    assert (pending.needs, gate.arrivals) == ("user", 1)
    await again.approve(pending.id)
    await output(again)
    assert gate.arrivals == 2


async def test_conversations_and_keys_belong_to_their_tenant_and_user(runtime, busy):
    owners = [{"user": "a"}, {"user": "b"}, {"user": "a", "tenant": "t"}, {"tenant": "a"}]
    for number, owner in enumerate(owners):
        options = {"conversation": "c", "on_busy": "reject", "idempotency_key": "k", **owner}
        assert await output(await runtime.submit("agent", str(number), **options)) == str(number)
    for number, owner in enumerate(owners):
        assert [message.text for message in await runtime.history("c", **owner)] == [str(number)] * 2


async def test_users_who_share_an_agent_share_no_state(database, gate):
    async def note(ctx: Context) -> str:
        ctx.state.setdefault("users", []).append(ctx.user)
        await gate.through()
        return f"{ctx.state['users']} {ctx.metadata['n']} {ctx.deps}"

    agent = Agent(model=rounds(call(note)), tools=[note])
    async with Runtime([agent], database=database, deps=lambda ctx: f"key-{ctx.user}") as runtime:
        runs = [await runtime.submit(agent, "Go.", user=f"u{n}", metadata={"n": n}) for n in range(10)]
        await gate.reached(10)
        gate.open()
        assert [await output(run) for run in runs] == [f"['u{n}'] {n} key-u{n}" for n in range(10)]


async def test_one_key_gives_one_run_even_from_two_runtimes_at_once(shared_database, gate):
    agent = parrot(gate)
    async with Runtime([agent], database=shared_database) as one, Runtime([agent], database=shared_database) as two:
        runs = await asyncio.gather(*(r.submit(agent, "hi", idempotency_key="k") for r in [one, two] * 10))
        assert len({run.id for run in runs}) == 1
        assert await output(runs[0]) == "hi"
        assert (await two.submit(agent, "hi", idempotency_key="k")).id == runs[0].id
        with pytest.raises(Conflict, match="different request"):
            await one.submit(agent, "bye", idempotency_key="k")
    assert len(agent.model.requests) == 1


async def test_turns_from_two_runtimes_at_once_never_overlap(shared_database, gate):
    agent = parrot(gate)
    async with Runtime([agent], database=shared_database) as one, Runtime([agent], database=shared_database) as two:
        runs = await asyncio.gather(*(r.submit(agent, "hi", conversation="c") for r in [one, two] * 10))
        assert sorted([(await output(run)).count("hi") for run in runs]) == list(range(1, 21))


@pytest.mark.parametrize("options", [{"on_busy": "wait"}, {"priority": "urgent"}, {"metadata": "x"}, {"user": ""}])
async def test_a_bad_option_is_refused_before_anything_is_stored(runtime, options):
    with pytest.raises(UsageError):
        await runtime.submit("agent", "hi", **options)
    assert await runtime.runs() == []
