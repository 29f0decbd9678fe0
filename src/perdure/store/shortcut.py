"""While a process has little to store, its event loop sends each plain append to PostgreSQL itself.

It is the same fenced statement that the writing thread would send. Whatever does not plainly succeed here is left to
that thread, which can tell whether it was committed.
"""

import math
import time

import psycopg

from perdure.store import leases
from perdure.store.line import Line
from perdure.store.postgres import (
    PREPARED_VALUES,
    READ_COMMITTED,
    in_one,
    numbered,
    session_settings,
    types_of,
)

_RECONNECT_SECONDS = 10


class Shortcut:
    def __init__(self, url: str, lease_seconds: float) -> None:
        self._url = url
        # A prepared plan is kept for good here, so it must not be one for a small table.
        self._settings = (*session_settings(lease_seconds), READ_COMMITTED, "enable_seqscan = off")
        self._line: Line | None = None
        self._prepared: dict[tuple[str, tuple[int, ...]], bytes] = {}
        self._connect_at = 0.0

    async def append(self, write: leases.Write) -> leases.Receipt | None:
        sql, values = in_one(leases.fence([write]))
        try:
            if len(values) > PREPARED_VALUES or not (line := await self._connected()):
                return None
            if not (name := self._prepared.get(key := (sql, types := types_of(values)))):
                name = self._prepared[key] = b"perdure_%d" % len(self._prepared)
                await line.ask(line.libpq.send_prepare, name, numbered(sql), types)
            texts = [None if value is None else str(value).encode() for value in values]
            rows = await line.ask(line.libpq.send_query_prepared, name, texts)
        except psycopg.Error:
            return None
        return leases.Receipt(*rows[0][1:]) if rows else None

    async def _connected(self) -> Line | None:
        if (not self._line or self._line.closed.is_set()) and time.monotonic() > self._connect_at:
            self._connect_at, self._prepared = time.monotonic() + _RECONNECT_SECONDS, {}
            line = self._line = await Line.open(self._url)
            if line.direct and self._connect_at < math.inf:
                await line.ask(line.libpq.send_query, ";".join(f"SET {each}" for each in self._settings).encode())
            else:  # a pooler keeps nothing prepared, or the database has closed meanwhile
                self.close()
        return self._line if self._line and not self._line.closed.is_set() else None

    def close(self) -> None:
        self._connect_at = math.inf
        if self._line:
            self._line.close()
