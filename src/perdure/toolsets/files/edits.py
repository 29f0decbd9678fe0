"""Text as a model reads and edits it. An edit changes what it names, and no other line ending or BOM."""

import re
import zlib
from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Annotated

from pydantic import BaseModel, Field

from perdure import ToolError

BOM = "\ufeff"
LINE_CHARS = 2_000
_LINE = re.compile(r"[^\n]*\n|[^\n]+")
_BREAK = re.compile(r"\r?\n")
Address = Annotated[str, Field(pattern=r"^\d{1,9}:[0-9a-f]{4}$")]


class LineEdit(BaseModel):
    start: Address = Field(description="The address of the first line, as read_file showed it, such as 12:a3f0.")
    end: Address | None = Field(None, description="The address of the last line, if there are several.")
    text: str = Field(description="The lines to put in their place. Empty text deletes them.")
    after: bool = Field(False, description="Keep the lines, and insert the text after them.")


def decode(data: bytes, path: str) -> str:
    try:
        if b"\0" not in data:
            return data.decode()
    except UnicodeDecodeError:
        pass
    raise ToolError(f"{path} is not UTF-8 text. It is binary, or needs to be saved as UTF-8.")


def lines_of(text: str) -> list[str]:
    """With their endings. Unlike `splitlines`, this counts lines as editors and grep do."""
    return _LINE.findall(text.removeprefix(BOM))


def addresses(lines: Sequence[str]) -> list[str]:
    """Each hash covers every line up to its own, so a line that moved is never taken for its twin."""
    sums = accumulate(lines, lambda crc, line: zlib.crc32(line.rstrip("\r\n").encode() + b"\n", crc), initial=0)
    return [f"{number}:{crc & 0xFFFF:04x}" for number, crc in enumerate(sums)][1:]


def clipped(line: str, most: int = LINE_CHARS) -> str:
    line = line.rstrip("\r\n")
    return line if len(line) <= most else f"{line[:most]} [and {len(line) - most:,} more characters]"


def _ending(text: str) -> str:
    return "\r\n" if text.count("\r\n") * 2 > text.count("\n") else "\n"


def _ended(new: str, old: str, otherwise: str = "\n") -> str:
    """In place of `old`. A line that was there keeps its ending, and a new one gets the usual one."""
    had, usual = defaultdict[str, deque[str]](deque), _ending(old) if "\n" in old else otherwise
    for line, ending in zip(_BREAK.split(old), _BREAK.findall(old), strict=False):
        had[line].append(ending)
    *lines, last = _BREAK.split(new)
    return "".join(line + (had[line].popleft() if had.get(line) else usual) for line in lines) + last


def _bom(text: str) -> str:
    return BOM * text.startswith(BOM)


def restyled(new: str, old: str) -> str:
    """New content for a file, with the line endings and the BOM that it had."""
    new = _ended(new, old.removeprefix(BOM)) if "\n" in old else new
    return new if new.startswith(BOM) else _bom(old) + new


def replace_text(text: str, old: str, new: str, every: bool) -> str:
    if not old:
        raise ToolError("old_text is empty. Give the text to replace, or use write_file.")
    pattern = re.compile(r"\r?\n".join(map(re.escape, _BREAK.split(old))))
    if not (first := pattern.search(text)):
        raise ToolError("old_text is not in the file. Read it again, and copy the text without the line addresses.")
    if not every and pattern.search(text, first.start() + 1 + first[0].startswith("\r\n")):
        raise ToolError("old_text is in the file more than once. Include more of its surroundings, or set replace_all.")
    if old != new and _BREAK.split(old) == _BREAK.split(new):
        raise ToolError(
            "An edit keeps the file's line endings, so this would change nothing. Delete it and write it anew."
        )
    usual = _ending(text)
    return pattern.sub(lambda found: _ended(new, found[0], usual), text)


def replace_lines(text: str, edits: Sequence[LineEdit]) -> str:
    lines, ending = lines_of(text), _ending(text)
    numbers = {address: number for number, address in enumerate(addresses(lines), 1)}
    spans = []
    for edit in edits:
        first, last = numbers.get(edit.start), numbers.get(edit.end or edit.start)
        if not (first and last):
            stale = edit.end if first else edit.start
            raise ToolError(f"No line has the address {stale} now, so nothing was changed. Read the file again.")
        if last < first:
            raise ToolError(f"The end, {edit.end}, is before the start, {edit.start}.")
        spans.append((last if edit.after else first - 1, last, edit.text))
    spans.sort(key=lambda span: span[:2])
    if any(later[0] < earlier[1] for earlier, later in pairwise(spans)):
        raise ToolError("Two edits overlap, so nothing was changed. Join them into one.")
    if unended := bool(lines) and not lines[-1].endswith("\n"):
        lines[-1] += ending
    for start, end, new in reversed(spans):
        whole = "".join(line.rstrip("\r\n") + "\n" for line in lines_of(new))
        lines[start:end] = [_ended(whole, "".join(lines[start:end]), ending)]
    edited = "".join(lines)
    return _bom(text) + (re.sub(r"\r?\n\Z", "", edited) if unended else edited)
