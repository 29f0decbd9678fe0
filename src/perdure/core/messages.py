"""Provider-neutral messages. Treat them as immutable: wires cache their encoding on them."""

import base64
import hashlib
import mimetypes
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar, Literal

from perdure.core.errors import UsageError
from perdure.core.ids import new_id
from perdure.core.jsontext import as_text, loads, plain

Outcome = Literal["ok", "error", "denied", "unknown", "cancelled"]
_NEVER_TEXT = {"application/pdf", "image/png", "image/jpeg", "image/gif", "image/webp", "audio/wav", "audio/mpeg"}


@dataclass(slots=True)
class Text:
    type: ClassVar[str] = "text"
    text: str
    native: dict[str, Any] | None = None
    """Plain JSON that the provider needs back with this part, such as a signature."""


@dataclass(slots=True)
class Thinking:
    type: ClassVar[str] = "thinking"
    text: str
    native: dict[str, Any] | None = None


@dataclass(slots=True)
class Native:
    """A block that only its provider understands, such as a provider-side tool's. It goes back unchanged."""

    type: ClassVar[str] = "native"
    native: dict[str, Any]


@dataclass(slots=True)
class Media:
    """An image, a PDF, audio or another file, as base64 `data` or as a `url` that the provider fetches."""

    type: ClassVar[str] = "media"
    media_type: str
    data: str | None = field(default=None, repr=False)
    url: str | None = None
    name: str | None = None

    @classmethod
    def from_bytes(cls, content: bytes, media_type: str, name: str | None = None) -> "Media":
        return cls(media_type, base64.b64encode(content).decode(), name=name)

    @classmethod
    def from_path(cls, path: str | Path) -> "Media":
        media_type = mimetypes.guess_type(path)[0]
        media = cls.from_bytes(Path(path).read_bytes(), media_type or "text/plain", Path(path).name)
        if not media_type and media.as_text() is None:
            raise UsageError(f"The type of {str(path)!r} is unknown. Use Media.from_bytes(content, media_type).")
        return media

    def as_text(self) -> str | None:
        """What a model is quoted, if the file is UTF-8 text. Types mislead: a browser calls a `.ts` file a video."""
        if self.data is None or (self.data and self.media_type in _NEVER_TEXT):
            return None
        with suppress(ValueError):  # its start gives a video away, and each call of a model asks again
            if b"\0" in base64.b64decode(self.data[:1024]):
                return None
        try:
            text = base64.b64decode(self.data).decode("utf-8-sig")
        except ValueError:
            return None
        return None if "\0" in text else text


@dataclass(slots=True)
class ToolCall:
    type: ClassVar[str] = "tool_call"
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    call_id: str = field(default_factory=lambda: new_id("call"))
    """Perdure's own id: unique and URL-safe."""
    provider_id: str | None = None
    """The provider's id, for the wire. None where it was empty or repeated."""
    problem: str | None = None
    """Why the call must not run. The model is told this."""
    native: dict[str, Any] | None = None

    @classmethod
    def parse(
        cls, name: str, arguments: Any, provider_id: str | None = None, native: dict[str, Any] | None = None
    ) -> "ToolCall":
        """Build a call from arguments as a provider sent them: JSON text, or a decoded value."""
        if not isinstance(name, str):
            raise TypeError(f"a tool's name is a {type(name).__name__}")
        problem = None
        try:
            if isinstance(arguments, str):
                arguments = loads(arguments) if arguments.strip() else None
            arguments = plain(arguments, "arguments")
        except (ValueError, UsageError) as error:
            arguments, problem = None, f"The arguments were cut off or are not valid JSON ({error})."
        if arguments is not None and not isinstance(arguments, dict):
            arguments, problem = None, "The arguments must be a JSON object with one key per parameter."
        return cls(
            name, arguments or {}, new_id("call"), as_text(provider_id) if provider_id else None, problem, native
        )


@dataclass(slots=True)
class ToolResult:
    type: ClassVar[str] = "tool_result"
    call_id: str
    name: str
    text: str
    outcome: Outcome = "ok"
    provider_id: str | None = None
    """The same as its call's."""
    media: tuple[Media, ...] = ()


Part = Text | Thinking | Native | Media | ToolCall | ToolResult
_PARTS: dict[str, type[Part]] = {p.type: p for p in (Text, Thinking, Native, Media, ToolCall, ToolResult)}


@dataclass(slots=True)
class Message:
    """A `tool` message follows each assistant message that has calls, with all their results in order."""

    role: Literal["user", "assistant", "tool"]
    parts: tuple[Part, ...]
    model: str | None = None
    """The `Model.name` that wrote it. Native data goes back only to that model."""
    cache: dict[Any, Any] = field(default_factory=dict, init=False, repr=False, compare=False)
    """Work derived from this message alone, such as its bytes on a wire."""

    @classmethod
    def user(cls, text: str) -> "Message":
        return cls("user", (Text(text),))

    @property
    def text(self) -> str:
        return "".join([part.text for part in self.parts if type(part) is Text])

    @property
    def calls(self) -> list[ToolCall]:
        return [part for part in self.parts if type(part) is ToolCall]

    @property
    def results(self) -> list[ToolResult]:
        return [part for part in self.parts if type(part) is ToolResult]

    def to_json(self) -> dict[str, Any]:
        data = {"role": self.role, "parts": [part_to_json(part) for part in self.parts]}
        return {**data, "model": self.model} if self.model else data

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Message":
        return cls(data["role"], tuple(map(part_from_json, data["parts"])), data.get("model"))


def part_to_json(part: Part) -> dict[str, Any]:
    data: dict[str, Any] = {"type": part.type}
    for name in part.__slots__:
        if (value := getattr(part, name)) is not None and value != ():
            data[name] = [part_to_json(item) for item in value] if name == "media" else value
    return data


def part_from_json(data: dict[str, Any]) -> Part:
    fields = dict(data)
    if "media" in fields:
        fields["media"] = tuple(map(part_from_json, fields["media"]))
    return _PARTS[fields.pop("type")](**fields)


def content_to_json(content: Any) -> Any:
    """Prepare what a user or a tool said for `plain`, keeping any `Media` in it recognisable."""
    if isinstance(content, Media):
        content = [content]
    if isinstance(content, list | tuple) and any(isinstance(item, Media) for item in content):
        return [part_to_json(item) if isinstance(item, Media) else item for item in content]
    return content


def content_parts(content: Any) -> tuple[Text | Media, ...]:
    """The parts of stored content. Anything that holds no media is one text."""
    if isinstance(content, list) and any(map(_is_media, content)):
        return tuple(part_from_json(item) if _is_media(item) else Text(as_text(item)) for item in content)  # type: ignore[misc]
    return (Text(as_text(content)),)


def _is_media(item: Any) -> bool:
    return (
        isinstance(item, dict)
        and item.get("type") == "media"
        and {"type", "media_type"} < item.keys() <= {"type", *Media.__slots__}
        and all(isinstance(value, str) for value in item.values())
    )


@lru_cache(maxsize=4096)
def wire_name(name: str) -> str:
    """A tool's name as every provider accepts it. The same name always gives the same alias."""
    alias = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    if not re.match(r"[A-Za-z_]", alias):
        alias = "_" + alias
    if len(alias) > 64 or not name.isascii():
        alias = f"{alias[:55]}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"
    return alias
