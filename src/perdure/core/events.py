"""Events, and the pure questions that both the engine and the store ask of a journal."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal

Status = Literal["queued", "running", "waiting", "paused", "completed", "failed", "cancelled"]
ENDED = frozenset({"completed", "failed", "cancelled"})
ENDINGS = frozenset(f"run.{status}" for status in ENDED)

Entry = tuple[str, dict[str, Any]]
"""The type and data of an event that has no place in a journal yet."""

UNKNOWN_RESULT = (
    "This call was cut off, and it is unknown whether it took effect. Do not repeat it. "
    "Check by other means, or tell the user."
)
CANCELLED_RESULT = "This call was cancelled before it started."


@dataclass(slots=True)
class Event:
    run: str
    seq: int | None
    """Counts from 1 with no gap. None on live events, which are never stored."""
    type: str
    timestamp: float
    data: dict[str, Any]

    @property
    def time(self) -> datetime:
        return datetime.fromtimestamp(self.timestamp, UTC)

    @property
    def key(self) -> str | None:
        """The step, child, question or call that this event is about.

        An event with an `origin` only repeats a descendant's, so it is about nothing in this run.
        """
        data = self.data
        return None if "origin" in data else data.get("key") or data.get("call_id")

    def to_json(self) -> dict[str, Any]:
        time = self.time.isoformat()
        return {"run": self.run, "seq": self.seq, "type": self.type, "time": time, "data": self.data}


@dataclass(slots=True)
class Draft:
    """The live text of one model call. It belongs after the stored event numbered `after`."""

    after: int
    pieces: list[tuple[str, str]]
    """Each live event's type and text."""
    first: int = 0
    """How many earlier pieces are left out."""
    closed_by: int | None = None

    def text(self) -> str:
        shown: list[str] = []
        for type, text in self.pieces:
            if type == "text.reset":
                shown.clear()
            elif type == "text.delta":
                shown.append(text)
        return "".join(shown)


def calls_of(event: Event) -> list[dict[str, Any]]:
    """The tool calls that an event asks for."""
    if event.type != "model.completed":
        return []
    return [part for part in event.data["message"]["parts"] if part["type"] == "tool_call"]


def loose_ends(events: Iterable[Event], shown: str) -> list[Entry]:
    """What a run that stops early still owes: the text it had shown, and a result for each open call."""
    started: dict[str, bool] = {}
    for event in events:
        started.update((call["call_id"], False) for call in calls_of(event))
        if event.type == "tool.started":
            started[event.data["call_id"]] = True
        elif event.type == "tool.completed":
            started.pop(event.data["call_id"], None)
    entries: list[Entry] = []
    for call_id, began in started.items():
        outcome, result = ("unknown", UNKNOWN_RESULT) if began else ("cancelled", CANCELLED_RESULT)
        entries.append(("tool.completed", {"call_id": call_id, "outcome": outcome, "result": result, "closing": True}))
    if shown:
        message = {"role": "assistant", "parts": [{"type": "text", "text": shown}]}
        entries.append(("model.completed", {"message": message, "stop": "interrupted", "closing": True}))
    return entries


def retry_prefix(events: Sequence[Event]) -> list[Event]:
    """What a retry inherits: all finished work, less the steps and questions that failed the run."""
    failed = set(events[-1].data.get("error", {}).get("keys", ()))
    return [
        event
        for event in _work(events)
        if event.key not in failed or event.type == "child.started"  # the child is retried in its turn
    ]


def fork_prefix(events: Sequence[Event], at: int) -> list[Event]:
    """What a fork inherits: whole rounds and finished steps, up to the event numbered `at`."""
    work = _work(events[:at])
    finished = {event.key for event in work if event.type in _FINISHES}
    for index, event in enumerate(work):
        if any(call["call_id"] not in finished for call in calls_of(event)):
            work = work[:index]
            break
    # A cut-off step that may run only once stays cut off, unless the fork is from before it.
    return [event for event in work if event.type not in _STARTS or event.key in finished or event.data.get("once")]


_STARTS = frozenset({"step.started", "child.started"})
_FINISHES = frozenset({"step.completed", "step.failed", "child.completed", "tool.completed"})
REQUESTS = frozenset({"approval.requested", "question.asked"})
_DECISIONS = frozenset({"approval.decided", "question.answered"})


def undecided(events: Sequence[Event]) -> list[Event]:
    """A run's own approvals and questions that have no decision."""
    decided = {event.key for event in events if event.type in _DECISIONS}
    return [event for event in events if event.type in REQUESTS and event.key and event.key not in decided]


def _work(events: Sequence[Event]) -> list[Event]:
    """Drop what belongs to one run alone: its states, its closing, and requests that nobody decided."""
    dropped = {event.seq for event in undecided(events)}
    return [
        event
        for event in events
        if not (event.type.startswith("run.") or event.data.keys() & {"origin", "closing"} or event.seq in dropped)
    ]


def unknown_calls(events: Iterable[Event]) -> list[dict[str, Any]]:
    """The name and arguments of each call that started and has no known outcome."""
    started: dict[str, dict[str, Any]] = {}
    for event in events:
        if event.type == "tool.started":
            started[event.data["call_id"]] = {"name": event.data["name"], "arguments": event.data["arguments"]}
        elif event.type == "tool.completed" and event.data["outcome"] != "unknown":
            started.pop(event.data["call_id"], None)
    return list(started.values())
