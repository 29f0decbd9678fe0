"""Questions for a SQL database. The database itself refuses every write: no statement is judged by its text."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

from pydantic import Field

from perdure import Context, Tool, ToolError, UsageError
from perdure.core.errors import missing_extra
from perdure.core.jsontext import dumps
from perdure.store.database import is_postgres
from perdure.toolsets.sql import sqlite
from perdure.toolsets.sql.bounds import SECRET_TABLES, Bounds

if TYPE_CHECKING:
    from perdure.toolsets.sql.postgres import Postgres

Session: TypeAlias = "sqlite.SQLite | Postgres"
_SQL_CHARS = 100_000


class SQL:
    """Reads SQLite or PostgreSQL. Each tool is also a method, for use outside a run.

    Args:
        database: A URL or a SQLite file, or a function of the context that gives one.
        deny: Globs such as `staff` and `orders.card_*` for what is off limits, beside the usual homes of secrets.
        allow: Globs for exceptions to both.
        max_rows, max_chars: What one result may hold.
        max_value_chars: A longer value is cut.
        timeout: Seconds for one query.
    """

    def __init__(
        self,
        database: str | os.PathLike[str] | Callable[[Context], str | os.PathLike[str]],
        *,
        deny: Iterable[str] = (),
        allow: Iterable[str] = (),
        max_rows: int = 200,
        max_chars: int = 50_000,
        max_value_chars: int = 2_000,
        timeout: float = 10,
    ) -> None:
        if str in (type(deny), type(allow)) or min(max_rows, max_chars, max_value_chars, timeout) <= 0:
            raise UsageError("SQL needs limits above 0, and lists of globs for `deny` and `allow`.")
        deny = tuple(deny)
        self._named = [name for name in deny if not set(name) & set("*?[")]
        self._bounds = Bounds(max_rows, max_chars, max_value_chars, timeout, (*SECRET_TABLES, *deny), tuple(allow))
        self._database = database
        self._connect = None if callable(database) else _connector(database)
        methods = self.list_tables, self.describe_table, self.sample_rows, self.query
        self.tools = [Tool(method, idempotent=True, timeout=2 * timeout + 30) for method in methods]

    def list_tables(self, *, ctx: Context | None = None) -> dict[str, Any]:
        """Get the database's SQL dialect, and the names of its tables and views."""
        with self._session(ctx) as session:
            return {"dialect": session.dialect, "tables": list(session.tables())}

    def describe_table(self, table: str, *, ctx: Context | None = None) -> str:
        """Get a table's columns, types and keys."""
        with self._session(ctx) as session:
            return session.describe(_known(session, table))

    def sample_rows(
        self, table: str, limit: Annotated[int, Field(ge=1, le=100)] = 5, *, ctx: Context | None = None
    ) -> dict[str, Any]:
        """Get a few rows of a table."""
        with self._session(ctx) as session:
            return self._result(session, f"SELECT * FROM {_known(session, table)} LIMIT {limit:d}")

    def query(self, sql: str, *, ctx: Context | None = None) -> dict[str, Any]:
        """Run one SELECT statement. Few rows are returned, so count and add up in SQL."""
        if "\0" in sql or len(sql) > _SQL_CHARS:
            raise ToolError(f"A statement has no NUL, and at most {_SQL_CHARS:,} characters.")
        with self._session(ctx) as session:
            return self._result(session, sql)

    def _result(self, session: Session, sql: str) -> dict[str, Any]:
        bounds, (columns, found) = self._bounds, session.query(sql)
        rows: list[list[Any]] = []
        chars = 0
        for row in found:
            chars += len(dumps(row))
            if row is None or len(rows) == bounds.rows or chars > bounds.chars:
                note = f"There is more than these {len(rows)} rows. Select fewer rows or columns, or aggregate."
                return {"columns": columns, "rows": rows, "truncated": note}
            rows.append(row)
        return {"columns": columns, "rows": rows}

    @contextmanager
    def _session(self, ctx: Context | None) -> Iterator[Session]:
        with self._connection(ctx) as session:
            for name in self._named:  # one that is misspelt, or was renamed, would leave open what it meant to close
                if not session.has(name):
                    raise UsageError(
                        f"`deny` names {name!r}, which this database does not have. Write 'table', 'table.column' or "
                        "'*.column'. For one that may be absent, use a glob."
                    )
            yield session

    def _connection(self, ctx: Context | None) -> AbstractContextManager[Session]:
        """A new one for each call, so that nothing a statement sets or locks outlives it."""
        if self._connect:
            return self._connect(self._bounds)
        if ctx is None or not callable(self._database):
            raise UsageError("This database depends on the run. Pass ctx=.")
        return _connector(self._database(ctx))(self._bounds)


def _connector(database: str | os.PathLike[str]) -> Callable[[Bounds], AbstractContextManager[Session]]:
    if is_postgres(url := os.fspath(database)):
        try:
            from perdure.toolsets.sql import postgres
        except ModuleNotFoundError as error:
            raise missing_extra("SQL on PostgreSQL", "postgres") from error
        return partial(postgres.connect, url)
    path = Path(url.removeprefix("sqlite:///")).expanduser().absolute()
    if not os.path.isfile(path):  # the text is not repeated, as it may be a URL with a password
        raise UsageError("The database must be 'postgresql://...', or a SQLite file that exists.")
    return partial(sqlite.connect, path)


def _known(session: Session, table: str) -> str:
    """The table's name as SQL."""
    tables = session.tables()
    alike = (sql for name, sql in tables.items() if name.replace('"', "").lower() == table.replace('"', "").lower())
    if not (found := tables.get(table) or next(alike, None)):
        raise ToolError(f"There is no table {table!r}. Use list_tables.")
    return found
