"""The WebSocket. Each message is a request to a route, so it has the same operations, checks and events."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal
from urllib.parse import parse_qsl, unquote

from pydantic import Field
from pydantic_core import to_json

from perdure.api.http import Problem, Request, Response, parse_json
from perdure.api.routing import Body, Name, validated
from perdure.core.failures import describe

if TYPE_CHECKING:
    from perdure.api.app import Api

log = logging.getLogger("perdure.api")
_OPEN_COMMANDS = 100
_HEADERS = ("accept", "idempotency-key", "last-event-id")
"""What a command may set. Its identity is always the handshake's."""


class Command(Body):
    id: Name | int
    """Comes back on each message that answers this."""
    method: Literal["GET", "POST", "PATCH", "DELETE", "CLOSE"] = "GET"
    """CLOSE ends the stream that has this id."""
    path: str = ""
    headers: dict[str, str] = Field({})
    body: Any = None


async def converse(
    api: "Api", handshake: Request, messages: AsyncIterator[str | bytes], send: Callable[[str], Awaitable[None]]
) -> None:
    tasks: dict[str | int, asyncio.Task[None]] = {}

    async def say(id: str | int | None, **message: Any) -> None:
        await send(to_json({"id": id, **message}).decode())

    async def answer(id: str | int | None, response: Response) -> None:
        if isinstance(response.body, bytes):
            response = Problem(406, "not_json", "This route does not answer in JSON. Use HTTP for it.").response()
        if response.frames:
            async with aclosing(response.frames) as batches:
                await say(id, status=response.status, stream=True)
                async for batch in batches:
                    for frame in batch:
                        await say(id, event=frame.data, **({"event_id": frame.id} if frame.id else {}))
            await say(id, done=True)
        else:
            await say(id, status=response.status, body=response.body)

    async def obey(command: Command) -> None:
        try:
            request = _request(handshake, command)
            with api.sending(request, await api.handle(request)) as response:
                await answer(command.id, response)
        except Exception as error:  # the boundary around a stream, whose reader would wait for ever
            log.error("A stream failed.\n%s", describe(error).get("traceback", error))
            await say(command.id, done=True)
        finally:
            if tasks.get(command.id) is asyncio.current_task():
                del tasks[command.id]

    try:
        async for message in messages:
            try:
                command = _command(message, api.settings.body_bytes)
            except Problem as problem:
                await answer(None, problem.response())
                continue
            if command.method == "CLOSE":
                if task := tasks.pop(command.id, None):
                    task.cancel()
                await say(command.id, done=True)
            elif command.id in tasks or len(tasks) >= _OPEN_COMMANDS:
                detail = f"This id is in use, or {_OPEN_COMMANDS} commands are open."
                await answer(command.id, Problem(409, "conflict", detail).response())
            else:
                tasks[command.id] = asyncio.create_task(obey(command))
    finally:
        for task in tasks.values():
            task.cancel()
        await asyncio.gather(*tasks.values(), return_exceptions=True)


def _command(message: str | bytes, most_bytes: int) -> Command:
    if len(message) > most_bytes:
        raise Problem(413, "too_large", f"The message is over the limit of {most_bytes:,} bytes.")
    return validated(Command, parse_json(message), "command")


def _request(handshake: Request, command: Command) -> Request:
    content = b"" if command.body is None else to_json(command.body)

    async def body() -> AsyncIterator[bytes]:
        yield content

    path, _, query = command.path.partition("?")
    headers = {name: value for name, value in handshake.headers.items() if name not in _HEADERS}
    headers |= {name.lower(): value for name, value in command.headers.items() if name.lower() in _HEADERS}
    headers["content-length"] = str(len(content))
    segments = [unquote(segment) for segment in path.strip("/").split("/")]
    return replace(
        handshake, method=command.method, path=segments, query=dict(parse_qsl(query)), headers=headers, body=body()
    )
