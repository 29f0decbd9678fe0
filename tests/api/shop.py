"""The programs that the HTTP tests serve. All that an end user must not see holds `PRIVATE`."""

import asyncio
import json
import os
from pathlib import Path

from perdure import Agent, Context, Runtime, ToolError, tool, workflow
from perdure.core.errors import ModelError
from perdure.core.messages import Text, Thinking
from perdure.server import Quota, Server
from perdure.testing import ScriptedModel, call

PRIVATE = "s3cr3t"


def lookup(ctx: Context, query: str) -> str:
    """Look something up."""
    ctx.state["note"] = f"{PRIVATE}-state"
    ctx.emit("audit", f"{PRIVATE}-custom")
    ctx.emit("progress", "Looking")
    return f"{PRIVATE}-result"


def broken(query: str) -> str:
    """Raise."""
    raise RuntimeError(f"{PRIVATE}-exception")


def objects(query: str) -> str:
    """Tell the model no."""
    raise ToolError(f"{PRIVATE}-objection")


@tool(approval=True)
def refund(ctx: Context, query: str) -> str:
    """Refund an order."""
    return f"{ctx.user} got {query}"


@tool(approval="user")
def share(query: str) -> str:
    """Share an address."""
    return "shared"


async def reply(request):
    """Obey the last message: `use TOOL...`, `slow GATE`, `flood` or `fail`. Anything else is echoed."""
    last = request.messages[-1]
    verb, _, rest = last.text.partition(" ")
    if last.role == "tool":
        return "Done."
    if verb == "use":
        made = [
            call(
                name, **{"input" if name == "clerk" else "query": "home" if name == "share" else f"{PRIVATE}-argument"}
            )
            for name in rest.split()
        ]
        return [Thinking(f"{PRIVATE}-thinking", {"signature": f"{PRIVATE}-signature"}), Text("One moment."), *made]
    if verb == "fail":
        raise ModelError(f"{PRIVATE}-provider", code="bad_request")
    if verb == "slow":
        request.on_delta("text.delta", "Hel")
        while not Path(rest).exists():  # noqa: ASYNC110, ASYNC240 (a file, since another process may open the gate)
            await asyncio.sleep(0.01)
        request.on_delta("text.reset", "")
        return "Hello there."
    if verb == "flood":
        return ("x" * 100_000 + " ") * 160
    return f"You said {last.text}" + "".join(f" [{part.name}]" for part in last.parts if part.type == "media")


clerk = Agent("clerk", model=ScriptedModel(respond=lambda _: f"{PRIVATE}-child"), description="Helps.")


def agent(name, **options):
    tools = [lookup, broken, objects, refund, share, clerk]
    return Agent(name, model=ScriptedModel(respond=reply), instructions=f"{PRIVATE}-rules", tools=tools, **options)


@workflow(access="users")
async def survey(ctx: Context, input: str) -> str:
    """Ask the user, or an operator."""
    await ctx.step("prepare", lambda: f"{PRIVATE}-step")
    if input == "crash":
        raise RuntimeError(f"{PRIVATE}-crash")
    if input == "operator":
        await ctx.ask(f"{PRIVATE}-question", of="operator")
        return "asked"
    return await ctx.ask("Which colour?", options=["red", "blue"])


@workflow(access="users")
async def desk(ctx: Context, input: object) -> str:
    return await ctx.call(support, input)


support = agent("support", access="users", description="Answers customers.")
PROGRAMS = [support, agent("greeter", access="anyone"), agent("internal"), survey, desk]


def server():
    """For `ServerProcess`."""
    return Server(Runtime(PROGRAMS), quota=Quota(**json.loads(os.environ.get("QUOTA", "{}"))))
