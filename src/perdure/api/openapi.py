"""The OpenAPI document, made from the table of routes."""

import inspect
import re
from functools import cache
from importlib.metadata import version
from typing import Any

from pydantic import TypeAdapter
from typing_extensions import TypedDict

from perdure.api.routing import ROUTES, Route
from perdure.core.limits import NAME_CHARS

_BINARY = {"type": "string", "format": "binary"}


class ProblemJson(TypedDict):
    """RFC 9457, with a stable `code`."""

    type: str
    title: str
    status: int
    detail: str
    code: str


@cache
def document() -> dict[str, Any]:
    schemas: dict[str, Any] = {}
    paths: dict[str, dict[str, Any]] = {}
    for route in ROUTES:
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route, schemas)
    keys = {
        "bearer": {"type": "http", "scheme": "bearer"},
        "key": {"type": "apiKey", "in": "header", "name": "X-API-Key"},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "Perdure", "version": version("perdure")},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": keys},
    }


def _schema(kind: Any, schemas: dict[str, Any]) -> dict[str, Any]:
    schema = TypeAdapter(kind).json_schema(ref_template="#/components/schemas/{model}")
    schemas.update(schema.pop("$defs", {}))
    return schema


def _operation(route: Route, schemas: dict[str, Any]) -> dict[str, Any]:
    name = {"type": "string", "minLength": 1, "maxLength": NAME_CHARS}
    parameters = [
        {"name": n, "in": "path", "required": True, "schema": name} for n in re.findall(r"{(\w+)}", route.path)
    ]
    query = _schema(route.query, schemas) if route.query else {}
    for field, schema in query.get("properties", {}).items():
        parameters.append(
            {"name": field, "in": "query", "required": field in query.get("required", ()), "schema": schema}
        )
    operation = {
        "operationId": route.handler.__name__,
        "description": inspect.getdoc(route.handler) or "",
        "security": [] if route.who == "public" else [{"bearer": []}, {"key": []}],
        "parameters": parameters,
        "responses": _responses(route, schemas),
    }
    if route.body:
        schema = _schema(route.body, schemas)
        operation["requestBody"] = {
            "required": "required" in schema,
            "content": {"application/json": {"schema": schema}},
        }
    elif route.upload:
        form = {"type": "object", "properties": {"file": _BINARY}, "required": ["file"]}
        content = {"multipart/form-data": {"schema": form}, "application/octet-stream": {"schema": _BINARY}}
        operation["requestBody"] = {"required": True, "content": content}
    return operation


def _responses(route: Route, schemas: dict[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {str(route.status): {"description": "Done", "content": {}}}
    if isinstance(route.returns, str):
        found[str(route.status)]["content"][route.returns] = {}
    elif route.returns:
        found[str(route.status)]["content"]["application/json"] = {"schema": _schema(route.returns, schemas)}
    if route.streams:
        found.setdefault("200", {"description": "Server-sent events", "content": {}})["content"][
            "text/event-stream"
        ] = {}
        found["204"] = {"description": "The stream has ended"}
    schemas["Problem"] = _schema(ProblemJson, schemas)
    problem = {"application/problem+json": {"schema": {"$ref": "#/components/schemas/Problem"}}, "application/json": {}}
    return found | {"default": {"description": "A refusal", "content": problem}}
