"""The way of every request: origin, route, identity, input, the operation, and then one form for any error."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

from perdure.api import agents, chat, conversations, evals, files, memories, protocols, runs, service, speech  # noqa: F401 - they add routes
from perdure.api.calls import Call
from perdure.api.console.indexing import Indexer  # its package adds the console's routes
from perdure.api.http import Problem, Request, Response, parse_json
from perdure.api.identity import COOKIE, Identities, unauthorized
from perdure.api.limits import Limiter, StoredLimiter
from perdure.api.metrics import Metrics
from perdure.api.queries import adopt, shared_secret
from perdure.api.routing import Route, check_spelling, find, validated
from perdure.api.settings import Settings
from perdure.api.streams import Streams, Turns
from perdure.core.audience import CLOSED, Identity
from perdure.core.errors import Forbidden, RateLimited
from perdure.core.failures import describe
from perdure.engine.runtime import Runtime

log = logging.getLogger("perdure.api")
_ALWAYS = {"x-content-type-options": "nosniff", "cache-control": "no-store", "referrer-policy": "no-referrer"}


class Api:
    """Use it as `async with`. It opens its runtime, unless that is open already."""

    def __init__(self, runtime: Runtime, settings: Settings) -> None:
        self.runtime, self.settings = runtime, settings
        self.limiter: Limiter = settings.limiter or StoredLimiter(runtime)
        self.metrics, self.turns, self.streams = Metrics(), Turns(runtime), Streams(settings)
        self.link_is_unused = False
        """Whether GET /login takes an operator's key."""

    async def __aenter__(self) -> Self:
        self._opened_runtime = not self.runtime.is_open
        if self._opened_runtime:
            await self.runtime.__aenter__()
        self.indexer = Indexer(self.runtime)
        try:
            secret = self.settings.session_secret or await self.runtime.write(shared_secret, "sessions")
            audiences = [getattr(program, "audience", CLOSED) for program in self.runtime.programs.values()]
            sessions = bool(self.settings.session_secret) or any(item.access == "anyone" for item in audiences)
            self.identities, self.streams.draining = Identities(self.settings, secret, sessions=sessions), False
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self.streams.drain()
        await self.indexer.close()
        if self._opened_runtime:
            await self.runtime.__aexit__()

    async def handle(self, request: Request) -> Response:
        began, route, call = time.perf_counter(), None, Call(self, request, None)
        try:
            self.check_origin(request)
            if request.method == "OPTIONS" and "access-control-request-method" in request.headers:
                response = _preflight(request)
            else:
                probe = request.method == "HEAD" and list(request.path) in (["health"], ["ready"])
                route, values = find("GET" if probe else request.method, request.path)
                call.caller = await self._identify(request, route)
                adopted = call.caller is request.vouched and await self._adopt(request)
                response = await self._perform(call, route, values)
                response.reader = call.caller if request.method == "GET" else None
                if adopted:  # or the next person at this browser would go on as the same visitor
                    response.headers["set-cookie"] = f"{COOKIE}=; Path={request.mount or '/'}; Max-Age=0"
        except Exception as error:  # the boundary around a request
            response = (route.problem if route else Problem.response)(self._problem(error, call.caller))
        json = {} if response.body is None else {"content-type": "application/json"}
        response.headers = _ALWAYS | json | self._cors(request) | response.headers

        label, seconds = f"{route.method} {route.path}" if route else "other", time.perf_counter() - began
        self.metrics.observe(label, response.status, seconds)
        if log.isEnabledFor(logging.INFO):
            who = {"user": call.caller.user, "tenant": call.caller.tenant} if call.caller else {}
            fields = {"route": label, "status": response.status, "ms": round(seconds * 1000, 1), **who}
            log.info("%s %d", label, response.status, extra={"fields": fields})
        return response

    @contextmanager
    def sending(self, request: Request, response: Response) -> Iterator[Response]:
        """What to send: the response, or a refusal if its reader has left too much else unread."""
        with ExitStack() as stack:
            try:
                if response.reader:
                    stack.enter_context(self.streams.holding(response.reader, len(response.content())))
            except RateLimited as error:
                response.body, response = None, self._problem(error, None).response()
                response.headers = _ALWAYS | self._cors(request) | response.headers
            yield response

    async def _adopt(self, request: Request) -> bool:
        """What a visitor said before logging in becomes their own."""
        user = request.vouched
        if not user or not (visitor := self.identities.visitor(request)):
            return False
        await self.runtime.write(adopt, visitor.user, user.tenant or "", user.user)
        return True

    async def identify_socket(self, request: Request) -> Identity:
        self.check_origin(request)
        if not (identity := await self.identities.of(request)):
            raise unauthorized("Send a key or a token.")
        self.streams.check(identity)
        return identity

    async def _identify(self, request: Request, route: Route) -> Identity | None:
        if route.who == "public" and route.method == "GET":
            return None
        identity = await self.identities.of(request)
        if not identity and route.who != "public":
            raise unauthorized("Send a key or a token, as `Authorization: Bearer ...`.")
        if identity and route.who in ("operator", "manager") and not identity.operator:
            raise Forbidden("Only an operator may do this.")
        return identity

    async def _perform(self, call: Call, route: Route, values: dict[str, Any]) -> Response:
        if route.who == "manager":
            call.check_manages()
        if route.query:
            if route.who != "public":
                check_spelling(route.query, call.request.query, call.identity.operator)
            values["query"] = validated(route.query, call.request.query, "query")
        if route.body:
            most, declared = self.settings.body_bytes, call.request.declared_bytes
            with self.streams.holding(call.caller, most if declared is None else min(declared, most)):
                raw = call.raw_body = await call.request.read(most, self.settings.body_seconds)
            values["body"] = validated(route.body, parse_json(raw) if raw else {}, "body")
        if route.who != "public":
            await self.runtime.refresh()
        result = await route.handler(call, **values)
        call.raw_body = b""  # a stream keeps its call, perhaps for days
        return result if isinstance(result, Response) else Response(route.status, result)

    def _problem(self, error: Exception, caller: Identity | None) -> Problem:
        if not self.runtime.is_open:
            return Problem(503, "shutting_down", "This server is shutting down.", {"retry-after": "1"})
        if problem := Problem.of(error):
            return problem
        failure = describe(error)
        detail = failure.get("traceback", failure["message"])
        log.error("A request failed.\n%s", detail)
        shown = self.settings.debug and caller and caller.operator
        return Problem(500, "internal", detail if shown else "The server failed. Its log has the cause.")

    def check_origin(self, request: Request) -> None:
        """A page on another site can make a browser send a request, with its cookies, though not read the answer."""
        origin, origins = request.headers.get("origin", "").lower(), self.settings.origins
        scheme, _, host = origin.partition("://")
        # Behind a proxy that ends TLS, a request from an https page may not look secure.
        same = host == request.headers.get("host", "").lower() and (scheme == "https" or not request.secure)
        if not origin or same or origin in origins:
            return
        if "*" not in origins:
            raise Problem(403, "origin_not_allowed", "This origin is not allowed. Add it to PERDURE_ORIGINS.")
        request.headers = {name: value for name, value in request.headers.items() if name != "cookie"}

    def _cors(self, request: Request) -> dict[str, str]:
        origin, origins = request.headers.get("origin", ""), self.settings.origins
        if not origins:
            return {}
        headers = {"vary": "Origin", "access-control-expose-headers": "Location, Retry-After"}
        if origin and origin != "*" and origin.lower() in origins:
            return headers | {"access-control-allow-origin": origin, "access-control-allow-credentials": "true"}
        return headers | {"access-control-allow-origin": "*"} if "*" in origins else {"vary": "Origin"}


def _preflight(request: Request) -> Response:
    asked = request.headers.get("access-control-request-headers", "")
    allowed = {"methods": "GET, POST, PUT, PATCH, DELETE", "headers": asked if asked.isprintable() else ""}
    return Response(
        204, None, {f"access-control-allow-{k}": v for k, v in allowed.items()} | {"access-control-max-age": "600"}
    )
