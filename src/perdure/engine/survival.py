"""Whether a model or a dataclass is still the same once it has been stored as JSON and validated again."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from perdure.core.errors import UsageError
from perdure.core.jsontext import plain

_REMEDY = (
    "It is stored as JSON and validated again. Its validators must leave a valid value as it is, each field must be "
    "read under the name that it is written with, and the members of a union must differ, as by a Literal field."
)


def alteration(given: Any, back: Any) -> str | None:
    """What differs. Other values may be converted, and a model may leave out or round what it likes as it is dumped."""
    with suppress(ValueError, UsageError):  # it holds what cannot be compared, such as an array
        return None if given == back else next(filter(None, _changes(given, back)), None)
    return None


def altered(what: str, how: str) -> UsageError:
    return UsageError(f"The {what} would come back changed: {how}. {_REMEDY}", code="altered")


def _changes(given: Any, back: Any) -> Iterator[str]:
    """An empty one is a value that differs, which counts only if its model also writes that field differently."""
    if (ours := _fields(given)) is not None and (theirs := _fields(back)) is not None:
        name = type(given).__name__
        if not isinstance(given, type(back)) and _origin(given) is not _origin(back):
            yield f"its {name} is read as {type(back).__name__}"
        for key in filter(theirs.__contains__, ours):
            found = list(_changes(ours[key], theirs[key]))
            yield from filter(None, found)
            if "" in found and _written(given, key) != _written(back, key):
                yield f"{name}.{key} gets another value"
    elif isinstance(given, dict) and isinstance(back, dict) and len(given) == len(back):
        # Validation may convert the keys, and puts those of a TypedDict in its own order.
        for key, other in zip(given, given if given.keys() == back.keys() else back, strict=True):
            yield from _changes(given[key], back[other])
    elif isinstance(given, list | tuple) and isinstance(back, list | tuple) and len(given) == len(back):
        for pair in zip(given, back, strict=True):
            yield from _changes(*pair)
    elif given != back and plain(given) != plain(back):
        yield ""


def _written(model: Any, field: str) -> Any:
    """The field's JSON, or the whole model's if it has a shape of its own."""
    whole = plain(to_jsonable_python(model, by_alias=False))
    return whole.get(field, whole) if isinstance(whole, dict) else whole


def _fields(value: Any) -> dict[str, Any] | None:
    if isinstance(value, BaseModel):
        return {
            name: getattr(value, name, None) for name, field in type(value).model_fields.items() if not field.exclude
        }
    return {name: getattr(value, name, None) for name in value.__dataclass_fields__} if is_dataclass(value) else None


def _origin(value: Any) -> type:
    """`Page` for a `Page[int]`, which is a class of its own."""
    return getattr(value, "__pydantic_generic_metadata__", {}).get("origin") or type(value)
