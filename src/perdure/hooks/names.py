"""Tools' names in hooks. One that is misspelt matches nothing, which would let the call that it meant slip past."""

import logging
from difflib import SequenceMatcher
from fnmatch import fnmatchcase
from functools import lru_cache

from perdure import Abort, ToolRequest

log = logging.getLogger("perdure")


def matches(patterns: tuple[str, ...], request: ToolRequest) -> bool:
    return any(fnmatchcase(request.name, pattern) for pattern in patterns)


def check_spelling(patterns: tuple[str, ...], request: ToolRequest, remedy: str) -> None:
    """For a call that these patterns missed. A hook may serve several agents, so only a near miss is an error."""
    for pattern in _unmatched(patterns, request.tool_names):
        if resembles(pattern, request.name):
            raise Abort(
                f"A hook names {pattern!r}, which is none of this agent's tools, so {request.name!r} did not run. "
                f"Correct the spelling, or if another tool is meant, {remedy}.",
                code="usage",
            )


@lru_cache(maxsize=256)
def _unmatched(patterns: tuple[str, ...], names: frozenset[str]) -> list[str]:
    unmatched = [pattern for pattern in patterns if not any(fnmatchcase(name, pattern) for name in names)]
    if unmatched and names:
        log.warning("A hook names %s, which none of its agent's tools matches.", ", ".join(map(repr, unmatched)))
    return unmatched


def resembles(pattern: str, name: str) -> bool:
    text, name = pattern.strip("*").lower(), name.lower()
    starts = range(len(name)) if pattern.startswith("*") else [0]
    parts = (name[start : start + len(text) if pattern.endswith("*") else None] for start in starts)
    # The first letter tells get_user from set_user, and is seldom the one that is mistyped.
    return any(part[:1] == text[:1] and SequenceMatcher(None, text, part).ratio() >= 0.8 for part in parts)
