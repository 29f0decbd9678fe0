"""What a patch is worth, decided from its diff and its gates alone. No I/O, and no model's opinion."""

import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_TEST = re.compile(
    r"(^|/)(tests?|specs?|__tests__|testdata|__snapshots__)/"
    r"|(^|/)(test_[^/]*|tests?\.py|conftest\.py|[^/]*[._](test|spec)\.\w+|[^/]*Tests?\.\w+)$"
)
_SETTINGS = re.compile(
    r"(^|/)(perdure\.toml|pyproject\.toml|\.?pytest\.(ini|toml)|tox\.ini|setup\.cfg|\.?ruff\.toml|package\.json"
    r"|Makefile|noxfile\.py|(jest|vitest)\.config\.\w+|(pytest|ruff|sitecustomize)(\.py|/.*))$|^\.github/workflows/"
)
_SKIP = re.compile(
    r"\b(mark|pytest)\.(skip|xfail|importorskip|exit)|\b(unittest\.|self\.|@)(skip|expectedFailure)|^@skip|SkipTest"
    r"|\b(it|test|describe)\.(skip|only|todo)\b|\bx(it|describe)\(|\bt\.Skip|#\[ignore|@Disabled|@Ignore"
    r"|collect_ignore|pytest_(collection_modifyitems|ignore_collect|runtest_makereport)|__test__"
)
_SELECTION = re.compile(
    r"addopts|testpaths|norecursedirs|python_(files|classes|functions)|--(deselect|ignore)|\"test\""
)
_IDLE = re.compile(r"$|#(?!\[)|//|import |from \S+ import ")
_CHECK = re.compile(r"^(assert_(eq|ne)!|assert!|#\[test\]|>>> )")
"""Tests that live among the code: Rust's, and doctests."""

Mark = tuple[str, list[int], list[int]]
"""A path, with checksums of the lines that one hunk took out and put in."""


class Hunk(NamedTuple):
    old_path: str
    new_path: str
    removed: list[str]
    added: list[str]

    @property
    def path(self) -> str:
        return self.old_path if self.new_path == "/dev/null" else self.new_path


def hunks(diff: str) -> Iterator[Hunk]:
    """The hunks of a diff that has no context lines. Their lines are stripped."""
    for file in re.split(r"^diff --git .*\n", diff, flags=re.MULTILINE)[1:]:
        header, *bodies = re.split(r"^@@ .*\n", file, flags=re.MULTILINE)
        names = re.findall(r'^(?:---|\+\+\+) "?(?:[ab]/)?(.*?)"?\t?$', header, re.MULTILINE)
        for body in bodies:
            lines = body.split("\n")
            yield Hunk(names[0], names[1], *([line[1:].strip() for line in lines if line[:1] == sign] for sign in "-+"))


def is_test(path: str) -> bool:
    return bool(_TEST.search(path))


def steers_gates(path: str) -> bool:
    """Whether a change to this file could make gates pass with no change to the code."""
    return is_test(path) or bool(_SETTINGS.search(path))


def weakenings(diff: str) -> list[str]:
    """The ways in which a diff takes from the tests. Adding to them and moving them about are fine."""
    found = list(hunks(diff))
    removed = Counter(line for hunk in found for line in hunk.removed)
    added = Counter(line for hunk in found for line in hunk.added if is_test(hunk.new_path) or _CHECK.match(line))
    reasons: dict[str, str] = {}
    for hunk in found:
        for line in hunk.removed:
            if (is_test(hunk.old_path) or _CHECK.match(line)) and not _IDLE.match(line):
                added[line] -= 1
                if added[line] < 0:
                    reasons.setdefault(hunk.old_path, f"it removes or changes a line of {hunk.old_path}: {line[:100]}")
        for line in hunk.added:
            if is_test(hunk.new_path) and _SKIP.search(line) and not removed[line]:
                reasons.setdefault(hunk.new_path, f"it skips tests in {hunk.new_path}: {line[:100]}")
        selects = any(map(_SELECTION.search, hunk.removed + hunk.added))
        if hunk.path == "perdure.toml" or (selects and _SETTINGS.search(hunk.path)):
            reasons[hunk.path] = f"it changes which checks run, in {hunk.path}"
    for old, new in re.findall(r"^rename from (.*)\nrename to (.*)$", diff, re.MULTILINE):
        # The file's own name counts, because runners collect tests by it.
        if is_test(old.rpartition("/")[2]) > is_test(new.rpartition("/")[2]) or is_test(old) > is_test(new):
            reasons[old] = f"it renames {old} to {new}, where it is no test"
    return list(reasons.values())


def score(*, passed: bool, tested: bool, proven: bool, lines: int, repairs: int) -> int:
    """Out of 100. Only a patch that makes a failing gate pass can have more than 80."""
    if not passed:
        return 0
    return 50 + 15 * tested + 20 * proven + max(0, 15 - lines // 20 - 2 * repairs)


def marks(diff: str) -> list[Mark]:
    """What to remember of an adopted change. A short line that is only added or only removed says too little."""
    return [
        (hunk.path, _sums(hunk.removed), _sums(hunk.added))
        for hunk in hunks(diff)
        if _sums(hunk.removed) != _sums(hunk.added)
        and ((any(hunk.removed) and any(hunk.added)) or len("".join(hunk.removed + hunk.added)) >= 20)
    ]


def regression(diff: str, remembered: Iterable[Mark]) -> str | None:
    """How a diff undoes a remembered change, or makes again one that somebody has since undone."""
    removed: dict[str, Counter[int]] = {}
    added: dict[str, Counter[int]] = {}
    for hunk in hunks(diff):
        removed.setdefault(hunk.path, Counter()).update(_sums(hunk.removed))
        added.setdefault(hunk.path, Counter()).update(_sums(hunk.added))
    for path, took, put in remembered:
        if path in removed:
            goes, comes = set(removed[path] - added[path]), set(added[path] - removed[path])
            went, came = set(took) - set(put), set(put) - set(took)
            if came <= goes and went <= comes:
                return f"it undoes an adopted change to {path}"
            if went <= goes and came <= comes:
                return f"it redoes a change to {path} that was adopted and then undone"
    return None


def _sums(lines: list[str]) -> list[int]:
    return sorted({zlib.crc32("".join(line.split()).encode(errors="replace")) for line in lines if line})
