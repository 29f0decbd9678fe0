"""Each example is run as its docstring says, in a process and a folder of its own."""

import asyncio
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import pytest
from temporalio.client import Client

from perdure import Runtime
from tests.provider import Provider, calls, hangs
from tests.services import _Server, conda_program
from tests.world import asked, data_of, reaches, until

EXAMPLES = Path(__file__).parents[2] / "examples"
NO_TELEMETRY = {"LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false", "OPENAI_AGENTS_DISABLE_TRACING": "1"}


class Example:
    def __init__(self, name, folder, env, typed):
        self._path = folder / "output"
        with self._path.open("ab") as file:
            self.process = subprocess.Popen(
                [sys.executable, "-u", EXAMPLES / name], cwd=folder, env=env, stdin=subprocess.PIPE, stdout=file
            )
        self.process.stdin.write(typed.encode())
        self.process.stdin.flush()

    @property
    def output(self):
        """With that of the examples before it."""
        return self._path.read_text()

    async def prints(self, text):
        async with asyncio.timeout(90):  # some frameworks take many seconds to import
            while text not in self.output:
                assert self.process.poll() is None or text in self.output, self.output
                await asyncio.sleep(0.02)

    async def finish(self, last):
        await self.prints(last)
        await until(lambda: self.process.poll() is not None)
        assert self.process.returncode == 0

    def kill(self):
        with self.process:
            self.process.kill()


@pytest.fixture
def provider():
    with Provider() as provider:
        yield provider


@pytest.fixture
def start(provider, tmp_path):
    with ExitStack() as stack:

        def start(name, typed="", **env):
            env = os.environ | provider.env | NO_TELEMETRY | {"PERDURE_LEASE_SECONDS": "2"} | env
            example = Example(name, tmp_path, env, typed)
            stack.callback(example.kill)
            return example

        yield start


@pytest.fixture
async def watcher(tmp_path):
    async with Runtime(database=f"sqlite:///{tmp_path}/.perdure/perdure.db", concurrency=0) as runtime:
        yield runtime


async def only_run(watcher):
    (info,) = await watcher.runs()
    return await watcher.get(info.id)


async def test_an_approval_outlives_its_process(start, provider):
    provider.add(calls(refund={"order": 7}), "It is refunded.")
    first = start("approval.py")
    await first.prints("Allow refund with {'order': 7}?")
    first.kill()
    second = start("approval.py", typed="y\n")
    await second.finish("It is refunded.")
    assert second.output.count("Refunding order 7.") == 1
    assert len(provider.requests) == 2


async def test_a_workflow_that_is_killed_makes_one_account(start, watcher):
    first = start("onboarding.py")
    await first.prints("Creating")
    await reaches(await only_run(watcher), "waiting")
    first.kill()
    second = start("onboarding.py")
    await second.finish("Account 42 is ready.")
    assert second.output.count("Creating") == second.output.count("Welcoming") == 1


@pytest.mark.parametrize(
    ("name", "events"),
    [
        ("langgraph_graph.py", ["think", "tools", "think"]),
        ("openai_agents_sdk.py", ["tool_called", "tool_output", "message_output_created"]),
    ],
)
async def test_another_framework_streams_and_repeats_only_what_was_cut_off(start, provider, watcher, name, events):
    provider.add(calls(forecast={"city": "Oslo"}), hangs("Half a sen"), "It rains in Oslo.")
    first = start(name)
    await first.prints("Half a sen")
    first.kill()
    second = start(name)
    await second.finish("Answer: It rains in Oslo.")

    assert second.output.count("Looking up Oslo.") == 1
    assert second.output.count("It rains in Oslo.") == 2  # streamed, and then as the output
    _, cut_off, repeated = provider.requests
    assert repeated["messages"] == cut_off["messages"]
    assert repeated["messages"][-1]["content"] == "rain"
    assert [data["value"] for data in await data_of(await only_run(watcher), "custom")] == events


class Temporal(_Server):
    program = "temporal"

    def _process_options(self):
        return {"cwd": self.folder, "env": {"HOME": str(self.folder), "TEMPORAL_VERSION_CHECK_DISABLED": "1"}}

    def _arguments(self):
        quiet = "--dynamic-config-value=frontend.enableServerVersionCheck=false"
        return ["server", "start-dev", "--headless", "--ip=127.0.0.1", f"--port={self.port}", quiet]

    def _answers(self):
        return f":{self.port}" in self.log()

    @property
    def address(self):
        return f"127.0.0.1:{self.port}"


@pytest.fixture(scope="module")
def temporal():
    folder = conda_program("temporal", "temporalio-cli").parent
    with ExitStack() as stack:
        with patch.dict(os.environ, PATH=str(folder)):
            server = stack.enter_context(Temporal())
        yield server


async def test_a_timer_a_child_and_an_approval_work_through_temporal(start, provider, watcher, temporal):
    provider.add(calls(refund={"order": 7}), "It is refunded.")
    example = start("temporal_activity.py", TEMPORAL_ADDRESS=temporal.address)
    await until(watcher.runs)
    run = await only_run(watcher)
    pending = await asked(run)
    assert "Refunding" not in example.output
    await run.approve(pending.id)
    await example.finish("It is refunded.")
    assert example.output.count("Refunding order 7.") == 1
    assert len(provider.requests) == 2


async def test_cancelling_the_temporal_workflow_cancels_the_run(start, provider, watcher, temporal):
    provider.add(calls(refund={"order": 7}))
    start("temporal_activity.py", TEMPORAL_ADDRESS=temporal.address)
    await until(watcher.runs)
    run = await only_run(watcher)
    await asked(run)
    client = await Client.connect(temporal.address)

    async def running():
        return [found.id async for found in client.list_workflows("ExecutionStatus = 'Running'")]

    for id in await until(running):
        await client.get_workflow_handle(id).cancel()
    await reaches(run, "cancelled")
