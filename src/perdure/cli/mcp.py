"""`mcp`: an app's agents and workflows as MCP tools on stdio. Each line is a request to `/mcp`."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from typing import Any, BinaryIO

import click

from perdure import Runtime, UsageError
from perdure.api import Api, Identity, Request, Settings
from perdure.api.calls import Call
from perdure.api.protocols.mcp import SESSION, STDIO
from perdure.cli.apps import BUILT_IN, database_option, opened
from perdure.cli.terminal import note
from perdure.core.jsontext import dumps, loads


@click.command()
@click.argument("app", envvar="PERDURE_APP")
@click.option("--user", default="mcp", show_default=True, metavar="NAME", help="The end user that the client acts as.")
@click.option("--tenant", metavar="NAME", help="That user's tenant.")
@click.option("--operator", is_flag=True, help="Offer every program, and any run by its id. It still approves nothing.")
@database_option
def mcp(app: str, user: str, tenant: str | None, operator: bool, database: str | None) -> None:
    """Serve the agents and workflows of APP, a file or a module, to an MCP client on stdin and stdout."""
    identity = Identity(user, tenant, operator)
    # The protocol gets descriptors of its own, so that no tool, C library or subprocess can read or write it.
    with open(os.dup(0), "rb") as reader, open(os.dup(1), "wb", 0) as writer, open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)
        with opened(database, app) as door, ThreadPoolExecutor(1, "perdure-mcp") as writing:
            runtime = door.runtime
            del runtime.programs[BUILT_IN.name]
            client = _Client(runtime, identity, writer, writing)
            names = runtime.sync(client.open())
            if not names:
                raise UsageError(f'User {user!r} may run nothing in {app}. Set access="users", or pass --operator.')
            note(f"Serving {', '.join(names)} to {'operator' if operator else 'user'} {user!r}.")
            try:
                for line in _lines(reader, client.api.settings.body_bytes):
                    runtime.sync(client.receive(line))
            finally:
                runtime.sync(client.close())


def _lines(reader: BinaryIO, most_bytes: int) -> Iterator[bytes]:
    """Of a line that is too long, only enough is kept for it to be refused."""
    while line := reader.readline(most_bytes + 2):
        rest = line
        while rest and not rest.endswith(b"\n"):
            rest = reader.readline(2**16)
        if not line.isspace():
            yield line.removesuffix(b"\n")


class _Client:
    def __init__(self, runtime: Runtime, identity: Identity, writer: BinaryIO, writing: ThreadPoolExecutor) -> None:
        async def identify(_: Request) -> Identity:  # on the loop, so that a cancellation never overtakes its call
            return identity

        unused: dict[str, Any] = dict.fromkeys(("jwt_secret", "jwks_url", "session_secret"))
        self.api = Api(runtime, Settings(identify=identify, origins=(), **unused))
        self._identity, self._writer, self._writing = identity, writer, writing
        self._session, self._tasks = "stdio", set[asyncio.Task[None]]()

    async def open(self) -> list[str]:
        """Returns the programs on offer."""
        runtime, identity = (await self.api.__aenter__()).runtime, self._identity
        # What an earlier process left unfinished would hold up its conversation, and count against the user's limit.
        for status in () if identity.operator else ("queued", "running", "waiting"):
            for info in await runtime.runs(status=status, user=identity.user, tenant=identity.tenant, limit=1000):
                runtime.adopt(await runtime.get(info.id))
        return [program.name for program in await Call(self.api, self._request(b""), identity).programs()]

    async def close(self) -> None:
        """Each open call is answered with its run's id, and the run goes on in the next process."""
        await self.api.__aexit__()
        await asyncio.gather(*self._tasks)

    async def receive(self, line: bytes) -> None:
        self._tasks.add(task := asyncio.create_task(self._answer(line)))
        task.add_done_callback(self._tasks.discard)

    def _request(self, line: bytes) -> Request:
        async def body() -> AsyncIterator[bytes]:
            yield line

        headers = {"accept": "text/event-stream", SESSION: self._session}
        return Request("POST", ["mcp"], {}, headers, body(), native=STDIO)

    async def _answer(self, line: bytes) -> None:
        response = await self.api.handle(self._request(line))
        self._session = response.headers.get(SESSION, self._session)
        if response.frames:
            async with aclosing(response.frames) as batches:
                async for batch in batches:
                    for frame in batch:
                        await self._send(frame.data)
        elif response.body:
            if response.status >= 500:  # HTTP ties such a failure to its request, and here only the id can
                with suppress(ValueError, AttributeError):
                    response.body["id"] = loads(line).get("id")
            await self._send(response.body)

    async def _send(self, message: Any) -> None:
        """On a thread, so that a client that does not read holds up no run."""

        def write(rest: bytes) -> None:
            while rest:
                rest = rest[self._writer.write(rest) :]

        with suppress(OSError):  # the client has gone, which ends stdin too
            await asyncio.wrap_future(self._writing.submit(write, f"{dumps(message)}\n".encode()))
