import asyncio
import random
from collections import Counter

import pytest

from perdure import Agent, Context, RunFailed, Runtime, UsageError, workflow
from perdure.hooks import RedactPII
from perdure.teams import Pool
from perdure.testing import call
from tests.teams.support import echo, script
from tests.world import children, output, until


def sleeper(name, seconds):
    @workflow(name=name)
    async def sleep(ctx: Context, task: str) -> str:
        await ctx.sleep(seconds)
        return name

    return sleep


async def routed(runtime, task="x"):
    return (await output(await runtime.submit("pool", task))).partition(":")[0]


async def test_round_robin_goes_on_across_runtimes_and_skips_a_paused_member(shared_database):
    order = []
    for paused in False, False, True:
        async with Runtime([Pool("pool", map(echo, "abc"))], database=shared_database) as runtime:
            await runtime.set_state("b", "paused" if paused else "active")
            order += [await routed(runtime), await routed(runtime)]
    assert order == [*"abca", *"ac"]


@pytest.mark.parametrize("seed", range(3))
async def test_weights_hold_exactly_over_each_cycle(seed):
    weights = dict(zip("abc", random.Random(seed).choices(range(1, 6), k=3), strict=True))
    async with Runtime(
        [Pool("pool", map(echo, "abc"), route="weighted", weights=weights)], database="memory:"
    ) as runtime:
        assert Counter([await routed(runtime) for _ in range(sum(weights.values()))]) == weights


async def test_least_busy_evens_out_a_burst(database):
    pool = Pool("pool", [sleeper(name, 3_600) for name in "abc"], route="least_busy")
    async with Runtime([pool], database=database) as runtime:
        await asyncio.gather(*(runtime.submit(name, "x") for name in "aaaaaabbb"))
        await asyncio.gather(*(runtime.submit("pool", "x") for _ in range(21)))
        await runtime.drain()
        loads = [figures.active for figures in (await runtime.storage().statistics("abc")).values()]
    assert sum(loads) == 30 and max(loads) - min(loads) <= (0 if database == "memory:" else 4)


async def test_a_task_that_another_worker_has_routed_and_not_yet_started_counts(shared_database, gate, monkeypatch):
    def runtime_(queue):
        pool = Pool("pool", [sleeper(name, 3_600) for name in "ab"], route="least_busy")
        return Runtime([pool], database=shared_database, queues=[queue])

    async def slowly(ctx, *args, **options):
        await ctx.step("gate", gate.through)
        return await call_now(ctx, *args, **options)

    call_now = Context.call
    monkeypatch.setattr(Context, "call", slowly)
    async with runtime_("one") as first, runtime_("two") as second:
        await asyncio.gather(*(first.submit("a", "x", queue="nobody") for _ in range(2)))
        runs = []
        for runtime, queue in [(first, "one"), (second, "two")] * 3:
            runs.append(await runtime.submit("pool", "x", queue=queue))
            await gate.reached(len(runs))
        gate.open()
        started = [(await until(lambda run=run: children(first, run)))[0].program for run in runs]
    assert Counter(started) == {"a": 2, "b": 4}


async def test_fastest_measures_each_member_and_then_prefers_the_quickest(clock):
    pool = Pool("pool", [sleeper("slow", 50), sleeper("quick", 5), sleeper("middling", 20)], route="fastest")
    chosen = []
    async with Runtime([pool], database="memory:") as runtime:
        for _ in range(20):
            run = await runtime.submit(pool, "x")
            await runtime.drain()
            chosen.append((await children(runtime, run))[0].program)
            clock.advance({"slow": 50, "quick": 5, "middling": 20}[chosen[-1]])
            await output(run)
    assert chosen == ["slow", "quick", "middling", *["quick"] * 16, "slow"]


async def test_by_capability_as_a_tool_and_as_a_program():
    members = [echo("a", capabilities=["sql"]), echo("b", capabilities=["sql", "go"]), echo("c")]
    pool = Pool("pool", members, route="capability", description="Writes code.")
    agent = Agent("lead", model=script(call(pool, task="Write", capability="go")), tools=[pool])
    assert (await agent.run("Go")).output == "b: Write"
    (spec,) = agent.model.requests[0].tools
    assert spec.description == "Writes code." and spec.parameters["properties"]["capability"]["enum"] == ["go", "sql"]
    async with Runtime([pool], database="memory:") as runtime:
        assert {await routed(runtime, {"task": "x", "capability": "sql"}) for _ in range(4)} == {"a", "b"}
        with pytest.raises(UsageError, match="'go' or 'sql'"):
            await runtime.submit(pool, {"task": "x", "capability": "rust"})
        await runtime.set_state("b", "stopped")
        with pytest.raises(RunFailed, match="'b' is stopped"):
            await routed(runtime, {"task": "x", "capability": "go"})


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"route": "random"}, "must be one of"),
        ({"route": "weighted"}, "both or neither"),
        ({"route": "weighted", "weights": {"a": 0.5}}, "whole number"),
        ({"route": "capability"}, "has capabilities"),
    ],
)
def test_mistakes_are_refused_at_definition(options, words):
    with pytest.raises(UsageError, match=words):
        Pool("pool", [echo("a")], **options)


async def test_slips_are_named():
    with pytest.raises(UsageError, match="is a workflow"):
        await Pool("pool", [echo("a")]).run("x")
    with pytest.raises(UsageError, match="first argument is a name"):
        Pool([echo("a")], [])


@pytest.mark.parametrize("route", ["round_robin", "capability"])
@pytest.mark.parametrize(
    ("kinds", "stored"), [((), "[EMAIL] [IP]"), (("email",), "[EMAIL] 192.0.2.1"), (None, "jo@example.com 192.0.2.1")]
)
async def test_a_pool_does_not_store_what_none_of_its_members_is_shown(route, kinds, stored):
    hooks = [RedactPII()], [] if kinds is None else [RedactPII(*kinds)]
    members = [echo(name, hooks=some, capabilities=["x"]) for name, some in zip("ab", hooks, strict=True)]
    task = "jo@example.com 192.0.2.1"
    async with Runtime([Pool("pool", members, route=route)], database="memory:") as runtime:
        run = await runtime.submit("pool", {"task": task, "capability": "x"} if route == "capability" else task)
        assert await output(run) in ("a: [EMAIL] [IP]", f"b: {stored}")
        assert stored in repr((await run.journal())[0].data)


def test_a_pool_has_no_hooks_of_its_own():
    with pytest.raises(UsageError, match="Set that on the members"):
        Pool("pool", [echo("a")], hooks=[RedactPII()])
