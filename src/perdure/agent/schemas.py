"""JSON Schemas for tools and outputs: made from annotations and docstrings, or checked as given."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import date, datetime, time
from functools import partial
from itertools import chain, repeat
from typing import Any
from urllib.parse import unquote
from uuid import UUID

import docstring_parser
from pydantic import PydanticUserError, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from perdure.core.errors import UsageError
from perdure.core.jsontext import loads, plain
from perdure.engine.signature import Signature

Schema = dict[str, Any]
_OMITTED = (docstring_parser.DocstringParam, docstring_parser.DocstringRaises)
_PYTHON_TYPES = {
    "dict": "object",
    "list": "array",
    "tuple": "array",
    "float": "number",
    "int": "integer",
    "str": "string",
    "bool": "boolean",
}
_FORMATS = {"date": date.fromisoformat, "date-time": datetime.fromisoformat, "time": time.fromisoformat, "uuid": UUID}
"""Not addresses, in whose place a hook may have put a mark."""


class _Untitled(GenerateJsonSchema):
    """Titles repeat the names of fields, and cost tokens on every call."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def emit_warning(self, kind: Any, detail: str) -> None:
        """A default that is not JSON is simply left out."""


def schema_of(adapter: TypeAdapter[Any], whose: str) -> Schema:
    try:
        schema: Schema = plain(adapter.json_schema(schema_generator=_Untitled))
    except PydanticUserError as error:
        raise UsageError(f"{whose} cannot be described to a model: {error.message.splitlines()[0]}") from None
    schema.pop("title", None)
    return schema


def describe_function(signature: Signature) -> tuple[str, Schema]:
    """A function's description and the schema of its parameters."""
    schema = schema_of(signature.arguments, f"The parameters of {signature.name}")
    description, parameters = read_docstring(signature.doc)
    for name, text in parameters.items():
        if name in schema["properties"]:
            schema["properties"][name].setdefault("description", text)
    return description, schema


def read_docstring(text: str) -> tuple[str, dict[str, str]]:
    """The description, and what is said of each parameter, in Google, NumPy or Sphinx style."""
    try:
        parsed = docstring_parser.parse(text)
    except docstring_parser.ParseError:
        return text, {}
    sections = [(parsed.description or "").strip()]
    for section in parsed.meta:
        # Notes and warnings are for the model too. Parameters go in the schema, and it never sees exceptions.
        if section.description and not isinstance(section, _OMITTED) and section.args[0] not in ("type", "rtype"):
            sections.append(f"{section.args[0].capitalize()}: {section.description}")
    described = {p.arg_name: " ".join(p.description.split()) for p in parsed.params if p.description}
    return "\n\n".join(filter(None, sections)), described


def checked_schema(given: Schema, name: str) -> tuple[Schema, Callable[[Any], str]]:
    """A hand-written schema as providers accept it, and a function that says what is wrong with a value."""
    schema = {"type": "object", "properties": {}} | _json_types(plain(given, "schema"))
    if schema["type"] != "object":
        raise UsageError(f"The parameters of tool {name!r} must be a schema of type 'object'.")
    return schema, checker(schema, f"The schema of tool {name!r}", "arguments")


def checker(schema: Schema, whose: str, root: str, *, formats: bool = False) -> Callable[[Any], str]:
    """A function that says what is wrong with a value, which it calls `root`."""
    import jsonschema
    from referencing import Registry

    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    try:
        kind.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise UsageError(f"{whose} is not valid at {error.json_path}: {error.message}") from None
    readers = jsonschema.FormatChecker(())
    for name, read in _FORMATS.items() if formats else ():
        readers.checks(name, ValueError)(partial(_is_readable, read))
    validator = kind(schema, registry=Registry(), format_checker=readers)  # an empty registry fetches no remote $ref

    def problems(value: Any) -> str:
        errors = list(validator.iter_errors(value))[:10]
        return "; ".join(f"{'.'.join(map(str, e.path)) or root}: {e.message[:300]}" for e in errors)

    return problems


def _is_readable(read: Callable[[str], Any], value: Any) -> bool:
    return not isinstance(value, str) or read(value.upper()) is not None


def unresolved(schema: Any, root: Schema) -> Iterator[str]:
    """The references that lead to nothing inside a schema."""
    if isinstance(schema, dict) and isinstance(ref := schema.get("$ref"), str) and _target(ref, root) is None:
        yield ref
    for inner in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ():
        yield from unresolved(inner, root)


def _target(ref: str, root: Schema) -> Any:
    """What a JSON Pointer in a fragment leads to, or None."""
    target: Any = {"#": root}
    with suppress(LookupError, TypeError, ValueError):
        for step in unquote(ref).split("/"):
            target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
        return target
    return None


def _json_types(schema: Any) -> Any:
    """People write Python's names for types, which providers refuse."""
    if isinstance(schema, list):
        return [_json_types(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    fixed: Schema = {}
    for key, value in schema.items():
        if key in ("properties", "$defs", "definitions", "patternProperties") and isinstance(value, dict):
            fixed[key] = {name: _json_types(item) for name, item in value.items()}
        elif key in ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"):
            fixed[key] = _json_types(value)
        elif key != "type" or not isinstance(value, str):
            fixed[key] = value
        elif value != "any":
            fixed[key] = _PYTHON_TYPES.get(value, value)
    return fixed


def unstring(value: Any, schema: Schema, root: Schema) -> Any:
    """Decode JSON that a model sent as a string, but only where the schema wants a container and no string."""
    options = _options(schema, root, set())
    types = {kind for option in options for kind in _types(option)}
    if isinstance(value, str) and types & {"object", "array"} and "string" not in types:
        with suppress(ValueError):
            value = loads(value)
    for option in options:
        if isinstance(value, dict):
            known, other = option.get("properties", {}), option.get("additionalProperties")
            value = {key: unstring(item, known.get(key, other), root) for key, item in value.items()}
        elif isinstance(value, list):
            schemas = chain(option.get("prefixItems", ()), repeat(option.get("items", {})))
            value = [unstring(item, inner, root) for item, inner in zip(value, schemas, strict=False)]
    return value


def _options(schema: Any, root: Schema, seen: set[str]) -> list[Schema]:
    if not isinstance(schema, dict):
        return []
    if (ref := schema.get("$ref")) and ref not in seen:
        return _options(_target(ref, root), root, seen | {ref})
    members = [member for key in ("anyOf", "oneOf", "allOf") for member in schema.get(key, ())]
    return [schema, *(option for member in members for option in _options(member, root, seen))]


def _types(schema: Schema) -> list[str]:
    types = schema.get("type", [])
    return [types] if isinstance(types, str) else types
