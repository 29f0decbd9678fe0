"""The HTTP API as one view. It only translates, and it holds no database connection while it waits or streams."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing
from typing import Any
from urllib.parse import quote, unquote

import django
from asgiref.sync import async_to_sync
from django.core.handlers.asgi import ASGIRequest
from django.db import connections
from django.http import HttpRequest, HttpResponse, HttpResponseBase, StreamingHttpResponse
from django.views.decorators.csrf import csrf_exempt

from perdure.api import Api, Problem, Request, Response
from perdure.api.http import Frames, sse
from perdure.django import conf, host, users
from perdure.django.identity import vouch
from perdure.engine.threads import on_a_thread

_CHUNK_BYTES = 2**16


@csrf_exempt  # `vouch` checks it for those who are logged in; a token needs no check
def api(request: HttpRequest, path: str) -> HttpResponseBase:
    try:
        translated = _translate(request, path)
    except Problem as problem:
        return _reply(problem.response())
    if host.in_tests():
        return async_to_sync(_in_a_test)(translated)
    try:
        here = host.current(serving=True)
    except Exception as error:
        if not (refusal := Problem.of(error)) or refusal.status != 503:
            raise
        return _reply(refusal.response())
    if "wait" in request.GET or path.strip("/").startswith(("v1/", "mcp")):
        connections.close_all()
    response = here.block_on(here.api.handle(translated))
    if not response.frames:
        return _reply(response)
    connections.close_all()
    # Django gathers the wrong kind of iterator into a list before it sends any of it.
    return _reply(response, (_relay if isinstance(request, ASGIRequest) else _relay_sync)(here, response.frames))


api.login_required = False  # type: ignore[attr-defined]  # LoginRequiredMiddleware would redirect a token's holder
api._non_atomic_requests = connections  # type: ignore[attr-defined]  # every alias is `in` it


def _translate(request: HttpRequest, path: str) -> Request:
    mount = quote(request.path.removesuffix(path).rstrip("/"))
    # The raw path, where the server gives it, because an id may hold an encoded slash.
    raw = getattr(request, "scope", {}).get("raw_path", b"").decode("latin-1")
    raw = (raw or request.META.get("RAW_URI") or request.META.get("REQUEST_URI") or "").partition("?")[0]
    below = (
        raw.removeprefix(f"{mount}/") if unquote(raw) == request.path and raw.startswith(f"{mount}/") else quote(path)
    )
    headers = {name.lower(): value for name, value in request.headers.items()} | {"host": request.get_host()}
    return Request(
        request.method or "GET",
        [unquote(segment) for segment in below.strip("/").split("/")],
        {name: value for name, value in request.GET.dict().items() if value},
        headers,
        _body(request),
        request.META.get("REMOTE_ADDR", ""),
        request.is_secure(),
        mount,
        request,
        vouched=vouch(request),
        metadata=users.locale(),
        stream_seconds=_stream_seconds(request),
    )


def _stream_seconds(request: HttpRequest) -> float | None:
    if isinstance(request, ASGIRequest):
        return None if django.VERSION >= (5,) else 60  # before 5, Django does not notice that a client has left
    # A stream takes up a thread, or a whole worker, which its server kills if that goes on for long.
    return 20 if request.META.get("wsgi.multithread") else 3


def _body(request: HttpRequest) -> AsyncIterator[bytes]:
    """It is read only if the API asks for it, so a refused upload is not."""
    chunked = request.META.get("wsgi.input_terminated") and not request.META.get("CONTENT_LENGTH")
    stream: Any = request.META["wsgi.input"] if chunked else request  # Django takes no length for an empty body

    async def chunks() -> AsyncIterator[bytes]:
        while (
            chunk := stream.read(_CHUNK_BYTES)
            if isinstance(request, ASGIRequest)
            else await on_a_thread(stream.read, _CHUNK_BYTES)
        ):
            yield chunk

    return chunks()


def _reply(response: Response, stream: Iterator[bytes] | AsyncIterator[bytes] | None = None) -> HttpResponseBase:
    headers = {name: value for name, value in response.headers.items() if name != "connection"}  # WSGI forbids it
    if stream is not None:
        return StreamingHttpResponse(stream, status=response.status, headers=headers)
    reply = HttpResponse(response.content(), status=response.status, headers=headers)
    if "content-type" not in headers:
        del reply["content-type"]
    return reply


async def _next(frames: Frames) -> bytes | None:
    batch = await anext(frames, None)
    return None if batch is None else sse(batch)


async def _close(frames: Frames) -> None:
    while frames.ag_running:  # type: ignore[attr-defined]  # noqa: ASYNC110 - a cancelled `_next` is still unwinding
        await asyncio.sleep(0)
    await frames.aclose()


def _relay_sync(here: host.Host, frames: Frames) -> Iterator[bytes]:
    try:
        yield sse(())  # a WSGI server sends the headers with the first bytes
        while chunk := here.block_on(_next(frames)):
            yield chunk
    finally:
        here.block_on(_close(frames))


async def _relay(here: host.Host, frames: Frames) -> AsyncIterator[bytes]:
    try:
        while chunk := await here.submit(_next(frames)):
            yield chunk
    finally:
        here.submit(_close(frames))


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
