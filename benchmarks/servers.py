"""One framework's HTTP server on uvicorn, with the agent of workload A. `serving.py` starts this:

servers.py FRAMEWORK PORT DATABASE_URL
"""

import importlib
import sys

import uvicorn
from workloads import toolbox


async def agent_of(driver):
    driver = importlib.import_module(f"drivers.{driver}")
    return driver.build(await driver.connect("openai-chat", "aiohttp"), toolbox([]))


async def perdure(database):
    """Callers are end users with a JWT. Their quotas are counted, and set too high to be reached."""
    from perdure import Agent, Runtime, workflow
    from perdure.server import Quota, Server

    @workflow(access="users")
    async def idle(ctx):
        return await ctx.ask("Go on?")

    model, instructions = "openai-chat:gpt-4o-mini", importlib.import_module("drivers").INSTRUCTIONS
    agent = Agent("bench", model=model, instructions=instructions, tools=toolbox([]), access="users")
    quota = Quota(messages_per_minute=10**6, messages_per_day=10**6, executing_runs=10**3)
    return Server(Runtime([agent, idle], database=database), quota=quota)


async def agno(database):
    """AgentOS, with no database and no authentication."""
    from agno.os import AgentOS

    agent = await agent_of("agno")
    agent.id = "bench"
    return AgentOS(agents=[agent], telemetry=False).get_app()


async def pydantic_ai(database):
    """A FastAPI route that streams the answer's text, with no database and no authentication."""
    import json

    from fastapi import FastAPI
    from fastapi.responses import StreamingResponse

    app, agent = FastAPI(), await agent_of("pydantic_ai")

    @app.post("/runs")
    async def run(body: dict):
        async def events():
            async with agent.run_stream(body["input"]) as result:
                async for text in result.stream_text(delta=True, debounce_by=None):
                    yield f"data: {json.dumps({'text': text})}\n\n"

        return StreamingResponse(events(), media_type="text/event-stream")

    return app


async def main(framework, port, database):
    app = await globals()[framework](database)
    await uvicorn.Server(uvicorn.Config(app, port=int(port), log_level="error", access_log=False, backlog=8192)).serve()


if __name__ == "__main__":
    import uvloop

    uvloop.run(main(*sys.argv[1:]))
