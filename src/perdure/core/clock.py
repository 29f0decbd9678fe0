"""The time that timers, expiries and events go by. Tests can set it; leases never read it."""

import time
from collections.abc import Callable

fixed: float | None = None
watchers: set[Callable[[], None]] = set()


def now() -> float:
    return time.time() if fixed is None else fixed


def fix(timestamp: float | None) -> None:
    """Stop the clock at `timestamp`, or with None let it run, and wake whoever waits on a timer."""
    global fixed
    fixed = timestamp
    for watcher in list(watchers):
        watcher()
