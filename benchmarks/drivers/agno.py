from agno.agent import Agent

from drivers import INSTRUCTIONS, MODELS, http_client


async def connect(wire, transport):
    if wire == "google":
        from agno.models.google import Gemini

        return Gemini(id=MODELS[wire])
    if wire == "anthropic":
        from agno.models.anthropic import Claude

        return Claude(id=MODELS[wire], http_client=http_client(wire, transport))
    from agno.models.openai import OpenAIChat, OpenAIResponses

    kind = OpenAIResponses if wire == "openai" else OpenAIChat
    return kind(id=MODELS[wire], http_client=http_client(wire, transport))


def build(model, tools):
    return Agent(model=model, instructions=INSTRUCTIONS, tools=tools, telemetry=False)


async def run(agent, prompt):
    return (await agent.arun(prompt, stream=False)).content


async def stream(agent, prompt):
    events = agent.arun(prompt, stream=True)
    return "".join([event.content async for event in events if event.event == "RunContent" and event.content])


def run_sync(agent, prompt):
    return agent.run(prompt, stream=False).content
