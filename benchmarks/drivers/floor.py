"""The least that a tool loop on aiohttp can do: no validation, retries, events, hooks or journal."""

import asyncio
import inspect
import json
import os

import aiohttp

from drivers import INSTRUCTIONS, MODELS

TYPES = {str: "string", int: "integer", bool: "boolean"}


async def connect(wire, transport):
    return aiohttp.ClientSession(
        os.environ["OPENAI_BASE_URL"] + "/",
        headers={"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"},
        connector=aiohttp.TCPConnector(limit=0),
    )


def build(session, tools):
    def declare(tool):
        types = {name: {"type": TYPES[kind]} for name, kind in tool.__annotations__.items() if name != "return"}
        parameters = {"type": "object", "properties": types}
        function = {"name": tool.__name__, "description": tool.__doc__, "parameters": parameters}
        return {"type": "function", "function": function}

    return session, {tool.__name__: tool for tool in tools}, [declare(tool) for tool in tools]


async def stream(agent, prompt):
    session, tools, declared = agent
    messages = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": prompt}]
    body = {"model": MODELS["openai-chat"], "messages": messages, "tools": declared, "stream": True}
    while True:
        async with session.post("chat/completions", json=body) as response:
            text, calls = await read(response)
        if not calls:
            return text
        messages.append({"role": "assistant", "tool_calls": calls})
        messages += await asyncio.gather(*(execute(tools[call["function"]["name"]], call) for call in calls))


async def read(response):
    text, calls, rest = [], [], b""
    async for data in response.content.iter_any():
        *frames, rest = (rest + data).split(b"\n\n")
        for frame in frames:
            if frame == b"data: [DONE]":
                continue
            delta = json.loads(frame[6:].decode())["choices"][0]["delta"]
            text.append(delta.get("content") or "")
            for call in delta.get("tool_calls", ()):
                if "id" in call:
                    calls.append(call)
                else:
                    calls[call["index"]]["function"]["arguments"] += call["function"]["arguments"]
    return "".join(text), calls


async def execute(tool, call):
    arguments = json.loads(call["function"]["arguments"])
    result = tool(**arguments) if inspect.iscoroutinefunction(tool) else asyncio.to_thread(tool, **arguments)
    return {"role": "tool", "tool_call_id": call["id"], "content": await result}


run = stream


def run_sync(agent, prompt):
    return asyncio.get_event_loop().run_until_complete(run(agent, prompt))
