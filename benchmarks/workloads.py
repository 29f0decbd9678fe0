"""What is measured, the same for every framework. `run.py` starts this once for each sample:

    workloads.py FRAMEWORK TRANSPORT SECONDS WORKLOAD...

Every run's answer and count of tool calls is checked, so a framework cannot gain by doing less.
"""

import asyncio
import importlib
import json
import os
import resource
import sys
import tempfile
import time
from functools import partial
from statistics import median

# Before any framework is imported, since some report as they load.
os.environ.update(
    AGNO_TELEMETRY="false",
    DO_NOT_TRACK="1",
    LANGCHAIN_TRACING_V2="false",
    LANGSMITH_TRACING="false",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    OTEL_SDK_DISABLED="true",
    PYDANTIC_AI_NO_BANNER="1",
    PYDANTIC_AI_NO_VERSION_CHECK="1",
)


def toolbox(keys, result="value", sync=False):
    """`lookup`, which notes each key that it is given, and nine tools that are only declared."""

    def lookup(key: str) -> str:
        """Look a key up.

        Args:
            key: The key to look up.
        """
        keys.append(key)
        return result

    def spare(number):
        def search(query: str, limit: int = 10, exact: bool = False) -> str:
            """Search one collection of records.

            Args:
                query: What to search for.
                limit: The most results to return.
                exact: Whether to match exactly.
            """
            raise AssertionError("never called")

        search.__name__ = search.__qualname__ = f"search_{number}"
        return search

    async def awaited(key: str) -> str:
        return lookup(key)

    awaited.__name__, awaited.__qualname__, awaited.__doc__ = "lookup", "lookup", lookup.__doc__
    return [lookup if sync else awaited, *map(spare, range(9))]


class Bench:
    def __init__(self, framework, transport, seconds):
        self.driver = importlib.import_module(f"drivers.{framework}")
        self.transport, self.seconds = transport, seconds
        self.keys = []
        # One loop for the whole process: several frameworks tie a shared client to the first they see.
        self.loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self.loop)

    def wait(self, awaitable):
        return self.loop.run_until_complete(awaitable)

    def model(self, wire="openai-chat"):
        return self.wait(self.driver.connect(wire, self.transport))

    def agent(self, wire="openai-chat", tools=10, **options):
        return self.driver.build(self.model(wire), toolbox(self.keys, **options)[:tools])

    def at_once(self, run, count=1):
        """Turn an async function of a prompt into a sync one that returns `count` answers."""

        async def batch(prompt):
            return await asyncio.gather(*(run(prompt) for _ in range(count)))

        return lambda prompt: self.wait(batch(prompt))

    def streamed(self, agent, count=1):
        return self.at_once(partial(self.driver.stream, agent), count)

    def once(self, batch, rounds=5, parallel=1, tokens=20, delay=0, gap=0):
        """The CPU milliseconds of one checked run, over all of this process's threads."""
        self.keys.clear()
        start = time.process_time()
        answers = batch(f"rounds={rounds} parallel={parallel} tokens={tokens} delay={delay} gap={gap}")
        spent = time.process_time() - start
        if wrong := [a for a in answers if a.split() != [f"t{i}" for i in range(tokens)]]:
            raise AssertionError(f"wrong answer: {wrong[0]!r}")
        expected = [f"k{r}-{i}" for r in range(rounds) for i in range(parallel)] * len(answers)
        if sorted(self.keys) != sorted(expected):
            raise AssertionError(f"{len(self.keys)} tool calls, not the {len(expected)} expected")
        return spent * 1000 / len(answers)

    def compare(self, batches, least=5, **script):
        """The median of each batch. They take turns, so that the machine's noise falls on all alike."""
        for batch in batches:
            self.once(batch, rounds=min(1, script.get("rounds", 1)))
        samples, stop = [], time.perf_counter() + self.seconds
        while len(samples) < least or time.perf_counter() < stop:
            samples.append([self.once(batch, **script) for batch in batches])
        return [median(column) for column in zip(*samples, strict=True)]

    def sample(self, batch, **options):
        return self.compare([batch], **options)[0]


def tool_rounds(bench, wire="openai-chat"):
    return [bench.sample(bench.streamed(bench.agent(wire)))]


def tokens(bench, **options):
    return [bench.sample(bench.streamed(bench.agent(tools=1)), rounds=0, tokens=500, **options) / 500 * 1000]


def long_run(bench):
    agent = bench.agent(result="lorem ipsum dolor sit amet, 0123" * 64)
    return [bench.sample(bench.at_once(partial(bench.driver.run, agent)), least=3, rounds=50)]


def crowd(bench):
    agent = bench.agent()
    bench.once(bench.streamed(agent))
    return [bench.once(bench.streamed(agent, 200), delay=50), peak_megabytes()]


def peak_megabytes():
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)


def cold_start(bench):
    bench.once(bench.at_once(partial(bench.driver.run, bench.agent(tools=1))), rounds=0)
    return [(time.time() - float(os.environ["BENCHMARK_STARTED"])) * 1000]


def build(bench):
    model, tools, samples = bench.model(), toolbox(bench.keys)[:1], []
    for _ in range(21):
        start = time.process_time()
        for _ in range(20):
            bench.driver.build(model, tools)
        samples.append((time.process_time() - start) / 20 * 1e6)
    return [median(samples)]


def build_and_answer(bench):
    model, tools = bench.model(), toolbox(bench.keys)[:1]
    batch = bench.at_once(lambda prompt: bench.driver.run(bench.driver.build(model, tools), prompt))
    return [bench.sample(batch, rounds=0)]


def durable(bench):
    """Perdure commits every step to SQLite. The others store nothing, and need not stream."""
    agent = bench.agent()
    if not hasattr(bench.driver, "stored"):
        return [bench.sample(bench.at_once(partial(bench.driver.run, agent), 50), least=2, delay=50)]
    # Not the system's temporary folder, which may be in memory, where a commit costs nothing.
    with tempfile.TemporaryDirectory(prefix=".venv-data-", dir=os.path.dirname(__file__)) as folder:
        stored = bench.driver.stored(agent, f"sqlite:///{folder}/runs.db")
        run = bench.wait(stored.__aenter__())
        try:
            return [bench.sample(bench.at_once(run, 50), least=2, delay=50)]
        finally:
            bench.wait(stored.__aexit__(None, None, None))


def sync_tools(bench):
    return [bench.sample(bench.streamed(bench.agent(sync=True)))]


def parallel_calls(bench):
    return [bench.sample(bench.streamed(bench.agent()), parallel=8)]


def run_sync(bench):
    agent = bench.agent(sync=True)
    return [bench.sample(lambda prompt: [bench.driver.run_sync(agent, prompt)])]


class PassThrough:
    async def around_model(self, ctx, request, proceed):
        return await proceed(request)

    async def around_tool(self, ctx, request, proceed):
        return await proceed(request)


def hooks(bench):
    hooked = bench.driver.build(bench.model(), toolbox(bench.keys), hooks=[PassThrough() for _ in range(10)])
    without, with_hooks = bench.compare([bench.streamed(bench.agent()), bench.streamed(hooked)], least=200)
    return [(with_hooks / without - 1) * 100]


WORKLOADS = {
    "A": tool_rounds,
    "B": tokens,
    "paced": partial(tokens, gap=1, least=2),
    "C": long_run,
    "D": crowd,
    "E": cold_start,
    "F": build,
    "G": build_and_answer,
    "durable": durable,
    "sync-tools": sync_tools,
    "parallel": parallel_calls,
    "run-sync": run_sync,
    "openai": partial(tool_rounds, wire="openai"),
    "anthropic": partial(tool_rounds, wire="anthropic"),
    "google": partial(tool_rounds, wire="google"),
    "hooks": hooks,
}


def main(framework, transport, seconds, *names):
    bench = Bench(framework, transport, float(seconds))
    for name in names:
        try:
            outcome = {"figures": WORKLOADS[name](bench)}
        except Exception as error:  # One broken workload must not hide the others.
            outcome = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps({"workload": name, **outcome}), flush=True)
    os._exit(0)  # Shutting down is not measured.


if __name__ == "__main__":
    main(*sys.argv[1:])
