"""Anthropic's Messages API. Signed thinking and provider-side blocks go back unchanged and in order."""

import re
from functools import cache
from typing import Any

from perdure.core.errors import ModelError
from perdure.core.messages import Media, Message, Native, Part, Text, Thinking, ToolCall, ToolResult, wire_name
from perdure.core.model import ModelRequest, OnDelta, OutputSpec, Stop, ToolSpec
from perdure.core.usage import Usage
from perdure.models.encoding import (
    join_url,
    json_object,
    media_as_text,
    needs_words,
    result_text,
    stop_list,
    with_settings,
)
from perdure.models.failures import failure
from perdure.models.schema import asking_for, closed, is_recursive, object_root, subschemas
from perdure.models.wire import Reader, Wire, read_call

_CACHED = {"cache_control": {"type": "ephemeral"}}
_IMAGES = ("image/jpeg", "image/png", "image/gif", "image/webp")
_MOST_OPTIONAL, _MOST_UNIONS, _LEAST_THINKING_TOKENS = 24, 16, 1_024
_COUNTED_APART = ("advisor_message", "compaction")
_STOPS: dict[str, Stop] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "refused",
    "pause_turn": "paused",
}


class Anthropic(Wire):
    """A model that speaks the Messages API. It takes the options of `Wire`."""

    default_service = "anthropic"

    def __init__(self, name: str, **options: Any) -> None:
        super().__init__(name, **options)
        # The API insists on a limit, and refuses one above the model's own.
        self._reply_tokens = 32_000 if re.match(r"claude-[a-z]", name) else 4_096
        self._takes_schemas = bool(re.match(r"claude-[a-z]+-(?!4-([01]\b|20))", name))

    def _url(self, base_url: str) -> str:
        return join_url(base_url.rstrip("/").removesuffix("/v1"), "/v1/messages")

    def _key_headers(self, key: str) -> dict[str, str]:
        return {"anthropic-version": "2023-06-01", **({"x-api-key": key} if key else {})}

    def _reader(self, request: ModelRequest) -> Reader:
        return _Reader(request.on_delta)

    def _body(self, request: ModelRequest) -> bytes:
        instructions, cached = request.instructions, _CACHED if self.cache else {}
        # The mark at the top moves along with the conversation. The one on the instructions is shared
        # by all conversations.
        fields: dict[str, Any] = {"model": self.model_id, "stream": True, "max_tokens": self._reply_tokens}
        fields |= cached
        if output := request.output:
            if self._takes_schemas and (schema := _schema(output)):
                fields["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
            else:
                instructions = asking_for(output, instructions)
        if instructions.strip():
            fields["system"] = [{"type": "text", "text": instructions, **cached}]
        tools = self._tools(request.tools) + self._provider_tools
        settings = self._settings(request)
        if stop := settings.pop("stop", None):
            fields["stop_sequences"] = stop_list(stop)
        if effort := settings.pop("reasoning_effort", None):
            fields["thinking"] = {"type": "adaptive"}
            fields.setdefault("output_config", {})["effort"] = effort
        if (limit := settings.get("max_tokens")) and (settings.get("thinking") or {}).get("budget_tokens", 0) >= limit:
            # A budget may have lowered the limit, and the API wants the thinking to fit inside it.
            fits = limit // 2 >= _LEAST_THINKING_TOKENS
            settings["thinking"] = settings["thinking"] | {"budget_tokens": limit // 2} if fits else None
        messages = self._history(request.messages)
        return json_object(with_settings(fields, settings), tools=tools, messages=messages)

    def _tool(self, tool: ToolSpec) -> dict[str, Any]:
        schema = object_root(tool.parameters)
        return {"name": wire_name(tool.name), "description": tool.description, "input_schema": schema}

    def _message(self, message: Message) -> list[dict[str, Any]]:
        blocks = [block for part in self._sendable(message) if (block := self._block(part))]
        if all(block["type"] in ("thinking", "redacted_thinking") for block in blocks):
            return []
        return [{"role": "assistant" if message.role == "assistant" else "user", "content": blocks}]

    def _block(self, part: Part) -> dict[str, Any] | None:
        if isinstance(part, Text):
            return {"type": "text", "text": part.text, **(part.native or {})} if part.text.strip() else None
        if isinstance(part, ToolCall):
            call = {"id": self._call_id(part), "name": wire_name(part.name), "input": part.arguments}
            return {"type": "tool_use", **call, **(part.native or {})}
        if isinstance(part, ToolResult):
            return {
                "type": "tool_result",
                "tool_use_id": self._call_id(part),
                "content": [{"type": "text", "text": result_text(part)}, *map(_media, part.media)],
                "is_error": part.outcome != "ok",
            }
        if isinstance(part, Thinking):
            return {"type": "thinking", "thinking": part.text, **part.native} if part.native else None
        return part.native if isinstance(part, Native) else _media(part)


def _schema(output: OutputSpec) -> Any:
    if "anthropic" not in output.cache:
        schema = not is_recursive(output.schema) and closed(output.schema, {"format"}, optional=True)
        output.cache["anthropic"] = schema and _compiles(schema) and schema
    return output.cache["anthropic"]


def _compiles(schema: dict[str, Any]) -> bool:
    """The API refuses a schema with too many choices. A definition counts each time that it is used."""

    @cache
    def count(ref: str) -> tuple[int, int]:
        optional = unions = 0
        for node in subschemas(schema["$defs"][ref.removeprefix("#/$defs/")] if ref else schema | {"$defs": {}}):
            inner = count(node["$ref"]) if "$ref" in node else (0, 0)
            optional += inner[0] + len(node.get("properties", {}).keys() - set(node.get("required", ())))
            unions += inner[1] + ("anyOf" in node or isinstance(node.get("type"), list))
        return optional, unions

    optional, unions = count("")
    return optional <= _MOST_OPTIONAL and unions <= _MOST_UNIONS


def _media(media: Media) -> dict[str, Any]:
    if media.media_type not in (*_IMAGES, "application/pdf") or needs_words(media):
        return {"type": "text", "text": media_as_text(media)}
    inline = {"type": "base64", "media_type": media.media_type, "data": media.data}
    source = {"type": "url", "url": media.url} if media.url else inline
    return {"type": "image" if media.media_type in _IMAGES else "document", "source": source}


class _Reader(Reader):
    def __init__(self, on_delta: OnDelta) -> None:
        super().__init__(on_delta)
        self._blocks: dict[int, dict[str, Any]] = {}
        self._pieces: dict[int, list[str]] = {}
        self._usage: dict[str, Any] = {}
        self._reason = ""

    def event(self, event: Any) -> None:
        kind = event.get("type")
        if kind == "content_block_delta":
            delta, index = event["delta"], event["index"]
            if text := delta.get("text"):
                self.show("text.delta", text, self._pieces[index])
            else:
                self._delta(index, delta)
        elif kind == "content_block_start":
            self._start(event["index"], event["content_block"])
        elif kind == "message_start":
            self._note(event["message"], event["message"].get("usage"))
        elif kind == "message_delta":
            self._note(event["delta"], event.get("usage"))
        elif kind == "message_stop":
            self.done = True
        elif event.get("error"):
            raise failure(event)

    def whole(self, body: Any) -> None:
        if body.get("error"):
            raise failure(body)
        for index, block in enumerate(body["content"]):
            self._start(index, block)
        self._note(body, body.get("usage"))

    def _start(self, index: int, block: dict[str, Any]) -> None:
        self._blocks[index], self._pieces[index] = block, []
        if block["type"] in ("text", "thinking") and (text := block.get(block["type"])):
            self.show("text.delta" if block["type"] == "text" else "thinking.delta", text, self._pieces[index])

    def _delta(self, index: int, delta: dict[str, Any]) -> None:
        block = self._blocks[index]
        if thinking := delta.get("thinking"):
            self.show("thinking.delta", thinking, self._pieces[index])
        elif piece := delta.get("partial_json"):
            self._pieces[index].append(piece)
        elif citation := delta.get("citation"):
            block["citations"] = [*(block.get("citations") or ()), citation]
        else:  # A signature, or a field of a kind of block that is newer than this code.
            for key, value in delta.items():
                if value and key != "type":
                    block[key] = (block.get(key) or "") + value if isinstance(value, str) else value

    def _note(self, message: dict[str, Any], usage: dict[str, Any] | None) -> None:
        self._usage.update({key: value for key, value in (usage or {}).items() if value})
        if used := self._usage.get("server_tool_use"):
            self.searches["web_search"] = used.get("web_search_requests")
        if reason := message.get("stop_reason"):
            if reason == "schema_enforcement_failed":
                raise ModelError("The reply could not be held to the schema", code="bad_reply")
            self.stop = _STOPS.get(reason, "end")
            self._reason = (message.get("stop_details") or {}).get("explanation") or ""

    def parts(self) -> list[Part]:
        parts: list[Part] = []
        for index, block in self._blocks.items():
            kind, text = block["type"], "".join(self._pieces[index])
            if kind == "text":
                parts.append(Text(text, _only(block, "citations")))
            elif kind == "thinking":
                parts.append(Thinking(text, _only(block, "signature")))
            elif kind == "tool_use":
                native = _only(block, "caller") if block.get("caller") != {"type": "direct"} else None
                parts.append(read_call(self.tools, block["name"], text or block.get("input"), block.get("id"), native))
            elif self.stop == "length" and kind.endswith("tool_use") and index == max(self._blocks):
                continue  # It will never get its result, and could not be sent back without one.
            else:
                parts.append(Native(block | {"input": ToolCall.parse("", text).arguments} if text else block))
        if self.stop == "refused" and self._reason:
            parts.append(Text(str(self._reason)))
        return parts

    def usage(self) -> Usage:
        usage, self.details = _counted(self._usage)
        apart = [each for each in self._usage.get("iterations", ()) if each["type"] in _COUNTED_APART]
        self.others = [(str(each["model"]) if "model" in each else None, *_counted(each)) for each in apart]
        return usage


def _counted(usage: dict[str, Any]) -> tuple[Usage, dict[str, Any]]:
    read, written = usage.get("cache_read_input_tokens", 0), usage.get("cache_creation_input_tokens", 0)
    thinking = usage.get("output_tokens_details", {}).get("thinking_tokens") or 0
    sent = usage.get("input_tokens", 0) + read + written  # Anthropic's own count leaves the cache out.
    for_an_hour = (usage.get("cache_creation") or {}).get("ephemeral_1h_input_tokens")
    details = {"speed": usage.get("speed"), "cache_write_1h_tokens": for_an_hour}
    return Usage(sent, usage.get("output_tokens", 0), read, written, thinking, 1, 0, None), details


def _only(block: dict[str, Any], key: str) -> dict[str, Any] | None:
    return {key: block[key]} if block.get(key) else None
