import os

from pydantic_ai import Agent, PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta, UsageLimits

from drivers import INSTRUCTIONS, MAX_ROUNDS, MODELS, http_client

LIMITS = UsageLimits(request_limit=MAX_ROUNDS)


async def connect(wire, transport):
    if wire == "google":
        from google.genai import Client
        from pydantic_ai.models.google import GoogleModel
        from pydantic_ai.providers.google import GoogleProvider

        # Google's own client picks aiohttp; the provider's default is httpx.
        options = {"client": Client()} if transport == "aiohttp" else {"base_url": os.environ["GOOGLE_GEMINI_BASE_URL"]}
        return GoogleModel(MODELS[wire], provider=GoogleProvider(**options))
    if wire == "anthropic":
        from anthropic import AsyncAnthropic
        from pydantic_ai.models.anthropic import AnthropicModel
        from pydantic_ai.providers.anthropic import AnthropicProvider

        client = AsyncAnthropic(http_client=http_client(wire, transport))
        return AnthropicModel(MODELS[wire], provider=AnthropicProvider(anthropic_client=client))
    from openai import AsyncOpenAI
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    kind = OpenAIResponsesModel if wire == "openai" else OpenAIChatModel
    client = AsyncOpenAI(http_client=http_client(wire, transport))
    return kind(MODELS[wire], provider=OpenAIProvider(openai_client=client))


def build(model, tools):
    return Agent(model, name="bench", instructions=INSTRUCTIONS, tools=tools)


async def run(agent, prompt):
    return (await agent.run(prompt, usage_limits=LIMITS)).output


async def stream(agent, prompt):
    seen = []
    async with agent.run_stream_events(prompt, usage_limits=LIMITS) as events:
        async for event in events:
            if isinstance(event, PartDeltaEvent) and isinstance(event.delta, TextPartDelta):
                seen.append(event.delta.content_delta)
            elif isinstance(event, PartStartEvent) and isinstance(event.part, TextPart):
                seen.append(event.part.content)
    return "".join(seen)


def run_sync(agent, prompt):
    return agent.run_sync(prompt, usage_limits=LIMITS).output
