"""A journal as spans, by OpenTelemetry's GenAI conventions. It is a pure fold, and has content only when asked."""

from collections.abc import Iterator, Sequence
from typing import Any

from perdure.agent.prompts import prompt_of
from perdure.core.events import Event, calls_of
from perdure.core.history import Transcript
from perdure.core.jsontext import as_text, dumps
from perdure.core.messages import content_parts, part_to_json
from perdure.store.rows import RunRow

Attributes = dict[str, Any]
_PROVIDERS = {"openai-chat": "openai", "google": "gcp.gemini", "mistral": "mistral_ai", "azure": "azure.ai.openai"}
_FINISH_REASONS = {"end": "stop", "refused": "content_filter"}
_DETAILED_TOKENS = (
    ("cache_read_tokens", "gen_ai.usage.cache_read.input_tokens"),
    ("cache_write_tokens", "gen_ai.usage.cache_write.input_tokens"),
    ("reasoning_tokens", "gen_ai.usage.reasoning.output_tokens"),
)
_OPENERS = frozenset({"tool.started", "step.started", "approval.requested", "question.asked"})
_CLOSERS = {
    "tool.completed": "tool.started",
    "step.completed": "step.started",
    "step.failed": "step.started",
    "approval.decided": "approval.requested",
    "question.answered": "question.asked",
}
Span = tuple[str, str, float, float, Attributes, str | None]
"""What its id is made from within its run, its name, start, end and attributes, and the description of its error
status, which is empty without content and None if it has none."""


def run_start(run: RunRow, is_agent: bool) -> tuple[str, Attributes]:
    operation = "invoke_agent" if is_agent else "invoke_workflow"
    attributes = {"gen_ai.operation.name": operation, "gen_ai.agent.name": run.program, **_shared(run)}
    if run.conversation:
        attributes["session.id"] = run.conversation
    if run.user_id:
        attributes["user.id"] = run.user_id
    if run.tenant:
        attributes["perdure.tenant"] = run.tenant
    return f"{operation} {run.program}", attributes


def run_end(events: Sequence[Event], content: bool) -> tuple[Attributes, str | None]:
    data = events[-1].data
    attributes: Attributes = {"perdure.cancelled": True} if events[-1].type == "run.cancelled" else {}
    if (attempts := [event.type for event in events].count("run.started")) > 1:
        attributes["perdure.attempts"] = attempts
    if content:
        attributes["gen_ai.input.messages"] = dumps([_said("user", events[0].data["input"])])
        if "output" in data:
            attributes["gen_ai.output.messages"] = dumps([_said("assistant", data["output"], finish_reason="stop")])
    return attributes, _failure(attributes, data, content)


def inner_spans(run: RunRow, events: Sequence[Event], first: int, content: bool) -> Iterator[Span]:
    """The spans that end at index `first` of the journal, or later."""
    shared = _shared(run)
    opened: dict[tuple[str, str | None], Event] = {}
    calls: dict[str, dict[str, Any]] = {}
    prompts, free = _Prompts(events) if content else None, run.created_at
    for index, event in enumerate(events):
        type = event.type
        if type in _OPENERS:
            opened.setdefault((type, event.key), event)
        elif type in ("model.completed", "model.failed"):
            for call in (asked := calls_of(event)):
                calls[call["call_id"]] = call
            if index >= first and "usage" in event.data:  # the text that a cancel kept is no call
                yield _chat(event, bool(asked), shared, prompts.of(index) if prompts else None, free)
        elif type in _CLOSERS and index >= first and (key := event.key):
            start = opened.get((_CLOSERS[type], key))
            if type == "tool.completed":
                free = event.timestamp
                # A script's calls were asked for by no model.
                call = start.data if start else calls.get(key, {"name": "unknown", "arguments": {}})
                yield _tool(start, event, call, shared, content)
            elif start:
                yield _other(start, event, shared, content)


def _shared(run: RunRow) -> Attributes:
    shared = {"perdure.run.id": run.id}
    return shared | {"gen_ai.conversation.id": run.conversation} if run.conversation else shared


def _failure(attributes: Attributes, data: dict[str, Any], content: bool) -> str | None:
    if not (error := data.get("error")):
        return None
    attributes["error.type"] = error.get("type", "error") if error["code"] == "error" else error["code"]
    return error["message"] if content else ""


class _Prompts:
    """What each model call of a run was sent. A message is encoded once, however many calls it is sent to."""

    def __init__(self, events: Sequence[Event]) -> None:
        self._events, self._folded, self._transcript = events, 0, Transcript()
        self._configured: Attributes = {}

    def of(self, index: int) -> Attributes:
        for event in self._events[self._folded : index]:
            self._transcript.apply(event)
            if event.type == "agent.configured":
                self._configured = _configuration(event.data)
        self._folded, call, transcript = index, self._events[index], self._transcript
        if "changed" in call.data:
            prompt = prompt_of(call, self._events[:index])
            return _configuration(prompt) | {"gen_ai.input.messages": dumps(list(map(_message, prompt["messages"])))}
        messages = transcript.prompt()[: len(transcript.messages) + call.data.get("heard", len(transcript.inbox))]
        for message in messages:
            if "span" not in message.cache:
                message.cache["span"] = dumps(_message(message.to_json()))
        return self._configured | {"gen_ai.input.messages": f"[{','.join([m.cache['span'] for m in messages])}]"}


def _configuration(given: dict[str, Any]) -> Attributes:
    attributes = {}
    if given["instructions"]:
        attributes["gen_ai.system_instructions"] = dumps([{"type": "text", "content": given["instructions"]}])
    if given["tools"]:
        attributes["gen_ai.tool.definitions"] = dumps([{"type": "function", **tool} for tool in given["tools"]])
    return attributes


def _chat(event: Event, has_calls: bool, shared: Attributes, prompt: Attributes | None, free: float) -> Span:
    """Its `seconds` are rounded, so it is kept from starting before the run was `free` to make it."""
    data, usage = event.data, event.data["usage"]
    provider, _, model = data["model"].partition(":")
    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": _PROVIDERS.get(provider, provider),
        "gen_ai.request.model": model or provider,
        "gen_ai.usage.input_tokens": usage["input_tokens"],
        "gen_ai.usage.output_tokens": usage["output_tokens"],
        **shared,
    }
    for ours, name in _DETAILED_TOKENS:
        if usage[ours]:
            attributes[name] = usage[ours]
    if usage["cost"] is not None:
        attributes["perdure.cost"] = float(usage["cost"])
    if "message" in data:
        reason = "tool_call" if has_calls else _FINISH_REASONS.get(data["stop"], data["stop"])
        attributes["gen_ai.response.finish_reasons"] = (reason,)
        if prompt:
            attributes["gen_ai.output.messages"] = dumps([_message(data["message"], finish_reason=reason)])
    if prompt:
        attributes |= prompt
    error, end = _failure(attributes, data, bool(prompt)), event.timestamp
    start = min(max(end - data["seconds"], free), end)
    return str(event.seq), f"chat {model or provider}", start, end, attributes, error


def _tool(start: Event | None, end: Event, call: dict[str, Any], shared: Attributes, content: bool) -> Span:
    """One that never started, such as a denied one, takes no time."""
    data = end.data
    attributes = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": call["name"],
        "gen_ai.tool.call.id": data["call_id"],
        "gen_ai.tool.type": "function",
        **shared,
    }
    if content:
        attributes["gen_ai.tool.call.arguments"] = dumps(call["arguments"])
        attributes["gen_ai.tool.call.result"] = _text(data["result"])
    if data["outcome"] != "ok" and "error" not in data:
        data = {"error": {"code": f"tool_{data['outcome']}", "message": _text(data["result"])}}
    error, began = _failure(attributes, data, content), (start or end).timestamp
    return end.data["call_id"], f"execute_tool {call['name']}", began, end.timestamp, attributes, error


def _other(start: Event, end: Event, shared: Attributes, content: bool) -> Span:
    """A step, or a wait for a person. The conventions have no span for either."""
    kind, attributes = start.type.partition(".")[0], dict(shared)
    if "approved" in end.data:
        attributes["perdure.approved"] = end.data["approved"]
    key = start.data["key"] if kind == "step" else str(start.seq)
    name, error = f"{kind} {start.data.get('name', '')}".strip(), _failure(attributes, end.data, content)
    return key, name, start.timestamp, end.timestamp, attributes, error


def _text(content: Any) -> str:
    return "\n".join(as_text(getattr(part, "text", "[a file]")) for part in content_parts(content))


def _said(role: str, content: Any, **more: str) -> dict[str, Any]:
    return _message({"role": role, "parts": map(part_to_json, content_parts(content))}, **more)


def _message(message: dict[str, Any], **more: str) -> dict[str, Any]:
    return {"role": message["role"], "parts": [_part(part) for part in message["parts"]], **more}


def _part(part: dict[str, Any]) -> dict[str, Any]:
    match part["type"]:
        case "text" | "thinking":
            return {"type": "text" if part["type"] == "text" else "reasoning", "content": part["text"]}
        case "tool_call":
            return {"type": "tool_call", "id": part["call_id"], "name": part["name"], "arguments": part["arguments"]}
        case "tool_result":
            return {"type": "tool_call_response", "id": part["call_id"], "response": part["text"]}
        case "media":  # its bytes would swamp a collector
            return {"type": "media", "mime_type": part["media_type"]}
    return {"type": part["type"]}
