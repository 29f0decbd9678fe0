"""The application that `chaos.py` torments. Each side effect adds a line to a file, so that a repeat shows."""

import asyncio
import os

from perdure import Agent, Context, OutcomeUnknown, Runtime, tool, workflow

MODEL = "openai-chat:gpt-4o-mini"


async def take_effect(ctx, what):
    # Named for the request, not for the run or the call: a repeat under a new id must count as one too.
    descriptor = os.open(os.environ["CHAOS_EFFECTS"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(descriptor, f"{ctx.metadata['number']} {what}\n".encode())
    os.close(descriptor)
    await asyncio.sleep(0.02)


async def lookup(ctx: Context, key: str) -> str:
    """Look a key up."""
    await take_effect(ctx, key)
    return "value"


plain = Agent("plain", model=MODEL, tools=[lookup])
gated = Agent("gated", model=MODEL, tools=[tool(lookup, approval=True)])


@workflow
async def parent(ctx: Context, prompt: str) -> str:
    try:
        await ctx.step("charge", take_effect, ctx, "charge", once=True)
    except OutcomeUnknown:
        ctx.emit("unknown")
    await ctx.sleep(0.05)
    return await ctx.call(gated, prompt)


runtime = Runtime([plain, gated, parent], concurrency=25)

if broker := os.environ.get("CHAOS_BROKER"):
    from celery import Celery

    from perdure.celery import attach

    app = Celery("chaos", broker=broker)
    app.conf.update(broker_connection_retry_on_startup=True, broker_connection_max_retries=None)
    attach(app, runtime)

if __name__ == "__main__":
    asyncio.run(runtime.work())
