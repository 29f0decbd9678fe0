from langchain.agents import create_agent
from langchain_core.messages import AIMessageChunk

from drivers import INSTRUCTIONS, MAX_ROUNDS, MODELS, http_client

CONFIG = {"recursion_limit": 2 * MAX_ROUNDS}


async def connect(wire, transport):
    if wire == "google":
        from langchain_google_genai import ChatGoogleGenerativeAI

        return ChatGoogleGenerativeAI(model=MODELS[wire])
    client = http_client(wire, transport)
    if wire == "anthropic":
        from langchain_anthropic import ChatAnthropic

        return ChatAnthropic(model=MODELS[wire], http_async_client=client)
    from langchain_openai import ChatOpenAI

    return ChatOpenAI(
        model=MODELS[wire], use_responses_api=wire == "openai", stream_usage=True, http_async_client=client
    )


def build(model, tools):
    return create_agent(model, tools, system_prompt=INSTRUCTIONS)


async def run(agent, prompt):
    return (await agent.ainvoke({"messages": prompt}, CONFIG))["messages"][-1].text


async def stream(agent, prompt):
    messages = agent.astream({"messages": prompt}, CONFIG, stream_mode="messages")
    return "".join([message.text async for message, _ in messages if isinstance(message, AIMessageChunk)])


def run_sync(agent, prompt):
    return agent.invoke({"messages": prompt}, CONFIG)["messages"][-1].text
