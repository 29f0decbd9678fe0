"""Reads Chat Completions replies, in all the ways that compatible servers write them."""

from dataclasses import dataclass, field
from typing import Any

from perdure.core.errors import ModelError
from perdure.core.jsontext import as_text, loads
from perdure.core.messages import Native, Part, Text, Thinking
from perdure.core.model import OnDelta, Stop
from perdure.core.usage import Usage
from perdure.models.failures import failure
from perdure.models.wire import Reader, read_call

_STOPS: dict[str, Stop] = {
    "length": "length",
    "max_tokens": "length",
    "model_length": "length",
    "content_filter": "refused",
    "refusal": "refused",
}
_OPEN, _CLOSE = "<think>", "</think>"


@dataclass(slots=True)
class _Call:
    id: str | None
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    native: dict[str, Any] | None = None

    def is_whole(self) -> bool:
        if not self.arguments or not self.arguments[-1].rstrip().endswith("}"):
            return False
        try:
            loads("".join(self.arguments))
        except ValueError:
            return False
        return True


class ChatReader(Reader):
    def __init__(
        self, on_delta: OnDelta, think_tags: str = "optional", reports_cost: bool = False, least_input_tokens: int = 0
    ) -> None:
        super().__init__(on_delta)
        self._reports_cost = reports_cost
        self._least_input_tokens = least_input_tokens
        self._text: list[str] = []
        self._thinking: list[str] = []
        self._calls: list[_Call] = []
        self._by_index: dict[int, _Call] = {}
        self._native: dict[str, Any] = {}
        self._usage: dict[str, Any] = {}
        self._refused = False
        self._thought_in: dict[str, Any] = {}
        """The field that the thinking came in, which is where it goes back, and any signature."""
        self._tags = think_tags
        """A profile's `think_tags`. It moves on to "opened", "closed", and "never" once the answer has begun."""
        self._held = ""

    def event(self, event: Any) -> None:
        if choices := event.get("choices"):
            choice = choices[0]
            if delta := choice.get("delta"):
                text = delta.get("content")
                if len(delta) == 1 and type(text) is str and text and self._tags == "never":
                    self._text.append(text)
                    self.on_delta("text.delta", text)
                else:
                    self._delta(delta)
            elif delta is None and (message := choice.get("message")):
                calls = [call | {"index": at} for at, call in enumerate(message.get("tool_calls") or ())]
                self._delta(message | {"tool_calls": calls})
            if reason := choice.get("finish_reason"):
                if reason in ("error", "insufficient_system_resource", "network_error", "abort"):
                    raise failure(choice.get("error") or event.get("error") or f"It stopped with {reason!r}")
                if "malformed_function_call" in reason.lower():
                    raise ModelError("The model wrote a tool call that is not valid", code="bad_reply")
                if self.stop in (None, "end"):
                    self.stop = "refused" if self._refused else _STOPS.get(reason.lower(), "end")
        elif event.get("object") == "error":
            raise failure(event)
        groq = event.get("x_groq")
        if groq and groq.get("error"):  # it stopped the stream early
            raise failure(groq)
        if usage := event.get("usage") or (groq and groq.get("usage")):
            self._usage.update({key: value for key, value in usage.items() if value})
            self.details["service_tier"] = event.get("service_tier")
            self.searches["web_search"] = self._usage.get("server_tool_use", {}).get("web_search_requests")
            if 0 < (read := self._usage.get("prompt_tokens", 0)) < self._least_input_tokens:
                raise ModelError(
                    f"The server cut the prompt to {read:,} tokens. Start it with a larger OLLAMA_CONTEXT_LENGTH, "
                    "and give the model that as context_window=",
                    code="context_too_long",
                )
        # OpenRouter follows the token limit with an error that only says so again.
        if "error" in event and event["error"] and self.stop != "length":
            raise failure(event)

    def whole(self, body: Any) -> None:
        self.event(body)
        if not body.get("choices"):
            raise ModelError("The reply holds no message", code="bad_reply")
        self.ended()

    def ended(self) -> None:
        self.stop = self.stop or ("refused" if self._refused else "end")

    def parts(self) -> list[Part]:
        if held := self._held:
            (self._think if self._tags == "opened" else self._say)(held)
            self._held = ""
        parts: list[Part] = []
        if self._thinking:
            parts.append(Thinking("".join(self._thinking), self._thought_in or None))
        if self._native:
            parts.append(Native(self._native))
        if self._text:
            parts.append(Text("".join(self._text)))
        for call in self._calls:
            if not call.name:
                raise ModelError("The model wrote a tool call with no name", code="bad_reply")
            parts.append(read_call(self.tools, call.name, "".join(call.arguments), call.id, call.native))
        return parts

    def usage(self) -> Usage | None:
        if not (usage := self._usage):
            return None
        sent = usage.get("prompt_tokens", 0)
        cache = usage.get("prompt_tokens_details") or {}
        written = usage.get("completion_tokens_details", {})
        self.details.update(
            input_audio_tokens=cache.get("audio_tokens"), output_audio_tokens=written.get("audio_tokens")
        )
        cost = usage.get("cost") if self._reports_cost else None
        if cost is not None and usage.get("is_byok"):
            cost += usage.get("cost_details", {}).get("upstream_inference_cost") or 0
        return Usage(
            sent,
            # Gemini and xAI count reasoning only in the total.
            max(usage.get("completion_tokens", 0), usage.get("total_tokens", 0) - sent),
            cache.get("cached_tokens") or usage.get("prompt_cache_hit_tokens", 0),
            cache.get("cache_write_tokens") or 0,
            written.get("reasoning_tokens") or 0,
            1,
            0,
            cost,
        )

    def _delta(self, delta: dict[str, Any]) -> None:
        field = "reasoning_content" if delta.get("reasoning_content") else "reasoning"
        if thinking := delta.get(field):
            self._thought_in["field"] = field
            self._think(thinking)
        if content := delta.get("content"):
            blocks: list[Any] = [{"text": content}] if isinstance(content, str) else content
            for block in blocks:
                if "thinking" in block:  # Mistral's
                    self._thought_in["field"] = "content"
                    if signature := block.get("signature"):
                        self._thought_in["signature"] = signature
                    for piece in block["thinking"] or ():
                        self._think(piece.get("text", ""))
                if text := block.get("text"):
                    self._scan(text)
        for fragment in delta.get("tool_calls") or ():
            self._call_fragment(fragment)
        if refusal := delta.get("refusal"):
            self._refused = True
            self._say(refusal)
        for detail in delta.get("reasoning_details") or ():
            self._reasoning_detail(detail)
        if extra := delta.get("extra_content"):
            self._native["extra_content"] = extra

    def _say(self, text: str) -> None:
        self.show("text.delta", text, self._text)

    def _think(self, text: str) -> None:
        if text:
            self.show("thinking.delta", text, self._thinking)

    def _scan(self, text: str) -> None:
        """Tell inline thinking from the answer, holding back what may be the start of a tag."""
        text, self._held = self._held + text, ""
        if self._tags == "optional":
            if (start := text.lstrip()).startswith(_OPEN):
                self._tags, text = "opened", start.removeprefix(_OPEN)
            elif _OPEN.startswith(start):
                self._held = text
            else:
                self._tags = "never"
        if self._tags == "opened":
            thinking, closed, text = text.partition(_CLOSE)
            if closed:
                self._tags = "closed"
            elif (at := thinking.rfind("<")) >= 0 and _CLOSE.startswith(thinking[at:]):
                thinking, self._held = thinking[:at], thinking[at:]
            self._think(thinking)
        if self._tags == "closed" and (text := text.lstrip()):
            self._tags = "never"
        if self._tags == "never":
            self._say(text)

    def _call_fragment(self, fragment: dict[str, Any]) -> None:
        function = fragment.get("function") or {}
        index, id, name = fragment.get("index"), fragment.get("id"), function.get("name")
        arguments = as_text(function.get("arguments") or "")
        call = None if index is None else self._by_index.get(index)
        if call is None and self._calls and (index is None or not (id or name)):
            call = self._calls[-1]
        if call and id and call.id and id != call.id:
            # A new id opens a call, unless it has no name: then it goes on with an earlier one.
            call = None if name else next((other for other in self._calls if other.id == id), call)
        elif call and call.is_whole() and (arguments.startswith("{") or (name and name != call.name)):
            # With no index and no id of its own, a call shows only by coming after a whole one.
            name, call = name or call.name, None
        if call is None:
            self._calls.append(call := _Call(id))
        if index is not None:
            self._by_index[index] = call
        call.id = call.id or id
        if name and name != call.name:  # Some servers repeat the name, and some split it.
            call.name += name
        if arguments:
            call.arguments.append(arguments)
        if extra := fragment.get("extra_content"):
            call.native = {"extra_content": extra}

    def _reasoning_detail(self, detail: dict[str, Any]) -> None:
        """OpenRouter streams each signed block in pieces, and wants it back whole."""
        details = self._native.setdefault("reasoning_details", [])
        last = details[-1] if details else {}
        same = all(last.get(key) == detail.get(key) for key in ("type", "index"))
        if not last or not same or "data" in detail or last.get("signature"):
            details.append(detail)
            return
        for key, value in detail.items():
            if value:
                last[key] = (last.get(key) or "") + value if key in ("text", "summary") else value
