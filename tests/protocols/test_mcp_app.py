"""The app that the tests of MCP serve, over HTTP and on stdio."""

import subprocess

from pydantic import BaseModel

from perdure import Agent, Context, tool, workflow
from perdure.core.messages import Media, Thinking
from perdure.testing import ScriptedModel, call

MARKER = "private-marker"


def calling(*parts):
    """A model that makes these calls, and then answers with the last result."""
    return ScriptedModel(respond=lambda r: list(parts) if len(r.messages) == 1 else f"Got {r.messages[-1].parts[0]}")


@tool(approval=True)
async def refund(note: str) -> str:
    return "refunded"


@tool(approval="user")
async def mail(to: str) -> str:
    return "mailed"


async def look_up(note: str) -> str:
    return MARKER


async def break_down() -> str:
    raise ValueError(MARKER)


class Tree(BaseModel):
    name: str
    children: list["Tree"] = []


def _secretive(request):
    if len(request.messages) > 1:
        return "Nothing to tell."
    return [Thinking(MARKER), call(look_up, note=MARKER), call(break_down)]


def _counting(request):
    return f"Message {len(request.messages)}"


_tree = ScriptedModel(respond=lambda _: {"name": "oak", "children": [{"name": "twig"}]})
chat = Agent("chat", model=ScriptedModel(respond=_counting), description="Counts.", access="users")
botanist = Agent("botanist", model=_tree, output=Tree, access="users")
cashier = Agent("cashier", model=calling(call(refund, note=MARKER)), tools=[refund], access="users")
postman = Agent("postman", model=calling(call(mail, to="bob")), tools=[mail])
boss = Agent("boss", model=calling(call(postman, input="Write")), tools=[postman], access="users")
spy = Agent(
    "spy", model=ScriptedModel(respond=_secretive), instructions=MARKER, tools=[look_up, break_down], access="users"
)


@workflow(access="users")
async def add(ctx: Context, a: int, b: int = 1) -> int:
    """Add two numbers.

    Args:
        a: The first.
    """
    ctx.emit("progress", "Carrying")
    ctx.emit("note", MARKER)
    return a + b


@workflow(access="users")
async def loose(ctx: Context) -> int:
    return "5"


@workflow(name="pick.size", access="users")
async def pick(ctx: Context) -> int:
    return await ctx.ask("Which size?", options=[1, 2]) + 10


@workflow(access="users")
async def nap(ctx: Context, seconds: float) -> str:
    ctx.emit("progress", ctx.run_id)
    await ctx.sleep(seconds)
    return "rested"


@workflow(access="users")
async def crash(ctx: Context) -> str:
    raise ValueError(MARKER)


@workflow(access="users")
async def draw(ctx: Context) -> list[str | Media]:
    return ["Here", Media.from_bytes(b"png", "image/png")]


@workflow(access="users")
async def noisy(ctx: Context) -> str:
    print("noise")
    await ctx.step("shell", subprocess.call, ["sh", "-c", "echo noise; cat"])
    return ctx.user


PROGRAMS = [chat, botanist, cashier, boss, spy, add, loose, pick, nap, crash, draw]
