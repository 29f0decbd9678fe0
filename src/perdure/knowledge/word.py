"""From a Word file to HTML of what Word shows. What mammoth would misread is first put in terms that it knows."""

import io
import zipfile
from collections.abc import Iterator
from xml.etree.ElementTree import Element, SubElement, fromstring, tostring

_RENAMED = {"fldSimple": "smartTag", "dir": "smartTag", "bdo": "smartTag", "cr": "br", "ptab": "tab"}
_UNREAD = {"oMath": "equation", "oMathPara": "equation", "altChunk": "embedded document"}
_STYLE_DEPTH = 10


def to_html(file: io.BytesIO) -> tuple[str, list[str]]:
    """The HTML, and warnings about what was left out."""
    import mammoth

    unread = set[str]()
    with zipfile.ZipFile(file) as given, zipfile.ZipFile(plain := io.BytesIO(), "w") as made:
        parts = {name: given.read(name) for name in given.namelist()}
        defined = fromstring(parts.get("word/styles.xml", b"<none/>"))  # noqa: S314 - mammoth uses this parser too
        styles = {style.get(f"{_space(style)}styleId"): style for style in defined.iterfind("{*}style")}
        for name, data in parts.items():
            if name.startswith(("word/document", "word/footnotes", "word/endnotes")) and name.endswith(".xml"):
                unread.update(_simplify(root := fromstring(data), _space(root), styles, None))  # noqa: S314
                data = tostring(root, "utf-8")
            made.writestr(name, data)
    html = mammoth.convert_to_html(plain, convert_image=mammoth.images.img_element(lambda image: {})).value
    return html, [f"Each {what} was left out. To have it read, write it as ordinary text." for what in sorted(unread)]


def _space(element: Element) -> str:
    return element.tag[: element.tag.find("}") + 1]


def _simplify(parent: Element, w: str, styles: dict[str | None, Element], paragraph: Element | None) -> Iterator[str]:
    """Change what is inside an element. Yields what could not be read."""
    for element in parent:
        name = element.tag.rpartition("}")[2]
        if name in _UNREAD:
            element.clear()
            element.tag = f"{w}r"
            SubElement(element, f"{w}t").text = f"[{_UNREAD[name]}]"
            yield _UNREAD[name]
            continue
        if name in _RENAMED:
            element.tag = w + _RENAMED[name]
        elif name == "br" and element.get(f"{w}type") in ("page", "column"):
            element.tag = f"{w}tab"  # a line break would part a heading from its words
        elif element.tag == f"{w}r":
            _restyle(element, w, styles, paragraph)
        yield from _simplify(element, w, styles, element if element.tag == f"{w}p" else paragraph)


def _restyle(run: Element, w: str, styles: dict[str | None, Element], paragraph: Element | None) -> None:
    """Empty a hidden run, and state on any other how it looks, wherever that is set."""

    def style(of: Element | None, path: str) -> Element | None:
        return None if of is None or (named := of.find(path)) is None else styles.get(named.get(f"{w}val"))

    holders = [run]
    for found in style(run, f"{w}rPr/{w}rStyle"), style(paragraph, f"{w}pPr/{w}pStyle"):
        while found is not None and len(holders) < _STYLE_DEPTH:
            holders.append(found)
            found = style(found, f"{w}basedOn")
    looks = {
        look.tag.removeprefix(w): look.get(f"{w}val", "1")
        for holder in reversed(holders)
        for look in holder.iterfind(f"{w}rPr/*")
    }
    on = {name for name, value in looks.items() if value not in ("0", "false", "off")}
    if "vanish" in on:
        run[:] = run.findall(f"{w}fldChar")  # a field's ends must stay in pairs
    elif run.find(f"{w}t") is not None and on & {"strike", "dstrike", "vertAlign"}:
        run.insert(0, stated := Element(f"{w}rPr"))  # mammoth reads the first
        SubElement(stated, f"{w}strike", {f"{w}val": "1" if on & {"strike", "dstrike"} else "0"})
        SubElement(stated, f"{w}vertAlign", {f"{w}val": looks.get("vertAlign", "baseline")})
