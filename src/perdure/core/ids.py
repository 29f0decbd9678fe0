"""Ids that Perdure mints, and the check on names that callers choose."""

import os
import time

from perdure.core.errors import UsageError
from perdure.core.limits import NAME_CHARS


def run_id() -> str:
    """Sorts by age, which keeps indexes compact, and cannot be guessed."""
    return f"run_{time.time_ns() // 1000:013x}{os.urandom(8).hex()}"


def new_id(prefix: str) -> str:
    return f"{prefix}_{os.urandom(10).hex()}"


def check_name(what: str, name: object) -> str:
    """Return `name` if every database stores it unchanged. Repairing one could merge two owners."""
    if isinstance(name, str) and 0 < len(name) <= NAME_CHARS and name.isprintable():
        return name
    raise UsageError(f"The {what} must be a string of 1 to {NAME_CHARS} printable characters, not {name!r:.80}.")
