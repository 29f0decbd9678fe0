"""`ctx.state`: a dict whose changes are journalled with the tool or step that made them."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from perdure.core.errors import UsageError
from perdure.core.jsontext import dumps, plain

if TYPE_CHECKING:
    from perdure.engine.attempt import Attempt

_REMEDY = (
    "which would come back changed after a wait or a crash. Store only JSON: text for a date, a Decimal or a key, a "
    'list for a tuple or a set, and model_dump(mode="json") for a model. Then a retry goes on from its JSON form.'
)


class State:
    def __init__(self, attempt: "Attempt") -> None:
        self.values: dict[str, Any] = {}
        self.attempt: Attempt | None = attempt
        self._events, self._replayable = attempt.journal.events, len(attempt.journal.events)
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

    def save(self, **about: str) -> None:
        if not (self.values or self._saved) or not self.attempt:
            return
        values = self.values.copy()
        now = plain(values, "state")
        written = {key: dumps(value) for key, value in now.items()}
        changed = {key: now[key] for key, text in written.items() if self._saved.get(key) != text}
        unset = [key for key in self._saved if key not in now]
        if changed or unset:
            self.attempt.record("state.changed", {"set": changed, "unset": unset, **about})
            self._saved = written
        # They also differ if a tool's thread is changing them, which is no fault.
        if now != values and (stray := next(_not_json(values, "ctx.state"), None)):
            # Raising would fail the step or the tool that has just succeeded, and a retry would do it again.
            self.attempt.refuse(UsageError(f"{stray}, {_REMEDY}", code="altered"))

    def save_if_possible(self, **about: str) -> None:
        """After a failure, which may be that the state is not JSON."""
        with suppress(UsageError):
            self.save(**about)


def _not_json(value: Any, path: str) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in list(value.items()):
            if not isinstance(key, str):
                yield f"{path} has a key of type {type(key).__name__}"
            yield from _not_json(item, f"{path}[{key!r}]")
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _not_json(item, f"{path}[{index}]")
    elif not isinstance(value, str | int | float | None):
        yield f"{path} is of type {type(value).__name__}"
    elif isinstance(value, float) and not math.isfinite(value):
        yield f"{path} is {value}"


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
