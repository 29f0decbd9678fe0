"""`ctx.state`: a dict whose changes are journalled with the tool or step that made them."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from perdure.core.errors import UsageError
from perdure.core.events import Event
from perdure.core.jsontext import dumps, plain
from perdure.engine.journal import warn_once

_REMEDY = (
    "Store only JSON: text for a date, a Decimal or a key, a list for a tuple or a set, and "
    'model_dump(mode="json") for a model.'
)


class State:
    def __init__(self, events: Sequence[Event], record: Callable[[str, dict[str, Any]], object]) -> None:
        self.values: dict[str, Any] = {}
        self.record: Callable[[str, dict[str, Any]], object] | None = record
        self._events, self._replayable = events, len(events)
        self._altered = False
        self._saved: dict[str, str] = {}
        """As JSON text, since to Python True equals 1, and the order of a dict does not count."""
        self._restored = 0

    def restore(self, through: int | None = None) -> None:
        """Apply the recorded changes up to an event. A workflow does so step by step, as it first happened."""
        through = min(through or self._replayable, self._replayable)
        for event in self._events[self._restored : through]:
            if event.type == "state.changed":
                for key, value in plain(event.data["set"]).items():
                    self._saved[key], self.values[key] = dumps(value), _into(self.values.get(key), value)
                for key in event.data["unset"]:
                    self.values.pop(key, None)
                    self._saved.pop(key, None)
        self._restored = max(self._restored, through)

    def check_restorable(self) -> None:
        """Fail the run before it starts anything, rather than give its code other values than it stored.

        Refusing them as they are stored would fail a step that has succeeded, or cut off the work beside it.
        """
        notes = [e.data["altered"] for e in self._events if e.type == "state.changed" and "altered" in e.data]
        if notes and notes[-1] and self.record:
            self.record("state.changed", {"set": {}, "unset": [], "altered": None})  # which lets a retry go on
            raise UsageError(
                f"{notes[-1]}, so it would come back changed. {_REMEDY} A retry goes on from its JSON form.",
                code="altered",
            )

    def save(self, **about: str) -> None:
        if not (self.values or self._saved) or not self.record:
            return
        values = self.values.copy()
        now = plain(values, "state")
        written = {key: dumps(value) for key, value in now.items()}
        changed = {key: now[key] for key, text in written.items() if self._saved.get(key) != text}
        unset = [key for key in self._saved if key not in now]
        strays = (f"ctx.state[{key!r}] has {what}" for key, value in values.items() for what in _not_json({key: value}))
        # They also differ if a tool's thread is changing them, which is no fault.
        if not self._altered and now != values and (stray := next(strays, None)):
            self._altered, about["altered"] = True, stray
            warn_once(f"{stray}, so its run will fail if it has to wait or is cut off. {_REMEDY}")
        if changed or unset or "altered" in about:
            self.record("state.changed", {"set": changed, "unset": unset, **about})
            self._saved = written

    def save_if_possible(self, **about: str) -> None:
        """After a failure, which may be that the state is not JSON."""
        with suppress(UsageError):
            self.save(**about)


def _not_json(value: Any) -> Iterator[str]:
    """What it holds that JSON cannot. This is logged, so it gives only types."""
    if isinstance(value, dict):
        yield from (f"a key of type {type(key).__name__}" for key in list(value) if not isinstance(key, str))
        yield from _not_json(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from _not_json(item)
    elif not isinstance(value, str | int | float | None):
        yield f"a value of type {type(value).__name__}"
    elif isinstance(value, float) and not math.isfinite(value):
        yield "a number that is not finite"


def _into(old: Any, new: Any) -> Any:
    """The new value, in the old one's lists and dicts: a workflow's body may be holding those."""
    if isinstance(old, dict) and isinstance(new, dict):
        merged = {key: _into(old.get(key), value) for key, value in new.items()}
        old.clear()
        old.update(merged)
    elif isinstance(old, list) and isinstance(new, list):
        old[:] = [_into(old[index] if index < len(old) else None, value) for index, value in enumerate(new)]
    else:
        return new
    return old
