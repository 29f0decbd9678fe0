"""An HTTP API as tools, from its OpenAPI or Swagger spec. The model never sees or sets a credential."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import islice
from os import PathLike
from typing import Any

from yarl import URL

from perdure import Context, ToolError, UsageError
from perdure.agent.tool_search import ImportedTool
from perdure.agent.tools import Approval, check_approval
from perdure.core.jsontext import loads_exactly
from perdure.core.model import ToolSpec
from perdure.toolsets.openapi.auth import Auth, OAuth2, Security
from perdure.toolsets.openapi.document import Document, Json
from perdure.toolsets.openapi.encoding import encode
from perdure.toolsets.openapi.operations import Arguments, Operation, Parameter, is_json, operations
from perdure.toolsets.openapi.schemas import Schemas
from perdure.toolsets.selection import Selection, matches
from perdure.toolsets.service import PerRun, Response, Service, base_of, for_run, mask, secrets_in

__all__ = ["OAuth2", "OpenAPI"]

_OWN_HEADERS = {"accept", "authorization", "content-type", "content-length", "cookie", "host", "idempotency-key"}


class OpenAPI:
    """One tool for each operation of a spec, which is a path, a URL, its text or a dict.

    Args:
        base_url: In place of the spec's servers.
        auth: A token or key, (user, password), `OAuth2`, a dict of those by security scheme, or a function of
            the context that gives any of them.
        headers: Sent with every request. A value may be a function of the context.
        fixed: Parameters that you set and the model does not see. A value may be a function of the context.
        include, exclude: Patterns for an operation's name, one of its tags, or "METHOD /path".
        read_only: Patterns for operations that change nothing whatever their method, such as a search by POST.
        approval: What the other POST, PUT, PATCH and DELETE operations need.
        prefix: Put before each tool's name.
        timeout: Seconds for one request.
    """

    def __init__(
        self,
        spec: str | PathLike[str] | Mapping[str, Any],
        *,
        base_url: str | None = None,
        auth: PerRun[Auth] = None,
        headers: Mapping[str, PerRun[str | None]] | None = None,
        fixed: Mapping[str, PerRun[Any]] | None = None,
        include: Iterable[str] | None = None,
        exclude: Iterable[str] = (),
        read_only: Iterable[str] = (),
        approval: Approval = True,
        prefix: str = "",
        timeout: float = 60,
    ) -> None:
        check_approval(approval)
        if callable(headers) or callable(fixed):
            raise UsageError("`headers` and `fixed` are dicts. Each value may be a function of the context.")
        self._document, self._service = Document(spec), Service(timeout)
        self._base_url, self._auth, self._fixed = base_url, auth, dict(fixed or {})
        self._headers = {name.lower(): value for name, value in (headers or {}).items()}
        selection, reading = Selection(include, exclude), Selection(read_only, ())
        schemas, tools, labels, where = Schemas(self._document), dict[str, _OperationTool](), [], "its top level"
        try:
            self._security = Security(self._document, self._service)
            for operation in operations(self._document):
                where = operation.label
                labels += (own := [operation.name, operation.label, *map(str, operation.node.get("tags") or ())])
                if not selection.takes(*own):
                    continue
                name = prefix + operation.name
                name = f"{name}_{len(tools)}" if name in tools else name
                parameters = Arguments(operation, self._document, schemas, self._hides).schema()
                reads = operation.method in ("GET", "HEAD", "OPTIONS") or reading.takes(*own)
                tools[name] = self._tool(operation, ToolSpec(name, operation.description, parameters), reads, approval)
        except (AttributeError, LookupError, TypeError, RecursionError) as error:  # the boundary around the spec
            raise UsageError(f"The spec is malformed at {where} ({error!r}). Correct it, or use exclude=.") from error
        self.tools = list(tools.values())
        # A misspelt name would leave open what was meant to be closed.
        for pattern in [*selection.exclude, *reading.include, *(selection.include if include else ())]:
            if not matches([pattern], labels):
                raise UsageError(f"No operation has a name, a tag or a 'METHOD /path' like {pattern!r}.")
        if unused := self._fixed.keys() - {p.name for tool in self.tools for p in tool.operation.hidden}:
            raise UsageError(f"No operation has a parameter named {min(unused)!r}. Correct `fixed`.")
        if not callable(auth):
            self._security.check(auth)

    def _hides(self, parameter: Parameter, node: Json) -> bool:
        name, place = parameter.name.lower(), parameter.place
        if parameter.name in self._fixed or (place, name) in self._security.keys:
            return True
        if place == "header" and (name in _OWN_HEADERS or name in self._headers):
            return True
        # Some specs list the credential among each operation's parameters too.
        named = place != "path" and name in ("token", "access_token", "api_key", "apikey")
        return named and str(node.get("description")).lower().startswith("auth")

    def _base(self, operation: Operation) -> URL:
        root, origin = self._document.root, self._document.url
        if self._base_url:
            return base_of(self._base_url, "the API")
        if "swagger" in root:
            schemes = operation.node["schemes"] or [origin.scheme or "https"]
            host = f"{'https' if 'https' in schemes else schemes[0]}://{root['host']}" if root.get("host") else ""
            url = host + root.get("basePath", "/")
        else:
            server = (operation.node["servers"] or [{"url": "/"}])[0]
            defaults = {name: str(value["default"]) for name, value in server.get("variables", {}).items()}
            url = re.sub(r"{(.+?)}", lambda match: defaults.get(match[1], match[0]), server["url"])
        if "{" in url or not (origin or url.startswith(("http://", "https://"))):
            raise UsageError(f"The spec does not say where {operation.label} is served. Pass base_url=.")
        return base_of(str(origin.join(URL(url))), "the spec's server")

    def _tool(self, operation: Operation, spec: ToolSpec, reads: bool, approval: Approval) -> "_OperationTool":
        async def call(_context: Context, **arguments: Any) -> Any:
            return await self._call(_context, operation, arguments, writes=not reads)

        tool = _OperationTool(call, spec, approval=not reads and approval, idempotent=reads)
        tool.operation, operation.base = operation, self._base(operation)
        return tool

    async def _call(self, ctx: Context, operation: Operation, arguments: Json, *, writes: bool) -> Any:
        auth = await for_run(self._auth, ctx)
        values: list[tuple[Parameter, Any]] = [(Parameter("Accept", "header"), "application/json, */*;q=0.5")]
        values += [(operation.arguments[name], value) for name, value in arguments.items()]
        headers = {name: await for_run(value, ctx) for name, value in self._headers.items()}
        # A body's schema may be open, or a choice of several, so that nothing could be hidden from it.
        body = next((value for p, value in values if p.place == "body" and isinstance(value, dict)), {})
        hidden = [*operation.hidden, *(Parameter(name, "field") for name in body if name in self._fixed)]
        fixed = {p.name: await for_run(self._fixed[p.name], ctx) for p in hidden if p.name in self._fixed}
        for parameter in hidden:
            if parameter.name in fixed:
                if fixed[parameter.name] is None:  # leaving out a filter, such as the customer's id, would widen it
                    raise ToolError(f"The application has no {parameter.name!r} for this user. Nothing was sent.")
                values.append((parameter, fixed[parameter.name]))
            elif parameter.name.lower() == "idempotency-key":
                values.append((parameter, ctx.idempotency_key))
        settings = [(Parameter(name, "header"), value) for name, value in headers.items()]
        rejected: list[str] = []
        while True:
            signature = await self._security.sign(operation, auth, rejected)
            secrets = [*signature.secrets, *secrets_in(headers), *secrets_in(fixed)]
            sent = [*values, *settings, *signature.values]
            response = await self._service.send(encode(operation, sent, writes=writes, secrets=secrets))
            if response.status != 401 or rejected or not signature.renewable:
                return _result(response.checked())
            rejected = signature.secrets


class _OperationTool(ImportedTool):
    operation: Operation

    @cached_property
    def _validator(self) -> Any:
        from jsonschema import Draft202012Validator, validators

        # The API checks patterns itself. Here, one that backtracks would stall the worker.
        lenient = validators.extend(Draft202012Validator, {"pattern": lambda *_: None})  # type: ignore[no-untyped-call]
        return lenient(self.spec.parameters)

    def bind(self, arguments: Json) -> Json:
        from jsonschema.exceptions import best_match

        arguments, places = super().bind(arguments), self.operation.arguments
        # Models write null for what they mean to leave out. In a body it may mean "clear this".
        given = {
            name: value
            for name, value in arguments.items()
            if value is not None or name not in places or places[name].place in ("field", "body")
        }
        # The best match is the fault inside the likeliest branch of an `anyOf`.
        if errors := [best_match([error]) for error in islice(self._validator.iter_errors(given), 10)]:
            problems = "; ".join(f"{e.json_path.removeprefix('$.')}: {e.message[:300]}" for e in errors)
            raise ToolError(f"The arguments are not valid: {problems}. Correct them and call again.")
        hidden = {parameter.name for parameter in self.operation.hidden}
        for name, value in given.items():  # an exploded object's keys become parameters
            exploded = places[name].style == "form" and places[name].place != "body" and isinstance(value, dict)
            if exploded and (taken := hidden.intersection(value)):
                raise ToolError(f"The application sets {min(taken)!r}. Leave it out and call again.")
        return given


def _result(response: Response) -> Any:
    if not response.body or response.status == 303:
        return response.summary
    if media := response.media:
        return media
    if "\x00" in (result := response.text):
        return f"HTTP {response.status}: {len(response.body):,} bytes of {response.media_type}, which is not text."
    with suppress(ValueError):  # the call succeeded, whatever its answer looks like
        result = loads_exactly(result) if is_json(response.media_type) else result
    if response.next:
        return {"result": result, "next_page": mask(response.next.query_string, response.secrets)}
    return result
