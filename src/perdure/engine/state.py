"""`ctx.state`: a dict whose changes are journalled with the tool or step that made them."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from perdure.core.errors import UsageError
from perdure.core.events import Event
from perdure.core.jsontext import plain


class State:
    def __init__(self, events: Sequence[Event], record: Callable[[str, dict[str, Any]], object]) -> None:
        self.values: dict[str, Any] = {}
        self.record: Callable[[str, dict[str, Any]], object] | None = record
        self._events, self._replayable = events, len(events)
        self._saved: dict[str, Any] = {}
        self._restored = 0

    def restore(self, through: int | None = None) -> None:
        """Apply the recorded changes up to an event. A workflow does so step by step, as it first happened."""
        through = min(through or self._replayable, self._replayable)
        for event in self._events[self._restored : through]:
            if event.type == "state.changed":
                for target in self.values, self._saved:
                    for key, value in plain(event.data["set"]).items():
                        target[key] = _into(target.get(key), value)
                    for key in event.data["unset"]:
                        target.pop(key, None)
        self._restored = max(self._restored, through)

    def save(self, **about: str) -> None:
        if not (self.values or self._saved) or not self.record:
            return
        values, saved = self.values.copy(), self._saved
        now = plain(values, "state")
        # They also differ if a tool's thread is changing them, which is no fault.
        if now != values and (stray := next(_not_json(values, "ctx.state"), None)):
            raise UsageError(
                f"{stray}, which would come back changed after a wait or a crash. Store only JSON: text for a date, "
                'a Decimal or a key, a list for a tuple or a set, and model_dump(mode="json") for a model.',
                code="altered",
            )
        changed = {key: value for key, value in now.items() if key not in saved or saved[key] != value}
        unset = [key for key in saved if key not in now]
        if changed or unset:
            self.record("state.changed", {"set": changed, "unset": unset, **about})
            self._saved = now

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
