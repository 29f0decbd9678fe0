"""Mistakes that newcomers make. Each must be refused with its remedy, and none may quietly do something else."""

from dataclasses import dataclass

import pytest

from perdure import Agent, Context, Limits, ModelError, RunFailed, Runtime, UsageError, workflow
from perdure.hooks import Guardrail, Policy, RedactPII, allow, ask
from perdure.models import Fallback
from perdure.testing import ScriptedModel, call


class Misspelt:
    def before_run(self, ctx, input):
        pass

    async def around_tools(self, ctx, request, proceed):
        pass


@pytest.mark.parametrize(
    ("slip", "remedy"),
    [
        (lambda: Agent("anthropic:claude-haiku-4-5"), "model='anthropic"),
        (lambda: Agent(hooks=RedactPII()), "must be a list"),
        (lambda: Agent(hooks=[Misspelt()]), "around_tools"),
        (lambda: RedactPII(["email"]), "is not one of"),
        (lambda: Fallback(["openai:a", "openai:b"]), r"Fallback\(first, second\)"),
        (lambda: Agent(model=ScriptedModel()).run_sync([{"role": "user", "content": "Hi"}]), "history="),
    ],
)
def test_it_is_refused_with_its_remedy(slip, remedy):
    with pytest.raises(UsageError, match=remedy):
        slip()


@pytest.mark.parametrize("verdict", [True, False])
async def test_a_check_that_answers_with_a_bool_lets_nothing_through(verdict):
    with pytest.raises(RunFailed, match="Return None to pass"):
        await Agent(model=ScriptedModel("Hi"), hooks=[Guardrail(lambda ctx, text: verdict)]).run("Hi")


async def test_a_rule_with_a_misspelt_argument_lets_nothing_through():
    refunded = []

    def refund(amount: int):
        refunded.append(amount)

    policy = Policy(ask("refund", when={"amout": 5}), allow("refund"))
    with pytest.raises(RunFailed, match="amout"):
        await Agent(model=ScriptedModel(call(refund, amount=5)), tools=[refund], hooks=[policy]).run("Go")
    assert not refunded


async def test_a_fallback_says_that_it_fell_back(caplog):
    model = Fallback(ScriptedModel(ModelError("The key is revoked.", code="auth"), name="first"), ScriptedModel("Hi"))
    assert (await Agent(model=model).run("Hi")).output == "Hi"
    assert "revoked" in caplog.text


@dataclass
class City:
    name: str


async def test_plain_words_are_an_answer_where_the_type_allows_a_string():
    assert (await Agent(model=ScriptedModel("Which one?"), output=City | str).run("Go")).output == "Which one?"


async def test_a_context_may_name_the_type_of_its_deps():
    def plain(ctx: Context[int]):
        return ctx.deps

    def postponed(context: "Context[int]"):
        return context.deps

    agent = Agent(model=ScriptedModel([call(plain), call(postponed)], "Done"), tools=[plain, postponed])
    assert [result.text for result in (await agent.run("Go", deps=7)).messages[2].results] == ["7", "7"]


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
async def test_a_step_that_was_not_awaited_fails_the_run():
    @workflow
    async def forgetful(ctx):
        ctx.step("pay", print)

    async with Runtime([forgetful], database="memory:") as runtime:
        with pytest.raises(RunFailed, match=r"ctx.step\('pay'\) never happened"):
            await (await runtime.submit(forgetful)).result()


async def test_erasing_a_conversation_without_its_owner_does_not_look_like_success():
    async with Runtime([Agent("a", model=ScriptedModel("Hi"))], database="memory:") as runtime:
        await (await runtime.submit("a", "Hi", user="u1", conversation="c1")).result()
        with pytest.raises(UsageError, match="u1"):
            await runtime.erase(conversation="c1")


@pytest.mark.parametrize("given", [{"runs_per_user": "3"}, {"runs_per_program": 3}, {"runs_per_program": {"a": "3"}}])
def test_a_limit_is_a_number(given):
    with pytest.raises(UsageError, match="a number"):
        Limits(**given)
