"""The programs of the HTTP suite, and two that use the ORM."""

import time
from pathlib import Path

from perdure import Agent, Context, workflow
from perdure.django import aget_user, get_user
from perdure.testing import ScriptedModel, call
from tests.api.shop import PROGRAMS

support, greeter, internal, survey, desk = PROGRAMS


def pack(ctx: Context, gate: str) -> str:
    """Leave a mark beside the gate, and go on once that exists."""
    name = str(get_user(ctx))
    with Path(f"{gate}.marks").open("a") as marks:
        marks.write("x")
    while not Path(gate).exists():
        time.sleep(0.01)
    return name


def _respond(request):
    return "Packed." if (last := request.messages[-1]).role == "tool" else call("pack", gate=last.text)


packer = Agent("packer", model=ScriptedModel(respond=_respond), tools=[pack], access="users")


@workflow(access="users")
async def names(ctx: Context, input: str) -> list:
    async def name():
        return str(await aget_user(ctx))

    return [await ctx.step("sync", lambda: str(get_user(ctx))), await ctx.step("async", name)]
