from contextlib import asynccontextmanager

from drivers import INSTRUCTIONS, MAX_ROUNDS, MODELS
from perdure import Agent, Runtime


async def connect(wire, transport):
    return f"{wire}:{MODELS[wire]}"


def build(model, tools, hooks=()):
    return Agent("bench", model=model, instructions=INSTRUCTIONS, tools=tools, hooks=hooks, max_rounds=MAX_ROUNDS)


async def run(agent, prompt):
    return (await agent.run(prompt)).output


async def stream(agent, prompt):
    return "".join([event.data["text"] async for event in agent.stream(prompt) if event.type == "text.delta"])


def run_sync(agent, prompt):
    return agent.run_sync(prompt).output


@asynccontextmanager
async def stored(agent, database):
    async with Runtime([agent], database=database) as runtime:

        async def run(prompt):
            submitted = await runtime.submit("bench", prompt)
            return (await submitted.result()).output

        yield run
