"""From a file's bytes to its text. Whatever is wrong with a file becomes one error that names the cause."""

import codecs
import ctypes
import io
import math
import re
import threading
import zipfile
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from perdure.core.errors import LimitExceeded, PerdureError, UsageError, missing_extra
from perdure.knowledge import labels, markup, sheets, word
from perdure.knowledge.chunking import Part
from perdure.knowledge.ocr import OCR

_PDFIUM = threading.Lock()
"""The library may be entered by one thread at a time."""
_CONTROLS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f]")
_STAMP_CHARS = 100
"""A scan often has this little real text on it, such as a page number."""
_SCAN_DPI, _SCAN_PIXELS = 300, 5000


def tidy(text: str) -> str:
    """Line ends as LF, and no control characters, which PostgreSQL refuses."""
    return _CONTROLS.sub(" ", text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text)


def check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise LimitExceeded(f"The document holds more than {max_bytes:,} bytes. Split it, or raise max_bytes.")


@dataclass(slots=True)
class Reading:
    """One file on its way to text."""

    data: bytes
    max_bytes: int
    ocr: OCR | None
    warnings: list[str] = field(default_factory=list)
    """About what was left out."""

    def parts(self, name: str) -> list[Part]:
        if not (reader := READERS.get(PurePath(name).suffix.lower())):
            raise _unreadable(f"Its type cannot be read. Save it as one of {', '.join(READERS)}")
        check_size(len(self.data), self.max_bytes)
        try:
            parts, size = [], 0
            for part in reader(self):
                parts.append(part._replace(text=tidy(part.text), title=tidy(part.title)))
                check_size(size := size + len(part.text), self.max_bytes)
        except UnicodeDecodeError:
            raise _unreadable("It is not UTF-8 text. Save it as UTF-8") from None
        except ModuleNotFoundError:
            raise missing_extra("Reading this type of file", "knowledge") from None
        except PerdureError:
            raise
        except Exception as error:  # the boundary with parsers, which fail on a damaged file in any way at all
            raise _unreadable(
                f"It is damaged, locked with a password, or not what its name says ({error!s:.200})"
            ) from error
        if self.warnings and not any(part.text.strip() for part in parts):
            raise _unreadable(self.warnings[0])
        return parts

    def text(self) -> str:
        if b"\0" in self.data[:4096]:  # UTF-16 with no mark would pass for UTF-8
            raise _unreadable("It is not UTF-8 text. Save it as UTF-8")
        return self.data.decode("utf-8-sig")

    def archive(self) -> io.BytesIO:
        with zipfile.ZipFile(io.BytesIO(self.data)) as archive:
            check_size(sum(member.file_size for member in archive.infolist()), self.max_bytes)
        return io.BytesIO(self.data)


def _unreadable(why: str) -> UsageError:
    return UsageError(f"{why.rstrip('.')}.", code="unreadable")


def _html(file: Reading) -> Iterator[Part]:
    from bs4.dammit import EncodingDetector

    # Only what the page says of itself counts, since a guess turns "£5" into other signs without a word.
    data, marked = EncodingDetector.strip_byte_order_mark(file.data)
    try:
        declared = codecs.lookup(EncodingDetector.find_declared_encoding(data, is_html=True) or "").name
    except LookupError:  # it names none, or something like `utf8mb4`
        declared = "utf-8"
    yield _from_html(file, data.decode(marked or _AS_BROWSERS_READ.get(declared, declared)))


def _docx(file: Reading) -> Iterator[Part]:
    html, warnings = word.to_html(file.archive())
    file.warnings += warnings
    yield _from_html(file, html)


def _from_html(file: Reading, html: str) -> Part:
    # Without links and emphasis, the stored words are those that a person sees and would quote.
    text, warnings = markup.to_markdown(html, strip_tags=["a", "b", "em", "i", "strong"], skip_images=True)
    file.warnings += warnings
    return Part(text, unit="")


def _pdf(file: Reading) -> Iterator[Part]:
    import pypdfium2

    with _PDFIUM:
        document = pypdfium2.PdfDocument(file.data)
    try:
        with _PDFIUM:
            document.init_forms()
            count = len(document)
        for number in range(1, count + 1):
            with _PDFIUM:
                fields = _fields(page := document[number - 1])
                text, scan = _page(page, render=bool(file.ocr))
            if scan is not None:
                try:
                    if not file.ocr:
                        raise _unreadable("OCR is switched off")
                    text = max(text, file.ocr.read(scan), key=len)
                except UsageError as error:
                    file.warnings.append(f"Page {number} is a scan, and was left out: {error}")
            yield Part("\n".join([text, *fields]), "text", number)
    finally:
        with _PDFIUM:
            document.close()


def _fields(page: Any) -> list[str]:
    """A line for each field of a form that is filled in. Their values are no part of the page's text."""
    from pypdfium2 import raw

    def read(function: Any) -> str:
        size = function(page.formenv, field, None, 0)
        function(page.formenv, field, buffer := (ctypes.c_ushort * (size // 2))(), size)
        return bytes(buffer)[:-2].decode("utf-16-le", "replace")

    lines = []
    for index in range(raw.FPDFPage_GetAnnotCount(page) if page.formenv else 0):
        field = raw.FPDFPage_GetAnnot(page, index)
        hidden = raw.FPDFAnnot_GetFlags(field) & (raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW)
        if not hidden and (value := read(raw.FPDFAnnot_GetFormFieldValue)):
            name = read(raw.FPDFAnnot_GetFormFieldAlternateName) or read(raw.FPDFAnnot_GetFormFieldName)
            lines.append(f"{name}: {value}")
        raw.FPDFPage_CloseAnnot(field)
    return list(dict.fromkeys(lines))  # each radio button has its group's value


def _text(text_page: Any) -> str:
    """Digits that are set smaller than those before them, and off their line, are marked as in 10^6^."""
    from pypdfium2 import raw

    text: str = text_page.get_text_range()
    wide = [found.start() for found in re.finditer("[\U00010000-\U0010ffff]", text)]  # each counts as two there
    x, y, matrix = ctypes.c_double(), ctypes.c_double(), raw.FS_MATRIX()

    def size_and_height(at: int) -> tuple[float, float]:
        index = raw.FPDFText_GetCharIndexFromTextIndex(text_page, at + bisect_left(wide, at))
        raw.FPDFText_GetMatrix(text_page, index, matrix)
        raw.FPDFText_GetCharOrigin(text_page, index, x, y)
        scale = math.hypot(matrix.a, matrix.b) or 1
        return raw.FPDFText_GetFontSize(text_page, index) * scale, (y.value * matrix.a - x.value * matrix.b) / scale

    def marked(digits: re.Match[str]) -> str:
        (size, line), (last, height) = size_and_height(digits.start()), size_and_height(digits.end() - 1)
        if last > size * 0.9 or abs(height - line) < size * 0.1:
            return digits[0]
        cut = bisect_left(range(*digits.span()), True, key=lambda at: size_and_height(at)[0] <= size * 0.9)
        return digits[0][:cut] + markup.marked(digits[0][cut:], "sup" if height > line else "sub")

    return re.sub(r"\d(?:[-\u2212]?\d)+", marked, text)


def _page(page: Any, *, render: bool) -> tuple[str, bytes | None]:
    """Its text, and if it is a scan, its image as PGM."""
    from pypdfium2.raw import FPDF_PAGEOBJ_IMAGE

    try:
        text = _text(page.get_textpage()).replace("\ufffe", "")  # stands for a hyphen at a line's end
        if (chars := len(text.strip())) >= _STAMP_CHARS:
            return text, None
        width, height = page.get_size()
        boxes = [image.get_bounds() for image in page.get_objects([FPDF_PAGEOBJ_IMAGE])]
        covered = sum((right - left) * (top - bottom) for left, bottom, right, top in boxes)
        if not boxes or (chars and covered < width * height / 3):
            return text, None
        if not render:
            return text, b""
        bitmap = page.render(scale=min(_SCAN_DPI / 72, _SCAN_PIXELS / max(width, height)), grayscale=True)
        image = b"P5 %d %d 255\n" % (bitmap.width, bitmap.height) + bitmap.to_numpy().tobytes()
        bitmap.close()
        return text, image
    finally:
        page.close()


def _csv(file: Reading) -> Iterator[Part]:
    yield _table(file, (dict(enumerate(row)) for row in sheets.csv_rows(file.text())), "")


def _xlsx(file: Reading) -> Iterator[Part]:
    for title, rows in sheets.excel_sheets(file.archive(), file.warnings):
        yield _table(file, rows, title)


def _table(file: Reading, rows: Iterable[Mapping[int, str]], title: str) -> Part:
    lines, size = [], 0
    for line in labels.lines(rows):
        lines.append(line)
        check_size(size := size + len(line), file.max_bytes)
    return Part("\n".join(lines), "rows", title=title, unit="row")


_AS_BROWSERS_READ = {"iso8859-1": "cp1252", "gb2312": "gbk", "shift_jis": "cp932", "ascii": "utf-8", "utf-16": "utf-8"}
READERS: dict[str, Callable[[Reading], Iterable[Part]]] = {
    **dict.fromkeys([".txt", ".text", ".rst"], lambda file: [Part(file.text(), "text")]),
    **dict.fromkeys([".md", ".markdown", ".mdx"], lambda file: [Part(file.text())]),
    **dict.fromkeys([".html", ".htm"], _html),
    **dict.fromkeys([".csv", ".tsv"], _csv),
    ".pdf": _pdf,
    ".docx": _docx,
    ".xlsx": _xlsx,
}
EDITIONS = dict.fromkeys([".html", ".htm", ".csv", ".tsv", ".pdf", ".docx", ".xlsx"], "2 ")
"""Change a type's when its reader gives other text, and files that are indexed already are read again."""
