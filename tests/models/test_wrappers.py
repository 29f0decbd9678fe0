"""Fallbacks, breakers, caps and the text protocol."""

import asyncio

import pytest

from perdure.core.errors import ModelError
from perdure.core.messages import Message
from perdure.core.model import Reply
from perdure.models import Breaker, Fallback, TextTools, Throttle, context_window, priced, resilience
from tests.models.wires import HELLO, TOOL, answer, ask, connect, results, shown
from tests.provider import dies, fails, stream


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    now = [0]
    monkeypatch.setattr(resilience, "monotonic", lambda: now[0])
    monkeypatch.setattr(resilience, "_circuits", {})
    return now


async def test_a_fallback_voids_what_the_first_model_streamed(provider):
    provider.add(dies("Hel"), answer("anthropic"))
    chain, seen = Fallback(provider.model(), connect("anthropic", provider)), []
    reply = await ask(chain, seen=seen)
    assert seen == [("text.delta", "Hel"), ("text.reset", ""), ("text.delta", "Hi")]
    assert reply.message.model == "anthropic:claude-haiku-4-5"
    assert (priced(chain), context_window(chain)) == (False, 200_000)


async def test_a_spent_chain_is_retried_as_soon_as_any_model_can_be(provider):
    provider.add(fails(401), fails(429, headers={"Retry-After": "9"}), fails(429, headers={"Retry-After": "40"}))
    with pytest.raises(ModelError, match=r"401.*429") as caught:
        await ask(Fallback(*map(provider.model, "abc")))
    assert (caught.value.code, caught.value.retry_after_seconds) == ("rate_limit", 9)


async def test_a_breaker_is_shared_by_a_provider_and_lets_one_trial_through(provider, clock):
    provider.add(fails(503), fails(503), "a", "b")
    first, second = (Breaker(provider.model(name), failures=2) for name in "ab")
    for model in first, second, first:
        with pytest.raises(ModelError) as caught:
            await ask(model)
    assert (len(provider.requests), caught.value.retry_after_seconds) == (2, 30)
    clock[0] += 31
    outcomes = await asyncio.gather(ask(first), ask(second), return_exceptions=True)
    assert list(map(type, outcomes)) == [Reply, ModelError]
    await ask(second)


async def test_a_throttle_caps_parallel_calls_and_rate(clock):
    class Counting:
        name, running, most = "test:counting", 0, 0

        async def respond(self, request):
            self.running += 1
            self.most = max(self.most, self.running)
            await asyncio.sleep(0)
            self.running -= 1
            return Reply(Message("assistant", ()))

    model = Throttle(inner := Counting(), parallel=2, per_minute=6)
    await asyncio.gather(*(ask(model) for _ in range(6)))
    with pytest.raises(ModelError) as caught:
        await ask(model)
    assert (inner.most, caught.value.code, caught.value.retry_after_seconds) == (2, "rate_limit", 60)
    clock[0] += 60
    await ask(model)


async def test_text_tools_act_in_parallel_and_keep_thoughts_out_of_the_answer(provider):
    acting = 'Thought: SECRET\nAction: math_factorial\nAction Input: {"n": 1}\n**Action:** math_factorial\n'
    acting += 'Action Input: ```json\n{"n": 2}\n```\nObservation: 9\nAction: no\nFinal Answer: invented'
    provider.add(stream(*acting), stream(*"Thought: SECRET\n**Final Answer:** It is 2."))
    model, seen = TextTools(provider.model()), []
    made = (await ask(model, tools=[TOOL], seen=seen)).message
    assert [(call.name, call.arguments) for call in made.calls] == [("math_factorial", {"n": n}) for n in (1, 2)]
    reply = await ask(model, HELLO, made, results(made, "2"), tools=[TOOL], seen=seen)
    assert reply.message.text == shown(seen) == "It is 2."
    assert shown(seen, "thinking.delta") == "SECRET" * 2
    assert "tools" not in provider.requests[1]
    assert provider.requests[1]["messages"][-1]["content"].count("Observation (math_factorial): 2") == 2


async def test_text_tools_with_a_model_that_strays(provider):
    provider.add("Just this.", "Action: f\nAction Input: {oops", "Thought: hm")
    model = TextTools(provider.model())
    assert (await ask(model, tools=[TOOL])).message.text == "Just this."
    assert (await ask(model, tools=[TOOL])).message.calls[0].problem
    with pytest.raises(ModelError, match="neither"):
        await ask(model, tools=[TOOL])


async def test_a_thought_that_mentions_the_final_answer_is_still_a_thought(provider):
    provider.add(stream(*"Thought: before the final answer: SECRET\nAction: f\nAction Input: {}"))
    seen = []
    reply = await ask(TextTools(provider.model()), tools=[TOOL], seen=seen)
    assert ([call.name for call in reply.message.calls], shown(seen)) == (["f"], "")
