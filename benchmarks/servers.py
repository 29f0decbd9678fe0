"""One framework's HTTP server on uvicorn, with the agent of workload A. `serving.py` starts this:

servers.py FRAMEWORK PORT DATABASE_URL
"""

import asyncio
import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import uvicorn
from workloads import toolbox

QUOTA = {"messages_per_minute": 10**6, "messages_per_day": 10**6, "executing_runs": 10**3}
"""Perdure's callers are end users with a JWT. Their quotas are counted, and set too high to be reached."""


async def agent_of(driver):
    driver = importlib.import_module(f"drivers.{driver}")
    return driver.build(await driver.connect("openai-chat", "aiohttp"), toolbox([]))


def programs():
    from perdure import Agent, workflow

    @workflow(access="users")
    async def idle(ctx):
        return await ctx.ask("Go on?")

    model, instructions = "openai-chat:gpt-4o-mini", importlib.import_module("drivers").INSTRUCTIONS
    return [Agent("bench", model=model, instructions=instructions, tools=toolbox([]), access="users"), idle]


async def perdure(database):
    from perdure import Runtime
    from perdure.server import Quota, Server

    return Server(Runtime(programs(), database=database), quota=Quota(**QUOTA))


async def django(database):
    """Perdure's app in a project as `startproject` makes it, but with DEBUG off."""
    from django.core.asgi import get_asgi_application
    from django.core.management import call_command

    path = Path(database.removeprefix("sqlite:///"))
    command = [sys.executable, "-m", "django", "startproject", "project", path.parent]
    await asyncio.to_thread(subprocess.check_call, command)
    files = {
        "settings.py": "DEBUG, ALLOWED_HOSTS = False, ['127.0.0.1']\nINSTALLED_APPS += ['perdure.django', 'project']\n"
        f"DATABASES['default']['NAME'] = {str(path)!r}\nPERDURE = {{'QUOTA': {QUOTA}}}",
        "urls.py": "from django.urls import include\nurlpatterns.append(path('', include('perdure.django.urls')))",
        "agents.py": "from servers import programs\nbench, idle = programs()",
    }
    for name, source in files.items():
        with (path.parent / "project" / name).open("a") as file:
            file.write(f"\n{source}\n")
    sys.path.insert(0, str(path.parent))
    os.environ["DJANGO_SETTINGS_MODULE"] = "project.settings"
    application = get_asgi_application()
    await asyncio.to_thread(call_command, "migrate")
    return application


async def django_alone(database):
    """The same project, where a view of its own streams the answer at once, with no agent behind it."""
    from django.http import StreamingHttpResponse
    from django.urls import get_resolver, path
    from django.views.decorators.csrf import csrf_exempt

    async def events():
        yield f"data: {json.dumps({'text': ' '.join(f't{i}' for i in range(20))})}\n\n"

    @csrf_exempt
    async def view(request):
        return StreamingHttpResponse(events(), content_type="text/event-stream")

    application = await django(database)
    get_resolver().url_patterns.insert(0, path("runs", view))
    return application


async def agno(database):
    """AgentOS, with no database and no authentication."""
    from agno.os import AgentOS

    agent = await agent_of("agno")
    agent.id = "bench"
    return AgentOS(agents=[agent], telemetry=False).get_app()


async def pydantic_ai(database):
    """A FastAPI route that streams the answer's text, with no database and no authentication."""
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
    options = {"log_level": "error", "access_log": False, "backlog": 8192, "timeout_keep_alive": 75}
    await uvicorn.Server(uvicorn.Config(app, port=int(port), **options)).serve()


if __name__ == "__main__":
    import uvloop

    from perdure.core.collector import collect_less_often

    collect_less_often()  # as `perdure serve` does, so every framework gets it
    uvloop.run(main(*sys.argv[1:]))
