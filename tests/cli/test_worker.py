"""`perdure worker`, and apps that bring a `Runtime` of their own."""

import json
import os
import re
import signal
import subprocess
from contextlib import suppress

import pytest

from perdure import Runtime
from tests.world import data_of, output, reaches, until

APP = """
import os
import time
from pathlib import Path

from perdure import Context, Limits, Runtime, workflow

if Path("broken").exists():
    raise ValueError("a bad deploy")

def enter(line):
    with open("ledger", "a") as file:
        file.write(f"{line}\\n")

def hold(name):
    enter(name)
    while not Path(name).exists():
        time.sleep(0.02)

@workflow
async def slow(ctx: Context, name: str) -> None:
    await ctx.step("hold", hold, name)
    await ctx.step("after", enter, f"after {name}")

@workflow
async def greet(ctx: Context) -> str:
    return ctx.deps

limits = Limits(shutdown_seconds=float(os.environ.get("SHUTDOWN_SECONDS", 25)))
runtime = Runtime([slow], database="sqlite:///own.db", deps=lambda ctx: "hello", limits=limits, concurrency=7)
"""


@pytest.fixture
async def runtime(perdure):
    (perdure.folder / "jobs.py").write_text(APP)
    async with Runtime(database=f"sqlite:///{perdure.folder}/own.db", concurrency=0) as runtime:
        yield runtime
        for pid in await pids(runtime):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


async def pids(runtime):
    return {info.pid for info in await runtime.workers()}


async def serving(runtime, number=1, besides=()):
    async def enough():
        found = await pids(runtime) - set(besides)
        return len(found) == number and found

    return await until(enough)


def start(perdure, *options):
    with (perdure.folder / "log").open("ab") as log:
        return perdure.start("worker", "jobs.py", *options, stdout=log, stderr=log)


def log(perdure):
    return (perdure.folder / "log").read_text()


async def exit_code(process):
    await until(lambda: process.poll() is not None)
    return process.returncode


def gone(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return state.strip()[:1] in ("", "Z")


async def test_workers_use_the_apps_runtime_keep_to_their_queues_and_are_listed(perdure, runtime):
    supervisor = start(perdure, "--processes", "2", "--concurrency", "3", "--queue", "a", "--queue", "b")
    children = await serving(runtime, 2)
    ignored = await runtime.submit("greet")
    assert await output(await runtime.submit("greet", queue="b")) == "hello"
    assert await ignored.status() == "queued"
    listed = perdure.json("worker", "jobs.py", "--list")
    assert {info["pid"] for info in listed} == children
    assert [(info["concurrency"], info["queues"]) for info in listed] == [(3, ["a", "b"])] * 2
    assert "a, b" in perdure("worker", "--list", "--database", "sqlite:///own.db")[0]
    supervisor.send_signal(signal.SIGINT)
    assert await exit_code(supervisor) == 0
    assert not await pids(runtime)


async def test_a_dead_child_is_replaced_ever_more_slowly_until_the_app_is_mended(perdure, runtime):
    start(perdure)
    (first,) = await serving(runtime)
    (perdure.folder / "broken").touch()
    os.kill(first, signal.SIGKILL)
    await until(lambda: "exited with code 1. Starting another in 0.5 s" in log(perdure))
    (perdure.folder / "broken").unlink()
    assert await output(await runtime.submit("greet")) == "hello"
    assert f"Worker {first} was ended by signal 9" in log(perdure)


async def test_sigterm_lets_a_tool_finish_and_leaves_one_that_hangs(perdure, runtime):
    perdure.env |= {"SHUTDOWN_SECONDS": "5", "PERDURE_LEASE_SECONDS": "600"}
    supervisor = start(perdure)
    (child,) = await serving(runtime)
    finishing, hanging = [await runtime.submit("slow", name) for name in ("finishing", "hanging")]
    await until(lambda: len(perdure.ledger) == 2)
    supervisor.terminate()
    await until(lambda: "Stopping" in log(perdure))
    (perdure.folder / "finishing").touch()
    assert await exit_code(supervisor) == 0
    assert gone(child)
    assert (await data_of(finishing, "step.completed"))[0]["name"] == "hold"
    assert not await data_of(hanging, "step.completed")
    await reaches(hanging, "queued")  # with no wait for the lease


async def test_a_second_signal_stops_at_once(perdure, runtime):
    perdure.env["SHUTDOWN_SECONDS"] = "600"
    supervisor = start(perdure)
    (child,) = await serving(runtime)
    await runtime.submit("slow", "hanging")
    await until(lambda: perdure.ledger)
    supervisor.terminate()
    await until(lambda: "Stopping" in log(perdure))
    supervisor.terminate()
    assert await exit_code(supervisor) == 1
    assert gone(child)
    assert "did not hand over" in log(perdure)


async def test_children_do_not_outlive_a_killed_supervisor(perdure, runtime):
    perdure.env |= {"SHUTDOWN_SECONDS": "0.1", "PERDURE_LEASE_SECONDS": "600"}
    supervisor = start(perdure)
    (child,) = await serving(runtime)
    run = await runtime.submit("slow", "hanging")
    await until(lambda: perdure.ledger)
    supervisor.kill()
    await until(lambda: gone(child))
    await reaches(run, "queued")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["jobs.py"], "jobs.py failed to load at jobs.py:9: ValueError: a bad deploy"),
        (["flows.py", "--database", "memory:"], "in memory"),
        (["flows.py", "--database", "mysql://db"], "The database URL must be"),
    ],
)
def test_a_worker_that_cannot_start_fails_once(perdure, words, cause):
    (perdure.folder / "jobs.py").write_text(APP)
    (perdure.folder / "broken").touch()
    assert perdure("worker", *words, "--processes", "3", code=1)[1].count(cause) == 1


def test_a_mistake_in_a_schedule_is_pointed_out(perdure):
    idle = "from perdure import Schedule\nnightly = Schedule('nightly', '0 3 * * *', slow{})\n"
    (perdure.folder / "jobs.py").write_text(APP + idle.format(", tz='Europe/Oslo'"))
    assert re.search("no option 'tz'.*timezone", perdure("worker", "jobs.py", code=1)[1])
    (perdure.folder / "jobs.py").write_text(APP + idle.format(""))
    said = perdure("worker", "jobs.py", "--database", "mysql:", code=1)[1]
    assert "'nightly' is in no runtime" in said


def test_other_commands_use_the_apps_runtime(perdure):
    (perdure.folder / "jobs.py").write_text(APP + "runtime.dispatch = print\n")
    (perdure.folder / "only.py").write_text("from jobs import runtime\n")
    perdure.env["PERDURE_APP"] = "only.py"
    (perdure.folder / "open").touch()
    run = perdure.json("run", "open")
    assert perdure.ledger == ["open", "after open"]
    assert [info["id"] for info in perdure.json("runs", "list")] == [run["id"]]
    assert not (perdure.folder / ".perdure").exists()


@pytest.mark.parametrize(("line", "cause"), [("other = Runtime()", "2 runtimes"), ("runtime.__enter__()", "opens")])
def test_an_app_whose_runtime_cannot_be_used_is_refused(perdure, line, cause):
    (perdure.folder / "jobs.py").write_text(APP + line)
    assert cause in perdure("tools", "--app", "jobs.py", code=1)[1]


def test_failed_runs_are_retried_in_bulk_and_left_to_workers(perdure):
    failed = perdure.json("run", "--app", "flows.py", "--agent", "broken", "x", code=1)
    assert perdure.json("runs", "retry", "--code", "error", "--since", "0s") == []
    out, err = perdure("runs", "retry", "--code", "error", "--since", "1h", "--app", "flows.py", "--json")
    (retry,) = json.loads(out)
    assert (retry["status"], retry["program"]) == ("queued", failed["program"])
    assert "perdure worker" in err
    assert "No live worker" in perdure("runs", "show", retry["id"], "--app", "flows.py")[1]
    assert perdure("runs", "retry", "--code", "error")[0] == "Retried 0 runs.\n"
    assert "not both" in perdure("runs", "retry", "last", "--code", "error", code=2)[1]


def test_doctor_says_when_a_pooler_forces_polling(perdure, postgres_url, pgbouncer):
    def updates(url):
        (found,) = [f for f in perdure.json("doctor", "--database", url) if f["detail"].startswith("Live updates")]
        return found

    assert updates(postgres_url)["status"] == "ok"
    pooled = updates(pgbouncer.url_for(postgres_url))
    assert pooled["status"] == "warning"
    assert "PERDURE_LISTEN_URL" in pooled["detail"]
