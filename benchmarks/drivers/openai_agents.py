from agents import (
    Agent,
    ModelSettings,
    OpenAIChatCompletionsModel,
    OpenAIResponsesModel,
    Runner,
    function_tool,
    set_tracing_disabled,
)
from openai import AsyncOpenAI

from drivers import INSTRUCTIONS, MAX_ROUNDS, MODELS, http_client

SETTINGS = ModelSettings(include_usage=True)


async def connect(wire, transport):
    set_tracing_disabled(True)
    kind = OpenAIResponsesModel if wire == "openai" else OpenAIChatCompletionsModel
    return kind(MODELS[wire], AsyncOpenAI(http_client=http_client(wire, transport)))


def build(model, tools):
    tools = [function_tool(tool) for tool in tools]
    return Agent(name="bench", instructions=INSTRUCTIONS, model=model, model_settings=SETTINGS, tools=tools)


async def run(agent, prompt):
    return (await Runner.run(agent, prompt, max_turns=MAX_ROUNDS)).final_output


async def stream(agent, prompt):
    seen = []
    async for event in Runner.run_streamed(agent, prompt, max_turns=MAX_ROUNDS).stream_events():
        if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
            seen.append(event.data.delta)
    return "".join(seen)


def run_sync(agent, prompt):
    return Runner.run_sync(agent, prompt, max_turns=MAX_ROUNDS).final_output
