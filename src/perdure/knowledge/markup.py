"""From HTML to Markdown in which a value keeps its column and a number its digits, and a small page stays small."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

TOO_MERGED = "Too many cells are merged to lay out, so values may be in the wrong columns."
_MOST_CELLS, _MOST_MERGED, _WIDEST = 20_000_000, 1_000_000, 1000
_MARKS = {"sup": "^", "sub": "~"}
_RAISED = re.compile(
    r"""(?ix)<(?P<opens>su[pb])(?![\w-])[^<>]*+> (?P<blank>(?:\s|&nbsp;)*+</su[pb]\s*>)?
    | (?:\s|&nbsp;){0,4}+ </(?P<closes>su[pb])\s*>
    | <span\b(?=[^<>]*?vertical-align:\s*(?P<styled>su[pb]))[^<>]*+>(?P<text>[^<]++)"""
)
_TABLE_TAG = re.compile(
    r"""(?isx)<!--.*?(?:-->|\Z) | <script\b.*?(?:</script|\Z)
    | <(/?table|t(?:head|body|foot|[rdh]))(?![\w-]) (?:=\s*"[^"]*"|=\s*'[^']*'|[^>])*+"""
)
_SPAN = re.compile(r"""(?i)(?<![\w-])(col|row)span\s*=[\s"'+]*(\d{1,9})""")


def to_markdown(html: str, **options: Any) -> tuple[str, list[str]]:
    """The text, and warnings about what was left out."""
    from html_to_markdown import ConversionOptions, PreprocessingOptions, convert

    html, warnings = _RAISED.sub(_marked, html), []
    if (unmerged := _unmerged(html)) is None:
        warnings.append(TOO_MERGED)
    whole = PreprocessingOptions(remove_forms=False)  # some sites put a whole page in one
    converted = convert(
        _bounded(unmerged or html),
        ConversionOptions(compact_tables=True, extract_metadata=False, preprocessing=whole, **options),
    )
    return converted.content or "", warnings + [warning.message for warning in converted.warnings]


def marked(text: str, position: str | None) -> str:
    """A superscript as in 10^6^, and a subscript as in H~2~O."""
    mark, words = _MARKS.get((position or "")[:3].lower(), ""), text.rstrip()
    return f"{mark}{words}{mark}{text[len(words) :]}" if words else text


def _marked(tag: re.Match[str]) -> str:
    """The converter's own marks are left out of code."""
    if tag["blank"]:
        return tag[0]
    if tag["styled"]:
        return tag[0].removesuffix(tag["text"]) + marked(tag["text"], tag["styled"])
    return tag[0] + _MARKS[tag["opens"].lower()] if tag["opens"] else _MARKS[tag["closes"].lower()] + tag[0]


@dataclass(slots=True)
class _Table:
    row: int = 0
    column: int = 0
    free_from: dict[int, int] = field(default_factory=dict)
    """For a column, the first row that no merged cell covers."""


def _unmerged(html: str) -> str | None:
    """With an empty cell in each place that a merged one covers, or None if those are too many.

    The converter has no bound on them, and misplaces what follows a cell that is merged both ways.
    """
    if not _SPAN.search(html):
        return html
    tables, pieces, done, left = [_Table()], [], 0, _MOST_MERGED
    for tag in _TABLE_TAG.finditer(html):
        name, table = (tag[1] or "").lower(), tables[-1]
        if name == "table":
            tables.append(_Table())
        elif name == "/table":
            tables[-1:] = [] if len(tables) > 1 else [_Table()]
        elif name == "tr":
            table.row, table.column = table.row + 1, 0
        elif name in ("td", "th"):
            first = table.column
            while table.free_from.get(table.column, 0) > table.row:
                table.column += 1
            spans = {way.lower(): int(count) for way, count in _SPAN.findall(tag[0])}
            columns = range(table.column, table.column + min(spans.get("col") or 1, _WIDEST))
            if (left := left - (columns.stop - first - 1)) < 0:
                return None
            rows = spans.get("row", 1) or len(html)  # 0 means all that follow
            table.free_from.update(dict.fromkeys(columns, table.row + rows))
            pieces += [html[done : tag.start()], f"<{name}></{name}>" * (table.column - first)]
            done, table.column = tag.start(), table.column + 1
        elif name:
            table.free_from = {}
    return "".join([*pieces, html[done:]])


def _bounded(html: str) -> str:
    """With no spans. Short rows are padded, so tables that could become huge are made plain lines."""
    html = re.sub(r"(?i)(?<=col|row)s(?=pan)", lambda s: f"&#{ord(s[0])};", html)  # the same in text, but no attribute
    tags = Counter(re.findall(r"<t[rdh]\b", html.lower()))
    if (tags["<tr"] + 1) * (tags["<td"] + tags["<th"]) <= _MOST_CELLS:
        return html
    html = re.sub(r"(?i)</t[rdh]\s*>|</?(table|thead|tbody|tfoot)\b[^<>]*>", "", html)
    return re.sub(r"(?i)<t[dh]\b", " | <wbr", re.sub(r"(?i)<tr\b", "<br", html))
