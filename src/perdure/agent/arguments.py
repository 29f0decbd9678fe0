"""Where a call's arguments as JSON differ from what its function gets. Whoever judges a call must see all of it."""

from contextlib import suppress
from typing import Any

from perdure.core.errors import UsageError
from perdure.engine.signature import Signature


def _core_schema(signature: Signature) -> Any:
    with suppress(UsageError):  # a tool with a `bind` of its own needs no such parameters
        return signature.arguments.core_schema
    return {}


def aliases_of(signature: Signature) -> dict[str, str]:
    schema, aliases = _core_schema(signature), {}
    for name, field in schema.get("schema", schema).get("fields", {}).items():
        alias = field.get("validation_alias")
        for path in [[alias]] if isinstance(alias, str) else alias or ():
            if isinstance(path, list) and len(path) == 1:
                aliases[path[0]] = name
    return aliases


def has_excluded(signature: Signature) -> bool:
    if "excludes" not in signature.derived:
        signature.derived["excludes"] = "serialization_exclude" in repr(_core_schema(signature))
    return bool(signature.derived["excludes"])


def with_excluded(dumped: Any, given: Any) -> Any:
    """An argument's JSON with what it left out of the call. Not from the value, where a validator may put a secret."""
    if isinstance(dumped, dict) and isinstance(given, dict):
        return given | {key: with_excluded(item, given.get(key)) for key, item in dumped.items()}
    if isinstance(dumped, list) and isinstance(given, list) and len(dumped) == len(given):
        return list(map(with_excluded, dumped, given))
    return dumped
