"""Typed answers. The model writes JSON text, which is always validated here, whatever the provider promised."""

import re
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from functools import lru_cache
from typing import Annotated, Any

from pydantic import AfterValidator, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import from_json

from perdure.agent.schemas import Schema, checker, schema_of, unresolved, unstring
from perdure.core.errors import UsageError
from perdure.core.events import Event
from perdure.core.jsontext import dumps, loads, loads_exactly, plain
from perdure.core.messages import wire_name
from perdure.core.model import OutputSpec
from perdure.engine.signature import explain, has_decimal, validate

_FENCE = re.compile(r"```(?:json)?\s*(.*?)(?:```|\Z)", re.DOTALL | re.IGNORECASE)
_WRAPPER = "value"


def _from_type(kind: Any) -> tuple[TypeAdapter[Any], Schema]:
    try:
        adapter = TypeAdapter[Any](kind)
    except PydanticUserError:
        raise UsageError(f"output={kind!r} is not a type that Pydantic can validate.") from None
    return adapter, schema_of(adapter, f"The output type {kind!r}")


def _from_schema(given: Schema) -> tuple[TypeAdapter[Any], Schema]:
    schema = plain(given, "schema")
    if "properties" in schema:  # or a number would pass, since it has no wrong property
        schema.setdefault("type", "object")
    problems = checker(schema, "The output's schema", "answer")
    for ref in unresolved(schema, schema):
        raise UsageError(f"The output's schema refers to {ref!r}, which it does not hold. Put that under $defs.")

    def check(value: Any) -> Any:
        if found := problems(value):
            raise ValueError(found)
        return value

    return TypeAdapter(Annotated[Any, AfterValidator(check)]), schema


class Output:
    def __init__(self, kind: Any) -> None:
        self._adapter, schema = _from_schema(kind) if isinstance(kind, dict) else _from_type(kind)
        self._schema = schema
        # Formats are for new answers only, so that whatever was stored can be read.
        has_formats = isinstance(kind, dict) and '"format"' in dumps(schema)
        self._formats = checker(schema, "The output's schema", "answer", formats=True) if has_formats else None
        self._loads = loads_exactly if has_decimal(self._adapter) else loads
        self._wrapped = "properties" not in schema
        if self._wrapped:  # providers take only an object with named fields at the root
            inner = {key: value for key, value in schema.items() if key != "$defs"}
            schema = {"type": "object", "properties": {_WRAPPER: inner}, "required": [_WRAPPER]}
            schema |= {"$defs": self._schema["$defs"]} if "$defs" in self._schema else {}
        self.spec = OutputSpec("answer" if self._wrapped else wire_name(getattr(kind, "__name__", "answer")), schema)

    def extract(self, text: str) -> Any:
        """The JSON of the answer in a reply, valid for the type. Raises ValueError with words for the model."""
        value = self._find(text)
        if self._formats and (problems := self._formats(value)):
            raise ValueError(problems)
        return value

    def _find(self, text: str) -> Any:
        try:
            value = self._loads(text)
        except ValueError as error:
            fenced = _FENCE.search(text)
            if not fenced:
                if any(option.get("type") == "string" for option in self._schema.get("anyOf", ())):
                    with suppress(ValidationError):  # in a union with str, plain words are an answer
                        self.read(text)
                        return text
                raise ValueError(f"it is not JSON ({error})") from None
            value = self._loads(fenced[1])
        inner = self._unwrap(value)
        for candidate in inner, value:  # a model that left out the wrapper may have written a key of that name
            with suppress(ValidationError):
                self.read(candidate)
                return candidate
        try:
            self.read(value := unstring(inner, self._schema, self._schema))
        except ValidationError as error:
            raise ValueError(explain(error)) from None
        return value

    def read(self, value: Any) -> Any:
        return validate(self._adapter, value)

    def dump(self, answer: Any) -> Any:
        return plain(self._adapter.dump_python(answer, mode="json", by_alias=True, round_trip=True), "output")

    def _unwrap(self, value: Any) -> Any:
        return value[_WRAPPER] if self._wrapped and isinstance(value, dict) and value.keys() == {_WRAPPER} else value

    async def with_partials(self, events: AsyncGenerator[Event, None]) -> AsyncGenerator[Event, None]:
        """Add an `output.partial` event, with the unvalidated JSON so far, whenever the answer has grown."""
        pieces: list[str] = []
        size = parsed_size = 0
        last = None
        async with aclosing(events):
            async for event in events:
                yield event
                if event.type in ("text.reset", "model.completed"):
                    pieces, size, parsed_size, last = [], 0, 0, None
                elif event.type == "text.delta":
                    pieces.append(event.data["text"])
                    size += len(pieces[-1])
                    if size > parsed_size * 1.02:  # parsing at every delta would be quadratic
                        parsed_size, value = size, self._partial("".join(pieces))
                        if value not in (None, {}, last):
                            last = value
                            yield Event(event.run, None, "output.partial", event.timestamp, {"output": value})

    def _partial(self, text: str) -> Any:
        fenced = _FENCE.match(text.lstrip())
        with suppress(ValueError):
            return self._unwrap(from_json(fenced[1] if fenced else text, allow_partial="trailing-strings"))


def output_for(kind: Any) -> Output | None:
    if kind is str:
        return None
    try:
        # The repr tells apart unions that are equal but for their order.
        return _cached(kind, repr(kind))
    except TypeError:
        return Output(kind)


@lru_cache(maxsize=256)
def _cached(kind: Any, _: str) -> Output:
    return Output(kind)
