"""A stand-in model provider on loopback. It plays a script, and is as strict as the real ones.

    async with Provider(calls(forecast={"city": "Oslo"}), "It rains.") as provider:
        agent = Agent("weather", model=provider.model(), tools=[forecast])

A script's entries are used once each, in order. An entry is a string (the answer), a `Response`, or
a function from the request's body to either. `Provider(default=...)` answers when the script is spent.
The server has its own thread, so plain `with` serves sync code and other processes too.
"""

import asyncio
import itertools
import json
import re
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Self

from aiohttp import web

from perdure.models import OpenAIChat

USAGE = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
DONE = b"data: [DONE]\n\n"
_ids = itertools.count(1)


@dataclass
class Response:
    """Each piece is one write: a dict is an event, bytes go as they are, a number is a pause in seconds,
    and a `threading.Event` holds the stream until it is set."""

    pieces: list[Any]
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)
    content_type: str = "text/event-stream"
    cut: bool = False
    """Drop the connection after the last piece."""


Entry = str | Response | Callable[[dict[str, Any]], "str | Response"]


def chunk(finish: str | None = None, **delta: Any) -> dict[str, Any]:
    choice = {"index": 0, "delta": delta, "finish_reason": finish}
    return {"id": "c", "object": "chat.completion.chunk", "created": 0, "model": "m", "choices": [choice]}


def stream(*pieces: Any, finish: str = "stop", usage: dict[str, Any] | None = USAGE) -> Response:
    """A whole reply. A string among the pieces is a text delta."""
    body = [chunk(content=piece) if isinstance(piece, str) else piece for piece in pieces]
    tail = [chunk() | {"choices": [], "usage": usage}] if usage else []
    return Response([chunk(role="assistant"), *body, chunk(finish), *tail, DONE])


def says(text: str, **options: Any) -> Response:
    """An answer, streamed word by word."""
    return stream(*re.findall(r"\s*\S+|\s+", text), **options)


def calls(*pairs: tuple[str, Any], **named: Any) -> Response:
    """One round of tool calls: `calls(("f", {...}), ("f", "raw text"))` or `calls(f={...})`."""
    pieces = []
    for index, (name, arguments) in enumerate([*pairs, *named.items()]):
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        head = {"index": index, "id": f"call_{next(_ids)}", "type": "function"}
        pieces.append(chunk(tool_calls=[head | {"function": {"name": name, "arguments": text[:3]}}]))
        pieces.append(chunk(tool_calls=[{"index": index, "function": {"arguments": text[3:]}}]))
    return stream(*pieces, finish="tool_calls")


def whole(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response([json.dumps(body).encode()], status, headers or {}, "application/json")


def fails(
    status: int, message: str = "It failed.", code: str | None = None, headers: dict[str, str] | None = None
) -> Response:
    return whole({"error": {"message": message, "code": code}}, status, headers)


def dies(*texts: str) -> Response:
    """Some text, and then the connection drops."""
    return Response([chunk(content=text) for text in texts], cut=True)


def hangs(*texts: str) -> Response:
    """Some text, and then silence until the client leaves."""
    return Response([*(chunk(content=text) for text in texts), threading.Event()])


def objection(body: dict[str, Any]) -> str | None:
    """Why a strict provider would refuse this Chat Completions request."""
    names = [tool["function"]["name"] for tool in body.get("tools", ()) if "function" in tool]
    if len(set(names)) < len(names) or body.get("tools") == [] or not body.get("messages"):
        return "tools are repeated, or tools or messages are empty"
    used: set[str] = set()
    unanswered: set[str] = set()
    for message in body["messages"]:
        content, made = message.get("content"), message.get("tool_calls", ())
        if message["role"] == "tool":
            if message["tool_call_id"] not in unanswered:
                return f"result {message['tool_call_id']} answers no open call"
            unanswered.remove(message["tool_call_id"])
        elif unanswered:
            break
        blocks = content if isinstance(content, list) else [{"text": content}] * (content is not None)
        if not (blocks or made) or any(not block.get("text", "x").strip() for block in blocks):
            return f"a {message['role']} message is blank"
        for call in made:
            if call["id"] in used or not 0 < len(call["id"]) <= 40:
                return f"call id {call['id']!r} is empty, repeated or too long"
            try:
                json.loads(call["function"]["arguments"]).keys()
            except (ValueError, AttributeError):
                return f"the arguments of {call['id']} are not a JSON object"
            names.append(call["function"]["name"])
            used.add(call["id"])
            unanswered.add(call["id"])
    if unanswered:
        return f"calls {sorted(unanswered)} have no result"
    return next((f"bad tool name {n!r}" for n in names if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", n)), None)


class Provider:
    def __init__(self, *script: Entry, default: Entry | None = None, tls: Any = None) -> None:
        self.script = list(script)
        self.default = default
        self.requests: list[dict[str, Any]] = []
        """The body of each request. `received` has the rest of it."""
        self.received: list[web.BaseRequest] = []
        self.rejected: list[str] = []
        self.abandoned = threading.Event()
        """Set when a client leaves in the middle of a response."""
        self._tls = tls

    def add(self, *script: Entry) -> None:
        self.script += script

    def model(self, name: str = "test", **options: Any) -> OpenAIChat:
        return OpenAIChat(name, **{"base_url": self.url, "api_key": "test-key", **options})

    @property
    def env(self) -> dict[str, str]:
        """Variables that send a process's default model here."""
        return {
            "OPENAI_BASE_URL": self.url,
            "OPENAI_API_KEY": "test-key",
            "PERDURE_MODEL": "openai-chat:test",
        }

    def __enter__(self) -> Self:
        ready = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve(ready)), daemon=True)
        self._thread.start()
        assert ready.wait(10), "the stand-in provider did not start"
        return self

    def __exit__(self, *error: object) -> None:
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *error: object) -> None:
        self.__exit__()

    async def _serve(self, ready: threading.Event) -> None:
        self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
        app = web.Application(client_max_size=2**27)
        app.router.add_post("/{path:.*}", self._answer)
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024, ssl_context=self._tls).start()
        self.origin = f"{'https' if self._tls else 'http'}://127.0.0.1:{runner.addresses[0][1]}"
        self.url = f"{self.origin}/v1"
        ready.set()
        await self._stop.wait()
        await runner.cleanup()

    def _next(self, path: str, body: dict[str, Any]) -> Response:
        if path.endswith("/chat/completions") and (reason := objection(body)):
            self.rejected.append(reason)
            return fails(400, reason)
        entry = self.script.pop(0) if self.script else self.default
        if callable(entry):
            entry = entry(body)
        if entry is None:
            return fails(400, "The stand-in's script has run out.")
        return says(entry) if isinstance(entry, str) else entry

    async def _answer(self, request: web.Request) -> web.StreamResponse:
        body = await request.json()
        self.requests.append(body)
        self.received.append(request)
        planned = self._next(request.path, body)
        headers = {"Content-Type": planned.content_type, **planned.headers}
        response = web.StreamResponse(status=planned.status, headers=headers)
        try:
            await response.prepare(request)
            await _write(response, planned.pieces)
        except (asyncio.CancelledError, ConnectionError):
            self.abandoned.set()
            raise asyncio.CancelledError from None
        if planned.cut and request.transport:
            request.transport.close()
        return response


async def _write(response: web.StreamResponse, pieces: Iterable[Any]) -> None:
    for piece in pieces:
        if isinstance(piece, threading.Event):
            while not piece.is_set():  # noqa: ASYNC110 (it is set from another thread)
                await asyncio.sleep(0.005)
        elif isinstance(piece, int | float):
            await asyncio.sleep(piece)
        elif isinstance(piece, bytes):
            await response.write(piece)
        else:
            await response.write(f"data: {json.dumps(piece, ensure_ascii=False)}\n\n".encode())
