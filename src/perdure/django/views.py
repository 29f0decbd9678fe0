"""The HTTP API as one view. It only translates, and it holds no database connection while it waits or streams."""

import asyncio
import re
import signal
import socket
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from contextlib import AsyncExitStack, aclosing, suppress
from copy import copy
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any
from urllib.parse import quote, unquote

import django
from asgiref.sync import async_to_sync, sync_to_async
from django.apps import apps
from django.conf import settings
from django.core.handlers.asgi import ASGIRequest
from django.db import InterfaceError, OperationalError, connections
from django.http import HttpRequest, HttpResponse, HttpResponseBase, StreamingHttpResponse
from django.middleware.csrf import get_token
from django.views.debug import get_exception_reporter_filter
from django.views.decorators.csrf import csrf_exempt
from django.views.decorators.debug import sensitive_variables

from perdure.api import Api, Problem, Request, Response
from perdure.api.http import Frames, sse
from perdure.api.identity import COOKIE
from perdure.core.audience import Identity
from perdure.core.errors import StoreError
from perdure.django import conf, host, users
from perdure.django.identity import vouch
from perdure.engine import taps
from perdure.engine.threads import on_a_thread

_Piece = bytes | Future[None] | None
"""Part of a stream, a question whether its reader has got this far, or its end."""
_AHEAD_BYTES = 2**16
_PING_SECONDS = 1
"""A WSGI server learns that a client has left only by writing to it. Until then its stream takes up a thread."""
_lookups = threading.Semaphore(16)


@csrf_exempt  # `vouch` checks it for those who are logged in; a token needs no check
@sensitive_variables()  # a report's HTML would show the headers among them
def api(request: HttpRequest, path: str) -> HttpResponseBase:
    _hide_credentials(request)
    try:
        translated = _translate(request, path)
        here = None if host.in_tests() else host.current(serving=True)
    except Problem as problem:
        return _reply(problem.response())
    except (StoreError, OperationalError, InterfaceError) as error:  # a login is looked up in the database
        host.log.error("A request could not use the database: %s", error)
        unavailable = Problem.of(StoreError(str(error)))
        assert unavailable
        return _reply(unavailable.response())
    if not here:
        return async_to_sync(_in_a_test)(translated)
    if "wait" in request.GET or path.strip("/").startswith(("v1/", "mcp")):
        connections.close_all()
    sending = AsyncExitStack()
    response = here.block_on(_handle(here.api, translated, sending))
    if not response.frames:
        reply = _reply(response)
        return _once_sent(reply, lambda: here.spawn(sending.aclose())) if response.reader else reply
    relay, resumable = _Relay(here, response.frames), translated.path[0] in ("runs", "conversations")
    # Django gathers the wrong kind of iterator into a list before it sends any of it.
    stream = relay.for_asgi() if isinstance(request, ASGIRequest) else relay.for_wsgi(resumable)
    return _once_sent(_reply(response, stream), relay.pumping.cancel)


api.login_required = False  # type: ignore[attr-defined]  # LoginRequiredMiddleware would redirect a token's holder
api._non_atomic_requests = connections  # type: ignore[attr-defined]  # every alias is `in` it


def _hide_credentials(request: Any) -> None:
    """Django mails a report of each 5xx to the ADMINS. It shows the cookies, and before 5.2 the Authorization."""
    hiding = request.exception_reporter_filter = copy(get_exception_reporter_filter(request))
    hiding.hidden_settings = re.compile(f"{hiding.hidden_settings.pattern}|AUTH|^{COOKIE}$", re.IGNORECASE)


async def _handle(api: Api, request: Request, sending: AsyncExitStack) -> Response:
    response = await api.handle(request)
    response.body = response.content()
    return sending.enter_context(api.sending(request, response)) if response.reader else response


def _translate(request: HttpRequest, path: str) -> Request:
    mount = quote(request.path.removesuffix(path).rstrip("/"))
    # The raw path, where the server gives it, because an id may hold an encoded slash.
    raw = getattr(request, "scope", {}).get("raw_path", b"").decode("latin-1")
    raw = (raw or request.META.get("RAW_URI") or request.META.get("REQUEST_URI") or "").partition("?")[0]
    below = (
        raw.removeprefix(f"{mount}/") if unquote(raw) == request.path and raw.startswith(f"{mount}/") else quote(path)
    )
    headers = {name.lower(): value for name, value in request.headers.items()} | {"host": request.get_host()}
    headers |= taps.trace().get("trace", {})  # this thread's span is not current on Perdure's loop
    query, seconds = {name: value for name, value in request.GET.dict().items() if value}, _stream_seconds(request)
    with suppress(KeyError, ValueError):
        if seconds and not _has_threads(request) and float(query["wait"]) > seconds:
            query["wait"] = str(seconds)
    vouched = _vouch_in_turn(request) if isinstance(request, ASGIRequest) else vouch(request)
    return Request(
        request.method or "GET",
        [unquote(segment) for segment in below.strip("/").split("/")],
        query,
        headers,
        _body(request),
        request.META.get("REMOTE_ADDR", ""),
        request.is_secure(),
        mount,
        request,
        vouched=vouched,
        metadata=users.locale(),
        stream_seconds=seconds,
        proof=partial(_csrf_header, request) if vouched else dict,
    )


def _vouch_in_turn(request: HttpRequest) -> Identity | None:
    """Under ASGI each request has a thread, and so a connection. A burst of logins would use up the database's."""
    has_token = "authorization" in request.headers and apps.is_installed("rest_framework")
    has_login = has_token or settings.SESSION_COOKIE_NAME in request.COOKIES
    # A connection that is open already may be in a transaction, or be the one that others wait for in a pool.
    if not has_login or any(each.connection for each in connections.all(initialized_only=True)):
        return vouch(request)
    with _lookups:
        try:
            return vouch(request)
        finally:
            connections.close_all()


def _csrf_header(request: HttpRequest) -> dict[str, str]:
    return {settings.CSRF_HEADER_NAME.removeprefix("HTTP_").replace("_", "-"): get_token(request)}


def _has_threads(request: HttpRequest) -> bool:
    return bool(request.META.get("wsgi.multithread"))  # Django sets it under ASGI too


def _stream_seconds(request: HttpRequest) -> float | None:
    if isinstance(request, ASGIRequest) and django.VERSION >= (5,):  # before 5, it does not notice that a client left
        return None
    # A stream takes up a thread, or a whole worker, which its server kills if that goes on for long.
    return 20 if _has_threads(request) else 3


async def _body(request: HttpRequest) -> AsyncIterator[bytes]:
    """Under WSGI it is read only if the API asks for it, so a refused upload is not. Under ASGI, Django has it all."""
    length, is_asgi = request.META.get("CONTENT_LENGTH", ""), isinstance(request, ASGIRequest)
    declared, size = int(length) if length.isdecimal() else None, 0
    # Django takes a body with no length for an empty one. A read waits until it is full, so small ones keep to a limit.
    chunked = declared is None and request.META.get("wsgi.input_terminated")
    read, most = (request.META["wsgi.input"].read, 2**12) if chunked else (request.read, 2**16)
    try:
        while size != declared and (chunk := read(most) if is_asgi else await on_a_thread(read, most)):
            size += len(chunk)
            yield chunk
    except asyncio.CancelledError:
        with suppress(KeyError, OSError):  # or the thread would wait for as long as the client likes
            request.META["gunicorn.socket"].shutdown(socket.SHUT_RD)
        raise
    except OSError:
        size = -1
    if size < (declared or 0):
        raise Problem(400, "cut_off", "The body was cut off, or middleware has used it up. Send it again.")


def _reply(response: Response, stream: Iterator[bytes] | AsyncIterator[bytes] | None = None) -> HttpResponseBase:
    headers = {name: value for name, value in response.headers.items() if name != "connection"}  # WSGI forbids it
    if "no-store" in headers.get("cache-control", ""):  # the cache middleware of older releases heeds only "private"
        headers["cache-control"] += ", private"
    if stream is not None:
        return StreamingHttpResponse(stream, status=response.status, headers=headers)
    reply = HttpResponse(response.content(), status=response.status, headers=headers)
    if "content-type" not in headers:
        del reply["content-type"]
    return reply


def _once_sent(reply: HttpResponseBase, release: Callable[[], object]) -> HttpResponseBase:
    # Django does not close a response whose client left early, but it does drop it.
    reply._resource_closers.append(weakref.finalize(reply, release))  # type: ignore[attr-defined]
    return reply


class _Relay:
    """Carries a stream from Perdure's loop to the server. It begins at once, so that middleware costs no live text.

    It closes the request's connections when it is first read, since middleware may make queries after the view.
    """

    def __init__(self, here: host.Host, frames: Frames) -> None:
        self._queue = SimpleQueue[_Piece]()
        self._wake: Callable[[], object] | None = None
        self.pumping = here.spawn(self._pump(frames))
        self.pumping.add_done_callback(self._end)

    async def _pump(self, frames: Frames) -> None:
        unread, soon = 0, asyncio.get_running_loop().call_soon
        async with aclosing(frames):
            async for batch in frames:
                self._queue.put(chunk := sse(batch))
                soon(self._nudge)  # with those of all other streams, so that the server's thread wakes once
                if (unread := unread + len(chunk)) > _AHEAD_BYTES:
                    self._queue.put(caught_up := Future[None]())
                    await asyncio.wrap_future(caught_up)
                    unread = 0

    def _end(self, _: object) -> None:
        self._queue.put(None)
        self._nudge()

    def _nudge(self) -> None:
        if wake := self._wake:
            self._wake = None
            wake()

    def _take(self, seconds: float) -> tuple[bytes, bool]:
        """All that has come, and whether more will."""
        pieces = [self._queue.get(timeout=seconds), *(self._queue.get() for _ in range(self._queue.qsize()))]
        for piece in pieces:
            if isinstance(piece, Future) and piece.set_running_or_notify_cancel():
                piece.set_result(None)
        return b"".join(piece for piece in pieces if isinstance(piece, bytes)), None not in pieces

    def for_wsgi(self, resumable: bool) -> Iterator[bytes]:
        connections.close_all()
        yield sse(())  # the server sends the headers with the first bytes
        more = True
        while more:
            # gunicorn waits for streams before it lets a worker hand over, which would leave tools too little time.
            if resumable and _gunicorn_is_stopping():
                return
            try:
                chunk, more = self._take(_PING_SECONDS)
            except Empty:
                chunk = sse(())
            yield chunk
        self.pumping.result()

    async def for_asgi(self) -> AsyncIterator[bytes]:
        more, ready = True, asyncio.Event()
        wake = partial(asyncio.get_running_loop().call_soon_threadsafe, ready.set)
        try:
            await sync_to_async(connections.close_all)()
            while more:
                ready.clear()
                self._wake = wake  # before looking, or a piece could slip in between
                if self._queue.empty():
                    await ready.wait()
                else:
                    chunk, more = self._take(0)
                    yield chunk
            self.pumping.result()
        finally:
            self._wake = None
            self.pumping.cancel()


def _gunicorn_is_stopping() -> bool:
    """It tells an application nothing, and no handler can be set from a request's thread. Its own knows the worker."""
    return getattr(getattr(signal.getsignal(signal.SIGTERM), "__self__", None), "alive", None) is False


async def _in_a_test(request: Request) -> HttpResponseBase:
    """Runs execute only when the test drains them, or a response needs them to. A stream ends once all is quiet."""
    waits = request.accepts("text/event-stream") or "wait" in request.query or request.path[0] in ("v1", "mcp", "ag-ui")
    concurrency = 100 if waits or request.path[-1] == "events" else 0
    async with host.on_test_connection(concurrency) as runtime, Api(runtime, conf.api_settings()) as api:
        response = await api.handle(request)
        if not response.frames:
            await runtime.drain()
            return _reply(response)
        chunks: list[bytes] = []

        async def gather(frames: Frames) -> None:
            async with aclosing(frames):
                async for batch in frames:
                    chunks.append(sse(batch))

        gathering, count = asyncio.create_task(gather(response.frames)), -1
        while count < len(chunks) and not gathering.done():
            count = len(chunks)
            await runtime.drain()
            await asyncio.wait([gathering], timeout=0.1)
        api.streams.drain()
        await gathering
        return _reply(response, iter(chunks))
