"""A LangGraph graph as a Perdure run, with one step for each node.

    pip install langgraph langchain-openai
    OPENAI_API_KEY=... python examples/langgraph_graph.py

After a crash, the nodes that had finished come from the journal. The one that was cut off runs again from its top,
with every model or tool call in it, so its tools must be safe to repeat. This suits a graph whose state is its
messages and that runs one node at a time. Perdure does not see the model calls, so it counts no usage for them.
"""

import asyncio
from typing import Any

from langchain_core.messages import AIMessage, messages_from_dict, messages_to_dict
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

from perdure import Context, Runtime, workflow


def forecast(city: str) -> str:
    """Return the forecast for a city."""
    print(f"Looking up {city}.")
    return "rain"


async def think(state: MessagesState) -> dict[str, Any]:
    return {"messages": [await ChatOpenAI(model="gpt-4o-mini").bind_tools([forecast]).ainvoke(state["messages"])]}


builder = StateGraph(MessagesState)
builder.add_node("think", think)
builder.add_node("tools", ToolNode([forecast]))
builder.add_edge(START, "think")
builder.add_conditional_edges("think", tools_condition)
builder.add_edge("tools", "think")


async def next_node(ctx: Context, last: str, messages: list[dict[str, Any]]) -> dict[str, Any] | None:
    """Put a fresh graph where `last` left it, and run one node. Gives None if the graph has ended."""
    graph, config, done = builder.compile(InMemorySaver()), {"configurable": {"thread_id": ctx.run_id}}, None
    await graph.aupdate_state(config, {"messages": messages_from_dict(messages)}, as_node=last)
    async for mode, chunk in graph.astream(None, config, stream_mode=["messages", "updates"], interrupt_after="*"):
        if mode == "messages" and isinstance(chunk[0], AIMessage) and chunk[0].text:
            ctx.show(chunk[0].text)
        elif mode == "updates" and "__interrupt__" not in chunk:
            ((node, update),) = chunk.items()
            ctx.emit("node", node)
            done = {"node": node, "messages": messages_to_dict(update["messages"])}
    return done


@workflow
async def weather(ctx: Context, question: str) -> str:
    last, messages = START, [{"type": "human", "data": {"content": question}}]
    for _ in range(50):
        if not (done := await ctx.step("node", next_node, ctx, last, messages)):
            return messages_from_dict(messages)[-1].text
        last, messages = done["node"], messages + done["messages"]
    raise RuntimeError("The graph has not ended after 50 nodes.")


async def main() -> None:
    async with Runtime([weather]) as runtime:
        # The same key gives the same run, however often this file is started.
        run = await runtime.submit(weather, "What is the weather in Oslo?", idempotency_key="langgraph-oslo")
        async for event in run.events():
            if event.type == "text.delta":
                print(event.data["text"], end="", flush=True)
            elif event.type == "custom":
                print(f"[{event.data['name']}: {event.data['value']}]")
        print("Answer:", (await run.result()).output)


if __name__ == "__main__":
    asyncio.run(main())
