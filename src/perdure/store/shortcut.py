"""While a process has little to store, its event loop sends each plain append to PostgreSQL itself.

It is the same fenced statement that the writing thread would send. Whatever does not plainly succeed here is left to
that thread, which can tell whether it was committed.
"""

import asyncio
import math
import time
from contextlib import suppress
from contextvars import Context

import psycopg

from perdure.store import leases
from perdure.store.line import Line
from perdure.store.postgres import READ_COMMITTED, in_one, numbered, session_settings

_RECONNECT_SECONDS, _PLAN_SECONDS = 10, 2
_APPEND, _ = in_one(leases.fence([]))


class Shortcut:
    def __init__(self, url: str, lease_seconds: float) -> None:
        self._url = url
        self._settings = (*session_settings(lease_seconds), READ_COMMITTED, "enable_seqscan = off")  # it is one row
        self._line: Line | None = None
        self._connecting: asyncio.Task[None] | None = None
        self._connect_at = self._plan_at = 0.0

    async def append(self, write: leases.Write) -> leases.Receipt | None:
        sql, values = in_one(leases.fence([write]))
        if sql != _APPEND:  # a very large one takes another statement
            return None
        if not (line := self._line) or line.closed.is_set():
            if time.monotonic() > self._connect_at and (not self._connecting or self._connecting.done()):
                # No write waits for this: a full pool or proxy keeps a new connection waiting for minutes.
                self._connect_at = time.monotonic() + _RECONNECT_SECONDS
                self._connecting = asyncio.create_task(self._connect(), context=Context())
            return None
        if line.loop is not asyncio.get_running_loop():  # the worker has moved
            return None
        try:
            if time.monotonic() > self._plan_at:  # a plan that was made for a small table must not outlive it
                self._plan_at = time.monotonic() + _PLAN_SECONDS
                await line.ask(line.libpq.send_query, b"DISCARD PLANS")
            rows = await line.ask(line.libpq.send_query_prepared, b"append", [value.encode() for value in values])
        except psycopg.Error:
            return None
        return leases.Receipt(*rows[0][1:]) if rows else None

    async def _connect(self) -> None:
        with suppress(psycopg.Error, OSError):
            line = await Line.open(self._url)
            if line.direct and self._connect_at < math.inf:
                await line.ask(line.libpq.send_query, ";".join(f"SET {each}" for each in self._settings).encode())
                await line.ask(line.libpq.send_prepare, b"append", numbered(_APPEND))
                self._line = line
            else:  # a pooler keeps nothing prepared, or the database has closed meanwhile
                self._connect_at = math.inf
                line.close()

    def close(self) -> None:
        self._connect_at = math.inf
        if self._connecting:
            self._connecting.cancel()
        if self._line:
            self._line.close()
