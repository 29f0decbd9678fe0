"""A function's annotations as validators, built once for each function."""

import inspect
import re
import sys
import typing
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from types import FrameType, MethodType, SimpleNamespace, UnionType
from typing import Annotated, Any, NotRequired
from weakref import WeakKeyDictionary

from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter, ValidationError, with_config
from pydantic.fields import FieldInfo
from typing_extensions import TypedDict

from perdure.core.errors import UsageError
from perdure.core.jsontext import dumps
from perdure.engine.survival import alteration

_EMPTY = inspect.Parameter.empty
_known: dict[bool, WeakKeyDictionary[Any, "Signature"]] = {False: WeakKeyDictionary(), True: WeakKeyDictionary()}


def signature_of(function: Callable[..., Any]) -> "Signature":
    bound, key = (True, function.__func__) if isinstance(function, MethodType) else (False, function)
    try:
        return _known[bound][key]
    except (KeyError, TypeError):
        signature = Signature(function)
    with suppress(TypeError):  # not every callable can be a weak key
        _known[bound][key] = signature
    return signature


def explain(error: ValidationError, most: int = 10) -> str:
    """A validation error in a line that a person or a model can act on."""
    problems = error.errors(include_url=False, include_input=False)
    lines = [f"{'.'.join(map(str, item['loc'])) or 'value'}: {item['msg']}" for item in problems[:most]]
    return "; ".join(lines) + (f"; and {len(problems) - most} more" if len(problems) > most else "")


def validate(adapter: TypeAdapter[Any], value: Any) -> Any:
    """Validate plain JSON by JSON's rules, under which strict types accept dates and tuples. It copies."""
    return adapter.validate_json(dumps(value))


def has_decimal(adapter: TypeAdapter[Any]) -> bool:
    """Whether JSON text for it must be read with `loads_exactly`."""
    return "'type': 'decimal'" in repr(adapter.core_schema)


def check_result(returns: TypeAdapter[Any] | None, returned: Any, result: Any, whose: str) -> str | None:
    """Says how what was `returned` would be altered, if it is read from its JSON `result`."""
    try:
        return alteration(returned, validate(returns, result)) if returns else None
    except ValidationError as error:
        raise UsageError(f"The result of {whose} does not fit its return annotation: {explain(error)}.") from None


class Signature:
    def __init__(self, function: Callable[..., Any]) -> None:
        target = inspect.unwrap(function.func if isinstance(function, partial) else function)
        self.name: str = getattr(target, "__name__", type(target).__name__)
        self.doc = inspect.getdoc(target) or ""
        try:
            found = inspect.signature(function)
        except ValueError:  # some built-ins have none
            found = inspect.Signature()
        self.fixed = frozenset(function.keywords if isinstance(function, partial) else ())
        """The keywords that a `partial` has set."""
        self._parameters = [parameter for parameter in found.parameters.values() if parameter.name not in self.fixed]
        module = sys.modules.get(getattr(target, "__module__", ""))
        self._globals = getattr(target, "__globals__", None) or (vars(module) if module else {})
        self._hints = {parameter.name: parameter.annotation for parameter in self._parameters}
        self.context = next((name for name, hint in self._hints.items() if _is_context(name, hint)), None)
        """The parameter that takes the `Context`."""
        self._hints["return"] = found.return_annotation
        for name in self._hints:
            with suppress(UsageError):  # it may name a class further down its module
                self._hints[name] = self._hint(name)
        self.names = [
            p.name
            for p in self._parameters
            if p.name != self.context and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
        ]
        self.derived: dict[Any, Any] = {}
        """A place for others to keep what they work out from this signature."""

    def _hint(self, name: str) -> Any:
        if self._hints[name] is _EMPTY:
            return Any
        holder = SimpleNamespace(__annotations__={name: self._hints[name]})
        try:
            with suppress(NameError):
                return typing.get_type_hints(holder, self._globals, include_extras=True)[name]
            return typing.get_type_hints(holder, self._globals, _callers_locals(), include_extras=True)[name]
        except (NameError, AttributeError, SyntaxError) as error:
            raise UsageError(
                f"The annotation of {name!r} in {self.name} cannot be resolved ({error}). "
                "Import its type at run time, not only under TYPE_CHECKING."
            ) from None

    @cached_property
    def arguments(self) -> TypeAdapter[dict[str, Any]]:
        """Validates an object of arguments, and fills in defaults."""
        fields = {}
        for parameter in self._parameters:
            if parameter.kind is parameter.POSITIONAL_ONLY:
                raise UsageError(f"{self.name} is called with keywords. Remove the '/' from its parameters.")
            if parameter.name in self.names:
                hint, default = self._hint(parameter.name), parameter.default
                if default is not _EMPTY:
                    field = default if isinstance(default, FieldInfo) else Field(default=default)
                    hint = Annotated[hint, field] if field.is_required() else NotRequired[Annotated[hint, field]]
                fields[parameter.name] = hint
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in self._parameters)
        shape = TypedDict(self.name, fields)  # type: ignore[misc]
        return self._adapter(with_config(ConfigDict(extra="allow" if takes_any else "forbid"))(shape), "parameters")

    @cached_property
    def returns(self) -> TypeAdapter[Any] | None:
        """Validates a result, unless anything will do."""
        hint = self._hint("return")
        return None if hint is Any else self._adapter(hint, "result")

    def _adapter(self, hint: Any, what: str) -> TypeAdapter[Any]:
        try:
            return TypeAdapter(hint)
        except PydanticUserError as error:
            if error.code == "typed-dict-version":
                raise UsageError(f"For the {what} of {self.name}, import TypedDict from typing_extensions.") from error
            raise UsageError(
                f"The {what} of {self.name} cannot be read from JSON. Use JSON types, dataclasses, enums or "
                "Pydantic models, and pass live objects through `deps`."
            ) from error


def _is_context(name: str, annotation: Any) -> bool:
    if isinstance(annotation, str):
        if re.fullmatch(r"""['"]?(Optional\[)?(\w+\.)*Context(\[.*?\])?(\]|\s*\|\s*None)?['"]?""", annotation):
            return True
    elif typing.get_origin(annotation) in (typing.Union, UnionType):
        return any(_is_context("", member) for member in typing.get_args(annotation))
    elif getattr(annotation, "__name__", "") == "Context" and annotation.__module__.startswith("perdure"):
        return True
    return name == "ctx" and annotation in (_EMPTY, Any)


def _callers_locals() -> dict[str, Any]:
    """A postponed annotation may name a class from the function that defined it, which is still running."""
    found: dict[str, Any] = {}
    frame: FrameType | None = sys._getframe()
    while frame:
        if not frame.f_globals.get("__name__", "").startswith("perdure."):
            found = {**frame.f_locals, **found}
        frame = frame.f_back
    return found
