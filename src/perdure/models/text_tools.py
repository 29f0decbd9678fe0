"""Tools for models that cannot call them: thought, action and observation, written as text.

The journal holds ordinary calls and results, so a conversation can move to or from any other model.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import replace

from perdure.core.errors import ModelError
from perdure.core.jsontext import dumps
from perdure.core.messages import Message, Part, Text, Thinking, ToolCall, wire_name
from perdure.core.model import DeltaType, ModelRequest, OnDelta, Reply, ToolSpec
from perdure.models.encoding import result_text, unfenced
from perdure.models.prices import BilledError
from perdure.models.resilience import Wrapper
from perdure.models.schema import asking_for
from perdure.models.wire import read_call

_PROTOCOL = """You have these tools:

{tools}

To use tools, reply in exactly this form and then stop. Repeat the last two lines to use several at once.

Thought: what you need to do next
Action: the name of one tool
Action Input: its arguments as one JSON object

Each result comes back as an Observation. Never write one yourself. When you can answer, reply:

Thought: why you can answer
Final Answer: your answer"""


def _label(words: str) -> re.Pattern[str]:
    return re.compile(rf"^[ \t*#]*(?:{words})\**:(?:\*\*)?[ \t]*", re.MULTILINE | re.IGNORECASE)


_THOUGHT, _ACTION, _INPUT = _label("Thought"), _label("Action"), _label("Action Input")
_OBSERVATION = _label("Observation[^:\n]*")
# Small models often put the answer on the same line as the thought. There, only a capital tells the label from prose.
_ANSWER = re.compile(r"(?:^[ \t*#]{0,8}f|\*{0,3}F)(?i:inal Answer)\*{0,3}:(?:\*\*)?", re.MULTILINE)
_LABEL_CHARS = 32


class TextTools(Wrapper):
    """Gives tools to a model that has no tool calling. Its thoughts never reach the answer."""

    async def respond(self, request: ModelRequest) -> Reply:
        messages = [_as_text(message) for message in request.messages]
        if not request.tools and not any(message.role == "tool" for message in request.messages):
            return await super().respond(request)
        tools = "\n".join(
            f"- {wire_name(tool.name)}: {tool.description} Arguments: {dumps(tool.parameters)}"
            for tool in request.tools
        )
        instructions = f"{request.instructions}\n\n{_PROTOCOL.format(tools=tools or '(none now)')}".lstrip()
        stream = _Stream(request.on_delta)
        reply = await super().respond(
            replace(
                request,
                messages=messages,
                instructions=asking_for(request.output, instructions) if request.output else instructions,
                tools=(),
                output=None,
                settings={"stop": ["\nObservation"], **request.settings},
                on_delta=stream.on_delta,
            )
        )
        if reply.stop == "refused":
            return reply
        thought, calls, answer = _parse(reply.message.text, request.tools)
        if not (calls or answer) and reply.stop == "end":
            error = ModelError(f"{self.name} wrote neither an action nor a final answer.", code="bad_reply")
            raise BilledError(error, reply.usage)
        parts: list[Part] = [part for part in reply.message.parts if isinstance(part, Thinking)]
        if thought:
            parts.append(Thinking(thought))
        if answer:
            parts.append(Text(unfenced(answer) if request.output else answer))
        stream.finish(thought, answer)
        return Reply(Message("assistant", (*parts, *calls), reply.message.model), reply.usage, reply.stop)


class _Stream:
    """Holds text back until a label shows that the answer has begun."""

    def __init__(self, on_delta: OnDelta) -> None:
        self._forward = on_delta
        self._held = ""
        self._answering = self._spoke = False

    def on_delta(self, type: DeltaType, text: str) -> None:
        if type != "text.delta":
            if type == "text.reset":
                self._held, self._answering, self._spoke = "", False, False
            self._forward(type, text)
        elif self._answering:
            if text := text if self._spoke else text.lstrip():
                self._spoke = True
                self._forward(type, text)
        else:
            self._held += text
            # Two more characters show whether the label ends in bold marks.
            end = len(self._held) - 2
            is_new = _ANSWER.search(self._held, max(end - len(text) - _LABEL_CHARS, 0), end)
            if is_new and (label := _answer_label(self._held)):
                self.finish(_parse(self._held)[0], "")
                self._answering = True
                self.on_delta(type, self._held[label.end() :])

    def finish(self, thought: str, answer: str) -> None:
        if thought and not self._answering:
            self._forward("thinking.delta", thought)
        if answer and not self._answering:
            self._forward("text.delta", answer)


def _answer_label(text: str) -> re.Match[str] | None:
    """An answer that follows an action was written without its result, and does not count."""
    label = _ANSWER.search(text)
    return label if label and not _ACTION.search(text, 0, label.start()) else None


def _parse(text: str, tools: Sequence[ToolSpec] = ()) -> tuple[str, list[ToolCall], str]:
    if label := _answer_label(text):
        return _THOUGHT.sub("", text[: label.start()]).strip(), [], text[label.end() :].strip()
    thought, *actions = _ACTION.split(text)
    if not actions and not _THOUGHT.search(text):
        return "", [], text.strip()
    calls = []
    for action in actions:
        action, *invented = _OBSERVATION.split(action, maxsplit=1)
        name, *given = _INPUT.split(action, maxsplit=1)
        arguments = given[0].strip().strip("`").removeprefix("json").strip() if given else ""
        try:
            arguments = arguments[: json.JSONDecoder().raw_decode(arguments)[1]]
        except (ValueError, RecursionError):
            arguments = arguments[:1000]  # Parsing it again below tells the model what is wrong.
        calls.append(read_call(tools, name.strip().partition("\n")[0].strip("`*\"'() ") or "_", arguments))
        if invented:
            break
    return _THOUGHT.sub("", thought).strip(), calls, ""


def _as_text(message: Message) -> Message:
    if message.role == "user":
        return message
    if "text_tools" not in message.cache:
        parts: list[Part] = []
        if message.role == "tool":
            for result in message.results:
                parts += (Text(f"Observation ({wire_name(result.name)}): {result_text(result)}"), *result.media)
        elif calls := message.calls:
            said = " ".join(part.text for part in message.parts if isinstance(part, Text | Thinking))
            actions = (f"\nAction: {wire_name(c.name)}\nAction Input: {dumps(c.arguments)}" for c in calls)
            parts.append(Text(f"Thought: {said or 'I need a tool.'}{''.join(actions)}"))
        elif message.text.strip():
            parts.append(Text(f"Final Answer: {message.text}"))
        message.cache["text_tools"] = Message("user" if message.role == "tool" else "assistant", tuple(parts))
    converted: Message = message.cache["text_tools"]
    return converted
