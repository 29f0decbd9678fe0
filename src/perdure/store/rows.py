"""A run's row and its journal. Whoever changes either holds the row's lock."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, fields
from operator import attrgetter
from typing import Any, Literal

from pydantic_core import from_json

from perdure.core.errors import NotFound
from perdure.core.events import ENDED, Entry, Event, Status
from perdure.core.jsontext import dumps
from perdure.core.usage import Usage
from perdure.store.transaction import Routine, Transaction, batches, marks

Stop = Literal["cancel", "pause", "deadline"]
PRIORITIES = ("critical", "high", "normal", "low")


@dataclass(slots=True)
class RunRow:
    id: str
    program: str
    root: str
    created_at: float
    tenant: str = ""
    user_id: str = ""
    conversation: str | None = None
    turn: int | None = None
    """Its place in the conversation. A child shares the conversation but takes no turn."""
    parent: str | None = None
    parent_key: str | None = None
    depth: int = 0
    held: int = 0
    """1 if it runs inside its caller's tool. It never parks, and it cannot outlive that process."""
    retry_of: str | None = None
    queue: str = "default"
    priority: int = PRIORITIES.index("normal")
    start_at: float | None = None
    status: Status = "queued"
    stop: Stop | None = None
    """What somebody has asked of the lease holder."""
    ready_at: float | None = None
    """Since when a worker may claim it."""
    wake_at: float | None = None
    """When it becomes ready by itself. On a failed run, when its policy retries it."""
    deadline_at: float | None = None
    dispatches: int = 0
    """How often it was handed to an outside engine since it last ran."""
    ended_at: float | None = None
    error_code: str | None = None
    seq: int = 0
    signals: int = 0
    """How many signals wait to be moved into the journal."""
    dependants: int = 0
    """How many children, requests and watchers it has had. Most runs have none, and skip those queries."""
    epoch: int = 0
    worker: str | None = None
    lease_until: float | None = None
    crashes: int = 0
    """Leases lost since it last finished any work."""
    alone: int = 0
    usage: Usage = Usage()  # noqa: RUF009 - a tuple
    """Its own, without its children's."""

    @property
    def ended(self) -> bool:
        return self.status in ENDED


_NAMES = [field.name for field in fields(RunRow)][:-1]
_CHANGING = _NAMES[_NAMES.index("status") :]
USAGE_COLUMNS = ", ".join(Usage._fields)
COLUMNS = f"{', '.join(_NAMES)}, {USAGE_COLUMNS}"
EVENTS = Routine("perdure_events (run, seq, type, time, data)")
EVENT_COLUMNS = "e.run, e.seq, e.type, e.time, e.data"
_SAVE = f"UPDATE perdure_runs SET {', '.join(f'{name} = ?' for name in _CHANGING)} WHERE id IN "
_values, _changes = attrgetter(*_NAMES), attrgetter(*_CHANGING)


def select(tx: Transaction, where: str, parameters: Sequence[Any] = ()) -> list[RunRow]:
    sql, own = type(where)(f"SELECT {COLUMNS} FROM perdure_runs WHERE {where}"), len(_NAMES)
    return [RunRow(*row[:own], Usage(*row[own:])) for row in tx.rows(sql, parameters)]  # type: ignore[call-arg]


def some(tx: Transaction, ids: Collection[str], locking: str = "") -> list[RunRow]:
    """Those that exist. They are locked in one order, so that two workers' batches do not deadlock."""
    return select(tx, Routine(f"id IN {marks(ids)} ORDER BY id{locking}"), list(ids))


def get(tx: Transaction, run_id: str, locking: str = "") -> RunRow:
    for run in some(tx, [run_id], locking):
        return run
    raise NotFound(f"There is no run {run_id!r} in this database. It may have been erased.")


def lock(tx: Transaction, run_id: str) -> RunRow:
    return get(tx, run_id, tx.for_update)


def insert(tx: Transaction, run: RunRow, events: Sequence[Event]) -> None:
    insert_all(tx, [(run, events)])


def insert_all(tx: Transaction, new: Sequence[tuple[RunRow, Sequence[Event]]]) -> None:
    for run, events in new:
        run.seq = len(events)
    tx.insert(Routine(f"perdure_runs ({COLUMNS})"), [_values(run) + run.usage for run, _ in new])
    tx.insert(EVENTS, to_rows(event for _, events in new for event in events))


def save(tx: Transaction, *runs: RunRow) -> None:
    """Runs that change alike, as siblings do, share a statement."""
    alike: dict[tuple[Any, ...], list[str]] = {}
    for run in runs:
        alike.setdefault(_changes(run), []).append(run.id)
        tx.notice.changed.add(run.id)
        tx.notice.woke |= bool(run.ready_at or run.wake_at)
    for changes, ids in alike.items():
        for batch in batches(ids):
            tx.run(Routine(_SAVE + marks(batch)), (*changes, *batch))


def enqueue(tx: Transaction, run: RunRow) -> None:
    """Make a run claimable, now or at its start. The caller saves the row."""
    early = (run.start_at or 0) > tx.time
    run.status, run.ready_at, run.wake_at = ("queued", None, run.start_at) if early else ("queued", tx.time, None)


def to_rows(events: Iterable[Event]) -> list[tuple[Any, ...]]:
    return [(event.run, event.seq, event.type, event.timestamp, dumps(event.data)) for event in events]


def append(tx: Transaction, run: RunRow, entries: Sequence[Entry]) -> list[Event]:
    """Add to the journal of a run that nobody holds. The caller saves the row."""
    events = number(tx, run, entries)
    tx.insert(EVENTS, to_rows(events))
    return events


def number(tx: Transaction, run: RunRow, entries: Sequence[Entry]) -> list[Event]:
    """A run's next events, which the caller inserts."""
    events = [Event(run.id, seq, type, tx.time, data) for seq, (type, data) in enumerate(entries, run.seq + 1)]
    run.seq += len(events)
    return events


def to_events(rows: Iterable[Sequence[Any]]) -> list[Event]:
    return [Event(run, seq, type, time, from_json(data)) for run, seq, type, time, data in rows]


def events(tx: Transaction, source: str, parameters: Sequence[Any]) -> list[Event]:
    """`source` is the rest of a query that begins with the events, as `e`."""
    return to_events(tx.rows(f"SELECT {EVENT_COLUMNS} FROM perdure_events e {source}", parameters))


def journal(tx: Transaction, run_id: str, after: int = 0, limit: int = 2**31 - 1) -> list[Event]:
    return events(tx, "WHERE run = ? AND seq > ? ORDER BY seq LIMIT ?", (run_id, after, limit))


FAMILY = """WITH RECURSIVE family (id) AS (
    SELECT id FROM perdure_runs WHERE id = ?
    UNION ALL SELECT child.id FROM perdure_runs child JOIN family ON child.parent = family.id
) SELECT id FROM family"""
"""The ids of a run and all its descendants."""


def parents(tx: Transaction, runs: Iterable[RunRow]) -> list[str]:
    """The ids of those that have children. Ask this first: to follow a family, PostgreSQL may read the whole table."""
    ids = [run.id for run in runs if run.dependants]
    return tx.column(f"SELECT DISTINCT parent FROM perdure_runs WHERE parent IN {marks(ids)}", ids) if ids else []


def family(tx: Transaction, run_id: str) -> list[RunRow]:
    """A run and its descendants, ancestors first, which is the order to lock them in."""
    return select(tx, f"id IN ({FAMILY}) ORDER BY depth, id", (run_id,)) or [get(tx, run_id)]


def lock_all(tx: Transaction, where: str, parameters: Sequence[Any]) -> list[str]:
    """Lock the runs that match, ancestors first, and return their ids."""
    sql, locked = f"SELECT id FROM perdure_runs WHERE {where} ORDER BY depth, id{tx.for_update}", list[str]()
    # While this waits for one run's lock, that run may start a child, which only the next query sees.
    while (found := tx.column(sql, parameters)) != locked:
        locked = found
    return locked


_COUNTS = ", ".join(f"CAST(coalesce(sum({name}), 0) AS BIGINT)" for name in Usage._fields[:-1])
TOTALS = f"{_COUNTS}, CASE WHEN count(cost) = count(*) THEN coalesce(sum(cost), 0.0) END"


def family_usages(tx: Transaction, run_ids: Sequence[str]) -> dict[str, Usage]:
    """Of each run together with its descendants."""
    sql = f"""WITH RECURSIVE family (top, id, {USAGE_COLUMNS}) AS (
                  SELECT id, id, {USAGE_COLUMNS} FROM perdure_runs WHERE id IN {marks(run_ids)}
                  UNION ALL SELECT top, child.id, {", ".join(f"child.{name}" for name in Usage._fields)}
                  FROM perdure_runs child JOIN family ON child.parent = family.id
              ) SELECT top, {TOTALS} FROM family GROUP BY top"""
    return {top: Usage(*totals) for top, *totals in tx.rows(sql, run_ids)} if run_ids else {}


def family_usage(tx: Transaction, run: RunRow, *, whole: bool = False) -> Usage:
    """The same for one run, or for the `whole` of its root's family. That needs no recursion, and is quicker."""
    if run.parent and not whole:
        return family_usages(tx, [run.id]).get(run.id, Usage())
    sql = f"SELECT {TOTALS} FROM perdure_runs WHERE id = ? OR (root = ? AND parent IS NOT NULL)"
    return Usage(*tx.row(sql, (run.root, run.root)))
