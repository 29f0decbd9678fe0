"""OpenAI's Responses API, used statelessly: the journal holds the conversation, and the server nothing."""

import re
from collections.abc import Iterable
from typing import Any

from perdure.core.messages import Media, Message, Native, Part, Text, Thinking, ToolCall, ToolResult, wire_name
from perdure.core.model import ModelRequest, OnDelta, ToolSpec
from perdure.core.usage import Usage
from perdure.models.encoding import (
    encode,
    join_url,
    json_object,
    media_as_text,
    media_url,
    needs_words,
    result_text,
    with_settings,
)
from perdure.models.failures import failure
from perdure.models.schema import asking_for, object_root, openai_strict
from perdure.models.services import is_openai_model
from perdure.models.wire import Reader, Wire, read_call


class OpenAIResponses(Wire):
    """A model that speaks the Responses API. It takes the options of `Wire`."""

    default_service = "openai"

    def __init__(self, name: str, **options: Any) -> None:
        super().__init__(name, **options)
        self._takes_schemas = is_openai_model(name)
        # Models that cannot reason refuse to be asked for it.
        self._reasons = not re.match(r"(ft:)?(gpt-[34]|chatgpt|gpt-.*chat)", name)

    def _url(self, base_url: str) -> str:
        return join_url(base_url, "/responses")

    def _reader(self, request: ModelRequest) -> Reader:
        return _Reader(request.on_delta)

    def _body(self, request: ModelRequest) -> bytes:
        instructions = request.instructions
        fields: dict[str, Any] = {"model": self.model_id, "stream": True, "store": False}
        if output := request.output:
            if self._takes_schemas and (schema := openai_strict(output)):
                named = {"name": wire_name(output.name), "schema": schema, "strict": True}
                fields["text"] = {"format": {"type": "json_schema", **named}}
            else:
                instructions = asking_for(output, instructions)
        if instructions.strip():
            fields["instructions"] = instructions
        tools = self._tools(request.tools) + self._provider_tools
        settings = self._settings(request)
        settings.pop("stop", None)  # This API has no stop sequences.
        if limit := settings.pop("max_tokens", None):
            fields["max_output_tokens"] = limit
        if effort := settings.pop("reasoning_effort", None):
            fields["reasoning"] = {"effort": effort}
        if self._reasons:
            settings["include"] = sorted({"reasoning.encrypted_content", *(settings.get("include") or ())})
        return json_object(with_settings(fields, settings), tools=tools, input=self._history(request.messages))

    def _tool(self, tool: ToolSpec) -> dict[str, Any]:
        return {
            "type": "function",
            "name": wire_name(tool.name),
            "description": tool.description,
            "parameters": object_root(tool.parameters),
            "strict": False,  # Left out, it would make every optional parameter required.
        }

    def _message(self, message: Message) -> list[dict[str, Any]]:
        if message.role == "assistant":
            return self._assistant(message)
        items: list[dict[str, Any]] = []
        content = []
        for part in self._sendable(message):
            if isinstance(part, ToolResult):
                text = result_text(part)
                output = [_text(text), *map(_media, part.media)] if part.media else text
                items.append({"type": "function_call_output", "call_id": self._call_id(part), "output": output})
            elif isinstance(part, Text | Media):
                content.append(_text(part.text) if isinstance(part, Text) else _media(part))
        return [*items, {"role": "user", "content": content}] if content else items

    def _assistant(self, message: Message) -> list[dict[str, Any]]:
        parts = list(self._sendable(message))
        # An item's id ties it to the reasoning before it, so the two go back together or not at all.
        linked = all(part.native for part in parts if isinstance(part, Thinking))
        if any(isinstance(part, Thinking) and "encrypted_content" in (part.native or ()) for part in parts):
            linked &= all(part.native for part in parts if isinstance(part, Text))  # a filter's new text has no id
        items: list[dict[str, Any]] = []
        for part in parts:
            native = (getattr(part, "native", None) if linked else None) or {}
            if isinstance(part, ToolCall):
                call = {"name": wire_name(part.name), "arguments": encode(part.arguments).decode()}
                items.append({"type": "function_call", "call_id": self._call_id(part), **call, **native})
            elif isinstance(part, Text):
                if part.text.strip():
                    content = [{"type": "output_text", "text": part.text, "annotations": []}]
                    full = {"type": "message", "status": "completed", "content": content, **native}
                    items.append({"role": "assistant", **(full if "id" in native else {"content": part.text})})
            elif native:
                items.append(native)
        while items and items[-1].get("type") == "reasoning":
            items.pop()
        return items


def _text(text: str) -> dict[str, Any]:
    return {"type": "input_text", "text": text}


def _media(media: Media) -> dict[str, Any]:
    if not media.media_type.startswith(("image/", "application/pdf")) or needs_words(media):
        return _text(media_as_text(media))
    if media.media_type.startswith("image/"):
        return {"type": "input_image", "image_url": media_url(media), "detail": "auto"}
    if media.url:
        return {"type": "input_file", "file_url": media.url}
    return {"type": "input_file", "filename": media.name or "document.pdf", "file_data": media_url(media)}


def _drawing(usage: dict[str, Any], tools: Iterable[dict[str, Any]]) -> tuple[str, Usage, dict[str, Any]]:
    """The image tool's model, and what that used."""
    name = next((tool.get("model") for tool in tools if tool["type"] == "image_generation"), None)
    details = {
        f"{side}_image_tokens": (usage.get(f"{side}_tokens_details") or {}).get("image_tokens")
        for side in ("input", "output")
    }
    return str(name), Usage(usage.get("input_tokens") or 0, usage["output_tokens"]), details


class _Reader(Reader):
    def __init__(self, on_delta: OnDelta) -> None:
        super().__init__(on_delta)
        self._items: list[dict[str, Any]] = []
        self._text: list[str] = []
        self._usage: dict[str, Any] = {}

    def event(self, event: Any) -> None:
        kind = event.get("type")
        if kind in ("response.output_text.delta", "response.refusal.delta"):
            if text := event["delta"]:
                self.show("text.delta", text, self._text)
        elif kind in ("response.reasoning_summary_text.delta", "response.reasoning_text.delta"):
            self.show("thinking.delta", event["delta"], [])
        elif kind == "response.output_item.done":
            self._items.append(event["item"])
        elif kind in ("response.completed", "response.incomplete", "response.failed"):
            self._finish(event["response"])
        elif kind == "error" or event.get("error"):
            raise failure(event)

    def whole(self, body: Any) -> None:
        self._finish(body)
        for part in self.parts():
            if isinstance(part, Text | Thinking) and part.text:
                self.show("text.delta" if isinstance(part, Text) else "thinking.delta", part.text, [])

    def _finish(self, response: dict[str, Any]) -> None:
        if response.get("error") or response.get("status") in ("failed", "cancelled"):
            raise failure(response.get("error") or "The response failed")
        self._items = response.get("output") or self._items
        self._usage = response.get("usage") or {}
        self.details["service_tier"] = response.get("service_tier")
        if (drawn := (response.get("tool_usage") or {}).get("image_gen")) and drawn.get("output_tokens"):
            self.others = [_drawing(drawn, response.get("tools") or ())]
        reason = (response.get("incomplete_details") or {}).get("reason")
        blocks = [block for item in self._items if item["type"] == "message" for block in item["content"]]
        if reason == "content_filter" or any(block["type"] == "refusal" for block in blocks):
            self.stop = "refused"
        else:
            self.stop = "length" if reason or response.get("status") == "incomplete" else "end"
        self.done = True

    def parts(self) -> list[Part]:
        parts: list[Part] = []
        for item in self._items:
            kind = item["type"]
            kept = {key: item[key] for key in ("id", "phase", "namespace") if item.get(key)} or None
            if kind == "message":
                text = "".join(block.get("text") or block.get("refusal") or "" for block in item["content"])
                parts.append(Text(text, kept))
            elif kind == "function_call":
                parts.append(read_call(self.tools, item["name"], item.get("arguments"), item.get("call_id"), kept))
            elif kind == "reasoning":
                text = "\n\n".join(block["text"] for block in item.get("content") or item.get("summary") or ())
                # A bare id is of no use to a server that stored nothing.
                whole = item.get("encrypted_content") or item.get("content")
                native = {key: value for key, value in item.items() if value is not None and key != "status"}
                parts.append(Thinking(text, native if whole else None))
            else:
                parts.append(Native(item))
        if self._text and not any(isinstance(part, Text) for part in parts):
            parts.append(Text("".join(self._text)))
        return parts

    def usage(self) -> Usage:
        # To open a page or to look through one is free.
        done = [item for item in self._items if item.get("status") != "failed"]
        for kind in "web_search", "file_search":
            if calls := [item.get("action") or {} for item in done if item["type"] == f"{kind}_call"]:
                self.searches[kind] = sum(action.get("type", "search") == "search" for action in calls)
        usage = self._usage
        cache = usage.get("input_tokens_details") or {}
        read, written = cache.get("cached_tokens") or 0, cache.get("cache_write_tokens") or 0
        thinking = (usage.get("output_tokens_details") or {}).get("reasoning_tokens") or 0
        sent, made = usage.get("input_tokens") or 0, usage.get("output_tokens") or 0
        return Usage(sent, made, read, written, thinking, 1, 0, None)
