"""The table of operations. The checks, the OpenAPI document and the WebSocket's commands all come from it."""

import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import islice
from typing import Annotated, Any, Generic, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError
from typing_extensions import TypedDict

from perdure.api.http import Problem, Response
from perdure.core.limits import NAME_CHARS
from perdure.engine.signature import explain

Handler = TypeVar("Handler", bound=Callable[..., Awaitable[Any]])
Valid = TypeVar("Valid", bound=BaseModel)
Who = Literal["public", "identified", "operator", "manager"]
"""A manager is an operator who is not confined to one tenant."""
Item = TypeVar("Item")


def _printable(text: str) -> str:
    if not text.isprintable():
        raise ValueError("it must hold only printable characters")
    return text


Name = Annotated[str, Field(min_length=1, max_length=NAME_CHARS), AfterValidator(_printable)]
Seq = Annotated[int, Field(ge=0, lt=2**31)]


class Body(BaseModel):
    """A field that is not known is refused, so that nobody believes that it was honoured."""

    model_config = ConfigDict(extra="forbid", strict=True)


class Whose(BaseModel):
    user: Name | None = Field(None, description="For operators")
    tenant: Name | None = Field(None, description="For operators")


class Page(TypedDict, Generic[Item]):
    items: list[Item]
    next: str | None


class Paged(BaseModel):
    limit: int = Field(50, ge=1, le=200)
    cursor: Annotated[str, Field(max_length=8192), AfterValidator(_printable)] = Field(
        "", description="The last `next`"
    )


def validated(model: type[Valid], given: Any, what: str) -> Valid:
    try:
        return model.model_validate(given)
    except ValidationError as error:
        raise Problem(422, "invalid", f"The {what} is not valid: {explain(error)}.") from None


def check_spelling(model: type[BaseModel], query: Mapping[str, str], operator: bool) -> None:
    """A misspelt filter would select everything. Other unknown parameters, such as cache busters, are harmless."""
    known = {field.alias or name for name, field in model.model_fields.items()}
    meant = known - query.keys() - (set() if operator else Whose.model_fields.keys())
    for name in islice((name for name in query if name not in known), 20):
        stem = re.sub(r"[_-]?(id|name)s?$|\[\]$", "", name[:40].lower())
        if close := get_close_matches(stem, meant, 1, 0.8):
            raise Problem(422, "invalid", f"The query has no parameter {name[:40]!r}. Did you mean {close[0]!r}?")


def page(items: Sequence[Any], following: str | None) -> dict[str, Any]:
    return {"items": items, "next": following}


@dataclass(frozen=True, slots=True)
class Route:
    method: str
    path: str
    handler: Callable[..., Awaitable[Any]]
    """Takes the `Call`, then the path's values, `body` and `query` by name. Returns a `Response` or a body."""
    body: type[BaseModel] | None
    query: type[BaseModel] | None
    who: Who = "identified"
    status: int = 200
    returns: Any = None
    """The type of the JSON response, or a media type, for the OpenAPI document."""
    streams: bool = False
    upload: bool = False
    problem: Callable[[Problem], Response] = Problem.response
    """How a refusal looks, for protocols that have their own form."""


ROUTES: list[Route] = []
_by_length: dict[int, list[tuple[list[str], Route]]] = {}


def route(method: str, path: str, **details: Any) -> Callable[[Handler], Handler]:
    def add(handler: Handler) -> Handler:
        takes = handler.__annotations__
        ROUTES.append(Route(method, path, handler, takes.get("body"), takes.get("query"), **details))
        segments = path.strip("/").split("/")
        _by_length.setdefault(len(segments), []).append((segments, ROUTES[-1]))
        return handler

    return add


def find(method: str, path: Sequence[str]) -> tuple[Route, dict[str, str]]:
    allowed = []
    for pattern, candidate in _by_length.get(len(path), ()):
        if all(wanted == given or wanted[:1] == "{" for wanted, given in zip(pattern, path, strict=True)):
            if candidate.method == method:
                values = {name[1:-1]: given for name, given in zip(pattern, path, strict=True) if name[:1] == "{"}
                if all(0 < len(value) <= NAME_CHARS and value.isprintable() for value in values.values()):
                    return candidate, values
                break
            allowed.append(candidate.method)
    else:
        if allowed:
            raise Problem(405, "method_not_allowed", f"Use {' or '.join(allowed)}.", {"allow": ", ".join(allowed)})
    raise Problem(404, "not_found", "There is nothing at this path. /openapi.json lists the routes.")
