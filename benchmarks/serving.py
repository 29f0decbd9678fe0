"""Run Perdure's HTTP server, storing every run on SQLite, beside its Django app, AgentOS and pydantic-ai."""

import argparse
import asyncio
import json
import math
import resource
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from statistics import median

from run import HERE, enter_environment, number, paired, print_table, provider

if __name__ == "__main__":
    enter_environment()

import aiohttp
import jwt
import psutil
from aiohttp import web

SECRET, AT_ONCE, STREAMS, TURN_SECONDS = secrets.token_hex(), 50, 5_000, 2
PROMPT, ANSWER = "rounds=5 tokens=20", [f"t{i}" for i in range(20)]
OURS = "perdure", "django"
TEXT_OF = {
    **dict.fromkeys(OURS, lambda event: event["data"]["text"] if event["type"] == "text.delta" else ""),
    "agno": lambda event: (event["event"] == "RunContent" and event.get("content")) or "",
    **dict.fromkeys(["pydantic_ai", "django_alone"], lambda event: event["text"]),
}


@asynccontextmanager
async def server(framework, environment):
    """Gives a client of the server, and its process."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    # Not the system's temporary folder, which may be in memory, where a commit costs nothing.
    with tempfile.TemporaryDirectory(prefix=".venv-data-", dir=HERE) as folder:
        command = [sys.executable, HERE / "servers.py", framework, str(port), f"sqlite:///{folder}/runs.db"]
        process = psutil.Popen(command, env=environment | {"PERDURE_JWT_SECRET": SECRET}, stdout=subprocess.DEVNULL)
        try:
            async with aiohttp.ClientSession(
                f"http://127.0.0.1:{port}", connector=aiohttp.TCPConnector(limit=0)
            ) as http:
                while process.poll() is None:
                    with suppress(aiohttp.ClientError):
                        (await http.get("/health")).release()
                        break
                    await asyncio.sleep(0.1)
                yield http, process
        finally:
            process.kill()
            process.wait()


def headers_of(user):
    token = jwt.encode({"sub": f"u{user}"}, jwt.Key.load(SECRET, "HS256"))
    return {"accept": "text/event-stream", "authorization": f"Bearer {token}"}


async def texts(http, framework, prompt, headers):
    """Start a run, and yield its text as it comes."""
    if framework == "agno":
        request = http.post("/agents/bench/runs", data={"message": prompt, "stream": "true"})
    else:
        request = http.post("/runs", json={"agent": "bench", "input": prompt}, headers=headers)
    async with request as response:
        response.raise_for_status()
        async for line in response.content:
            if line.startswith(b"data:") and (text := TEXT_OF[framework](json.loads(line[5:]))):
                yield text


async def throughput(framework, http, process, seconds):
    """Streamed runs a second, and the server's CPU milliseconds for each."""

    async def client(user):
        done, headers = 0, headers_of(user)
        while not done or time.perf_counter() < began + seconds:
            answer = "".join([text async for text in texts(http, framework, PROMPT, headers)])
            if answer.split() != ANSWER:
                raise AssertionError(f"{framework} answered {answer!r}")
            done += 1
        return done

    began, cpu = time.perf_counter(), sum(process.cpu_times()[:2])
    done = sum(await asyncio.gather(*map(client, range(AT_ONCE))))
    return done / (time.perf_counter() - began), (sum(process.cpu_times()[:2]) - cpu) / done * 1000


async def take_turns(environment, seconds, rates, costs):
    async with AsyncExitStack() as stack:
        servers = {name: await stack.enter_async_context(server(name, environment)) for name in TEXT_OF}
        for name, parts in servers.items():
            await throughput(name, *parts, 0)
        for _ in range(math.ceil(seconds / TURN_SECONDS)):
            turn = {name: await throughput(name, *parts, TURN_SECONDS) for name, parts in servers.items()}
            rates.append({name: rate for name, (rate, _) in turn.items()})
            costs.append({name: cost for name, (_, cost) in turn.items()})


async def token_delay(environment):
    """Milliseconds from a provider's writing a token to the client's reading it. Each token is its own time."""

    async def chat(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for _ in range(50):
            await response.write(b'data: {"choices":[{"delta":{"content":"%f "}}]}\n\n' % time.time())
            await asyncio.sleep(0.02)
        await response.write_eof(b'data: {"choices":[{"delta":{},"finish_reason":"stop"}]}\n\ndata: [DONE]\n\n')
        return response

    async def delays(user):
        answer = texts(http, "perdure", "Go", headers_of(user))
        return [time.time() - float(token) async for text in answer for token in text.split()]

    app = web.Application()
    app.router.add_post("/chat/completions", chat)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    environment = environment | {"OPENAI_BASE_URL": f"http://127.0.0.1:{runner.addresses[0][1]}"}
    async with server("perdure", environment) as (http, _):
        await delays(0)
        found = await asyncio.gather(*map(delays, range(AT_ONCE)))
    await runner.cleanup()
    return median(delay for run in found for delay in run) * 1000


async def stream_kilobytes(environment):
    """The server's growth for each open stream. Each follows its own user's run, which waits for an answer."""
    async with server("perdure", environment) as (http, process), AsyncExitStack() as streams:

        async def hold(user):
            response = await streams.enter_async_context(
                http.post("/runs", json={"agent": "idle"}, headers=headers_of(user))
            )
            async for line in response.content:
                if b'"run.waiting"' in line:
                    return response
            raise AssertionError(f"the stream ended with status {response.status}")

        responses, before = [await hold(-1)], process.memory_info().rss
        for start in range(0, STREAMS, 100):
            responses += await asyncio.gather(*map(hold, range(start, start + 100)))
        if any(response.content.at_eof() for response in responses):
            raise AssertionError("a stream has closed")
        return (process.memory_info().rss - before) / STREAMS / 1000


async def main(options):
    resource.setrlimit(resource.RLIMIT_NOFILE, (2 * STREAMS, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    with provider() as environment:
        rates, costs = [], []
        for _ in range(options.repeat):
            await take_turns(environment, options.seconds, rates, costs)
        rows = {f"streamed runs a second, {AT_ONCE} at once": rates, "server CPU ms a run": costs}
        cells = [[row, *(number(median(turn[name] for turn in rows[row])) for name in TEXT_OF)] for row in rows]
        print_table([["", *TEXT_OF], *cells])
        print()
        for peer in "agno", "pydantic_ai":
            print(f"Runs a second against {peer}: {paired(rates, 'perdure', peer)}; the target is 2x.")
        print(f"Django against the standalone server: {paired(rates, 'django', 'perdure')}; the target is 0.7x.")
        print(f"Provider to client, {AT_ONCE} streams: {number(await token_delay(environment))} ms (median).")
        print(f"Each of {STREAMS:,} open streams: {number(await stream_kilobytes(environment))} kB.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-r", "--repeat", type=int, default=3, help="servers for each framework (default: 3)")
    parser.add_argument("-s", "--seconds", type=float, default=6, help="for each, in turns (default: 6)")
    asyncio.run(main(parser.parse_args()))
