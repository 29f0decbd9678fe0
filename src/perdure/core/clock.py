"""The time that timers, expiries and events go by. Tests can set it; leases never read it."""

import time
from collections.abc import Callable

_fixed: float | None = None
watchers: set[Callable[[], None]] = set()


def now() -> float:
    return time.time() if _fixed is None else _fixed


def fix(timestamp: float | None) -> None:
    """Stop the clock at `timestamp`, or with None let it run, and wake whoever waits on a timer."""
    global _fixed
    _fixed = timestamp
    for watcher in list(watchers):
        watcher()
