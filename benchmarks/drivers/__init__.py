"""One module for each framework, set up as its own documentation advises. Each has:

    async connect(wire, transport) -> model      the provider's address and key are in the environment
    build(model, tools) -> agent
    async run(agent, prompt) -> answer
    async stream(agent, prompt) -> the text deltas that a caller saw, joined
    run_sync(agent, prompt) -> answer

A driver imports a provider's SDK only when its wire is used, so that none weighs on another's figures.
"""

INSTRUCTIONS = "You are a helpful assistant."
MODELS = {
    "openai-chat": "gpt-4o-mini",
    "openai": "gpt-4o-mini",
    "anthropic": "claude-haiku-4-5",
    "google": "gemini-2.5-flash",
}
MAX_ROUNDS = 100


def http_client(wire, transport):
    """The aiohttp client that the OpenAI and Anthropic SDKs document, or None for their default."""
    if transport != "aiohttp":
        return None
    if wire == "anthropic":
        from anthropic import DefaultAioHttpClient
    else:
        from openai import DefaultAioHttpClient
    return DefaultAioHttpClient()
