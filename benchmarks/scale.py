"""How Perdure on PostgreSQL answers as its tables grow. `postgres.py` starts this:

scale.py EMPTY_DATABASE_URL ANOTHER AND_A_THIRD
"""

import asyncio
import json
import subprocess
import sys
import time
from contextlib import contextmanager
from statistics import median

import psutil
import psycopg

from perdure import Context, Limits, Runtime, workflow
from perdure.store import claims
from perdure.store.postgres import Postgres
from perdure.store.rows import COLUMNS


@workflow
async def clocked(ctx: Context) -> float:
    return time.time()


@workflow
async def working(ctx: Context) -> None:
    for _ in range(5):
        await ctx.step("work", asyncio.sleep, 0)


@workflow
async def waiting(ctx: Context) -> None:
    await ctx.gather(ctx.ask("Go on?"), ctx.sleep(86_400))


PROGRAMS = [clocked, working, waiting]


@contextmanager
def worker(database):
    with subprocess.Popen([sys.executable, __file__, database, "work"], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield psutil.Process(process.pid)
        finally:
            process.terminate()


async def work(database):
    async with Runtime(PROGRAMS, database=database) as runtime:
        print(flush=True)
        await runtime.work()


async def idle(runtime, process):
    """Milliseconds from the call of `submit` to the program's first line, and the idle worker's share of a core."""
    delays = []
    for _ in range(100):
        await asyncio.sleep(0.05)
        submitted = time.time()
        delays.append((await (await runtime.submit(clocked)).result()).output - submitted)
    before = sum(process.cpu_times()[:2])
    await asyncio.sleep(10)
    return median(delays) * 1000, (sum(process.cpu_times()[:2]) - before) / 10 * 100


async def runs_a_second(runtime):
    start = time.perf_counter()

    async def client():
        for _ in range(20):
            await (await runtime.submit(working)).result()

    await asyncio.gather(*(client() for _ in range(20)))
    return 400 / (time.perf_counter() - start)


def multiply(database, run_id, copies):
    """Copy a real run's rows in SQL, since making a million one by one would take an hour."""
    tables = {
        "perdure_runs": COLUMNS,
        "perdure_events": "run, seq, type, time, data",
        "perdure_requests": "run, id, root, seq, expires_at",
    }
    with psycopg.connect(database, autocommit=True) as server:
        for table, columns in tables.items():
            key = columns.partition(",")[0]
            values = [f"{c} || '_{copies}_' || n" if c in (key, "root") else c for c in columns.split(", ")]
            server.execute(
                f"INSERT INTO {table} ({columns}) SELECT {', '.join(values)} "
                f"FROM {table}, generate_series(1, %s) n WHERE {key} = %s",
                (copies, run_id),
            )
        server.execute("VACUUM ANALYZE")
        server.execute("CHECKPOINT")


async def beside_waiting_runs(empty, full):
    """Throughput and worker memory with no waiting runs, and with 100,000. The two take turns."""
    async with Runtime(PROGRAMS, database=full) as runtime:
        run = await runtime.submit(waiting)
        async for event in run.events():
            if event.type == "run.waiting":
                break
    multiply(full, run.id, 99_999)
    async with (
        Runtime(PROGRAMS, database=empty, concurrency=0) as first,
        Runtime(PROGRAMS, database=full, concurrency=0) as second,
    ):
        with worker(empty) as one, worker(full) as other:
            rates = [(await runs_a_second(first), await runs_a_second(second)) for _ in range(9)]
            megabytes = [process.memory_info().rss / 2**20 for process in (one, other)]
    return [*map(median, zip(*rates, strict=True)), *megabytes]


async def claim_milliseconds(database):
    """One claim's transaction, with 1,000 and with 1,000,000 ended runs stored."""
    async with Runtime(PROGRAMS, database=database) as runtime:
        run = await runtime.submit(clocked)
        await run.result()
    connection, claimant, medians = Postgres(database, 15), claims.Claimant("bench", 3600, ["clocked"]), []
    for copies in 999, 999_000:
        multiply(database, run.id, copies)
        async with Runtime(PROGRAMS, database=database, concurrency=0) as runtime:
            await asyncio.gather(*(runtime.submit(clocked) for _ in range(200)))
        times = []
        for _ in range(200):
            start = time.perf_counter()
            (_,), _ = connection.transact(lambda tx: claims.claim(tx, claimant, 1, Limits()), write=True)
            times.append(time.perf_counter() - start)
        medians.append(median(times) * 1000)
    connection.close()
    return medians


async def main(empty, full, large):
    async with Runtime(PROGRAMS, database=empty, concurrency=0) as runtime:
        with worker(empty) as process:
            figures = list(await idle(runtime, process))
    figures += await beside_waiting_runs(empty, full) + await claim_milliseconds(large)
    print(json.dumps(figures))


if __name__ == "__main__":
    asyncio.run(work(sys.argv[1]) if sys.argv[2] == "work" else main(*sys.argv[1:]))
