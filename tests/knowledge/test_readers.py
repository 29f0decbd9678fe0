import html
import io
import re
import zipfile
from dataclasses import replace
from datetime import datetime

import openpyxl
import pytest
from PIL import Image, ImageDraw, ImageFont

from perdure import LimitExceeded, UsageError
from perdure.knowledge import OCR, Chunking, has_quote
from perdure.knowledge.documents import Intake
from perdure.knowledge.readers import Reading


def read(name, data, ocr=None, max_bytes=2**24, size=2000):
    draft, warnings = Intake(Chunking(size), ocr, max_bytes).of_file(data, name, name, {})
    return (draft.chunks, warnings) if warnings else draft.chunks


def scan(*lines):
    """A PDF with one line on each page, as pictures."""
    pages = [Image.new("L", (900, 200), 255) for _ in lines]
    for page, line in zip(pages, lines, strict=True):
        ImageDraw.Draw(page).text((40, 70), line, font=ImageFont.load_default(44))
    pages[0].save(file := io.BytesIO(), "PDF", save_all=True, append_images=pages[1:], resolution=300)
    return file.getvalue()


def docx(body, styles=""):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        space = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
        archive.writestr("word/document.xml", f'<w:document xmlns:w="{space}"><w:body>{body}</w:body></w:document>')
        archive.writestr("word/styles.xml", f'<w:styles xmlns:w="{space}">{styles}</w:styles>')
    return file.getvalue()


def text_of(name, data):
    return "".join(part.text for part in Reading(data, 2**24, None).parts(name)).strip()


def run(text, looks=""):
    return f'<w:r><w:rPr>{looks}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def pdf(content, fields=()):
    places = " ".join(f"{number} 0 R" for number in range(5, 5 + len(fields)))
    objects = [
        f"<</Type/Catalog/Pages 2 0 R/AcroForm<</Fields[{places}]>>>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 600 600]/Contents 4 0 R/Annots[{places}]>>",
        f"<</Length {len(content)}>> stream\n{content}\nendstream",
        *(f"<</Type/Annot/Subtype/Widget/FT/Tx/Rect[0 0 90 20]{field}>>" for field in fields),
    ]
    body = "".join(f"{number} 0 obj {one} endobj\n" for number, one in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer <</Root 1 0 R>>".encode()


def saved(book):
    book.save(file := io.BytesIO())
    return file.getvalue()


def rich(runs):
    """A workbook with one cell, whose text is in the shared strings as Excel saves it."""
    book = openpyxl.Workbook()
    book.active["A1"] = 0
    kind = "application/vnd.openxmlformats-officedocument.spreadsheetml.sharedStrings+xml"
    listed = f'<Override PartName="/xl/strings.xml" ContentType="{kind}"/></Types>'
    space = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
    with zipfile.ZipFile(io.BytesIO(saved(book))) as old, zipfile.ZipFile(file := io.BytesIO(), "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).decode().replace(' t="n"', ' t="s"').replace("</Types>", listed))
        new.writestr("xl/strings.xml", f'<sst xmlns="{space}"><si>{runs}</si></sst>')
    return file.getvalue()


def test_text_is_the_same_however_it_was_saved():
    clean = read("a.md", "# Café\n\nOpen daily.\n".encode())
    assert (clean[0].text, clean[0].locator) == ("# Café\n\nOpen daily.", "Café, line 1")
    assert read("A.MD", "# Café\r\n\r\nOpen daily.\r\n".encode("utf-8-sig")) == clean
    for encoding in "cp1252", "utf-16", "utf-16-le":
        with pytest.raises(UsageError, match="Save it as UTF-8"):
            read("a.md", "# Café".encode(encoding))


def test_the_encoding_of_html_is_never_guessed():
    text = "It\u2019s £5"
    meant = {"ISO-8859-1": "cp1252", "latin1": "cp1252", "utf8mb4": "utf-8", "utf-16": "utf-8"}
    declared = [f"<meta charset={label}>{text}".encode(encoding) for label, encoding in meant.items()]
    for data in text.encode(), text.encode("utf-16"), *declared:
        assert [chunk.text for chunk in read("a.html", data)] == [text]
    with pytest.raises(UsageError, match="Save it as UTF-8"):
        read("a.html", text.encode("cp1252"))


def test_html_gives_what_a_person_sees():
    page = """<meta charset="windows-1252"><title>Shop</title><style>p {}</style><nav>Home</nav><script>x()</script>
    <h1>Café</h1><p>Open <b>daily</b>, see <a href="/x">max_hours</a> &amp; more.<!-- hidden --></p>
    <table><tr><td>Tea</td><td>Price</td></tr><tr><td>Green</td><td>3</td></tr></table>"""
    (chunk,) = read("a.html", page.encode("cp1252"))
    table = "| Tea | Price |\n| --- | --- |\n| Green | 3 |"
    assert chunk.text == f"# Café\n\nOpen daily, see max_hours & more.\n\n{table}"
    (chunk,) = read("a.html", "<form><header><h1>Thé</h1></header><ul><li>one<li>two</ul></form>".encode())
    assert chunk.text == "# Thé\n\n- one\n- two"
    with pytest.raises(UsageError, match="depth"):
        read("a.html", b"<div>" * 3000 + b"lost")


@pytest.mark.parametrize(
    "written",
    [
        'name,price\nTea,"1,5"\n"Hot\nmilk",\n',
        '\ufeffname;price\r\nTea;1,5\r\n"Hot\r\nmilk";\r\n;\r\n',
        "name\tprice\nTea\t1,5\nHot milk\t\n",
        "sep=;\nname;price\nTea;1,5\nHot milk",
        'name,price\r\r\nTea,"1,5"\r\r\nHot milk,\r\r\n',
        'name,price\nTea,"1,5"\n"Hot\nmilk" ,"" \n',
        'name, price\rTea, "1,5"\rHot milk,',
    ],
)
def test_each_value_of_a_table_has_its_column(written):
    assert [chunk.text for chunk in read("a.csv", written.encode())] == [
        "name | price\nname: Tea | price: 1,5\nname: Hot milk"
    ]


@pytest.mark.parametrize("top", ["Prices\n\nitem,", "Exported:,today\nitem,", ",", "Prices,,\n,"])
def test_the_header_is_found_under_titles_and_notes(top):
    (chunk,) = read("a.csv", f"{top}net,tax\ntea,3,1\nmilk,2,0\n".encode())
    assert chunk.text.endswith("milk | net: 2 | tax: 0")


def test_a_sheet_keeps_its_name_rows_and_formats():
    book = openpyxl.Workbook()
    sheet = book.active
    sheet.title = "Prices"
    for row in ["Report"], [], ["item", "from", "tax"], *([f"tea{n}", datetime(2025, 1, 2), 0.07] for n in range(4, 9)):
        sheet.append(row)
    sheet["C8"].number_format = "0%"
    book.create_sheet("Secret").append(["salaries"])
    book["Secret"].sheet_state = "hidden"
    last = read("a.xlsx", saved(book), size=60)[-1]
    assert (last.text, last.locator) == ("item: tea8 | from: 2025-01-02 | tax: 7%", "Prices, row 8")


@pytest.mark.parametrize(
    ("rows", "last"),
    [
        ("<tr><td rowspan=12>a<td>0" + "<tr><td>1" * 11, "|  | 1 |"),
        ('<tr><td rowspan="0">a<td>0<tr><td>1', "|  | 1 |"),
        ("<tr><td ROWSPAN=2 colspan=' 02'>a<td>0<!-- <tr> --><tr><td>1", "|  |  | 1 |"),
        ("<tr><td>a<tr><td colspan=11>a<td>1", "| a |" + "  |" * 10 + " 1 |"),
        ("<thead><tr><td rowspan=20>a<td>0<tbody><tr><td>1<td>rowspan=20", "| 1 | rowspan=20 |"),
    ],
)
def test_merged_cells_leave_values_in_their_columns(rows, last):
    assert text_of("a.html", f"<table>{rows}</table>".encode()).splitlines()[-1] == last


def test_merged_cells_are_bounded():
    long = "<table>" + ("<tr><td rowspan=10>a<td>0" + "<tr><td>1" * 9) * 500
    assert text_of("a.html", long.encode()).splitlines()[-1].split() == ["|", "|", "1"]
    chunks, (warning,) = read("a.html", b"<table><tr><td colspan=999 rowspan=9999>a" + b"<tr><td>1" * 2000)
    assert "wrong columns" in warning and sum(len(chunk.text) for chunk in chunks) < 20_000


def test_raised_and_lowered_digits_do_not_join_a_number():
    for name, data in [
        ("a.html", b"Up to 10<sup>6</sup>"),
        ("a.html", b"Up to <code>10<SUP class=x>6</SUP></code>"),
        ("a.html", b'Up to 10<span style="vertical-align: super">6</span>'),
        ("a.docx", docx("<w:p>" + run("Up to 10") + run("6", '<w:vertAlign w:val="superscript"/>') + "</w:p>")),
        ("a.pdf", pdf("BT /F 12 Tf 50 50 Td (Up to 10) Tj /F 8 Tf 4 Ts (6) Tj ET")),
        ("a.xlsx", rich('<r><t>Up to 10</t></r><r><rPr><vertAlign val="superscript"/></rPr><t>6</t></r>')),
    ]:
        assert text_of(name, data).replace("`", "") == "Up to 10^6^"
    assert text_of("a.html", b"1<sup>1</sup>/<sub>2</sub>") == "1^1^/~2~"
    assert text_of("a.pdf", pdf("BT /F 12 Tf .8 .6 -.6 .8 50 50 Tm (2026-01) Tj ET")) == "2026-01"


@pytest.mark.parametrize("raised", ["<sup>st </sup>", "<sup>st&nbsp;</sup>", "st<sup> </sup>", "st<sub></sub> "])
def test_a_raised_space_does_not_spoil_a_quote(raised):
    assert has_quote(text_of("a.html", f"On the 1{raised}day".encode()), "the 1st day")
    cell = rich('<r><t>1</t></r><r><rPr><vertAlign val="superscript"/></rPr><t>st </t></r><r><t>day</t></r>')
    assert text_of("a.xlsx", cell) == "1^st^ day"


def test_a_word_file_gives_what_word_shows():
    styles = '<w:style w:type="character" w:styleId="A"><w:rPr><w:vanish/></w:rPr></w:style>'
    styles += '<w:style w:type="character" w:styleId="B"><w:basedOn w:val="A"/></w:style>'
    paragraphs = [
        run("Room 12") + '<w:r><w:br w:type="page"/></w:r>' + run("3 people"),
        run("a") + run("hidden", "<w:vanish/>") + run("hidden", '<w:rStyle w:val="B"/>'),
        '<w:pPr><w:pStyle w:val="A"/></w:pPr>' + run("hidden") + run("b", '<w:vanish w:val="0"/>'),
        f"<w:fldSimple>{run('field')}</w:fldSimple>" + run("old", "<w:dstrike/>"),
        '<oMath xmlns="http://schemas.openxmlformats.org/officeDocument/2006/math"/>',
    ]
    (chunk,), (warning,) = read("a.docx", docx("".join(f"<w:p>{one}</w:p>" for one in paragraphs), styles))
    assert " ".join(chunk.text.split()) == "Room 12 3 people a b field~~old~~ [equation]" and "equation" in warning


def test_a_filled_form_gives_its_values():
    fields = "/T(a)/TU(Amount)/V(742)", "/T(city)/V(Oslo)", "/T(empty)", "/T(hidden)/V(x)/F 2"
    assert text_of("a.pdf", pdf("BT /F 12 Tf 50 50 Td (Claim) Tj ET", fields)) == "Claim\nAmount: 742\ncity: Oslo"


@pytest.mark.parametrize(
    ("value", "form", "text"),
    [
        (1234567890123456, "General", "1234567890123456"),
        (1.23456789012345e18, "0", "1234567890123450000"),
        (0.1 + 0.2, "General", "0.3"),
        (42, "000000", "000042"),
        (5010001, r"00000\-0000", "00501-0001"),
        (12345, "00", "12345"),
        (0.15, "0.0%_);[Red](0.0%)", "15%"),
        (15, r"0\%", "15"),
    ],
)
def test_a_number_keeps_its_digits_and_meaning(value, form, text):
    book = openpyxl.Workbook()
    book.active.cell(1, 1, value).number_format = form
    assert text_of("a.xlsx", saved(book)) == text


def test_a_formula_with_no_saved_value_is_named():
    book = openpyxl.Workbook()
    book.active.append([0, "=A1+1"])
    (chunk,), (warning,) = read("a.xlsx", saved(book))
    assert chunk.text == "0" and "from B1" in warning


def test_a_workbook_with_no_unsaved_formula_is_read_once(monkeypatch):
    book, loads, load = openpyxl.Workbook(), [], openpyxl.load_workbook
    book.active.append([0, None, 1])
    book.active["B1"].number_format = "0%"
    monkeypatch.setattr(openpyxl, "load_workbook", lambda *args, **how: loads.append(how) or load(*args, **how))
    assert (text_of("a.xlsx", saved(book)), len(loads)) == ("0 | 1", 1)


def test_a_quotation_mark_cannot_swallow_rows_and_a_cell_may_be_long():
    for rest in "Radio,20", 'Radio,"20"\nLamp,3':
        with pytest.raises(UsageError, match="line 2 is not closed"):
            read("a.csv", f'item,size\nTV,"55 inch\n{rest}'.encode())
    assert text_of("a.csv", b'item,size\nTV,55" wide').endswith('size: 55" wide')
    assert text_of("a.csv", b"id,body\n1," + b"word " * 30_000).count("word") == 30_000


@pytest.mark.parametrize(
    ("rows", "last"),
    [
        ("By,Jane//Name,Pay/Ann,5", "Name: Ann | Pay: 5"),
        ("Name,Team/Ann,HR", "Name: Ann | Team: HR"),
        ("Area,2024,2025/North,1,2", "Area: North | 2024: 1 | 2025: 2"),
        ("Name,Pay//Ann,5//Bob,6", "Name: Bob | Pay: 6"),
        ("Name,Pay,Tax/Ann,5,1//Item,Cost/Pen,2", "Item: Pen | Cost: 2"),
        ("Name,Pay,Tax/Ann,5,1//Seller,Contact/Acme,Jo", "Acme | Jo"),
        ("Name,Team/Ann,HR//Bob,IT/Cy,Law", "Cy | Law"),
        ("By,Jane/Name,Pay/Ann,5", "Ann | 5"),
        ("Area,2025,,2026,/,Plan,Real,Plan,Real/North,1,,3,4", "North | 1 |  | 3 | 4"),
        ("1001,Ann/1002,Bob", "1002 | Bob"),
        ("Name,Pay/Ann,-/Bob,5", "Name: Bob | Pay: 5"),
        ("Name,Pay/Ann,TBD/Bob,5", "Name: Bob | Pay: 5"),
        ("Name,Pay,Tax/Ann,5,1//Bob,,3", "Bob |  | 3"),
        ("Name,Pay/Ann,5//Bob,n.a./Cy,6", "Cy | 6"),
        ("Vote,Yes,Unknown/May,5,1", "Vote: May | Yes: 5 | Unknown: 1"),
        (",Name,Team/0,Ann,HR", "0 | Name: Ann | Team: HR"),
        ("#,Name/1,Ann", "#: 1 | Name: Ann"),
        ("Name,Pay/Ann,5//Bob,-/Cy,6", "Cy | 6"),
    ],
)
def test_no_label_is_better_than_a_wrong_one(rows, last):
    assert text_of("a.csv", rows.replace("/", "\n").encode()).splitlines()[-1] == last


def test_a_word_file_keeps_its_headings():
    heading = '<w:p><w:pPr><w:pStyle w:val="Heading1"/></w:pPr><w:r><w:t>Leave</w:t></w:r></w:p>'
    (chunk,) = read("a.docx", docx(f"{heading}<w:p><w:r><w:t>25 days &amp; more</w:t></w:r></w:p>"))
    assert (chunk.text, chunk.locator) == ("# Leave\n\n25 days & more", "Leave")


@pytest.mark.parametrize(
    "seen", ["Return a List<int> or <b>", "1. Open C:\\dir\\*.txt", "# of a|b", "- 2*3 in \\\\host"]
)
def test_the_words_that_a_page_shows_can_be_quoted_however_markdown_escapes_them(seen):
    for page in f"<p>{html.escape(seen)}</p>", f"<table><tr><td>{html.escape(seen)}</td></tr></table>":
        (chunk,) = read("a.html", page.encode())
        assert has_quote(chunk.text, seen)


@pytest.mark.parametrize("name", ["a.pdf", "a.docx", "a.xlsx"])
def test_a_damaged_file_is_named_as_such(name):
    with pytest.raises(UsageError, match="damaged"):
        read(name, b"%PDF-1.7 and no more")


def test_a_small_file_that_unpacks_to_a_huge_one_is_refused():
    with pytest.raises(LimitExceeded, match="max_bytes"):
        read("a.docx", docx(" " * 200_000), max_bytes=100_000)
    with pytest.raises(LimitExceeded):
        read("a.csv", b"x" * 1000 + b"\n1" * 1000, max_bytes=100_000)


def test_a_scan_is_read_only_if_ocr_is_sure(ocr):
    chunks = read("a.pdf", scan("The kettle holds two litres", "Descale it every month"), ocr)
    assert [(chunk.page, chunk.text) for chunk in chunks] == [
        (1, "The kettle holds two litres"),
        (2, "Descale it every month"),
    ]
    for unsure, why in [
        (replace(ocr, min_confidence=1), r"only \d+% sure"),
        (OCR(program="no-such-program"), "Install it"),
        (None, "switched off"),
    ]:
        with pytest.raises(UsageError, match=f"Page 1 is a scan.*{why}"):
            read("a.pdf", scan("The kettle holds two litres"), unsure)


KNOWN = {
    "text-5-pages.pdf": {1: "The Evolution of the Word Processor", 3: "Track Changes", 5: "clunky typewriters"},
    "figures-hyphenated.pdf": {1: "Figures Example", 2: "Lorem ipsum dolor sit amet"},
    "two-column.pdf": {1: "the bearing is clamped to the supporting structure by the nut and bolt"},
    "image-only.pdf": {1: "Docling bundles PDF document conversion to JSON and Markdown"},
    "image-only-rotated.pdf": {1: "Docling bundles PDF document conversion to JSON and Markdown"},
    "docx_lists.docx": {None: "1. List item a 2. List item b"},
    "strict.docx": {None: "Some text"},
    "unit_test_headers.docx": {None: "## Section 1.1 Paragraph 1.1.1"},
    "word_tables.docx": {None: "| Header 0.0 | Header 0.1 | Header 0.2 |"},
}


@pytest.mark.parametrize("name", KNOWN)
def test_other_peoples_files_give_their_text_and_pages(data, ocr, name):
    path = data / "documents" / name
    chunks = read(name, path.read_bytes(), ocr)
    for page, quote in KNOWN[name].items():
        assert any(has_quote(chunk.text, quote) for chunk in chunks if chunk.page == page), quote
    if (reference := path.with_suffix(".expected.md")).exists():
        expected = re.findall(r"\w+", reference.read_text().lower())
        words = set(re.findall(r"\w+", " ".join(chunk.text for chunk in chunks).lower()))
        assert sum(word in words for word in expected) / len(expected) > 0.99


def test_one_bad_page_leaves_the_others():
    answers = iter([("good", 0.9), ("g4rb@ge", 0.2)])

    class Scripted(OCR):
        def recognize(self, image):
            return next(answers)

    chunks, (warning,) = read("a.pdf", scan("a", "b"), Scripted())
    assert [chunk.text for chunk in chunks] == ["good"] and re.match("Page 2 .* 20% sure", warning)
