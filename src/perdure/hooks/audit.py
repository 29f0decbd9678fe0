"""An audit log of who did what. It holds no content unless it is asked to."""

import json
import logging
import os
from collections.abc import Callable
from typing import Any

from perdure import Context, Event, invoke

_FACTS = ("call_id", "name", "outcome", "approved", "by", "needs", "origin", "model", "stop", "usage")
_log = logging.getLogger("perdure.audit")


class AuditLog:
    """A hook that writes one record for each stored event.

    Args:
        to: A file to append JSON lines to, or a function of the record. The default is the `perdure.audit` logger.
        content: Whether records also hold the event's `data`, with its messages, arguments and results.
    """

    def __init__(
        self, to: str | os.PathLike[str] | Callable[[dict[str, Any]], Any] | None = None, *, content: bool = False
    ) -> None:
        self._to, self._content = to, content

    async def on_event(self, ctx: Context, event: Event) -> None:
        record = event.to_json() | {"program": ctx.program, "user": ctx.user, "tenant": ctx.tenant}
        record |= {key: event.data[key] for key in _FACTS if key in event.data}
        if "error" in event.data:
            record["error"] = event.data["error"]["code"]
        if not self._content:
            del record["data"]
        line = json.dumps(record)
        if self._to is None:
            _log.info("%s", line)
        elif callable(self._to):
            await invoke(self._to, json.loads(line))  # a copy, since the event is the run's own
        else:
            await invoke(_append, self._to, line)


def _append(path: str | os.PathLike[str], line: str) -> None:
    # One unbuffered write in append mode, so that the lines of several workers do not mix.
    with open(path, "ab", buffering=0, opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(f"{line}\n".encode())
