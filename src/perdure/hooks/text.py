"""The text in JSON content, which is how hooks get inputs and tool results. Attached files are not text."""

from collections.abc import Callable
from typing import Any


def map_text(content: Any, change: Callable[[str], str]) -> Any:
    """Change each string, key and whole number. A card number may well come as a number."""
    if isinstance(content, str):
        return change(content)
    if type(content) is int:
        changed = change(str(content))
        return content if changed == str(content) else changed
    if isinstance(content, list | tuple):
        return [map_text(item, change) for item in content]
    if not isinstance(content, dict) or (content.get("type") == "media" and "media_type" in content):
        return content
    result = {}
    for key, item in content.items():
        name = change(str(key))
        while name in result:  # two keys that were masked alike must not become one
            name += "_"
        result[name] = map_text(item, change)
    return result


def text_of(content: Any) -> str:
    found: list[str] = []

    def collect(text: str) -> str:
        found.append(text)
        return text

    map_text(content, collect)
    return "\n".join(found)
