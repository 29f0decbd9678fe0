"""A sheet's rows as lines. Each value has its column's name, so that any chunk stands alone.

No name is better than a wrong one. Where the header is in doubt, values keep their places instead.
"""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from statistics import median_high

Row = dict[int, str]
"""The cells that are not empty, by column."""
_HEADER_ROWS = 20
_NUMBER = re.compile(r"[^\w]*+\d[\W\d]*+")
"""Or a date, or an amount."""
_NO_VALUE = re.compile(r"(?i)\W*+(?:n\W?a|nan|none|null|tb[acd]|unknown)?\W*+")


def lines(given: Iterable[Mapping[int, str]]) -> Iterator[str]:
    """One for each row."""
    rows = [{column: " ".join(cell.split()) for column, cell in row.items() if cell.strip()} for row in given]
    tables = list(_tables(rows))
    widths = [max(map(len, table)) for table in tables]
    widest = max(widths, default=0)
    main, alone = widths.index(widest) if tables else 0, widths.count(widest) == 1
    columns = sorted({column for row in rows for column in row})  # what looks like two tables may be one
    for place, table in enumerate(tables):
        # What stands above the widest table may be notes, such as "Owner, Jane".
        header = _header(table, by_custom=alone and place == main) if place >= main else None
        for number, row in enumerate(table):
            if header is not None and number > header:
                names = table[header]
                yield " | ".join(f"{names[at]}: {cell}" if at in names else cell for at, cell in row.items())
            else:
                yield " | ".join(row.get(at, "") for at in columns[: bisect_right(columns, max(row, default=-1))])


def _numbers(row: Row) -> set[int]:
    """The columns that hold one. Years in a row, as in "2024, 2025", are names."""
    found = {column: cell for column, cell in row.items() if _NUMBER.fullmatch(cell)}
    years = [int(cell) for cell in found.values() if re.fullmatch(r"(19|20)\d\d", cell)]
    if len(years) == len(found) > 1 and all(abs(one - other) == 1 for one, other in pairwise(years)):
        return set()
    return set(found)


def _tables(rows: list[Row]) -> Iterator[list[Row]]:
    """An empty row ends a table, unless the same columns of numbers go on below it, or begin under a lone header."""
    start, last, filled = 0, Row(), 0
    for number, row in enumerate(rows):
        if row and last and not rows[number - 1]:
            numbers = _numbers(row)
            if not (numbers and (numbers == _numbers(last) or (filled == 1 and row.keys() == last.keys()))):
                yield rows[start:number]
                start, filled = number, 0
        last, filled = row or last, filled + bool(row)
    if rows:
        yield rows[start:]


def _header(table: list[Row], *, by_custom: bool) -> int | None:
    """Its first full row, if that holds distinct words and is the only such row above the numbers.

    With no numbers to tell by, it is a header only `by_custom`.
    """
    first = [(number, row) for number, row in enumerate(table) if row][:_HEADER_ROWS]
    widths = [len(row) for _, row in first] or [0]
    # Titles and notes above the header fill fewer columns. The header itself may leave the first one empty.
    least = max(median_high(widths), max(widths) // 2 + 1)
    full = [(number, row) for number, row in first if len(row) + (len(row) > 1 and 0 not in row) >= least]
    if not full or _numbers(names := full[0][1]) or len(set(names.values())) < len(names):
        return None
    below = [(row, _numbers(row)) for number, row in first if number > full[0][0]]
    counted = [numbers for _, numbers in below if numbers]
    if len(counted) * 2 < len(below) or not counted:
        return full[0][0] if by_custom else None
    above = [names.get(column, "") for column in counted[0]]
    if all(_NO_VALUE.fullmatch(name) and re.search(r"[\w?\u2013\u2014-]", name) for name in above):
        return None  # "Bob, N/A" and "Bob, -" are values, but "#" and "%" are names
    under, numbers = below[0]
    words = {column for column, cell in under.items() if not _NO_VALUE.fullmatch(cell)}
    return None if not numbers and counted[0] <= words else full[0][0]
