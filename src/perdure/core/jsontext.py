"""The boundary where outside values become JSON. Whatever has passed it can be stored and sent."""

import hashlib
import json
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any

from pydantic_core import from_json, to_json, to_jsonable_python

from perdure.core.errors import LimitExceeded, UsageError
from perdure.core.limits import JSON_DEPTH

LONG_NUMBER = re.compile(r"[0-9][0-9.]{16}")


def dumps(value: Any) -> str:
    """Encode a value that is already plain JSON."""
    return to_json(value).decode()


def loads(text: str | bytes) -> Any:
    """Decode JSON from outside. Raises ValueError if it is not JSON."""
    try:
        return from_json(text, allow_inf_nan=False)
    except (ValueError, TypeError):
        # JSON may escape half of a surrogate pair, which the fast parser refuses.
        try:
            return _scrub(json.loads(text, parse_constant=str))
        except RecursionError:
            raise ValueError("the JSON is nested too deeply") from None


def loads_exactly(text: str | bytes) -> Any:
    """`loads`, for amounts that may be decimals. A number with more digits than a float holds stays text."""
    value, long = loads(text), LONG_NUMBER.search(text if isinstance(text, str) else text.decode("latin-1"))
    return _scrub(json.loads(text, parse_float=_number, parse_constant=str)) if long else value


def _number(text: str) -> float | str:
    number = float(text)
    with suppress(ArithmeticError):  # its exponent is past any decimal's
        exact = Decimal(text)
        if exact in (Decimal(repr(number)), Decimal(f"{number:.{len(exact.as_tuple().digits)}g}")):
            return number
    return text


def plain(value: Any, what: str = "value") -> Any:
    """Return a private copy of `value` as JSON types, exactly as it will come back from the store."""
    if type(value) is str:
        return clean(value)
    try:
        try:
            encoded = to_json(value, inf_nan_mode="strings", by_alias=True)
        except ValueError:
            encoded = to_json(_scrub(to_jsonable_python(_scrub(value), by_alias=True)), inf_nan_mode="strings")
        copy = from_json(encoded)
    except (ValueError, RecursionError) as error:
        if isinstance(error, RecursionError) or "depth" in str(error) or "recursion" in str(error):
            raise _too_deep(what) from None
        raise UsageError(
            f"The {what} cannot be stored as JSON ({error}). Use JSON types, dataclasses or Pydantic models."
        ) from None
    if (
        len(encoded) > JSON_DEPTH
        and encoded.count(b"[") + encoded.count(b"{") > JSON_DEPTH
        and _depth(copy) > JSON_DEPTH
    ):
        raise _too_deep(what)
    return copy


def faithful(value: Any, what: str) -> Any:
    """`plain`, for a value that code will get back and rely on. Pydantic would turn a secret into asterisks."""
    copy = plain(value, what)
    if not isinstance(value, str) and "**********" in dumps(copy) and re.search(r"Secret\w*\(", repr(value)):
        raise UsageError(f"The {what} holds a secret, which cannot be stored. Get it from `deps` where it is needed.")
    return copy


def clean(text: str) -> str:
    """Replace lone surrogates, which no database or provider accepts."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def as_text(value: Any) -> str:
    """Plain JSON as a model or a person reads it: a string stays bare."""
    return value if isinstance(value, str) else dumps(value)


def digest(value: Any) -> str:
    """A fingerprint of plain JSON that ignores the order of keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


def _scrub(value: Any) -> Any:
    if isinstance(value, str):
        return clean(value)
    if isinstance(value, dict):
        return {_scrub(key): _scrub(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_scrub(item) for item in value]
    return value


def _depth(value: Any) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + max(map(_depth, value), default=0) if isinstance(value, list) else 0


def _too_deep(what: str) -> LimitExceeded:
    return LimitExceeded(f"The {what} is circular or nested more than {JSON_DEPTH} deep. Flatten it.")
