"""The pieces that every wire builds a request from. Each depends only on its arguments."""

import base64
import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic_core import to_json

from perdure.core.jsontext import plain
from perdure.core.messages import Media, ToolResult


def encode(value: Any) -> bytes:
    try:
        return to_json(value)
    except ValueError:
        return to_json(plain(value, "model request"))


def json_object(fields: dict[str, Any], **lists: list[bytes]) -> bytes:
    """`fields` as JSON, with each non-empty list of already encoded items added under its name."""
    members = [b'"%b":[%b]' % (name.encode(), b",".join(items)) for name, items in lists.items() if items]
    return b"{%b}" % b",".join([encode(fields)[1:-1], *members] if fields else members)


def merged(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Lay one mapping over another, level by level. A None on top stays, to remove the field later."""
    result = dict(under)
    for key, value in over.items():
        below = result.get(key)
        result[key] = merged(below, value) if isinstance(below, dict) and isinstance(value, dict) else value
    return result


def with_settings(fields: dict[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    if not settings:
        return fields
    return {key: value for key, value in merged(fields, settings).items() if value is not None}


def join_url(base_url: str, path: str) -> str:
    """Add a path, keeping any query such as Azure's `api-version`."""
    base, _, query = base_url.partition("?")
    url = base.rstrip("/") + path
    return f"{url}{'&' if '?' in path else '?'}{query}" if query else url


def fitting_id(call_id: str, pattern: re.Pattern[str], length: int = 24) -> str:
    """The id if it fits the provider's pattern, else a digest, so that a call and its result still agree."""
    if pattern.fullmatch(call_id):
        return call_id
    return base64.b32encode(hashlib.sha256(call_id.encode()).digest())[:length].decode()


def stop_list(stop: str | Sequence[str]) -> list[str]:
    return [stop] if isinstance(stop, str) else list(stop)


def result_text(result: ToolResult) -> str:
    if result.text and not result.text.isspace():
        return result.text
    return "The result is attached." if result.media else "(no output)"


def media_url(media: Media) -> str:
    return media.url or f"data:{media.media_type};base64,{media.data}"


def needs_words(media: Media) -> bool:
    """Whether no provider takes it as a file, though its type may be that of an image, a sound or a video."""
    return media.media_type == "image/svg+xml" or media.as_text() is not None


def media_as_text(media: Media) -> str:
    """What a model is told of a file that it cannot take. A text file is simply quoted."""
    label = f"{media.name or media.url or 'A file'} ({media.media_type})"
    if (text := media.as_text()) is not None:
        return f"{label}:\n{text}" if text else f"[{label} was attached, and is empty.]"
    if media.url or re.match(r"image/(?!svg)|audio/|video/|application/pdf", media.media_type):
        return f"[{label} was attached, but this model cannot read it.]"
    return (
        f"[{label} was attached, but this model cannot read it, because it is not UTF-8 text. "
        "If it holds text, saving it as UTF-8 text and attaching it again will help.]"
    )


def unfenced(text: str) -> str:
    """Models that are asked for JSON in words often put it in a code fence all the same."""
    return fence[1].strip() if (fence := re.fullmatch(r"\s*```(?:json)?(.*)```\s*", text, re.DOTALL)) else text
