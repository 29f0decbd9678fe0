"""Writes a call's values into a request, each in its own place and style. No value can leave its place."""

import base64
import mimetypes
import re
from collections.abc import Iterable, Iterator
from secrets import token_hex
from typing import Any
from urllib.parse import quote

from yarl import URL

from perdure import ToolError
from perdure.core.jsontext import as_text, dumps
from perdure.toolsets.openapi.operations import FORM, MULTIPART, Operation, Parameter, is_json
from perdure.toolsets.service import Request

Values = Iterable[tuple[Parameter, Any]]
_NO_BODY = object()


def encode(operation: Operation, values: Values, *, writes: bool, secrets: list[str]) -> Request:
    """A later value for a header, or for a field of the body, replaces an earlier one."""
    places: dict[str, list[tuple[Parameter, Any]]] = {}
    for parameter, value in values:
        if value is not None or parameter.place in ("field", "body"):
            places.setdefault(parameter.place, []).append((parameter, value))
    base, (path, _, own_query) = operation.base, operation.path.partition("?")
    segments = {parameter.name: _segment(parameter, value) for parameter, value in places.get("path", ())}
    parts = re.split(r"{(.+?)}", path)
    path = "".join(segments.get(p, "") if n % 2 else quote(p, safe="/%:@!$&'()*+,;=") for n, p in enumerate(parts))
    query = "&".join(filter(None, [base.raw_query_string, own_query, *_assignments(places.get("query", ()))]))
    headers = {p.name.lower(): _joined(p, value, str) for p, value in places.get("header", ())}
    if cookies := list(_assignments(places.get("cookie", ()))):
        headers["cookie"] = "; ".join(filter(None, [headers.get("cookie"), *cookies]))

    content: Any = places["body"][0][1] if "body" in places else {} if operation.needs_body else _NO_BODY
    if fields := {parameter.name: value for parameter, value in places.get("field", ())}:
        content = (content if isinstance(content, dict) else {}) | fields
    body = None
    if content is not _NO_BODY:
        headers["content-type"], body = _body(operation, content)
    url = URL(f"{base.origin()}{base.raw_path.rstrip('/')}{path}{'?' * bool(query)}{query}", encoded=True)
    return Request(operation.method, url, headers, body, writes, secrets)


def _escape(text: str) -> str:
    return quote(text, safe="")


def _text(value: Any) -> str:
    """An integer that a model wrote as 3.0 is still an integer."""
    return "" if value is None else as_text(int(value) if isinstance(value, float) and value.is_integer() else value)


def _joined(parameter: Parameter, value: Any, escape: Any, delimiter: str = "") -> str:
    if parameter.style == "json" or not isinstance(value, dict | list):
        items = [escape(dumps(value) if parameter.style == "json" else _text(value))]
    elif isinstance(value, list):
        items = [escape(_text(item)) for item in value]
    else:
        between = "=" if parameter.explode else parameter.delimiter
        items = [f"{escape(key)}{between}{escape(_text(item))}" for key, item in value.items()]
    return (delimiter or parameter.delimiter).join(items)


def _segment(parameter: Parameter, value: Any) -> str:
    if parameter.style == "matrix":
        return "".join(f";{pair}" for pair in _assignments([(parameter, value)]))
    if parameter.style == "label":
        text = "." + _joined(parameter, value, _escape, "." if parameter.explode else "")
    else:
        text = _spaced(_joined(parameter, value, _escape))
    # Some servers decode a slash before they resolve dots.
    if not text or {".", ".."} & set(re.split("%2F|%5C", text)):
        raise ToolError(f"{parameter.name!r} cannot be empty, '.' or '..', which would address something else.")
    return text


def _spaced(text: str) -> str:
    return text.replace(" ", "%20").replace("\t", "%09").replace("|", "%7C")


def _pairs(parameter: Parameter, value: Any, escape: Any) -> Iterator[tuple[str, str]]:
    name = parameter.name
    if value is None:
        return
    if parameter.style == "deepObject":
        yield from ((key, escape(text)) for key, text in _deep(name, value))
    elif parameter.style == "json" and parameter.place != "field":
        yield name, escape(dumps(value))
    elif parameter.explode and isinstance(value, dict) and parameter.style != "json":
        for key, item in value.items():
            yield from _pairs(Parameter(key, parameter.place), item if isinstance(item, list) else [item], escape)
    elif parameter.explode or not isinstance(value, list | dict):
        items = value if isinstance(value, list) else [value]
        yield from ((name, escape(_text(item))) for item in items if item is not None)
    else:
        yield name, _joined(parameter, value, escape)


def _deep(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if not isinstance(value, dict | list):
        yield name, _text(value)
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _deep(f"{name}[{key}]", item)


def _assignments(values: Values) -> Iterator[str]:
    for parameter, value in values:
        # What would end the value stays escaped, even where the rest of the reserved characters may stand.
        safe = ":/?@!$'()*,[]" if parameter.keeps_reserved else "=+/:|@" if parameter.place == "cookie" else ""
        for name, text in _pairs(parameter, value, lambda text, safe=safe: quote(text, safe=safe)):
            yield f"{_escape(name)}={text if parameter.place == 'cookie' else _spaced(text)}"


def _body(operation: Operation, content: Any) -> tuple[str, bytes]:
    kind = operation.media_type
    if is_json(kind):
        return kind, dumps(content).encode()
    if kind not in (FORM, MULTIPART):
        return kind, content.encode() if isinstance(content, str) else _file_bytes(content)
    fields = [(operation.fields.get(name) or Parameter(name, "field", "json"), v) for name, v in content.items()]
    if kind == FORM:
        return kind, "&".join(_assignments(fields)).encode()
    boundary = token_hex(16)
    parts = [f"--{boundary}\r\n{head}\r\n\r\n".encode() + data + b"\r\n" for head, data in _parts(fields)]
    return f"{kind}; boundary={boundary}", b"".join(parts) + f"--{boundary}--\r\n".encode()


def _parts(fields: Values) -> Iterator[tuple[str, bytes]]:
    for parameter, value in fields:
        declared = "" if re.search("[,*]", parameter.media_type) else parameter.media_type
        if not parameter.file:
            kind = declared or ("application/json" if parameter.style == "json" and isinstance(value, dict) else "")
            for name, text in _pairs(parameter, [value] if is_json(declared) else value, str):
                yield _head(name, kind), text.encode()
        elif value is not None:
            for file in value if isinstance(value, list) else [value]:
                filename = file.get("filename") or parameter.name
                kind = declared or mimetypes.guess_type(filename)[0] or "application/octet-stream"
                yield _head(parameter.name, kind, filename), _file_bytes(file)


def _head(name: str, kind: str, filename: str | None = None) -> str:
    def quoted(text: str) -> str:
        return re.sub(r'["\\\r\n]', lambda match: _escape(match[0]), text)

    head = f'Content-Disposition: form-data; name="{quoted(name)}"'
    head += f'; filename="{quoted(filename)}"' if filename else ""
    return f"{head}\r\nContent-Type: {kind}" if kind else head


def _file_bytes(file: dict[str, str]) -> bytes:
    if ("text" in file) == ("base64" in file):
        raise ToolError("Give a file's content as either text or base64.")
    try:
        return file["text"].encode() if "text" in file else base64.b64decode(file["base64"], validate=True)
    except ValueError:
        raise ToolError("The file's base64 is not valid.") from None
