"""What the model tests share: a way to call a model, and small replies on each wire."""

from perdure.core.messages import Message, ToolResult
from perdure.core.model import ModelRequest, ToolSpec
from perdure.models import Anthropic, Gemini, OpenAIChat, OpenAIResponses
from tests.provider import Response, says

WIRES = {"openai-chat": OpenAIChat, "openai-responses": OpenAIResponses, "anthropic": Anthropic, "gemini": Gemini}
NAMES = {
    "openai-chat": "gpt-5",
    "openai-responses": "gpt-5",
    "anthropic": "claude-haiku-4-5",
    "gemini": "gemini-3.5-flash",
}
HELLO = Message.user("Hello")
TOOL = ToolSpec("math.factorial", "Multiply.", {"type": "object", "properties": {"n": {"type": "integer"}}})


def connect(wire, provider, name=None, **options):
    return WIRES[wire](name or NAMES[wire], **{"base_url": provider.url, "api_key": "test-key", **options})


async def ask(model, *messages, seen=None, **fields):
    if seen is not None:
        fields["on_delta"] = lambda type, text: seen.append((type, text))
    return await model.respond(ModelRequest(model, messages or [HELLO], **fields))


def shown(seen, kind="text.delta"):
    return "".join(text for type, text in seen if type == kind)


def results(message, text="ok", media=()):
    return Message(
        "tool", tuple(ToolResult(c.call_id, c.name, text, "ok", c.provider_id, media) for c in message.calls)
    )


def anthropic(*blocks, stop="end_turn"):
    events = [
        {"type": "message_start", "message": {"usage": {"input_tokens": 3, "cache_creation_input_tokens": 12_000}}}
    ]
    events += [{"type": "content_block_start", "index": i, "content_block": b} for i, b in enumerate(blocks)]
    end = {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": {"output_tokens": 5}}
    return Response([*events, end])


def responses(*items, **fields):
    return Response([{"type": "response.completed", "response": {"output": items, **fields}}])


def gemini(*parts, finish="STOP"):
    return Response([{"candidates": [{"content": {"parts": parts}, "finishReason": finish}]}])


def answer(wire, text="Hi"):
    return {
        "openai-chat": says(text),
        "openai-responses": responses({"type": "message", "content": [{"type": "output_text", "text": text}]}),
        "anthropic": anthropic({"type": "text", "text": text}),
        "gemini": gemini({"text": text}),
    }[wire]
