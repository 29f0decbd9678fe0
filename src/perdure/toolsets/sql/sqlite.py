"""SQLite, opened read-only. That still allows ATTACH and VACUUM INTO, so its authorizer allows nothing but reads."""

import math
import re
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from perdure import Denied, ToolError
from perdure.toolsets.sql.bounds import CUT, READ_ONLY, Bounds

_READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE)
_PRAGMAS = ("table_info", "table_xinfo", "foreign_key_list", "index_list", "index_info", "data_version")
_QUOTES = re.compile(r"""["'`]""")
_TOKENS = re.compile(r"""(?s)"((?:[^"]|"")*+)"|'[^']*'?|`[^`]*`?|\[[^\]]*\]?|--[^\n]*|/\*.*?(?:\*/|\Z)""")
_NAMES = """
SELECT name FROM sqlite_master UNION SELECT t.name || '.' || c.name
FROM sqlite_master t, pragma_table_xinfo(t.name) c WHERE t.name = ? COLLATE NOCASE
"""
_NUMERIC = """
SELECT t.name, c.name FROM sqlite_master t, pragma_table_xinfo(t.name) c WHERE t.type = 'table' AND rootpage > 0
AND (c.type LIKE '%int%' OR lower(substr(c.type, 1, 4)) IN ('bool', 'real', 'floa', 'doub', 'nume', 'deci'))
"""
_VALUE_BYTES = 16 * 2**20


@contextmanager
def connect(path: Path, bounds: Bounds) -> Iterator["SQLite"]:
    deadline = time.monotonic() + bounds.seconds
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", bounds.seconds, uri=True)) as connection:
            connection.isolation_level = None
            connection.text_factory = lambda data: data.decode(errors="replace")
            connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, _VALUE_BYTES)
            connection.set_progress_handler(lambda: time.monotonic() > deadline, 1_000)
            yield SQLite(connection, bounds)
    except sqlite3.Error as error:
        code = getattr(error, "sqlite_errorname", "")
        hint = f" {READ_ONLY}" if "not authorized" in str(error) or "denied" in str(error) else ""
        said = f"SQLite says: {str(error).rstrip('.')}.{hint}"
        raise ToolError(bounds.too_slow if code == "SQLITE_INTERRUPT" else said) from None


class SQLite:
    dialect = "SQLite"

    def __init__(self, connection: sqlite3.Connection, bounds: Bounds) -> None:
        self._connection, self._bounds = connection, bounds

    def tables(self) -> dict[str, str]:
        """Each one's name as it is shown, and as it is written in SQL."""
        names = self._connection.execute(
            "SELECT name, printf('\"%w\"', name) FROM sqlite_master "
            "WHERE type IN ('table', 'view') AND name NOT GLOB 'sqlite_*' ORDER BY name"
        )
        return {name: quoted for name, quoted in names if not self._bounds.denies(name)}

    def has(self, name: str) -> bool:
        """Whether it is a table, or a column of one."""
        names = self._connection.execute(_NAMES, (name.rpartition(".")[0],))
        return any(each.lower() == name.lower() for (each,) in names)

    def describe(self, table: str) -> str:
        statements = self._connection.execute(
            "SELECT sql FROM sqlite_master WHERE printf('\"%w\"', tbl_name) = ? AND type != 'trigger' AND sql > ''",
            (table,),
        )
        return ";\n".join(sql for (sql,) in statements)

    def query(self, sql: str) -> tuple[list[str], Iterable[list[Any]]]:
        self._numeric = set(self._connection.execute(_NUMERIC))
        if re.search(r"(?i)(using|natural)\b", sql):
            self._check_joins(_QUOTES.sub("", sql).lower())
        self._connection.set_authorizer(self._authorize)
        if '"' in sql:
            self._check_quoted(sql)
        cursor = self._connection.execute(sql)
        if not cursor.description:
            raise ToolError(READ_ONLY)
        return [column[0] for column in cursor.description], (list(map(self._shown, row)) for row in cursor)

    def _check_quoted(self, sql: str) -> None:
        """SQLite takes a misspelt "name" for a text, and so sums it as 0. In backticks it is always a name."""

        def in_backticks(token: re.Match[str]) -> str:
            return token[0] if token[1] is None else " `{}` ".format(token[1].replace("`", "``").replace('""', '"'))

        try:
            self._connection.execute(f"EXPLAIN {_TOKENS.sub(in_backticks, sql)}")
        except sqlite3.Error as error:  # the statement itself reports any other
            if "no such column" in str(error):
                raise ToolError(
                    f"SQLite says: {error}. Double quotes are for names, and single ones for text."
                ) from None

    def _check_joins(self, sql: str) -> None:
        """SQLite does not ask the authorizer about the columns that USING or NATURAL joins on."""
        run = self._connection.execute
        for (table,) in [*run("SELECT name FROM sqlite_master WHERE type = 'table'"), ("sqlite_dbpage",)]:
            if _QUOTES.sub("", table).lower() in sql:
                columns = run("SELECT name FROM pragma_table_xinfo(?) UNION SELECT ''", (table,))
                if any(self._hides(table, column) for (column,) in columns):
                    raise Denied(f"Some or all of {table} is off limits, so it can be joined only with ON.")

    def _hides(self, table: str, column: str) -> bool:
        return self._bounds.denies(table) or self._bounds.hides(table, column, (table, column) in self._numeric)

    def _authorize(self, action: int, first: str | None, column: str | None, *_: str | None) -> int:
        name = (first or "").lower()
        allowed = (
            action in _READING
            or (action == sqlite3.SQLITE_READ and not self._hides(first or "", column or ""))
            or (action == sqlite3.SQLITE_PRAGMA and name in _PRAGMAS)
            # SQLite asks this when it sets up json_each or a full-text table, and refuses a real one itself.
            or (action == sqlite3.SQLITE_UPDATE and name == "sqlite_master")
        )
        return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY

    def _shown(self, value: Any) -> Any:
        if isinstance(value, bytes):
            value = f"\\x{value[: self._bounds.value_chars].hex()}"
        if isinstance(value, str) and len(value) > self._bounds.value_chars:
            return value[: self._bounds.value_chars] + CUT
        return str(value) if isinstance(value, float) and math.isinf(value) else value
