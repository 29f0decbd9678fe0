"""Connections to PostgreSQL. Through a pooler they keep no session state, so transaction pooling works.

Values are quoted by libpq and sent inside the SQL. Statements that return nothing then travel with the next
one that does, or with the COMMIT, so most transactions take one round trip. On a direct connection each
`Routine` is prepared, since planning it costs more than running it.
"""

import math
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from itertools import count
from typing import Any, TypeVar

from pydantic_core import to_json

from perdure.core.errors import StoreError, UsageError, missing_extra
from perdure.core.failures import mask_secrets
from perdure.store.transaction import (
    Bulky,
    Contended,
    Fence,
    PostgresTransaction,
    Routine,
    Transaction,
    marks,
)

try:
    import psycopg
    from psycopg import errors, pq
    from psycopg.adapt import Transformer
    from psycopg.conninfo import conninfo_to_dict
except ImportError:
    raise missing_extra("PostgreSQL", "postgres") from None

T = TypeVar("T")
BACKEND_PID = "SELECT pg_backend_pid()"
"""A pooler makes up the process id that it tells its client, so this gives another."""
READ_COMMITTED = "default_transaction_isolation = 'read committed'"
_RECONNECT_SECONDS = 10
_WARY_SECONDS = 600
"""How long `rare_row` waits for its answer once it has found a row, since each surprise is in the server's log."""
_CLOCK_SECONDS = 2
_LOCK_MILLISECONDS = 200
_PREPARED_VALUES, _PREPARED_STATEMENTS = 50, 200
"""Enough for one run's row. A large batch spreads its planning over many runs anyway."""
_JSONB_CHARS = 2**25
"""jsonb holds at most 256 MB. json has no such limit, but is parsed again for each column."""
_TYPES = {int: 20, float: 701}
"""The server's numbers for bigint and double precision. It infers the others."""
_DEFAULTS = {
    "application_name": "perdure",
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "tcp_user_timeout": 15_000,
}


def connection_options(url: str) -> dict[str, Any]:
    # After a bare @ or / in a password, libpq takes part of it for the host: it would look that up, and quote it.
    if not re.match(r"\w+://[^/@]*[/@][^?]*@", url):
        with suppress(psycopg.Error):  # its text quotes the URL, password and all
            return (
                _DEFAULTS
                | conninfo_to_dict(url)
                | {"client_encoding": "UTF8", "autocommit": True, "prepare_threshold": None}
            )
    raise UsageError("The PostgreSQL URL is not valid. Percent-encode any special characters in it.")


def session_settings(lease_seconds: float) -> tuple[str, ...]:
    # A worker that freezes inside a transaction must let go of its locks before its leases run out.
    # The server is not idle while it sends a large result that nobody reads, so that takes a second limit.
    limit = max(int(lease_seconds * 1000), 1000)
    return (
        f"idle_in_transaction_session_timeout = {limit}",
        f"tcp_user_timeout = {limit}",
        f"lock_timeout = {_LOCK_MILLISECONDS}",
        "jit = off",  # compiling takes longer than any of these queries
    )


def in_one(fence: Fence) -> tuple[Routine, list[str]]:
    """As one statement, so that a worker which freezes in the middle of it holds no lock.

    Its rows go as JSON, so it is the same for any number of them. Spelt out, they cost more to plan than to store.
    """
    update, given, into, new = fence
    texts = [to_json(rows.values, inf_nan_mode="strings").decode() for rows in (given, new)]
    json = "jsonb" if len(texts[1]) < _JSONB_CHARS else "json"
    sql = f"""WITH passed AS ({update.format(_from_json(given.types, json))}), added AS (
                  INSERT INTO {into} SELECT * FROM ({_from_json(new.types, json)}) new (id)
                  WHERE id IN (SELECT id FROM passed))
              SELECT * FROM passed"""
    return Routine(sql), texts


@cache
def _from_json(types: tuple[str, ...], json: str) -> str:
    columns = ", ".join(f"CAST(item ->> {index} AS {type})" for index, type in enumerate(types))
    # The planner takes an array for ten rows, and so uses an index. The bare function it would take for a hundred.
    return f"SELECT {columns} FROM unnest(ARRAY(SELECT {json}_array_elements(?))) item"


def numbered(sql: str) -> bytes:
    numbers = count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", sql).encode()


def rows_of(result: Any, transformer: Any) -> list[Any]:
    if result.status == pq.ExecStatus.FATAL_ERROR:
        raise errors.error_from_result(result)
    if not result.ntuples:
        return []
    transformer.set_pgresult(result)
    rows: list[Any] = transformer.load_rows(0, result.ntuples, tuple)
    return rows


@lru_cache(maxsize=512)
def _around_marks(sql: str) -> list[bytes]:
    return sql.encode().split(b"?")


class _Transaction(PostgresTransaction):
    def __init__(self, server: "Postgres", write: bool) -> None:
        super().__init__(server.connection.pgconn, server.now())
        self._server, self._prelude, self._unsent = server, server.preludes[write], list[bytes]()
        self._begun, self.hopeful = False, time.monotonic() - server.surprised_at > _WARY_SECONDS

    def run(self, sql: str, parameters: Sequence[Any] = ()) -> None:
        if type(sql) is Routine and (name := self._prepare(sql, parameters)):
            sql = f"EXECUTE {name}{marks(parameters) if parameters else ''}"
        pieces, quote = _around_marks(sql), self._server.transformer.as_literal
        joined = [b""] * (2 * len(pieces) - 1)
        joined[::2] = pieces
        joined[1::2] = [b" %d" % v if type(v) is int else b"NULL" if v is None else quote(v) for v in parameters]
        self._unsent.append(b"".join(joined))

    def _prepare(self, sql: str, parameters: Sequence[Any]) -> str | None:
        if not self._server.direct or len(parameters) > _PREPARED_VALUES:
            return None
        prepared, types = self._server.prepared, tuple([_TYPES.get(type(value), 0) for value in parameters])
        if (sql, types) not in prepared and len(prepared) < _PREPARED_STATEMENTS:
            name = f"perdure_{len(prepared)}"
            self._read(self.cursor.prepare(name.encode(), numbered(sql), types))
            prepared[sql, types] = name
        return prepared.get((sql, types))

    def _send(self, *, last: bool) -> list[Any]:
        """Statements that are sent together with no BEGIN are a transaction of their own."""
        statements, self._unsent = self._unsent, []
        if not self._begun:
            statements[:0] = [self._prelude] if last else [b"BEGIN", self._prelude]
            self._begun = not last
        # libpq's blocking call gives up the GIL once. A cursor does so several times, and waits for it each time.
        return self._read(self.cursor.exec_(b";".join(statements)))

    def _read(self, result: Any) -> list[Any]:
        return rows_of(result, self._server.transformer)

    def commit(self) -> None:
        if self._begun:
            self.run("COMMIT")
        if self._unsent:
            self._send(last=True)

    def rows(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        self.run(sql, parameters)
        if type(sql) is not Bulky:
            return self._send(last=False)
        query = self._unsent.pop()  # only a statement that is sent alone can be answered in binary
        if self._unsent or not self._begun:
            self._send(last=False)
        return self._read(self.cursor.exec_params(query, None, result_format=pq.Format.BINARY))

    def rare_row(self, sql: str, parameters: Sequence[Any] = ()) -> Any:
        if not self.hopeful:
            return self.row(sql, parameters)
        # This needs no answer, so it costs no round trip. A row makes it fail, and `transact` then starts over.
        self.run(Routine(f"SELECT 1 / (1 - count(*)) FROM ({sql} LIMIT 1) rare"), parameters)
        return None

    def fence(self, fence: Fence, *, whole: bool) -> list[Any]:
        self.run(*in_one(fence))
        return self._send(last=whole)


class Postgres:
    """One connection, used by one thread at a time. It reconnects when the server has gone and come back."""

    def __init__(self, url: str, lease_seconds: float) -> None:
        self._options, self._settings = connection_options(url), session_settings(lease_seconds)
        self._clock_offset = self.surprised_at = -math.inf
        self._connect(0)
        if (encoding := self.connection.info.parameter_status("server_encoding")) not in ("UTF8", "SQL_ASCII"):
            self.close()
            raise UsageError(f"The database's encoding is {encoding}, which cannot hold all text. Create it as UTF8.")

    def _connect(self, patience_seconds: float) -> None:
        give_up = time.monotonic() + patience_seconds
        while True:
            try:
                self.connection = psycopg.connect(**self._options)
                self._configure()
                break
            except psycopg.OperationalError as error:
                if time.monotonic() >= give_up:
                    raise _unavailable(error) from None
                time.sleep(0.1)

    def _configure(self) -> None:
        connection = self.connection
        self.transformer, self.prepared, self._clock_read_at = Transformer(connection), dict[Any, str](), -math.inf
        self.direct = direct = connection.execute(BACKEND_PID).fetchone() == (connection.info.backend_pid,)
        settings = ";".join(f"SET {'' if direct else 'LOCAL '}{setting}" for setting in self._settings)
        if direct:
            connection.execute(f"{settings};SET {READ_COMMITTED}".encode())
        self.preludes = {
            True: b"" if direct else f"SET TRANSACTION ISOLATION LEVEL READ COMMITTED;{settings}".encode(),
            False: f"SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY;{'' if direct else settings}".encode(),
        }

    def now(self) -> float:
        """The server's clock, read now and then and carried forward, which saves a round trip."""
        if (asked_at := time.monotonic()) - self._clock_read_at > _CLOCK_SECONDS:
            sql = "SELECT CAST(extract(epoch FROM clock_timestamp()) AS DOUBLE PRECISION)"
            ((reading,),) = self.connection.execute(sql).fetchall()
            # It was read somewhere in the round trip. Correcting only by what that proves keeps a slow answer
            # from setting the time back, which would reorder the queue and shorten leases.
            self._clock_offset = min(max(self._clock_offset, reading - time.monotonic()), reading - asked_at)
            self._clock_read_at = asked_at
            if self.prepared:  # a plan that was made for a small table must not outlive it
                self.connection.execute("DISCARD PLANS")
        return time.monotonic() + self._clock_offset

    def transact(self, body: Callable[[Transaction], T], *, write: bool) -> tuple[T, Transaction]:
        try:
            for _ in "goodbye", "end of the stream":  # an idle connection has nothing else to read
                self.connection.pgconn.consume_input()
        except psycopg.OperationalError:
            self.close()
            self._connect(_RECONNECT_SECONDS)
        tx = None
        try:
            try:
                result = body(tx := _Transaction(self, write))
                tx.commit()
            except BaseException:
                if not self.connection.closed:
                    self.connection.rollback()
                raise
        except (errors.LockNotAvailable, errors.DeadlockDetected, errors.SerializationFailure):
            raise Contended from None
        except errors.InsufficientPrivilege as error:
            raise UsageError(
                f"{error.diag.message_primary}. Grant it, or run `perdure migrate` as the owner."
            ) from None
        except psycopg.Error as error:
            if tx and tx.hopeful and isinstance(error, errors.DivisionByZero):
                self.surprised_at = time.monotonic()
                return self.transact(body, write=write)
            if (error.sqlstate or "").startswith("54"):  # a value or statement is too large, which no wait mends
                raise
            # After a failover this connection may lead to a standby, so it is not used again either.
            if self.connection.closed or isinstance(error, psycopg.OperationalError | errors.ReadOnlySqlTransaction):
                self.close()
                raise _unavailable(error) from None
            raise
        return result, tx

    def close(self) -> None:
        self.connection.close()


def _unavailable(error: Exception) -> StoreError:
    return StoreError(f"PostgreSQL is not available: {mask_secrets(str(error)).strip().splitlines()[0].rstrip('.')}.")
