"""Google's Gemini API. A thought signature stays on the part that it came with."""

from typing import Any
from urllib.parse import quote

from pydantic.alias_generators import to_camel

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
from perdure.models.schema import asking_for, is_recursive, object_root, subschemas
from perdure.models.wire import Reader, Wire

_SIGNATURE = "thoughtSignature"
_UNSIGNED = "skip_thought_signature_validator"
_TOP_LEVEL = {"safetySettings", "toolConfig", "cachedContent", "generationConfig", "labels", "serviceTier"}
_KEYWORDS = {"$defs", "$ref", "type", "format", "title", "description", "enum", "items", "prefixItems"}
_KEYWORDS |= {"minItems", "maxItems", "minimum", "maximum", "anyOf", "oneOf", "default", "required"}
_KEYWORDS |= {"properties", "additionalProperties"}
_STOPS: dict[str, Stop] = {"STOP": "end", "MAX_TOKENS": "length", "CONTINUATION": "length"}
_RATED = (
    ("input_audio_tokens", "promptTokensDetails", "AUDIO"),
    ("cache_audio_read_tokens", "cacheTokensDetails", "AUDIO"),
    ("output_audio_tokens", "candidatesTokensDetails", "AUDIO"),
    ("output_image_tokens", "candidatesTokensDetails", "IMAGE"),
)
"""Tokens that have a rate of their own."""
_BOTCHED = ("MALFORMED_", "UNEXPECTED_TOOL_CALL", "TOO_MANY_TOOL_CALLS", "OTHER", "FINISH_REASON_UNSPECIFIED")


class Gemini(Wire):
    """A model that speaks the Gemini API. It takes the options of `Wire`.

    Settings go in `generationConfig`, but for the few that belong at the top, such as `safety_settings`.
    """

    default_service = "google"

    @property
    def _before_3(self) -> bool:
        return self.model_id.removeprefix("models/").startswith(("gemini-1", "gemini-2"))

    def _url(self, base_url: str) -> str:
        model = quote(self.model_id.removeprefix("models/"))
        base_url = base_url.rstrip("/").removesuffix("/v1beta")
        return join_url(base_url, f"/v1beta/models/{model}:streamGenerateContent?alt=sse")

    def _key_headers(self, key: str) -> dict[str, str]:
        return {"x-goog-api-key": key} if key else {}

    def _reader(self, request: ModelRequest) -> Reader:
        return _Reader(request.on_delta, self._before_3)

    def _body(self, request: ModelRequest) -> bytes:
        instructions, tools = request.instructions, list(self._provider_tools)
        if request.tools:
            tools.insert(0, json_object({}, functionDeclarations=self._tools(request.tools)))
        config: dict[str, Any] = {}
        if output := request.output:
            # Before Gemini 3, a schema could not stand beside tools.
            if _is_enforceable(output) and not (tools and self._before_3):
                config = {"responseMimeType": "application/json", "responseJsonSchema": output.schema}
            else:
                instructions = asking_for(output, instructions)
        settings = self._settings(request)
        if limit := settings.pop("max_tokens", None):
            config["maxOutputTokens"] = limit
        if stop := settings.pop("stop", None):
            config["stopSequences"] = stop_list(stop)
        if effort := settings.pop("reasoning_effort", None):
            config["thinkingConfig"] = {"thinkingLevel": effort.upper(), "includeThoughts": True}
        settings = {to_camel(key): value for key, value in settings.items()}
        top = {key: settings.pop(key) for key in sorted(_TOP_LEVEL & settings.keys())}
        fields: dict[str, Any] = {"generationConfig": with_settings(config, settings)}
        if instructions.strip():
            fields["systemInstruction"] = {"parts": [{"text": instructions}]}
        return json_object(with_settings(fields, top), tools=tools, contents=self._history(request.messages))

    def _tool(self, tool: ToolSpec) -> dict[str, Any]:
        # `parameters` takes only a subset of OpenAPI, with no references and no open objects.
        schema = object_root(tool.parameters)
        return {"name": wire_name(tool.name), "description": tool.description, "parametersJsonSchema": schema}

    def _message(self, message: Message) -> list[dict[str, Any]]:
        parts: list[dict[str, Any]] = []
        attached: list[dict[str, Any]] = []
        for part in self._sendable(message):
            if isinstance(part, ToolCall):
                call = {**self._naming(part), "args": part.arguments}
                # Only the first call of a round is signed. One that Gemini did not make needs a stand-in.
                first = not any("functionCall" in earlier for earlier in parts)
                parts.append({"functionCall": call, **(part.native or ({_SIGNATURE: _UNSIGNED} if first else {}))})
            elif isinstance(part, ToolResult):
                response = {"output" if part.outcome == "ok" else "error": result_text(part)}
                parts.append({"functionResponse": {**self._naming(part), "response": response}})
                if part.media:
                    attached.append({"text": f"Attached to the result of {wire_name(part.name)}:"})
                    attached += map(_media, part.media)
            elif isinstance(part, Text):
                parts.append({"text": part.text, **(part.native or {})})
            elif isinstance(part, Media):
                parts.append(_media(part))
            elif part.native:
                thought = {"text": part.text, "thought": True} if isinstance(part, Thinking) else {}
                parts.append(thought | part.native)
        if all(part.get("thought") or part.get("text") == "" for part in parts):
            return []
        items = [{"role": "model" if message.role == "assistant" else "user", "parts": parts}]
        return [*items, {"role": "user", "parts": attached}] if attached else items

    def _naming(self, part: ToolCall | ToolResult) -> dict[str, str]:
        return {"name": wire_name(part.name), **({"id": self._call_id(part)} if part.provider_id else {})}


def _is_enforceable(output: OutputSpec) -> bool:
    if "gemini" not in output.cache:
        output.cache["gemini"] = not is_recursive(output.schema) and all(
            node.keys() <= _KEYWORDS and ("$ref" not in node or len(node) == 1) for node in subschemas(output.schema)
        )
    return bool(output.cache["gemini"])


def _media(media: Media) -> dict[str, Any]:
    if needs_words(media):
        return {"text": media_as_text(media)}
    if media.url:
        return {"fileData": {"mimeType": media.media_type, "fileUri": media.url}}
    if media.media_type.startswith(("image/", "audio/", "video/", "application/pdf")):
        return {"inlineData": {"mimeType": media.media_type, "data": media.data}}
    return {"text": media_as_text(media)}


class _Reader(Reader):
    def __init__(self, on_delta: OnDelta, bills_by_prompt: bool) -> None:
        super().__init__(on_delta)
        self._bills_by_prompt = bills_by_prompt
        self._queries: set[str] = set()
        self._parts: list[Part] = []
        self._usage: dict[str, Any] = {}
        self._pieces: list[str] = []
        self._thinking = False

    def event(self, event: Any) -> None:
        self._usage = event.get("usageMetadata") or self._usage
        if candidates := event.get("candidates"):
            candidate = candidates[0]
            for part in (candidate.get("content") or {}).get("parts") or ():
                self._part(part)
            if grounding := candidate.get("groundingMetadata"):
                self._queries.update(filter(None, grounding.get("webSearchQueries") or ()))
                self.searches["web_search"] = (
                    min(len(self._queries), 1) if self._bills_by_prompt else len(self._queries)
                )
            if reason := candidate.get("finishReason"):
                detail = candidate.get("finishMessage") or "no more is known"
                if reason.startswith(_BOTCHED) or reason == "MISSING_THOUGHT_SIGNATURE":
                    raise ModelError(f"The reply ended with {reason}: {detail}", code="bad_reply")
                self._finish(_STOPS.get(reason, "refused"), reason)
        elif event.get("error"):
            raise failure(event)
        elif reason := (event.get("promptFeedback") or {}).get("blockReason"):
            self._finish("refused", reason)

    def whole(self, body: Any) -> None:
        for event in body if isinstance(body, list) else [body]:
            self.event(event)

    def _finish(self, stop: Stop, reason: str) -> None:
        self.stop = stop
        if stop == "refused":
            self._end_text(None)
            self._parts.append(Text(f"[Blocked by Gemini: {reason}]"))

    def _part(self, part: dict[str, Any]) -> None:
        native = {_SIGNATURE: part[_SIGNATURE]} if _SIGNATURE in part else None
        if (text := part.get("text")) is None:
            self._end_text(None)
            if call := part.get("functionCall"):
                self._parts.append(ToolCall.parse(call["name"], call.get("args"), call.get("id"), native))
            elif part:
                self._parts.append(Native(part))
            return
        if (thinking := bool(part.get("thought"))) != self._thinking:
            self._end_text(None)
            self._thinking = thinking
        if text:
            self.show("thinking.delta" if thinking else "text.delta", text, self._pieces)
        if native:
            self._end_text(native)

    def _end_text(self, native: dict[str, Any] | None) -> None:
        if self._pieces or native:
            self._parts.append((Thinking if self._thinking else Text)("".join(self._pieces), native))
            self._pieces = []

    def parts(self) -> list[Part]:
        self._end_text(None)
        return self._parts

    def usage(self) -> Usage:
        count = self._usage.get
        self.details["service_tier"] = count("serviceTier")
        for name, field, modality in _RATED:
            self.details[name] = sum(
                e.get("tokenCount", 0) for e in count(field) or () if e.get("modality") == modality
            )
        thinking = count("thoughtsTokenCount", 0)
        sent = count("promptTokenCount", 0) + count("toolUsePromptTokenCount", 0)
        made = count("candidatesTokenCount", 0) + thinking
        return Usage(sent, made, count("cachedContentTokenCount") or 0, 0, thinking, 1, 0, None)
