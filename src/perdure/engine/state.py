"""`ctx.state`: a dict whose changes are journalled with the tool or step that made them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from perdure.core.errors import UsageError
from perdure.core.events import Event
from perdure.core.jsontext import plain
from perdure.engine.journal import warn_once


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
        now, saved = plain(self.values.copy(), "state"), self._saved
        changed = {key: value for key, value in now.items() if key not in saved or saved[key] != value}
        unset = [key for key in saved if key not in now]
        for key, value in changed.items():
            if self.values.get(key) != value:
                warn_once(
                    f"ctx.state[{key!r}] is not plain JSON, so it is read back otherwise after a wait or a crash."
                )
        if changed or unset:
            self.record("state.changed", {"set": changed, "unset": unset, **about})
            self._saved = now

    def save_if_possible(self, **about: str) -> None:
        """After a failure, which may be that the state is not JSON."""
        with suppress(UsageError):
            self.save(**about)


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
