"""Programs that do what real ones do at the edges: hold references, race, fail oddly and are retried."""

import asyncio
import uuid

import anyio
import pytest
from pydantic import BaseModel, Field, SecretStr

from perdure import Agent, Limits, Retry, RunFailed, Runtime, UsageError, workflow
from perdure.hooks import RedactPII
from perdure.store import rows
from perdure.testing import ScriptedModel


async def result_of(program, database, input=None, **options):
    async with Runtime([program], database=database) as runtime:
        return await (await runtime.submit(program, input, **options)).result(timeout=30)


def failing(times):
    tries = []

    def work():
        tries.append(1)
        if len(tries) <= times:
            raise ConnectionError

    return work, tries


@workflow
async def leaf(ctx, number=0):
    return number


async def test_a_policy_retries_a_run_that_had_a_child(database):
    work, tries = failing(1)

    @workflow
    async def parent(ctx):
        await ctx.call(leaf)
        await ctx.step("work", work)

    await result_of(parent, database, retry=Retry(seconds=0))
    assert len(tries) == 2


async def test_a_policy_does_not_take_a_once_step_again(database):
    work, tries = failing(1)

    @workflow
    async def child(ctx):
        await ctx.step("pay", work, once=True)

    @workflow
    async def parent(ctx):
        await ctx.call(child)

    with pytest.raises(RunFailed):
        await result_of(parent, database, retry=Retry(seconds=0))
    assert len(tries) == 1


async def test_a_second_retry_repeats_nothing_of_a_child_that_the_first_left_alone(database):
    paid, works = [], {name: failing(1)[0] for name in "ab"}

    @workflow
    async def child(ctx, name: str):
        await ctx.step("pay", paid.append, name, once=True)
        await ctx.step("send", works[name])

    @workflow
    async def parent(ctx):
        first, second = await ctx.spawn(child, "a"), await ctx.spawn(child, "b")
        await ctx.receive()
        await first, await second

    async with Runtime([parent], database=database) as runtime:
        run, ended = await runtime.submit(parent), 0
        async for event in run.events():
            ended += event.type == "child.completed"
            if ended == 2 and event.type == "child.completed":
                await run.send("go")
        for _ in range(2):
            run = await run.retry()
            [_ async for _ in run.events()]
        assert await run.status() == "completed"
    assert sorted(paid) == ["a", "b"]


class Panic(BaseException):
    pass


async def panic():
    raise Panic


async def cancel_itself():
    asyncio.current_task().cancel()
    await asyncio.sleep(1)


@pytest.mark.parametrize("work", [panic, cancel_itself])
async def test_a_run_whose_task_dies_still_ends(database, work):
    @workflow
    async def doomed(ctx):
        await ctx.step("work", work)

    with pytest.raises(RunFailed):
        await result_of(doomed, database)


async def test_a_list_from_the_state_stays_the_one_in_the_state_on_replay(database):
    @workflow
    async def collect(ctx):
        items = ctx.state.setdefault("items", [])
        for number in range(3):
            items.append(await ctx.step("next", int, number))
            await ctx.sleep(0.02)
        return ctx.state["items"]

    assert (await result_of(collect, database)).output == [0, 1, 2]


async def test_a_timeout_of_asyncios_around_a_step_is_a_clear_error(database):
    @workflow
    async def impatient(ctx):
        try:
            async with asyncio.timeout(0.05):
                await ctx.step("slow", asyncio.sleep, 30)
        except TimeoutError:
            return "fallback"

    with pytest.raises(RunFailed, match="inside the step's function"):
        await result_of(impatient, database)


class Order(BaseModel):
    id: uuid.UUID = Field(default_factory=uuid.uuid4)


async def test_a_random_default_in_the_input_is_the_same_on_replay(database):
    @workflow
    async def place(ctx, order: Order):
        before = await ctx.step("reserve", str, order.id)
        await ctx.sleep(0.02)
        return before == str(order.id)

    assert (await result_of(place, database, {})).output is True


async def test_a_secret_in_the_input_is_refused_rather_than_turned_into_asterisks(database):
    with pytest.raises(UsageError, match="deps"):
        await result_of(leaf, database, {"password": SecretStr("hunter2")})


async def test_deps_may_hold_a_task_group(database):
    closed = []

    async def deps(ctx):
        async with anyio.create_task_group() as group:
            yield group
        closed.append(True)

    async with Runtime([leaf], database=database, deps=deps) as runtime:
        await (await runtime.submit(leaf)).result()
    assert closed == [True]


async def test_a_process_that_lacks_an_agent_stores_nothing_that_it_would_redact(shared_database):
    agent = Agent("private", model=ScriptedModel("ok"), hooks=[RedactPII()])
    async with Runtime([agent], database=shared_database), Runtime(database=shared_database, concurrency=0) as web:
        with pytest.raises(UsageError, match="redacts"):
            await web.submit("private", "ada@example.com")
        run = await web.submit(agent, "ada@example.com")
        assert "ada@" not in str((await run.result()).events)


async def test_two_suspects_delivered_together_both_finish(shared_database):
    def suspect(tx, run_id):
        run = rows.lock(tx, run_id)
        run.crashes = 2
        rows.save(tx, run)

    async with Runtime([leaf], database=shared_database, concurrency=0) as runtime:
        runs = [await runtime.submit(leaf) for _ in range(2)]
        for run in runs:
            await runtime.write(suspect, run.id)
        advancing = asyncio.gather(*(runtime.advance(run.id) for run in runs))
        assert await asyncio.wait_for(advancing, 30) == ["completed"] * 2


async def test_a_thousand_users_at_their_cap_do_not_break_the_claim(shared_database):
    release = asyncio.Event()

    @workflow
    async def held(ctx):
        await release.wait()

    async with Runtime(
        [held, leaf], database=shared_database, concurrency=2000, limits=Limits(runs_per_user=1)
    ) as runtime:
        await asyncio.gather(*(runtime.submit(held, user=f"u{number}") for number in range(1100)))
        assert (await (await runtime.submit(leaf, 7, user="last", priority="low")).result(timeout=60)).output == 7
        release.set()
