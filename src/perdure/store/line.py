"""A PostgreSQL connection that the event loop drives itself, for single statements. It never holds a transaction open.

psycopg's cursors cost several times as much CPU for a statement, and a thread costs two more wake-ups.
"""

import asyncio
import socket
from collections.abc import Callable
from typing import Any

import psycopg

from perdure.store.postgres import BACKEND_PID, connection_options, rows_of


class Line:
    """One statement at a time. After any failure it is closed."""

    @classmethod
    async def open(cls, url: str) -> "Line":
        line = cls(await psycopg.AsyncConnection.connect(**connection_options(url)))
        line.direct = await line.ask(line.libpq.send_query, BACKEND_PID.encode()) == [(line.libpq.backend_pid,)]
        return line

    def __init__(self, connection: Any) -> None:
        self._connection, self.libpq = connection, connection.pgconn
        self._transformer = psycopg.adapt.Transformer(connection)
        self.direct = False
        """Whether it reaches the server with no pooler between, so that its session is its own."""
        self.on_notify: Callable[[bytes], None] | None = None
        # A copy: libpq closes its own when the connection breaks, and after a fork that would set the loop spinning.
        self.loop, self._socket = asyncio.get_running_loop(), socket.socket(fileno=socket.dup(self.libpq.socket))
        self._socket.setblocking(False)
        self.closed = asyncio.Event()
        self._answer: asyncio.Future[list[Any]] | None = None
        self._results: list[Any] = []
        self.loop.add_reader(self._socket, self._read)

    async def ask(self, send: Callable[..., None], *arguments: Any) -> list[Any]:
        """Call one of `libpq`'s `send_` methods, and return the rows of its last result."""
        try:
            self._answer, self._results = self.loop.create_future(), []
            send(*arguments)
            while not self._answer.done() and self.libpq.flush():  # noqa: ASYNC110 - only if the socket is full
                await asyncio.sleep(0.001)
            if not await self._answer:
                raise psycopg.OperationalError("The connection was lost.")
            return rows_of(self._results[-1], self._transformer)
        except BaseException:
            self.close()
            raise

    def _read(self) -> None:
        try:
            while True:  # to the end, since uvloop reports a connection that was reset only once
                self.libpq.consume_input()
                self._socket.recv(1, socket.MSG_PEEK)
        except BlockingIOError:
            pass
        except (psycopg.OperationalError, OSError):
            self.close()
            return
        while self._answer and not self._answer.done() and not self.libpq.is_busy():
            if result := self.libpq.get_result():
                self._results.append(result)
            else:
                self._answer.set_result(self._results)
        while self.on_notify and (notification := self.libpq.notifies()):
            self.on_notify(notification.extra)

    def close(self) -> None:
        if not self.closed.is_set():
            self.closed.set()
            self.loop.remove_reader(self._socket)
            self._socket.close()
            self.libpq.finish()
            if self._answer and not self._answer.done():
                self._answer.set_result([])
