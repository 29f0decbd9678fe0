"""One framework's durable runs on an empty PostgreSQL database. `postgres.py` starts this:

    durable.py FRAMEWORK DATABASE_URL

Each line of its input names a measure and its arguments, in JSON. It answers with a line of figures.
"""

import asyncio
import json
import os
import random
import string
import sys
import time
import uuid
from contextlib import asynccontextmanager

import psycopg
import uvloop
import workloads  # noqa: F401 - it switches telemetry off

from perdure.core.collector import collect_less_often

ANSWER = ["t0", "t1", "t2"]
result = "value"


async def lookup(key: str) -> str:
    """Look a key up."""
    return result


@asynccontextmanager
async def perdure(database):
    from perdure import Agent, Runtime

    agent = Agent("bench", model="openai-chat:gpt-4o-mini", tools=[lookup])
    async with Runtime([agent], database=database, concurrency=200) as runtime:

        async def run(prompt):
            return (await (await runtime.submit("bench", prompt)).result()).output

        yield run


@asynccontextmanager
async def dbos(database):
    """A hand-written loop on DBOS steps and aiohttp, with no agent framework and no streaming."""
    import aiohttp
    from dbos import DBOS

    config = {"name": "bench", "system_database_url": database, "application_version": "1"}
    DBOS(config=config | {"log_level": "ERROR", "enable_otlp": False, "run_admin_server": False})
    tool, url = DBOS.step()(lookup), os.environ["OPENAI_BASE_URL"] + "/chat/completions"

    @DBOS.step()
    async def ask(messages):
        async with http.post(url, json={"model": "m", "messages": messages}) as reply:
            return (await reply.json())["choices"][0]["message"]

    @DBOS.workflow()
    async def run(prompt):
        messages = [{"role": "user", "content": prompt}]
        while (reply := await ask(messages)).get("tool_calls"):
            (call,) = reply["tool_calls"]
            content = await tool(**json.loads(call["function"]["arguments"]))
            messages += [reply, {"role": "tool", "tool_call_id": call["id"], "content": content}]
        return reply["content"]

    async with aiohttp.ClientSession() as http:
        DBOS.launch()
        yield run


@asynccontextmanager
async def langgraph(database):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI
    from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
    from openai import DefaultAioHttpClient
    from psycopg.rows import dict_row
    from psycopg_pool import AsyncConnectionPool

    options = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
    async with AsyncConnectionPool(database, max_size=20, kwargs=options, open=False) as pool:
        saver = AsyncPostgresSaver(pool)
        await saver.setup()
        agent = create_agent(
            ChatOpenAI(model="m", http_async_client=DefaultAioHttpClient()), [lookup], checkpointer=saver
        )

        async def run(prompt):
            config = {"configurable": {"thread_id": uuid.uuid4().hex}, "recursion_limit": 200}
            return (await agent.ainvoke({"messages": prompt}, config, durability="sync"))["messages"][-1].text

        yield run


async def checked(run, **script):
    answer = await run(" ".join(f"{name}={value}" for name, value in {"tokens": 3, **script}.items()))
    if answer.split() != ANSWER:
        raise AssertionError(f"wrong answer: {answer!r}")


async def throughput(run, server, at_once, seconds, delay=0):
    """Runs a second; and for each run, the client's CPU milliseconds and the transactions that wrote."""
    await asyncio.gather(*(checked(run, rounds=5) for _ in range(at_once)))
    done = 0

    def counters():
        (commits,) = server.execute("SELECT pg_snapshot_xmax(pg_current_snapshot())::text::bigint").fetchone()
        return time.perf_counter(), time.process_time(), commits

    async def client():
        nonlocal done
        while time.perf_counter() - before[0] < seconds:
            await checked(run, rounds=5, delay=delay)
            done += 1

    before = counters()
    await asyncio.gather(*(client() for _ in range(at_once)))
    wall, cpu, commits = (end - start for start, end in zip(before, counters(), strict=True))
    return done / wall, cpu / done * 1000, commits / done


async def stored_kilobytes(run, server, rounds, runs):
    """Growth of all tables and indexes. The results are random letters, which compression cannot flatter."""
    global result

    def size():
        server.execute("VACUUM FULL")
        return server.execute("SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables").fetchone()[0]

    result, before = "".join(random.Random(1).choices(string.ascii_letters + " ", k=2048)), size()
    for _ in range(runs):
        await checked(run, rounds=rounds)
    result = "value"
    return [float(size() - before) / runs / 1000]


async def main(framework, database):
    with psycopg.connect(database, autocommit=True) as server:
        async with globals()[framework](database) as run:
            while line := await asyncio.to_thread(sys.stdin.readline):
                measure, *arguments = json.loads(line)
                print(json.dumps(await globals()[measure](run, server, *arguments)), flush=True)
            os._exit(0)  # shutting down is not measured, and some peers take long over it


if __name__ == "__main__":
    collect_less_often()  # with uvloop, that is how `perdure worker` runs, so every framework gets both
    uvloop.run(main(*sys.argv[1:]))
