"""PostgreSQL, in a read-only transaction that is never committed. A statement runs as a subquery, which bounds it.

That does not stop a superuser from reading and writing the server's files. So a powerful role's statement runs as
pg_read_all_data, inside a SECURITY DEFINER function: the one place where it cannot set its role back.
"""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from decimal import Decimal
from typing import Any

import psycopg
from psycopg import errors

from perdure import Denied, ToolError
from perdure.toolsets.sql.bounds import CUT, READ_ONLY, Bounds

_POWERFUL = """
SELECT bool_or(pg_has_role(session_user, oid, 'MEMBER')) FROM pg_roles
WHERE rolsuper OR rolreplication
OR rolname IN ('pg_read_server_files', 'pg_write_server_files', 'pg_execute_server_program')
"""
_CONFINE = """
SET LOCAL ROLE pg_read_all_data;
CREATE FUNCTION pg_temp.confined(statement text) RETURNS SETOF text LANGUAGE plpgsql SECURITY DEFINER
AS 'DECLARE line text; BEGIN FOR line IN EXECUTE statement LOOP RETURN NEXT line; END LOOP; END'
"""
_TABLES = """
SELECT nspname, relname, c.oid::regclass::text FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
WHERE relkind IN ('r', 'p', 'v', 'm', 'f') AND NOT relispartition AND nspname !~ '^(pg_|information_schema$)'
AND has_schema_privilege(n.oid, 'USAGE') AND has_any_column_privilege(c.oid, 'SELECT') ORDER BY 3
"""
_HAS = """
SELECT FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
WHERE lower(%(name)s) IN (lower(relname), lower(nspname || '.' || relname))
OR (starts_with(lower(%(name)s), lower(relname) || '.') AND EXISTS (
    SELECT FROM pg_attribute WHERE attrelid = c.oid AND lower(relname || '.' || attname) = lower(%(name)s)))
"""
_DEFINITION = """
SELECT line FROM (
    SELECT attnum, concat_ws(' ', quote_ident(attname), format_type(atttypid, atttypmod),
        CASE WHEN attnotnull THEN 'NOT NULL' END, '/* ' || col_description(attrelid, attnum) || ' */')
    FROM pg_attribute WHERE attrelid = %(table)s::regclass AND attnum > 0 AND NOT attisdropped
    UNION ALL
    SELECT 9999, pg_get_constraintdef(oid) FROM pg_constraint WHERE conrelid = %(table)s::regclass AND contype != 'n'
) AS lines (place, line) ORDER BY place, line
"""
_TOUCHED = """
SELECT nspname, relname, ARRAY(
    SELECT json_build_array(attname, typcategory IN ('N', 'B')) FROM pg_attribute JOIN pg_type t ON t.oid = atttypid
    WHERE attrelid = c.oid AND has_column_privilege(c.oid, attnum, 'SELECT')
) FROM pg_locks JOIN pg_class c ON c.oid = relation JOIN pg_namespace n ON n.oid = relnamespace
WHERE pid = pg_backend_pid() AND relkind != 'i'
AND c.oid != ALL ('{pg_locks,pg_class,pg_namespace,pg_attribute,pg_type}'::regclass[])
"""
"""But for those that this itself reads."""
_LAST_SEMICOLON = re.compile(r";[\s;]*(--[^\n']*\s*)?\Z")


@contextmanager
def connect(url: str, bounds: Bounds) -> Iterator["Postgres"]:
    try:
        connection = psycopg.connect(url, connect_timeout=10, client_encoding="utf8", prepare_threshold=None)
    except psycopg.Error as error:  # its text names the server, and may quote the URL
        raise ToolError("The database cannot be reached, or did not accept the login.") from error
    with closing(connection):
        try:
            yield Postgres(connection, bounds)
        except errors.QueryCanceled:
            raise ToolError(bounds.too_slow) from None
        except psycopg.Error as error:
            said = [error.diag.message_primary or type(error).__name__, error.diag.message_hint]
            may_write = isinstance(error, errors.SyntaxError | errors.FeatureNotSupported)
            raise ToolError(f"PostgreSQL says: {'. '.join(filter(None, [*said, READ_ONLY * may_write]))}") from None


class Postgres:
    dialect = "PostgreSQL"

    def __init__(self, connection: psycopg.Connection[Any], bounds: Bounds) -> None:
        self._connection, self._bounds = connection, bounds
        ((self._powerful,),) = connection.execute(_POWERFUL)
        connection.rollback()  # or this would count as a use of pg_authid
        connection.execute(f"SET LOCAL statement_timeout = {max(round(bounds.seconds * 1000), 1)}")

    def tables(self) -> dict[str, str]:
        return {sql: sql for *name, sql in self._connection.execute(_TABLES) if not self._denies(*name)}

    def has(self, name: str) -> bool:
        """Whether it is a table, with its schema or not, or a column of one."""
        return self._connection.execute(_HAS, {"name": name}).rowcount > 0

    def describe(self, table: str) -> str:
        lines = ",\n".join(f"    {line}" for (line,) in self._connection.execute(_DEFINITION, {"table": table}))
        return f"CREATE TABLE {table} (\n{lines}\n)"

    def query(self, sql: str) -> tuple[list[str], Iterable[list[Any] | None]]:
        run, bounds = self._connection.execute, self._bounds
        if self._powerful:
            self._confine()
        run("SET TRANSACTION READ ONLY")
        inner = "(\n{}\n) AS q".format(sql[:-500] + _LAST_SEMICOLON.sub("", sql[-500:]))
        # Binary results need the extended protocol, in which the server takes no more than one statement.
        columns = [column.name for column in run(f"SELECT * FROM {inner} LIMIT 0", binary=True).description or ()]
        self._check_tables()
        bounded = self._bounded(inner, len(columns))
        try:
            rows = run("SELECT pg_temp.confined(%s)", (bounded,)) if self._powerful else run(bounded, binary=True)
        except errors.QueryCanceled:
            raise
        except psycopg.Error as error:  # its text may quote a row of a denied table
            raise ToolError(f"The query failed as it ran ({type(error).__name__}).") from None
        self._check_tables()
        return columns, (json.loads(row, parse_float=_number) if len(row) <= bounds.chars else None for (row,) in rows)

    def _confine(self) -> None:
        try:
            self._connection.execute(_CONFINE)
        except errors.QueryCanceled:
            raise
        except psycopg.Error:
            raise ToolError(
                "The database's role can reach the server's files, and cannot be confined here, so nothing was run. "
                "An operator must connect with a role that can only read."
            ) from None

    def _bounded(self, inner: str, count: int) -> str:
        """Each row as JSON, cut to size by the server."""
        names, most = [f"c{number}" for number in range(count)], self._bounds.value_chars
        values = ", ".join(
            f"CASE WHEN length({name}::text) > {most} THEN to_jsonb(left({name}::text, {most}) || '{CUT}') "
            f"ELSE to_jsonb({name}) END"
            for name in names
        )
        row = f"left(to_jsonb(ARRAY[{values}])::text, {self._bounds.chars + 1})"
        return f"SELECT {row} FROM {inner} ({', '.join(names)}) LIMIT {self._bounds.rows + 1}"

    def _check_tables(self) -> None:
        """The transaction holds a lock on each table that it has used, by way of a view or a function too."""
        for schema, name, columns in self._connection.execute(_TOUCHED):
            if self._denies(schema, name):
                raise Denied(f"{name} is off limits.")
            if hidden := [column for column, numeric in columns if self._bounds.hides(name, column, numeric)]:
                raise Denied(
                    f"{name} is off limits, because of its column {hidden[0]}. "
                    "An operator can `allow` that, or connect with a role that is granted only the others."
                )

    def _denies(self, schema: str, table: str) -> bool:
        return self._bounds.denies(table) or self._bounds.denies(schema, table)


def _number(text: str) -> float | str:
    """A decimal that a float would change stays text."""
    return float(text) if Decimal(repr(float(text))) == Decimal(text) else text
