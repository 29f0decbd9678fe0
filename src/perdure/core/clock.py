"""The time that timers, expiries and events go by. Tests can set it; leases never read it."""

import time
from collections.abc import Callable
from datetime import timedelta

from perdure.core.errors import UsageError

fixed: float | None = None
watchers: set[Callable[[], object]] = set()


def now() -> float:
    return time.time() if fixed is None else fixed


def fix(timestamp: float | None) -> None:
    """Stop the clock at `timestamp`, or with None let it run, and wake whoever waits on a timer."""
    global fixed
    fixed = timestamp
    for watcher in list(watchers):
        watcher()


def seconds_of(duration: float | timedelta) -> float:
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if not isinstance(seconds, int | float) or not abs(seconds) < 1e10:
        raise UsageError(f"A duration is a number of seconds or a timedelta, of under 300 years, not {duration!r}.")
    return float(seconds)
