import random

import pytest

from perdure import Agent, Message, ModelError, Reply, RunFailed, Runtime, Text, Tool, UsageError
from perdure.hooks import Summarize, Window
from perdure.models import estimate_tokens
from perdure.testing import ScriptedModel, call
from tests.agent.support import assert_valid, of_type, outcomes, results, rounds_of, said, until
from tests.provider import Provider, fails


async def look(n: int):
    return f"{n}:" + "x" * 200


def is_summary(request):
    return request.instructions.startswith("Summarise")


def scripted(*replies, summary="It went well.", **options):
    """A model that keeps to its script, whatever summaries it is asked for in between."""
    script = iter(replies)
    return ScriptedModel(respond=lambda request: summary if is_summary(request) else next(script), **options)


def answers(model):
    return [request for request in model.requests if not is_summary(request)]


def chat(turns, size=200):
    return [{"role": role, "content": f"{n} " + "y" * size} for n in range(turns) for role in ("user", "assistant")]


async def test_a_window_keeps_whole_turns_and_the_stored_history():
    model = ScriptedModel("Hi")
    result = await Agent(model=model, hooks=[Window(messages=4)]).run("Now", history=chat(5, 0))
    assert (said(model.requests[0]), len(result.messages)) == (["4 ", "4 ", "Now"], 12)


async def test_a_window_by_tokens():
    model = ScriptedModel("Hi")
    await Agent(model=model, hooks=[Window(tokens=300)]).run("Now", history=chat(9))
    assert 200 < estimate_tokens(model.requests[0].messages) <= 300


async def test_no_size_splits_a_round_or_loses_the_task():
    for seed in range(25):
        rng = random.Random(seed)
        size = rng.randrange(1, 7)
        hook = rng.choice(
            [
                Window(messages=size),
                Window(tokens=size * 70),
                Summarize(trigger_messages=size + 2, keep_messages=size),
                Summarize(trigger_tokens=size * 300),
            ]
        )
        script = [rounds_of(look, rng.choice([1, 2, 10])) for _ in range(8)]
        model = scripted(*script, "Done.")
        await Agent(model=model, tools=[look], hooks=[hook]).run("The task")
        for request in answers(model):
            assert_valid(request.messages)
            assert "The task" in said(request)
        assert len(model.requests[-1].messages) < 17, hook


async def test_one_long_turn_is_compacted_by_default_before_it_overflows():
    model = scripted(*rounds_of(look, 80), "Done.", context_window=1000)
    result = await Agent(model=model, tools=[look], max_rounds=80).run("The task")
    assert (outcomes(result.events), of_type(result.events, "model.failed")) == (["ok"] * 80, [])
    assert 5 < len(of_type(result.events, "context.compacted")) < 15
    assert all(results(request)[-1].text.startswith(f"{n}:") for n, request in enumerate(answers(model)[1:]))
    billed = sum(data["usage"]["calls"] for data in of_type(result.events, "model.completed"))
    assert result.usage.calls == billed == len(model.requests)


async def test_a_conversation_goes_on_from_its_summary_and_keeps_every_message(database):
    turns = [f"{n} " + "y" * 200 for n in range(12)]
    writer, model = ScriptedModel(respond=lambda request: "Brief."), ScriptedModel(respond=lambda request: "Noted.")
    agent = Agent(model=model, hooks=[Summarize(model=writer, trigger_messages=8, keep_messages=3)])
    async with Runtime([agent], database=database) as runtime:
        for text in turns:
            await (await runtime.submit(agent, text, conversation="c")).result()
        assert [message.text for message in await runtime.history("c")] == [t for x in turns for t in (x, "Noted.")]
    assert [len(request.messages) for request in model.requests] == [1, 3, 5, 7, 4, 6, 8, 4, 6, 8, 4, 6]
    assert said(model.requests[-1])[:2] == ["Summary of the conversation so far:\nBrief.", turns[9]]
    assert "Brief." in writer.requests[1].messages[0].text


async def test_a_resumed_run_does_not_summarise_again(database):
    model = scripted(call(look, n=1), "Done.", context_window=1000)
    async with Runtime([Agent(model=model, tools=[Tool(look, approval=True)])], database=database) as runtime:
        run = await runtime.submit("agent", "Now", history=chat(8))
        await until(run, "run.waiting")
        await run.approve((await run.pending())[0].id)
        assert len(of_type((await run.result()).events, "context.compacted")) == 1
    first, second = answers(model)
    assert second.messages[:-2] == first.messages


async def test_an_unknown_window_is_learnt_from_refusals_and_the_summary_fits_too():
    def strict(body):
        if len(str(body["messages"])) > 4000:
            return fails(400, code="context_length_exceeded")
        read.append(body["messages"][-1]["content"])
        return "Brief." if "Summarise" in body["messages"][0]["content"] else "Hello."

    read = []
    async with Provider(default=strict) as provider:
        result = await Agent(model=provider.model()).run("Now", history=chat(60))
    assert (result.output, read[-1]) == ("Hello.", "Now")
    assert "user: 0 y" in read[0]
    assert len(result.messages) < 20


async def test_a_round_too_large_for_the_window_is_summarised_whole():
    model = scripted(rounds_of(look, 30), "Done.", context_window=1000)
    assert (await Agent(model=model, tools=[look]).run("The task")).output == "Done."
    assert said(model.requests[-1])[1:] == ["The task"]


@pytest.mark.parametrize(
    "summary",
    [ModelError("Down."), " ", "z" * 9000, Reply(Message("assistant", (Text("It went"),)), stop="length")],
    ids=["error", "empty", "longer", "cut off"],
)
async def test_a_failed_summary_keeps_the_history(summary):
    model = scripted("Hi", summary=summary)
    result = await Agent(model=model, hooks=[Summarize(trigger_messages=4)]).run("Now", history=chat(5))
    assert (len(model.requests[-1].messages), of_type(result.events, "context.compacted")) == (11, [])


async def test_a_message_that_can_never_fit_fails_and_does_not_poison_the_conversation():
    model = scripted("Hi", context_window=1000)
    async with Runtime([Agent(model=model)], database="memory:") as runtime:
        with pytest.raises(RunFailed) as failure:
            await (await runtime.submit("agent", "y" * 8000, conversation="c")).result()
        assert (failure.value.code, model.requests) == ("context_too_long", [])
        assert (await (await runtime.submit("agent", "Sorry", conversation="c")).result()).output == "Hi"


async def test_nothing_is_summarised_when_switched_off_or_when_a_window_suffices():
    model = ScriptedModel("Hi", context_window=500)
    with pytest.raises(RunFailed, match="500 tokens"):
        await Agent(model=model, compact=False).run("Now", history=chat(20))
    assert (await Agent(model=model, hooks=[Window(messages=3)]).run("Now", history=chat(20))).output == "Hi"


@pytest.mark.parametrize("make", [Window, lambda: Window(tokens=0), lambda: Summarize(trigger_tokens=5, keep_tokens=5)])
def test_senseless_sizes_are_refused(make):
    with pytest.raises(UsageError):
        make()


async def test_a_useless_summary_is_not_paid_for_in_every_round():
    model = scripted(*rounds_of(look, 8), "Done.", summary=" ")
    await Agent(model=model, tools=[look], hooks=[Summarize(trigger_messages=4)]).run("Now", history=chat(10))
    assert sum(map(is_summary, model.requests)) == 1
