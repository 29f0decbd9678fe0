"""The text in JSON content, which is how hooks get inputs and tool results. It is all that a model reads as text."""

import base64
import json
import re
from array import array
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from perdure import Media, Message

_FILE_KEYS = {"type", "media_type", "data", "url", "name"}
_ESCAPE = re.compile(r"\\\\|\\u(?i:d[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|[0-9a-f]{4})")


def map_text(content: Any, change: Callable[[str], str]) -> Any:
    """Change each string, key and number, and each attached text file."""
    if not isinstance(content, list | tuple):
        return _map(content, change)
    return [(_map_file if _is_file(item) else _map)(item, change) for item in content]


def _is_file(item: Any) -> bool:
    """Only this shape, and only in the outermost list, is sent as a file. Anything like it is sent as JSON text."""
    return (
        isinstance(item, dict)
        and item.get("type") == "media"
        and {"type", "media_type"} < item.keys() <= _FILE_KEYS
        and all(isinstance(value, str) for value in item.values())
    )


def _map_file(file: dict[str, str], change: Callable[[str], str]) -> dict[str, str]:
    labels = (
        ["name", "media_type"] if re.fullmatch(r"\w+://\S+", file.get("url", "")) else ["name", "media_type", "url"]
    )
    changed = file | {key: change(file[key]) for key in labels if key in file}
    # By the changed type, since that is the one that a wire will see.
    text, encoding = Media(changed["media_type"], file.get("data")).as_text(), "utf-8"
    if text is None and re.match(r"text/|application/(.*\+)?(json|xml|yaml)$", file["media_type"]):
        with suppress(KeyError, ValueError):  # no model is shown it, but it is stored. Latin-1 keeps every other byte.
            text = base64.b64decode(file["data"]).decode(encoding := "latin-1")
    if text and (new := change(text)) != text:
        changed["data"] = base64.b64encode(new.encode(encoding, "replace")).decode()
    return changed


def _map(content: Any, change: Callable[[str], str]) -> Any:
    if isinstance(content, str):
        return change(content)
    if type(content) in (int, float):  # a card number may well come as one
        changed = change(str(content))
        return content if changed == str(content) else changed
    if isinstance(content, list | tuple):
        return [_map(item, change) for item in content]
    if not isinstance(content, dict):
        return content
    result = {}
    for key, item in content.items():
        name = change(str(key))
        while name in result:  # two keys that were masked alike must not become one
            name += "_"
        result[name] = _map(item, change)
    return result


def unescaped(text: str) -> tuple[str, Sequence[int]]:
    """The text with JSON's escapes of characters read, and where in the original each character and the end are."""
    places, done = array("I"), 0  # a list would take 40 bytes for each character

    def read(escape: re.Match[str]) -> str:
        nonlocal done
        if len(character := json.loads(f'"{escape[0].lower()}"')) != 1 or character == "\\":
            return escape[0]
        places.extend(range(done, escape.start() + 1))
        done = escape.end()
        return str(character)

    result = _ESCAPE.sub(read, text)
    places.extend(range(done, len(text) + 1))
    return result, places


def holds_json(text: str) -> bool:
    """Whether it is JSON, with or without a fence around it."""
    try:
        json.loads(text.strip().strip("`").removeprefix("json"))
    except (ValueError, RecursionError):
        return False
    return True


def text_of(content: Any) -> str:
    found: list[str] = []

    def collect(text: str) -> str:
        found.append(text)
        return text

    map_text(content, collect)
    return "\n".join(found)


def said_by_user(messages: Iterable[Message], *more: Any) -> str:
    """The text of the user's messages, and then of more content."""
    parts = [part for message in messages if message.role == "user" for part in message.to_json()["parts"]]
    said = [text_of([part.get("text", part) for part in parts])] if parts else []
    return "\n".join([*said, *map(text_of, more)])
