"""The cells of CSV and Excel files, each as the value that its author meant."""

import csv
import io
import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from datetime import datetime, time
from decimal import Decimal
from functools import cache
from typing import Any

from perdure.core.errors import UsageError
from perdure.knowledge.markup import marked

_FORMULA = rb"</(?:\w+:)?f>|<(?:\w+:)?f\b[^<>]*/>"
_NO_VALUE = rb"(?:%b)(?!\s*<(?:\w+:)?v>[^<])" % _FORMULA


def csv_rows(text: str) -> Iterator[list[str]]:
    text = text.replace("\r\r\n", "\r\n")  # as Python's csv writes on Windows, to a file that is opened as usual
    if stated := re.match(r"sep=(.)\r?\n", text):  # Excel's way to name the delimiter
        text = text[stated.end() :]
    if len(text) > csv.field_size_limit():  # it is the whole process's, so it is only ever raised
        csv.field_size_limit(min(len(text), 2**31 - 1))

    def steadiness(delimiter: str) -> int:
        """How many of the first rows it cuts into the same number of cells."""
        rows = csv.reader(io.StringIO(text[:20_000], newline=""), delimiter=delimiter, skipinitialspace=True)
        return max(Counter(len(row) for row in rows if len(row) > 1).values(), default=0)

    delimiter = stated[1] if stated else max("\t;,|", key=steadiness)
    padded = re.compile(rf'" +(?=[{re.escape(delimiter)}\r\n]|$)')
    lines, start = io.StringIO(text, newline="").readlines(), 0
    for row in (reader := csv.reader(lines, delimiter=delimiter, skipinitialspace=True)):
        if reader.line_num > start + 1:  # a stray quotation mark does harm only if it takes in other lines
            unpadded = (padded.sub('"', line) for line in lines[start : reader.line_num])
            try:
                next(csv.reader(unpadded, reader.dialect, strict=True))
            except csv.Error:
                raise UsageError(
                    f"A quotation mark on line {start + 1 + bool(stated)} is not closed. Close it, or remove it.",
                    code="unreadable",
                ) from None
        start = reader.line_num
        yield row


def excel_sheets(file: io.BytesIO, warnings: list[str]) -> Iterator[tuple[str, list[dict[int, str]]]]:
    """The title and the rows of each visible sheet."""
    import openpyxl

    book = openpyxl.load_workbook(file, read_only=True, data_only=True, rich_text=True)
    formulas = cache(lambda: openpyxl.load_workbook(file, read_only=True))
    unsaved: tuple[int | None, ...]
    with zipfile.ZipFile(file) as archive:  # a program that cannot calculate may save 0, and ask Excel to do it
        about = b"".join(archive.read(name) for name in archive.namelist() if name.endswith("workbook.xml"))
        unsaved, sign = ((None, 0), _FORMULA) if re.search(b'fullCalcOnLoad="[1t]', about) else ((None,), _NO_VALUE)
        # Blank cells with a style look unsaved too, and it takes as long again to read the formulas.
        if not any(re.search(sign, archive.read(name)) for name in archive.namelist()):
            unsaved = ()
    for sheet in book.worksheets:
        if sheet.sheet_state != "visible":
            continue
        rows, doubtful, lost = list[dict[int, str]](), set(), []
        for cells in _cells(sheet):
            rows.append({cell.column - 1: _text(cell) for cell in cells if cell.value is not None})
            doubtful |= {(cell.row, cell.column) for cell in cells if cell.data_type == "n" and cell.value in unsaved}
        for cells in _cells(formulas()[sheet.title]) if doubtful else ():
            lost += [cell for cell in cells if cell.data_type == "f" and (cell.row, cell.column) in doubtful]
        for cell in lost:
            rows[cell.row - 1].pop(cell.column - 1, None)
        if lost:
            warnings.append(
                f"Formulas with no saved value were left out of the sheet {sheet.title!r}, from {lost[0].coordinate} "
                "on. Open the file in a spreadsheet program, recalculate and save it."
            )
        yield sheet.title, rows


def _cells(sheet: Any) -> Iterator[list[Any]]:
    from openpyxl.cell.read_only import EMPTY_CELL

    sheet.reset_dimensions()  # some programs state a size that is wrong
    return ([cell for cell in row if cell is not EMPTY_CELL] for row in sheet.iter_rows())


def _text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if isinstance(value, list):  # text in several fonts
        return "".join(run if isinstance(run, str) else marked(run.text, run.font.vertAlign) for run in value)
    if type(value) not in (int, float):
        return str(value)
    # The format's first section, without its literal text, padding and colours.
    form = re.sub(r'"[^"]*"|\\(?=[- ])|[\\_*].|\[[^][]*]', "", cell.number_format).partition(";")[0].strip()
    if "%" in form:
        return f"{value * 100:.15g}%"
    if value % 1 or abs(value) >= 1e21:
        return f"{value:.15g}"
    digits = str(int(Decimal(repr(value))))
    if value < 0 or not re.fullmatch("0[-0 ]*", form):
        return digits
    places = form.count("0")  # a code, such as 00000-0000
    digits = digits.zfill(places)
    return digits[:-places] + form.replace("0", "{}").format(*digits[-places:])
