"""OpenAI's Chat Completions, and the many services that speak nearly the same."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal
from urllib.parse import urlsplit

from perdure.core.errors import UsageError
from perdure.core.messages import Media, Message, Native, Text, Thinking, ToolCall, ToolResult, wire_name
from perdure.core.model import ModelRequest, ToolSpec
from perdure.models.chat_reader import ChatReader
from perdure.models.encoding import (
    encode,
    fitting_id,
    join_url,
    json_object,
    media_as_text,
    media_url,
    needs_words,
    result_text,
    with_settings,
)
from perdure.models.schema import asking_for, object_root, openai_strict
from perdure.models.services import is_openai_model
from perdure.models.wire import Wire


@dataclass(frozen=True, slots=True)
class Profile:
    """How a service departs from the others. Override any field with `profile={...}`."""

    schemas: Literal["always", "without_tools", "never"] = "without_tools"
    """When `response_format` is used. On most servers it would stop the model from calling tools."""
    max_tokens_field: str = "max_tokens"
    system_role: str = "system"
    stream_usage: bool = True
    """Whether to send `stream_options`."""
    echo_thinking: Literal["always", "with_calls", "never"] = "with_calls"
    """When thinking goes back, in the field that it came in: on every message, or only beside tool calls."""
    think_tags: Literal["optional", "opened", "never"] = "optional"
    """Inline `<think>`. With "opened" the chat template wrote the tag, so a reply starts inside it."""
    id_pattern: str = r"[\w.:-]{1,40}"
    """Call ids that do not fit become nine letters and digits."""
    media: tuple[str, ...] = ("image/", "audio/", "application/pdf")
    """The starts of the media types that the model takes. It is told of the others in words."""
    image_urls: bool = True
    """Whether the server fetches an image that is given by its URL."""
    user_after_tool: bool = True
    """Whether a user message may directly follow a tool result."""
    signed_calls: bool = False
    """Whether each round needs Gemini's thought signature."""
    cache_control: bool = False
    """Whether prompt caching must be asked for."""
    reports_cost: bool = False
    truncates: bool = False
    """Whether the server silently drops the start of a prompt that is too long."""


_IMAGES = ("image/",)
_OPENAI = Profile(schemas="always", max_tokens_field="max_completion_tokens")
_PROFILES = {
    "azure": _OPENAI,
    "cohere": Profile(stream_usage=False, media=_IMAGES),
    "deepseek": Profile(schemas="never", echo_thinking="always", media=()),
    "groq": Profile(schemas="never", media=_IMAGES),
    "llamacpp": Profile(media=("image/", "audio/")),
    "mistral": Profile(stream_usage=False, id_pattern=r"[A-Za-z0-9]{9}", media=_IMAGES, user_after_tool=False),
    "ollama": Profile(media=("image/jpeg", "image/png", "image/webp"), image_urls=False, truncates=True),
    # Many of its upstreams ignore `response_format` without saying so.
    "openrouter": Profile(schemas="never", reports_cost=True),
    "vllm": Profile(media=("image/", "audio/")),
}
_API_PATHS = {"azure": "/openai/v1", "groq": "/openai/v1", "llamacpp": "/v1", "ollama": "/v1", "vllm": "/v1"}
_RESULT_THEN_USER = b'"role":"tool"},{"role":"user"'
_BRIDGED = b'"role":"tool"},{"role":"assistant","content":"I have the results."},{"role":"user"'
_UNCUT_TOKENS = 4_096
"""Ollama's smallest default window."""
_WORD = r"[^\s!-/:-@\[-`{-~]{1,16}"
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}


def _profile(service: str, name: str) -> Profile:
    if service == "openrouter":
        return replace(_PROFILES[service], cache_control=name.startswith("anthropic/"))
    if service == "deepseek" and "flash" in name:
        return replace(_PROFILES[service], media=_IMAGES)
    if service in _PROFILES:
        return _PROFILES[service]
    if is_openai_model(name):
        return _OPENAI
    if name.startswith("deepseek-"):
        return _PROFILES["deepseek"]
    return Profile(signed_calls=name.startswith(("gemini-", "google/gemini-")))


class OpenAIChat(Wire):
    """A model that speaks Chat Completions. It takes the options of `Wire`, and a `profile`."""

    default_service = "openai-chat"

    def __init__(self, name: str, *, profile: Profile | Mapping[str, Any] | None = None, **options: Any) -> None:
        super().__init__(name, **options)
        if not isinstance(profile, Profile):
            if unknown := set(profile or ()) - set(Profile.__slots__):
                raise UsageError(f"A profile has no {min(unknown)!r}. It has {', '.join(Profile.__slots__)}.")
            profile = replace(_profile(self.service.name, name), **profile or {})
        self.profile = profile
        self._cache_key += repr(profile)
        self._id_pattern = re.compile(profile.id_pattern, re.ASCII)

    def _url(self, base_url: str) -> str:
        if self.service.name == "ollama":
            # OLLAMA_HOST also tells the server where to listen, so it is often a bare host, or all interfaces.
            if "://" not in base_url:
                base_url = f"http://{base_url}" if re.search(r":\d+(/|$)", base_url) else f"http://{base_url}:11434"
            base_url = re.sub(r"//(0\.0\.0\.0|\[::\])?:", "//127.0.0.1:", base_url, count=1)
        bare = not urlsplit(base_url).path.strip("/")
        return join_url(base_url, (_API_PATHS.get(self.service.name, "") if bare else "") + "/chat/completions")

    def _key_headers(self, key: str) -> dict[str, str]:
        return {"api-key": key} if key and self.service.name == "azure" else super()._key_headers(key)

    def _reader(self, request: ModelRequest) -> ChatReader:
        profile, words = self.profile, 0
        if profile.truncates and not self._context_window:
            # Only its count of tokens shows a cut. Few tokens hold two words, but many hold over eight bytes.
            parts = (part for message in request.messages for part in message.parts)
            texts = request.instructions, *(part.text for part in parts if isinstance(part, Text | ToolResult))
            words = sum(len(re.findall(_WORD, text)) for text in texts)
        least = words * 3 // 4 if words > _UNCUT_TOKENS else 0
        return ChatReader(request.on_delta, profile.think_tags, profile.reports_cost, least)

    def _body(self, request: ModelRequest) -> bytes:
        profile, instructions = self.profile, request.instructions
        tools = self._tools(request.tools) + self._provider_tools
        fields: dict[str, Any] = {"model": self.model_id, "stream": True}
        if profile.stream_usage:
            fields["stream_options"] = {"include_usage": True}
        if profile.cache_control and self.cache:
            fields["cache_control"] = {"type": "ephemeral"}
        if output := request.output:
            native = profile.schemas == "always" or (profile.schemas == "without_tools" and not tools)
            schema = openai_strict(output) if native else None
            if schema:
                named = {"name": wire_name(output.name), "schema": schema, "strict": True}
                fields["response_format"] = {"type": "json_schema", "json_schema": named}
            # A server that enforces the schema with a grammar never shows it to the model.
            if not schema or profile.schemas != "always":
                instructions = asking_for(output, instructions)

        settings = self._settings(request)
        if "max_tokens" in settings:
            settings[profile.max_tokens_field] = settings.pop("max_tokens")

        messages = self._history(request.messages)
        if messages and not profile.user_after_tool:
            # Quotes inside JSON strings are escaped, so only real messages can match.
            messages = [b",".join(messages).replace(_RESULT_THEN_USER, _BRIDGED)]
        if instructions.strip():
            messages.insert(0, encode({"role": profile.system_role, "content": instructions}))
        return json_object(with_settings(fields, settings), tools=tools, messages=messages)

    def _tool(self, tool: ToolSpec) -> dict[str, Any]:
        function = {
            "name": wire_name(tool.name),
            "description": tool.description,
            "parameters": object_root(tool.parameters),
        }
        return {"type": "function", "function": function}

    def _call_id(self, part: ToolCall | ToolResult) -> str:
        return fitting_id(part.provider_id or part.call_id, self._id_pattern, 9)

    def _message(self, message: Message) -> list[dict[str, Any]]:
        if message.role == "assistant":
            return self._assistant(message)
        items: list[dict[str, Any]] = []
        content: list[dict[str, Any]] = []
        for part in self._sendable(message):
            if isinstance(part, ToolResult):
                items.append({"tool_call_id": self._call_id(part), "content": result_text(part), "role": "tool"})
                if part.media:  # A tool message holds only text, so a user message brings the rest.
                    content.append(_text(f"Attached to the result of {wire_name(part.name)}:"))
                    content += map(self._media, part.media)
            elif isinstance(part, Text):
                content.append(_text(part.text))
            elif isinstance(part, Media):
                content.append(self._media(part))
        if content:
            texts = [block["text"] for block in content if block["type"] == "text"]
            items.append({"role": "user", "content": "\n\n".join(texts) if len(texts) == len(content) else content})
        return items

    def _assistant(self, message: Message) -> list[dict[str, Any]]:
        item: dict[str, Any] = {"role": "assistant", "content": None}
        calls: list[dict[str, Any]] = []
        thinking, came_in = "", {"field": "reasoning_content"}
        for part in self._sendable(message):
            if isinstance(part, ToolCall):
                function = {"name": wire_name(part.name), "arguments": encode(part.arguments).decode()}
                call = {"id": self._call_id(part), "type": "function", "function": function}
                calls.append(call | part.native if part.native else call)
            elif isinstance(part, Text):
                item["content"] = message.text
            elif isinstance(part, Thinking) and part.native:
                thinking, came_in = thinking + part.text, came_in | part.native
            elif isinstance(part, Native):
                item.update(part.native)
        if calls:
            item["tool_calls"] = calls
            if self.profile.signed_calls:
                calls[0].setdefault("extra_content", _UNSIGNED)
        elif not item["content"]:
            return []
        echo, field = self.profile.echo_thinking, came_in.pop("field")
        if field == "content" and echo != "never":  # Mistral wants it in every turn.
            block = {"type": "thinking", "thinking": [_text(thinking)], "closed": True, **came_in}
            item["content"] = [block, _text(item["content"])] if item["content"] else [block]
        elif echo == "always" or (echo == "with_calls" and calls and thinking and "reasoning_details" not in item):
            item[field] = thinking
        return [item]

    def _media(self, media: Media) -> dict[str, Any]:
        kind = media.media_type
        if kind.startswith(self.profile.media) and not needs_words(media):
            if kind.startswith("image/") and (media.data or self.profile.image_urls):
                return {"type": "image_url", "image_url": {"url": media_url(media)}}
            if media.data and kind.startswith("audio/"):
                name = kind.removeprefix("audio/").removeprefix("x-")
                audio = {"data": media.data, "format": {"mpeg": "mp3", "wave": "wav"}.get(name, name)}
                return {"type": "input_audio", "input_audio": audio}
            if media.data:
                file = {"filename": media.name or "document.pdf", "file_data": media_url(media)}
                return {"type": "file", "file": file}
        return _text(media_as_text(media))


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}
