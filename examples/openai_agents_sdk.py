"""An agent of the OpenAI Agents SDK as a Perdure run, with one step for each turn.

    pip install openai-agents
    OPENAI_API_KEY=... python examples/openai_agents_sdk.py

A turn is one model call and the tools that it asks for. After a crash, the turns that had finished come from the
journal. The one that was cut off runs again, model call and all, so its tools must be safe to repeat. Perdure does
not see the model calls, so it counts no usage for them.
"""

import asyncio
from typing import Any

from agents import Agent, Runner, function_tool, set_default_openai_api, set_tracing_disabled

from perdure import Context, Runtime, workflow

set_tracing_disabled(True)  # or the SDK uploads each turn to OpenAI
set_default_openai_api("chat_completions")  # which any compatible server at OPENAI_BASE_URL speaks too


@function_tool
def forecast(city: str) -> str:
    """Return the forecast for a city."""
    print(f"Looking up {city}.")
    return "rain"


forecaster = Agent(name="forecaster", model="gpt-4o-mini", tools=[forecast])
AGENTS = {agent.name: agent for agent in [forecaster]}  # list every agent that a handoff can reach


async def next_turn(ctx: Context, agent: str, items: list[Any]) -> dict[str, Any]:
    result = Runner.run_streamed(AGENTS[agent], items)
    try:
        async for event in result.stream_events():
            if event.type == "run_item_stream_event":
                ctx.emit("item", event.name)
            elif event.type == "raw_response_event" and event.data.type == "response.created":
                result.cancel(mode="after_turn")
            elif event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
                ctx.show(event.data.delta)
    finally:
        result.cancel()  # the SDK works in a task of its own, which must stop if this run is cancelled
    return {"agent": result.last_agent.name, "items": result.to_input_list()[len(items) :], "out": result.final_output}


@workflow
async def sdk_weather(ctx: Context, question: str) -> str:
    agent, items = forecaster.name, [{"role": "user", "content": question}]
    for _ in range(50):
        turn = await ctx.step("turn", next_turn, ctx, agent, items)
        if turn["out"] is not None:
            return turn["out"]
        agent, items = turn["agent"], items + turn["items"]
    raise RuntimeError("The agent has not answered after 50 turns.")


async def main() -> None:
    async with Runtime([sdk_weather]) as runtime:
        # The same key gives the same run, however often this file is started.
        run = await runtime.submit(sdk_weather, "What is the weather in Oslo?", idempotency_key="agents-sdk-oslo")
        async for event in run.events():
            if event.type == "text.delta":
                print(event.data["text"], end="", flush=True)
            elif event.type == "custom":
                print(f"[{event.data['name']}: {event.data['value']}]")
        print("Answer:", (await run.result()).output)


if __name__ == "__main__":
    asyncio.run(main())
