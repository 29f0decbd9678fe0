"""The cursor that every operation receives, with the few things that differ between databases."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from perdure.core import clock

T = TypeVar("T")


class Contended(Exception):
    """Another transaction holds a lock that this one needs. Nothing was committed, so it can be tried again."""


class Routine(str):
    """SQL that runs often, and whose best plan does not depend on its values. A connection may prepare it."""


class Bulky(str):
    """A query for large binary values, which PostgreSQL would otherwise spell out in hexadecimal."""


class Rows(NamedTuple):
    types: tuple[str, ...]
    values: Sequence[Sequence[Any]]


class Fence(NamedTuple):
    """An UPDATE that reads `given` at its `{}`, and `new` rows to insert if it returns their first value as an `id`."""

    update: str
    given: Rows
    into: str
    new: Rows


@dataclass(slots=True)
class Notice:
    """What a commit did, for those who wait on the store."""

    changed: set[str] = field(default_factory=set)
    """Runs whose readers or holder should look again."""
    grew: set[str] = field(default_factory=set)
    """Runs that their holder added to, which is news only to other processes."""
    ended: set[str] = field(default_factory=set)
    """Runs that ended with no worker holding them."""
    woke: bool = False
    """Whether a run became claimable or a timer was set."""
    anything: bool = False


class Transaction:
    """SQL is written with `?` placeholders, in what SQLite and PostgreSQL have in common."""

    postgres = False
    for_update = ""
    keep_row = ""
    skip_locked = ""
    disposable = ""

    def __init__(self, cursor: Any, now: float) -> None:
        self.cursor = cursor
        self.now = now
        """The database's own clock, which leases go by."""
        self.notice = Notice()
        self.erased = False

    @property
    def time(self) -> float:
        """What timers and events go by: the database's clock, unless a test has set one."""
        return clock.fixed or self.now

    def run(self, sql: str, parameters: Sequence[Any] = ()) -> None:
        self.cursor.execute(sql, parameters)

    def serialize(self, purpose: str) -> None:
        """Wait for other transactions with this purpose. SQLite has only one writer anyway."""

    def has_table(self, name: str) -> bool:
        return bool(self.row("SELECT 1 FROM sqlite_master WHERE name = ?", (name,)))

    def columns(self, table: str) -> set[str]:
        return set(self.column("SELECT name FROM pragma_table_info(?)", (table,)))

    def rows(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        self.run(sql, parameters)
        rows: list[Any] = self.cursor.fetchall()
        return rows

    def row(self, sql: str, parameters: Sequence[Any] = ()) -> Any:
        rows = self.rows(sql, parameters)
        return rows[0] if rows else None

    def column(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        return [value for (value,) in self.rows(sql, parameters)]

    def rare_row(self, sql: str, parameters: Sequence[Any] = ()) -> Any:
        """Like `row`, for a query that nearly always finds nothing. If it does, the transaction may be run again."""
        return self.row(sql, parameters)

    def insert(self, into: str, rows: Sequence[Sequence[Any]]) -> None:
        """One statement for many rows: `executemany` would wait for the GIL once a row."""
        for batch in batches(rows):
            sql = type(into)(f"INSERT INTO {into} VALUES {row_marks(batch)}")  # a `Routine` stays one
            self.run(sql, [value for row in batch for value in row])

    def fence(self, fence: Fence, *, whole: bool) -> list[Any]:
        """Return what its UPDATE did. With `whole`, nothing else has to commit together with this."""
        given = fence.given.values
        passed = self.rows(fence.update.format(f"VALUES {row_marks(given)}"), [value for row in given for value in row])
        ids = {row[0] for row in passed}
        self.insert(fence.into, [row for row in fence.new.values if row[0] in ids])
        return passed


class PostgresTransaction(Transaction):
    postgres = True
    for_update = " FOR UPDATE"
    keep_row = " FOR KEY SHARE"
    skip_locked = " FOR UPDATE SKIP LOCKED"
    disposable = "UNLOGGED"

    def serialize(self, purpose: str) -> None:
        self.run("SELECT pg_advisory_xact_lock(hashtext(?))", (f"perdure {purpose}",))

    def has_table(self, name: str) -> bool:
        return bool(self.row("SELECT 1 FROM pg_class WHERE relname = ? AND pg_table_is_visible(oid)", (name,)))

    def columns(self, table: str) -> set[str]:
        return set(self.column("SELECT attname FROM pg_attribute WHERE attrelid = to_regclass(?)", (table,)))


BATCH_ROWS = 500
"""Keeps a statement under every database's limit on parameters."""


def batches(items: Sequence[T]) -> Iterator[Sequence[T]]:
    for start in range(0, len(items), BATCH_ROWS):
        yield items[start : start + BATCH_ROWS]


def marks(values: Collection[Any]) -> str:
    """Placeholders for `IN`. With no values it matches nothing."""
    return f"({','.join('?' * len(values)) or 'NULL'})"


def row_marks(rows: Sequence[Sequence[Any]]) -> str:
    return ",".join([marks(rows[0])] * len(rows))
