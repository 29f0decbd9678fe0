"""Token counts without a tokenizer: good enough to size a context or to charge an unreported call."""

from collections.abc import Iterable

from perdure.core.jsontext import dumps
from perdure.core.messages import Media, Message, Native, Part, ToolCall, ToolResult
from perdure.core.model import ModelRequest

REPLY_TOKENS = 4_096
"""A `max_tokens` that any model accepts."""
_FRAMING_TOKENS = 4
_IMAGE_TOKENS = 1_200


class Allowance(int):
    """A `max_tokens` that only a budget set. A model that cannot write so many must not be sent it."""


def estimate_tokens(messages: Iterable[Message]) -> int:
    """Roughly how many tokens the messages take. Each message is measured once."""
    total = 0
    for message in messages:
        if (count := message.cache.get("tokens")) is None:
            count = message.cache["tokens"] = _FRAMING_TOKENS + sum(map(_part_tokens, message.parts))
        total += count
    return total


def request_tokens(request: ModelRequest) -> int:
    """The same for a whole request, with its instructions and schemas."""
    total = estimate_tokens(request.messages) + text_tokens(request.instructions)
    for tool in request.tools:
        if (count := tool.cache.get("tokens")) is None:
            count = tool.cache["tokens"] = text_tokens(tool.name + tool.description + dumps(tool.parameters))
        total += count
    return total + (text_tokens(dumps(request.output.schema)) if request.output else 0)


def text_tokens(text: str) -> int:
    # Bytes, not characters: one Chinese character is three bytes and about one token.
    return ((len(text) if text.isascii() else len(text.encode(errors="replace"))) + 3) // 4


def _part_tokens(part: Part) -> int:
    if isinstance(part, ToolCall):
        return _FRAMING_TOKENS + text_tokens(part.name + dumps(part.arguments))
    if isinstance(part, ToolResult):
        return _FRAMING_TOKENS + text_tokens(part.text) + sum(map(_part_tokens, part.media))
    if isinstance(part, Native):
        return text_tokens(dumps(part.native))
    if isinstance(part, Media):
        size = len(part.data or "") * 3 // 4
        if part.as_text() is not None:
            return size // 4
        # Providers scale images down, and charge other files by the page or the second.
        return _IMAGE_TOKENS if part.media_type.startswith("image/") else max(_IMAGE_TOKENS, size // 200)
    return text_tokens(part.text)
