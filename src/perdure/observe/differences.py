"""Where two journals of one run part. What happened is matched by key, so the order of concurrent work is no matter."""

import difflib
import json
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from perdure.core.events import ENDINGS, Event, calls_of
from perdure.core.jsontext import digest

Kind = Literal["instructions", "tools", "arguments", "results", "output", "course"]
ABSENT: Any = type("Absent", (), {"__repr__": lambda _: "(nothing)"})()
MEMORY_KEY, _RECALLED = "memory#", "You remember these facts from earlier."
"""How an agent's memory shows in a journal. It is the user's data, and no part of the code."""
_DIFF_LINES = 40


@dataclass(frozen=True, slots=True)
class Difference:
    kind: Kind
    program: str
    what: str
    event: Event
    """Where it is in the recording, or the last event that both have."""
    recorded: Any
    today: Any

    def __str__(self) -> str:
        place = f"{self.program}, event {self.event.seq}: {self.what}"
        old, new = _lines(self.recorded), _lines(self.today)
        if min(len(old), len(new)) == 1:
            lines = [*(f"- {line}" for line in old), *(f"+ {line}" for line in new)]
        else:
            lines = [f"{line[0]} {line[1:]}" for line in difflib.unified_diff(old, new, n=1) if line[:2] != "@@"][2:]
        return "\n    ".join([place, *lines[:_DIFF_LINES], *["…"] * (len(lines) > _DIFF_LINES)])


def _lines(value: Any) -> list[str]:
    if value is ABSENT or isinstance(value, str):
        return str(value).split("\n")
    text = json.dumps(value, ensure_ascii=False)
    return [text] if len(text) <= 100 else json.dumps(value, ensure_ascii=False, indent=2).split("\n")


class _Fact(NamedTuple):
    kind: Kind
    what: str
    value: Any
    event: Event


def _facts(events: Sequence[Event], live: Collection[str]) -> dict[tuple[str, object], _Fact]:
    facts: dict[tuple[str, object], _Fact] = {}
    names, counts, latest = dict[str, str](), Counter[str](), dict[str, Any]()

    def note(kind: Kind, what: str, value: Any, key: object = None) -> None:
        facts.setdefault((what, key), _Fact(kind, what, value, event))

    def note_change(kind: Kind, what: str, value: Any) -> None:
        if latest.get(what, ABSENT) != value:
            latest[what] = value
            counts[what] += 1
            note(kind, what, value, counts[what])

    for event in events:
        data, key = event.data, event.key
        if "closing" in data or "origin" in data or (key or "").startswith(MEMORY_KEY):
            continue
        name = data.get("name") or names.get(key or "", "")
        match event.type:
            case "run.queued":
                note("arguments", "its input", data["input"])
            case "agent.configured":
                note_change("instructions", "the instructions", data["instructions"].partition(_RECALLED)[0].strip())
                for tool in data["tools"]:
                    note_change("tools", f"the definition of tool {tool['name']}", tool)
            case "model.completed":
                counts["calls"] += 1
                names.update((call["call_id"], call["name"]) for call in calls_of(event))
                note("course", f"model call {counts['calls']}", data.get("feedback", "its reply is taken"))
            case "approval.requested":
                note("course", f"the approval of {name}", f"asked of the {data['needs']}", key)
            case "tool.started":
                names[data["call_id"]] = name
                note("arguments", f"the call of {name}", data["arguments"], key)
            case "tool.completed":
                note("course", f"the outcome of {name}", data["outcome"], key)
                if name in live:
                    note("results", f"the result of {name}", data["result"], key)
            case "step.started" if "arguments" in data:
                note("course", f"step {name}", "taken", key)
                note("arguments", f"the fingerprint of the arguments of step {name}", data["arguments"], key)
            case "step.completed" | "step.failed" if name in live:
                note("results", f"the result of step {name}", data.get("result", event.type), key)
            case "question.asked":
                note("course", "a question", data["question"], key)
            case "child.started" if not data.get("held"):  # a held one is part of a tool, which may not have run
                note("course", f"the start of {data['program']}", "started", key)
            case ending if ending in ENDINGS:
                code = f" ({data['error']['code']})" if "error" in data else ""
                note("course", "its end", f"{ending.removeprefix('run.')}{code}")
                if "output" in data:
                    note("output", "its output", data["output"])
    return facts


def between(
    program: str, recorded: Sequence[Event], today: Sequence[Event], live: Collection[str]
) -> Iterator[Difference]:
    old, new, end = _facts(recorded, live), _facts(today, live), recorded[-1]
    # What stopped it from outside will not happen again, so only the part before that counts.
    code = end.data.get("error", {}).get("code")
    cut_short = end.type == "run.cancelled" or code in ("deadline", "crash_loop", "not_stored")
    shared = recorded[0]
    for key, fact in new.items():
        if key in old:
            shared = old[key].event
        if cut_short and (key not in old or shared is end):
            continue
        was = old[key].value if key in old else ABSENT
        if was is ABSENT or digest(was) != digest(fact.value):
            why = f": {fact.event.data['error']['message']}" if fact.event.type == "run.failed" else ""
            yield Difference(fact.kind, program, fact.what, shared, was, f"{fact.value}{why}" if why else fact.value)
    for key, fact in old.items():
        if key not in new and not (cut_short and fact.event is end):
            waits = [wait["type"] for wait in today[-1].data.get("for", ())] if fact.what == "its end" else []
            now = f"it waits: {', '.join(waits)}" if waits else ABSENT
            yield Difference(fact.kind, program, fact.what, fact.event, fact.value, now)
