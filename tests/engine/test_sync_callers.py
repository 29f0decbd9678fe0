"""Sync code gets the same runtime, whatever has happened to its thread's event loop or its process."""

import asyncio
import os
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

from perdure import Agent, Context, RunCancelled, Runtime, UsageError, workflow
from perdure.models import OpenAIChat
from perdure.testing import ScriptedModel
from tests.provider import Provider
from tests.world import collect, exit_code, said


@workflow
async def relay(ctx: Context) -> str:
    return await ctx.receive()


def parrot():
    return Agent(model=ScriptedModel(respond=lambda request: said(request)[-1]))


def test_sync_code_submits_steers_and_waits(database):
    with Runtime([relay], database=database) as runtime:
        answered, cancelled = runtime.submit_sync(relay), runtime.submit_sync(relay)
        with pytest.raises(TimeoutError):
            answered.result_sync(timeout=0.01)
        runtime.sync(answered.send("Hello."))
        runtime.sync(cancelled.cancel())
        assert answered.result_sync().output == "Hello."
        with pytest.raises(RunCancelled):
            cancelled.result_sync()
    with pytest.raises(UsageError, match="not open"):
        runtime.submit_sync(relay)


def test_threads_and_their_own_loops_share_one_runtime(database):
    async def in_a_loop(text):
        run = await runtime.submit("agent", text)
        return (await collect(run.events()))[-1].data["output"]

    def ask(number):
        text = str(number)
        return asyncio.run(in_a_loop(text)) if number % 2 else runtime.submit_sync("agent", text).result_sync().output

    with Runtime([parrot()], database=database) as runtime, ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(40))) == [str(number) for number in range(40)]


async def test_blocking_the_loop_that_a_run_needs_is_an_error_rather_than_a_hang(database):
    async with Runtime([relay], database=database) as runtime:
        run = await runtime.submit(relay)
        with pytest.raises(UsageError, match="await"):
            run.result_sync()
        await run.send("Hello.")
        assert (await asyncio.to_thread(run.result_sync)).output == "Hello."


def test_one_agent_serves_loops_that_come_and_go():
    def task():
        for _ in range(2):
            assert asyncio.run(agent.run("Hi.")).output == "Hello."
            closed = asyncio.new_event_loop()
            asyncio.set_event_loop(closed)
            closed.close()
            assert agent.run_sync("Hi.").output == "Hello."

    with Provider(default="Hello.") as provider, ThreadPoolExecutor(1) as pool:
        agent = Agent(model=provider.model())
        pool.submit(task).result()


def before_and_after_a_fork(model_url, database):
    def work():
        assert agent.run_sync("Hi.").output == "Hello."
        with Runtime([agent], database=database) as runtime:
            assert runtime.submit_sync(agent, "Hi.").result_sync().output == "Hello."

    agent = Agent(model=OpenAIChat("test", base_url=model_url, api_key="test-key"))
    work()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # a prefork server does just this
        child = os.fork()
    if not child:
        status = 1
        try:
            work()
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    work()


async def test_sync_calls_work_on_both_sides_of_a_fork(shared_database, processes):
    async with Provider(default="Hello.") as provider:
        assert await exit_code(processes.start(before_and_after_a_fork, provider.url, shared_database)) == 0
    assert len(provider.requests) == 6
