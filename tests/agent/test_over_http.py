import asyncio
import json
import time
from decimal import Decimal
from typing import Annotated

import pytest
from pydantic import Field

from perdure import Agent, Limits, RunFailed, Runtime, Tool
from perdure.models import TextTools
from perdure.testing import Clock
from tests.agent.support import of_type, outcomes, until
from tests.provider import Provider, calls, chunk, dies, fails, hangs, stream


def shown(events):
    text = ""
    for event in events:
        text = "" if event.type == "text.reset" else text + (event.data["text"] if event.type == "text.delta" else "")
    return text


async def test_failures_back_off_and_void_their_text():
    async with Provider(dies("The total is 4"), fails(503), "It is 42.") as provider:
        events = [event async for event in Agent(model=provider.model()).stream("Total?")]
    first, second = [event.data["retry_at"] - event.timestamp for event in events if event.type == "model.failed"]
    assert 0 < first < second
    assert shown(events) == events[-1].data["output"] == "It is 42."


async def test_retry_after_is_obeyed():
    async with Provider(fails(429, headers={"Retry-After": "0.6"}), "Yes.") as provider:
        began = time.monotonic()
        assert (await Agent(model=provider.model()).run("Hi")).output == "Yes."
        assert time.monotonic() - began >= 0.59


@pytest.mark.parametrize(
    ("response", "code"),
    [
        (fails(401), "auth"),
        (fails(429, code="insufficient_quota"), "quota"),
        (fails(400), "bad_request"),
        (fails(400, code="context_length_exceeded"), "context_too_long"),
    ],
)
async def test_what_cannot_succeed_is_not_retried(response, code):
    async with Provider(default=response) as provider:
        with pytest.raises(RunFailed) as failure:
            await Agent(model=provider.model()).run("Hi")
    assert (failure.value.code, len(provider.requests)) == (code, 1)


async def test_a_long_outage_parks_the_run_and_ends_in_failure(database):
    with Clock() as clock, Provider(default=fails(429, headers={"Retry-After": "40"})) as provider:
        agent = Agent(model=provider.model())
        async with Runtime([agent], database=database, limits=Limits(outage_seconds=60)) as runtime:
            run = await runtime.submit(agent, "Hi")
            for tries in 1, 2:
                waiting = await until(run, "run.waiting", tries)
                assert (waiting.data["for"][0]["type"], len(provider.requests)) == ("model", tries)
                clock.advance(41)
            with pytest.raises(RunFailed) as failure:
                await run.result()
    assert (failure.value.code, len(provider.requests)) == ("rate_limit", 3)


async def test_a_resumed_run_sends_the_same_bytes(shared_database):
    script = [calls(("look", {"z": 1.0, "a": "é\u2028"}), ("look", "[1")), calls(pay={}), "Done."]
    bodies = []
    for approval in False, True:
        async with Provider(*script) as provider:
            tools = [Tool(lambda **given: given, name="look"), Tool(lambda: "ok", name="pay", approval=approval)]
            agent = Agent(model=provider.model(), instructions="Be brief.", tools=tools)
            async with Runtime([agent], database=shared_database) as runtime:
                run = await runtime.submit(agent, "Go")
                await until(run, "run.waiting" if approval else "run.completed")
            async with Runtime([agent], database=shared_database) as runtime:
                run = await runtime.get(run.id)
                for pending in await run.pending():
                    await run.approve(pending.id)
                await run.result()
        bodies.append([json.dumps(body) for body in provider.requests])
    assert len(bodies[0]) == 3
    assert bodies[0] == bodies[1]


async def test_repeated_provider_ids_are_separate_calls():
    def twice(n):
        function = {"name": "pay", "arguments": json.dumps({"n": n})}
        return stream(*[chunk(tool_calls=[{"index": i, "id": "dup", "function": function}]) for i in (0, 1)])

    answers = iter([True, False, True, False])
    async with Provider(twice(1), twice(2), "Done.") as provider:
        agent = Agent(model=provider.model(), tools=[Tool(lambda n: n, name="pay", approval=True)])
        result = await agent.run("Go", ask=lambda pending: next(answers))
    assert sorted(outcomes(result.events)) == ["denied", "denied", "ok", "ok"]
    assert len({data["call_id"] for data in of_type(result.events, "approval.requested")}) == 4


async def test_stop_keeps_what_was_shown_and_the_next_turn_is_accepted(database):
    async with Provider(hangs("Once upon", " a time"), "Fine.") as provider:
        agent = Agent(model=provider.model())
        async with Runtime([agent], database=database) as runtime:
            run, seen = await runtime.submit(agent, "A story", conversation="c"), []
            async for event in run.events():
                seen.append(event)
                if event.type == "text.delta" and shown(seen) == "Once upon a time":
                    await run.cancel()
            assert await asyncio.to_thread(provider.abandoned.wait, 20)
            await (await runtime.submit(agent, "Stop", conversation="c")).result()
    assert [message["content"] for message in provider.requests[1]["messages"]] == [
        "A story",
        "Once upon a time",
        "Stop",
    ]


def test_run_sync_outlives_closed_loops_and_takes_history():
    with Provider("One.", "Two.", "Three.") as provider:
        agent = Agent(model=provider.model())
        first = agent.run_sync("1")
        second = asyncio.run(agent.run("2", history=first.messages))
        third = agent.run_sync("3", history=second.messages)
    assert [message.text for message in third.messages] == ["1", "One.", "2", "Two.", "3", "Three."]


@pytest.mark.parametrize("kind", [Decimal, Decimal | None, Annotated[Decimal, Field(gt=0, decimal_places=18)]])
@pytest.mark.parametrize("as_text", [False, True])
async def test_a_decimal_keeps_its_digits_and_other_tools_get_floats(kind, as_text):
    got = {}

    def send(amount: kind, rate: float):
        got["send"] = amount, rate

    def plot(amount, rate):
        got["plot"] = amount, rate

    text = '{"amount": 1.234567890123456789, "rate": 0.33333333333333333333333}'
    written = f"Action: send\nAction Input: {text}\nAction: plot\nAction Input: {text}"
    async with Provider(written if as_text else calls(send=text, plot=text), "Done.") as provider:
        await Agent(model=TextTools(provider.model()) if as_text else provider.model(), tools=[send, plot]).run("Go")
    assert got == {"send": (Decimal("1.234567890123456789"), 1 / 3), "plot": (1.234567890123456789, 1 / 3)}
