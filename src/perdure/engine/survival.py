"""Whether a model or a dataclass is still the same once it has been stored as JSON and validated again."""

from contextlib import suppress
from dataclasses import is_dataclass
from typing import Any

from pydantic import BaseModel

from perdure.core.errors import UsageError
from perdure.core.jsontext import plain

_REMEDY = (
    "It is stored as JSON and validated again. Its validators must leave a valid value as it is, each field must be "
    "read under the name that it is written with, and the members of a union must differ, as by a Literal field."
)


def alteration(given: Any, back: Any) -> str | None:
    """What differs. Other values may be converted, and a model may leave out or round what it likes as it is dumped."""
    with suppress(ValueError, UsageError):  # it holds what cannot be compared, such as an array
        return None if given == back else _search(given, back, None)
    return None


def altered(what: str, how: str) -> UsageError:
    return UsageError(f"The {what} would come back changed: {how}. {_REMEDY}", code="altered")


def _search(given: Any, back: Any, field: str | None) -> str | None:
    """`field` is the one that they are in, if its model's JSON differs."""
    if (ours := _fields(given)) is not None and (theirs := _fields(back)) is not None:
        name = type(given).__name__
        if not isinstance(given, type(back)) and _origin(given) is not _origin(back):
            return f"its {name} is read as {type(back).__name__}"
        differs = plain(given) != plain(back)
        pairs = [(ours[key], theirs[key], f"{name}.{key}" if differs else None) for key in ours if key in theirs]
    elif isinstance(given, dict) and isinstance(back, dict) and len(given) == len(back):
        pairs = [(*pair, field) for pair in zip(given.values(), back.values(), strict=True)]
    elif isinstance(given, list | tuple) and isinstance(back, list | tuple) and len(given) == len(back):
        pairs = [(*pair, field) for pair in zip(given, back, strict=True)]
    else:
        return f"{field} gets another value" if field and plain(given) != plain(back) and given != back else None
    return next(filter(None, (_search(*pair) for pair in pairs)), None)


def _fields(value: Any) -> dict[str, Any] | None:
    if isinstance(value, BaseModel):
        return {
            name: getattr(value, name, None) for name, field in type(value).model_fields.items() if not field.exclude
        }
    return {name: getattr(value, name, None) for name in value.__dataclass_fields__} if is_dataclass(value) else None


def _origin(value: Any) -> type:
    """`Page` for a `Page[int]`, which is a class of its own."""
    return getattr(value, "__pydantic_generic_metadata__", {}).get("origin") or type(value)
