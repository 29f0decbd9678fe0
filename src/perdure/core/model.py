"""What a model is: the one protocol between the agent loop and every provider."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from perdure.core.messages import Message
from perdure.core.usage import Usage

DeltaType = Literal["text.delta", "thinking.delta", "text.reset"]
OnDelta = Callable[[DeltaType, str], None]
Stop = Literal[
    "end",  # the model finished its message, with or without tool calls
    "length",  # the token limit cut it off
    "refused",  # the model or a content filter declined; the message's text holds any reason
    "paused",  # the provider wants the message sent back so that it can go on
    "interrupted",  # the run was cancelled; the message holds the text that was already shown
]


@dataclass(slots=True)
class ToolSpec:
    """A tool as a model sees it. Wires send `wire_name(name)`, and the loop maps it back."""

    name: str
    description: str
    parameters: dict[str, Any]
    cache: dict[Any, Any] = field(default_factory=dict, init=False, repr=False, compare=False)


@dataclass(slots=True)
class OutputSpec:
    """The answer must be JSON text that fits `schema`, whose root is always an object."""

    name: str
    schema: dict[str, Any]
    cache: dict[Any, Any] = field(default_factory=dict, init=False, repr=False, compare=False)


def discard(type: DeltaType, text: str) -> None:
    """An `on_delta` that shows nothing."""


@dataclass(slots=True)
class ModelRequest:
    """One model call. A hook changes it with `dataclasses.replace`."""

    model: "Model"
    messages: Sequence[Message]
    instructions: str = ""
    tools: Sequence[ToolSpec] = ()
    output: OutputSpec | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Laid over the model's own, such as `temperature` or `max_tokens`."""
    on_delta: OnDelta = discard
    """Takes text and thinking as they arrive. `text.reset` voids what was sent so far."""


@dataclass(slots=True)
class Reply:
    message: Message
    usage: Usage = field(default_factory=Usage)
    stop: Stop = "end"


class Model(Protocol):
    @property
    def name(self) -> str:
        """`provider:name`, as the journal records it."""

    async def respond(self, request: ModelRequest) -> Reply:
        """Make one attempt, streaming to `request.on_delta`. Raise `ModelError` if it fails."""
