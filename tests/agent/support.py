"""Ways to read a run, shared by the tests of agents and hooks."""

import asyncio
from contextlib import aclosing

from perdure.testing import call


def of_type(events, type):
    return [event.data for event in events if event.type == type]


def outcomes(events):
    return [data["outcome"] for data in of_type(events, "tool.completed")]


def results(request):
    """The tool results that a model was sent."""
    return [result for message in request.messages for result in message.results]


def said(request):
    return [message.text for message in request.messages]


async def until(run, type, count=1):
    """Wait for the `count`th event of a type, and return it."""
    async with asyncio.timeout(30), aclosing(run.events()) as events:
        async for event in events:
            if event.type == type and not (count := count - 1):
                return event
    raise AssertionError(f"the run ended without {type}")


def calls_then(answer, *calls):
    """A `respond=` that makes the calls in reply to a user, and gives the answer in reply to their results."""
    return lambda request: answer if request.messages[-1].role == "tool" else list(calls)


def rounds_of(tool, count):
    """A script with `count` rounds of one numbered call each."""
    return [call(tool, n=n) for n in range(count)]


def assert_valid(messages):
    """What every provider demands of a history."""
    assert messages[0].role == "user"
    for before, message in zip([None, *messages], [*messages, None], strict=True):
        asked = [item.call_id for item in before.calls] if before else []
        assert asked == ([result.call_id for result in message.results] if message else [])
