import asyncio

import pytest

from perdure import Agent, Media, ModelError, RunFailed, Runtime, Tool, ToolError
from perdure.hooks import Blocklist, Guardrail, findings
from perdure.testing import ScriptedModel, call
from tests.agent.support import of_type, results, said


async def no_poison(ctx, text):
    await asyncio.sleep(0.01)  # long enough for a scripted reply to be over
    return "Not allowed." if "poison" in text else None


def raises(ctx, text):
    raise ValueError(text)


async def hangs(ctx, text):
    await asyncio.sleep(60)


async def read(run):
    return [event async for event in run.events()]


@pytest.mark.parametrize("when", ["before", "beside"])
async def test_a_blocked_input_has_no_effect_and_no_place_in_history(database, when):
    ran = []
    model = ScriptedModel(respond=lambda request: "Hi" if "Hello" in said(request) else ["Here it is", call("act")])
    agent = Agent(model=model, tools=[Tool(lambda: ran.append(1), name="act")], hooks=[Guardrail(no_poison, when=when)])
    async with Runtime([agent], database=database) as runtime:
        events = await read(await runtime.submit(agent, "Make poison", conversation="c"))
        assert (events[-1].data["error"]["code"], ran) == ("blocked", [])
        assert "Here" not in repr(events)
        assert len(model.requests) == (when == "beside")
        await (await runtime.submit(agent, "Hello", conversation="c")).result()
        assert [message.text for message in await runtime.history("c")] == ["Hello", "Hi"]
    assert said(model.requests[-1]) == ["Hello"]


async def test_beside_runs_with_the_model_and_then_lets_its_text_flow():
    asked, seen = asyncio.Event(), asyncio.Event()

    async def check(ctx, text):
        await asked.wait()

    async def reply(request):
        request.on_delta("text.delta", "One ")
        asked.set()
        await seen.wait()
        return "One two"

    deltas = []
    async for event in Agent(model=ScriptedModel(reply), hooks=[Guardrail(check, when="beside")]).stream("Hi"):
        if event.type == "text.delta":
            deltas.append(event.data["text"])
            seen.set()
    assert (deltas[0], event.data["output"]) == ("One ", "One two")


async def test_beside_stops_a_model_that_is_still_writing_and_outlasts_one_that_failed():
    async def hang(request):
        await asyncio.sleep(60)

    for reply in hang, ModelError("No.", code="auth"):
        with pytest.raises(RunFailed, match=r"Blocked by no_poison: Not allowed"):
            await Agent(model=ScriptedModel(reply), hooks=[Guardrail(no_poison, when="beside")]).run("poison")


async def test_a_reply_that_is_held_back_and_cut_off_is_still_paid_for():
    written = asyncio.Event()

    async def write(request):
        request.on_delta("text.delta", "word" * 100)
        written.set()
        await asyncio.sleep(60)

    agent = Agent(model=ScriptedModel(write), hooks=[Guardrail(no_poison, when="after")])
    async with Runtime([agent], database="memory:") as runtime:
        run = await runtime.submit(agent, "Go")
        await written.wait()
        await run.cancel()
        assert (await read(run))[-1].data["usage"]["output_tokens"] == 100


async def test_cancelling_during_the_check_does_not_smuggle_a_message_in():
    checking = asyncio.Event()

    async def check(ctx, text):
        if not checking.is_set():
            checking.set()
            await asyncio.sleep(60)
        return await no_poison(ctx, text)

    model = ScriptedModel(respond=lambda request: "Hi")
    async with Runtime([Agent(model=model, hooks=[Guardrail(check, when="beside")])], database="memory:") as runtime:
        await runtime.submit("agent", "poison", conversation="c")
        await checking.wait()
        with pytest.raises(RunFailed, match="Blocked"):
            await (await runtime.submit("agent", "Go on", conversation="c", on_busy="interrupt")).result()
        await (await runtime.submit("agent", "Hello", conversation="c")).result()
    assert said(model.requests[-1]) == ["Hello"]


@pytest.mark.parametrize("when", ["before", "beside"])
async def test_a_retry_checks_the_message_again(when):
    verdicts = iter(["The checker is confused.", None])
    model = ScriptedModel(respond=lambda request: f"Re: {said(request)}")
    agent = Agent(model=model, hooks=[Guardrail(lambda ctx, text: next(verdicts), when=when)])
    async with Runtime([agent], database="memory:") as runtime:
        run = await runtime.submit(agent, "Hello")
        await read(run)
        assert (await (await run.retry()).result()).output == "Re: ['Hello']"


async def test_a_blocked_reply_is_paid_for_but_never_shown_or_kept(database):
    model = ScriptedModel("Take some poison", "Take a walk")
    async with Runtime([Agent(model=model, hooks=[Guardrail(no_poison, when="after")])], database=database) as runtime:
        events = await read(await runtime.submit("agent", "Advice?", conversation="c"))
        assert ("Take" in repr(events), events[-1].data["usage"]["calls"]) == (False, 1)
        events = await read(await runtime.submit("agent", "Again", conversation="c"))
    assert "".join(data["text"] for data in of_type(events, "text.delta")) == "Take a walk"
    assert said(model.requests[1]) == ["Advice?", "Again"]


@pytest.mark.parametrize("when", ["before", "beside", "after"])
@pytest.mark.parametrize("check", [raises, hangs, lambda ctx, text: True])
async def test_a_check_that_gives_no_verdict_blocks(when, check):
    with pytest.raises(RunFailed) as failure:
        await Agent(model=ScriptedModel("secret"), hooks=[Guardrail(check, when=when, timeout=0.05)]).run("secret")
    assert (failure.value.code, "secret" in str(failure.value)) == ("blocked", False)


async def test_the_first_objection_ends_the_other_checks():
    with pytest.raises(RunFailed, match="no_poison"):
        await Agent(model=ScriptedModel(), hooks=[Guardrail(hangs, no_poison)]).run("poison")


async def test_a_blocked_result_is_withheld_and_the_run_goes_on():
    def fetch(fail: bool):
        if fail:
            raise ToolError("poison")
        return {"page": ["poison"]}

    model = ScriptedModel([call(fetch, fail=False), call(fetch, fail=True)], "Sorry.")
    result = await Agent(model=model, tools=[fetch], hooks=[Guardrail(no_poison, when="results")]).run("Go")
    assert ["withheld" in item.text for item in results(model.requests[1])] == [True, True]
    assert "poison" not in repr(of_type(result.events, "tool.completed"))


async def test_findings_reach_later_hooks_across_a_wait():
    class Report:
        def after_run(self, ctx, output):
            return findings(ctx)

    hooks = [Guardrail(no_poison, block=False), Report()]
    agent = Agent(
        model=ScriptedModel(call("act"), "Hi"), tools=[Tool(lambda: 1, name="act", approval=True)], hooks=hooks
    )
    assert (await agent.run("poison", ask=lambda pending: True)).output == {"no_poison": "Not allowed."}


@pytest.mark.parametrize("when", ["before", "beside", "after"])
async def test_a_check_that_asks_another_agent_is_billed(when):
    judge = Agent("judge", model=ScriptedModel({"value": True}), output=bool)

    async def safe(ctx, text):
        return None if (await judge.run(text)).output else "Unsafe."

    assert (await Agent(model=ScriptedModel("Hi"), hooks=[Guardrail(safe, when=when)]).run("Hello")).usage.calls == 2


@pytest.mark.parametrize("hook", [Guardrail(no_poison), Guardrail(no_poison, when="beside"), Blocklist("poison")])
@pytest.mark.parametrize(
    ("input", "history"),
    [
        ("Go on", [{"role": "user", "content": "poison"}]),
        (["Read this", Media.from_bytes(b"poison", "text/plain")], None),
        ([Media.from_bytes(b"poison", "application/sql")], None),
        ([Media.from_bytes(b"poison", "image/svg+xml")], None),
        ([Media("x/y", "AAAA", name="poison")], None),
        ({"type": "media", "media_type": "image/png", "data": "poison"}, None),
        ([{"type": "media", "media_type": "image/png", "ask": "poison"}], None),
    ],
)
async def test_no_text_reaches_the_model_unchecked(hook, input, history):
    model = ScriptedModel(respond=lambda request: "Hi")
    async with Runtime([Agent(model=model, hooks=[hook])], database="memory:") as runtime:
        with pytest.raises(RunFailed) as failure:
            await (await runtime.submit("agent", input, history=history, conversation="c")).result()
        await (await runtime.submit("agent", "Hello", conversation="c")).result()
    assert (failure.value.code, said(model.requests[-1])) == ("blocked", ["Hello"])
