"""Whether an argument, as JSON, has the value that a rule wants. In doubt, the reading that lets less through."""

import re
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from decimal import Decimal
from enum import Enum
from fnmatch import fnmatchcase
from typing import Any

from pydantic_core import to_jsonable_python

from perdure import UsageError


def check_value(wanted: Any) -> None:
    """Refuse what no JSON could match."""
    if isinstance(wanted, Mapping | Set | list | tuple):
        for item in wanted.values() if isinstance(wanted, Mapping) else wanted:
            check_value(item)
        return
    if not callable(wanted) and not isinstance(wanted, Iterator | range):
        with suppress(ValueError):
            if not any("__eq__" in vars(kind) for kind in type(wanted).__mro__[:-1]):  # or it may be a matcher
                to_jsonable_python(wanted)
            return
    raise UsageError(
        f"No argument can equal {wanted!r}. Give a value, a glob, a compiled pattern or a set of them, "
        "or make the whole condition a function, as in when=lambda ctx, arguments: ..."
    )


def fits(given: Any, wanted: Any, allowing: bool, globs: bool = True) -> bool:
    if isinstance(given, list):
        if isinstance(wanted, list | tuple):
            return len(given) == len(wanted) and all(fits(g, wanted[n], allowing, False) for n, g in enumerate(given))
        found = [fits(item, wanted, allowing, globs) for item in given]
        return any(found) and (not allowing or (globs and all(found)))
    if isinstance(wanted, Set) or (isinstance(wanted, list | tuple) and not allowing):
        return any(fits(given, item, allowing, globs) for item in wanted)
    if isinstance(wanted, Mapping) and isinstance(given, dict) and given != wanted:
        if not wanted.keys() <= given.keys() or ((allowing or not wanted) and len(given) != len(wanted)):
            return False
        return all(fits(given[key], item, allowing, globs and not allowing) for key, item in wanted.items())
    if isinstance(wanted, str):
        return isinstance(given, str) and (fnmatchcase(given, wanted) if globs else given == wanted)
    if isinstance(wanted, re.Pattern):
        return type(given) in (str, int, float) and bool((wanted.fullmatch if allowing else wanted.search)(str(given)))
    if given == wanted:
        return True
    if isinstance(wanted, Enum):
        return fits(given, wanted.value, allowing, False)
    if type(wanted) in (int, float, Decimal):
        with suppress(ArithmeticError):
            number = Decimal(str(given))
            # A Decimal is written in one way, so "007" is some other text.
            return number == Decimal(str(wanted)) and (not allowing or str(number) == str(given))
        return False
    with suppress(ValueError):  # such as a date, a UUID or a model
        return bool(given == to_jsonable_python(wanted, by_alias=True))
    return False
