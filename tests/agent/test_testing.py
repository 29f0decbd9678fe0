from datetime import UTC, datetime

import pytest

from perdure import Agent, Context, ModelError, RunFailed, Runtime, workflow
from perdure.models import Price
from perdure.testing import Clock, ScriptedModel, forbid_real_models
from tests.agent.support import until
from tests.provider import Provider


async def test_a_script_takes_errors_functions_and_values():
    model = ScriptedModel(ModelError("Down.", code="bad_reply"), lambda request: {"said": request.messages[0].text})
    agent = Agent(model=model)
    assert (await agent.run("Hi")).output == '{"said":"Hi"}'
    with pytest.raises(RunFailed, match="The script has 2 replies"):
        await agent.run("Hi")


async def test_a_scripted_model_has_the_price_that_it_is_given():
    usage = (await Agent(model=ScriptedModel("Hello", price=Price(1e6, 2e6))).run("Hi")).usage
    assert usage.cost == usage.input_tokens + 2 * usage.output_tokens > 0


async def test_the_clock_moves_timers():
    @workflow
    async def later(ctx: Context) -> datetime:
        await ctx.sleep(86_400)
        return await ctx.now()

    with Clock(datetime(2030, 1, 1, tzinfo=UTC)) as clock:
        async with Runtime([later], database="memory:") as runtime:
            run = await runtime.submit(later)
            await until(run, "run.waiting")
            clock.advance(days=1)
            assert (await run.result()).output == datetime(2030, 1, 2, tzinfo=UTC)


async def test_real_models_can_be_forbidden():
    async with Provider("Hello") as provider:
        agent = Agent(model=provider.model())
        with forbid_real_models(), pytest.raises(RunFailed, match="switched off"):
            await agent.run("Hi")
        assert provider.requests == []
        assert (await agent.run("Hi")).output == "Hello"
