"""Which run goes next: by priority, then each tenant in turn, then by age, within the caps on concurrency.

The ready runs of one program in one queue are a lane. A claim skips from lane to lane along an index, so it costs
the same however many runs are ready, and whoever they are for.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, NamedTuple

from perdure.core.events import Event
from perdure.core.limits import Limits
from perdure.store import drafts, rows
from perdure.store.rows import PRIORITIES, RunRow
from perdure.store.transaction import Routine, Transaction, marks, row_marks

ENDLESS = 1e9
"""The length of a lease in memory, where the store cannot outlive the worker."""
SUSPECT_CRASHES = 2
"""A run that has lost this many leases in a row executes alone, so that the next crash names the culprit."""
HELD_BACK = "program IN (SELECT program FROM perdure_holds)"
"""The condition for the runs of a program that is paused or stopped."""
OWN_QUEUE = "perdure.own"
"""Only a worker that has adopted a family takes its runs from here, so that no other code executes a part of it."""


@dataclass(frozen=True, slots=True)
class Claimant:
    """A worker, and which runs it takes. None means any."""

    id: str
    lease_seconds: float
    programs: Collection[str] | None = None
    queues: Collection[str] | None = None
    roots: Collection[str] | None = None
    ids: Collection[str] | None = None
    sources: Collection[str] = ()
    """Those of its programs that supply others at run time. It takes the runs of those others too."""
    adopted: Collection[str] = ()
    """The roots of the families that it takes from `OWN_QUEUE`."""

    def serves(self, program: str, queue: str, source: str | None = None) -> bool:
        known = self.programs is None or program in self.programs or source in self.sources
        return known and (self.queues is None or queue in self.queues)

    def takes(self, run: RunRow) -> bool:
        families = self.adopted if run.queue == OWN_QUEUE else self.roots
        return self.serves(run.program, run.queue) and (families is None or run.root in families)

    def ready(self, excluded: Mapping[str, list[Any]]) -> tuple[str, list[Any]]:
        """The condition for the runs of a lane that it could claim now, and its parameters."""
        values = list(self.adopted)
        sql = f"ready_at IS NOT NULL AND (queue <> '{OWN_QUEUE}' OR root IN {marks(values)})"
        if self.roots is not None:
            roots = list(self.roots)
            sql += f" AND (id IN {marks(roots)} OR (parent IS NOT NULL AND root IN {marks(roots)}))"  # as indexed
            values += roots * 2
        if self.ids is not None:
            sql += f" AND id IN {marks(self.ids)}"
            values += self.ids
        for columns, tuples in excluded.items():
            sql += f" AND ({columns}) NOT IN (VALUES {row_marks(tuples)})"
            values += [value for each in tuples for value in each]
        return sql, values


class Head(NamedTuple):
    """A tenant that is next in a lane, at one priority, in this round or the next."""

    priority: int
    next_round: bool
    tenant: str
    ready_at: float
    program: str
    queue: str


# SQLite would read through each lane if this had no priority past the last, or compared a queue with a bare column.
_NEXT = """FROM perdure_runs WHERE ready_at IS NOT NULL AND (program, queue, priority) > (l.program, l.queue || '', 99)
           ORDER BY program, queue LIMIT 1"""
_IN_LANE = "FROM ready WHERE program = l.program AND queue = l.queue"
# By `ready_at` too, or PostgreSQL may look for the tenant along an index of owners, through all their runs.
_FOREMOST, _FOLLOWING = (
    f"SELECT tenant {_IN_LANE} AND priority = r.priority {after} ORDER BY tenant, ready_at LIMIT 1"
    for after in ("", "AND tenant > coalesce(l.tenant, r.served)")
)
NOBODY = ("",) * len(PRIORITIES)
"""The tenant that was served last at each priority, before any was."""
_ROUNDS = ", ".join(f"({2 * each}, {each}, ?), ({2 * each + 1}, {each}, NULL)" for each in range(len(PRIORITIES)))
# Each priority has two rounds. A lane is followed through them only as far as its first tenant that is not excluded.
# It is the database that sorts, since its order of tenants need not be Python's.
_HEADS = f"""
WITH RECURSIVE ready AS NOT MATERIALIZED (SELECT program, queue, priority, tenant, ready_at FROM perdure_runs WHERE {{}}
), lanes (program, queue) AS (
    SELECT CAST('' AS TEXT), CAST('' AS TEXT)
    UNION ALL SELECT (SELECT program {_NEXT}), (SELECT queue {_NEXT}) FROM lanes l WHERE program IS NOT NULL
), rounds (round, priority, served) AS (VALUES {_ROUNDS}
), turns (program, queue, round, tenant) AS (
    SELECT program, queue, 2 * (SELECT priority {_IN_LANE} ORDER BY priority LIMIT 1) - 1, CAST(NULL AS TEXT)
    FROM lanes l WHERE program > '' AND NOT {HELD_BACK}
    UNION ALL SELECT program, queue, r.round,
        CASE WHEN coalesce(l.tenant, r.served) IS NULL THEN ({_FOREMOST}) ELSE ({_FOLLOWING}) END
    FROM turns l JOIN rounds r ON r.round = l.round + CAST(l.tenant IS NULL AS INTEGER)
    WHERE l.tenant IS NULL OR l.tenant IN {{}}
)
SELECT (SELECT source FROM perdure_programs WHERE name = l.program), round / 2, round % 2 = 1, tenant,
    (SELECT ready_at {_IN_LANE} AND priority = l.round / 2 AND tenant = l.tenant ORDER BY ready_at LIMIT 1),
    program, queue
FROM turns l WHERE tenant IS NOT NULL ORDER BY 2, 3, 4, 5"""


def heads(tx: Transaction, claimant: Claimant, served: Sequence[str] = NOBODY, **excluded: list[Any]) -> list[Head]:
    """Of the lanes that a worker serves, in order. It passes over rows whose columns have `excluded` values.

    An excluded tenant costs one step along the index, whatever its backlog.
    """
    programs, tenants = ({name for (name,) in excluded.pop(column, ())} for column in ("program", "tenant"))
    ready, values = claimant.ready(excluded)
    sql = Routine(_HEADS.format(ready, marks(tenants)))
    found = [(row[0], Head(*row[1:])) for row in tx.rows(sql, (*values, *served, *tenants))]
    free = [(source, head) for source, head in found if head.program not in programs and head.tenant not in tenants]
    return [head for source, head in free if claimant.serves(head.program, head.queue, source)]


_age = attrgetter("ready_at", "id")


class Claim(NamedTuple):
    run: RunRow
    events: list[Event]


def lease(tx: Transaction, run: RunRow, claimant: Claimant) -> None:
    run.status, run.ready_at, run.dispatches, run.epoch = "running", None, 0, run.epoch + 1
    run.worker, run.lease_until = claimant.id, tx.now + claimant.lease_seconds


def claim(
    tx: Transaction, claimant: Claimant, count: int, limits: Limits, served: Sequence[str] = NOBODY
) -> list[Claim]:
    """Lease up to `count` runs. At each priority, the tenants' turns go on from the one in `served`."""

    def take(run: RunRow) -> None:
        if run.epoch:
            drafts.clear(tx, run.id)
        lease(tx, run, claimant)

    taken = _take(tx, claimant, count, _Caps(tx, limits), list(served), take)
    claims = {run.id: Claim(run, []) for run in taken}
    for event in rows.events(tx, f"WHERE run IN {marks(claims)} ORDER BY run, seq", list(claims)) if claims else ():
        claims[event.run].events.append(event)
    return list(claims.values())


def _take(
    tx: Transaction, claimant: Claimant, count: int, caps: "_Caps", served: list[str], take: Callable[[RunRow], None]
) -> list[RunRow]:
    taken, busy = list[RunRow](), dict[str, list[Any]]()
    while len(taken) < count and (found := heads(tx, claimant, served, **caps.reached(), **busy)):
        priority, _, tenant = turn = found[0][:3]
        wanted = min(count if tenant == served[priority] else max(1, count // 8), count - len(taken))
        (ready, values), runs, served[priority] = claimant.ready(caps.reached()), list[RunRow](), tenant
        where = f"{ready} AND priority = ? AND tenant = ? AND program = ? AND queue = ? ORDER BY ready_at, id LIMIT ?"
        for head in found:
            if head[:3] != turn or (len(runs) == wanted and _age(runs[-1])[0] < head.ready_at):
                break
            runs += rows.select(tx, where + tx.skip_locked, (*values, priority, tenant, *head[-2:], wanted))
            runs = sorted(runs, key=_age)[:wanted]
        if len(runs) < wanted:  # it has no more, or other workers are taking them
            busy.setdefault("priority, tenant", []).append((priority, tenant))
        before = len(taken)
        for run in filter(caps.admit, runs):
            take(run)
            taken.append(run)
            if run.crashes >= SUSPECT_CRASHES:
                count = 0
                break
        rows.save(tx, *taken[before:])
    return taken


class _Caps:
    """How many runs execute now for each program, tenant and user that has a cap, over all workers."""

    def __init__(self, tx: Transaction, limits: Limits) -> None:
        self._limits = limits
        self._running = Counter[tuple[str, tuple[str, ...], int]]()
        if limits.caps_runs:
            tx.serialize("claim")
            for run in tx.rows(
                "SELECT program, tenant, user_id FROM perdure_runs WHERE worker IS NOT NULL AND held = 0"
            ):
                self._running.update(self._groups(*run))

    def _groups(self, program: str, tenant: str, user: str) -> list[tuple[str, tuple[str, ...], int]]:
        groups = (
            ("program", (program,), self._limits.runs_per_program.get(program)),
            ("tenant", (tenant,), self._limits.runs_per_tenant if tenant else None),
            ("tenant, user_id", (tenant, user), self._limits.runs_per_user if user else None),
        )
        return [(columns, values, cap) for columns, values, cap in groups if cap is not None]

    def reached(self) -> dict[str, list[Any]]:
        found: dict[str, list[Any]] = {}
        for (columns, values, cap), count in self._running.items():
            if count >= cap:
                found.setdefault(columns, []).append(values)
        return found

    def admit(self, run: RunRow) -> bool:
        groups = self._groups(run.program, run.tenant, run.user_id)
        if any(self._running[group] >= group[2] for group in groups):
            return False
        self._running.update(groups)
        return True


# An outside engine, such as Celery, may deliver "advance this run". The row is its outbox: a run that was handed
# over sleeps on a timer, and is handed over again if no delivery has come by then.
_HANDED_OVER = "status = 'queued' AND dispatches > 0 AND wake_at IS NOT NULL"


def dispatch(tx: Transaction, claimant: Claimant, count: int) -> list[RunRow]:
    def take(run: RunRow) -> None:
        # Ever longer, so that a backlog does not fill the broker with copies.
        run.ready_at, run.wake_at = None, tx.time + min(claimant.lease_seconds * 2 ** min(run.dispatches, 20), 3_600)
        run.dispatches += 1

    return _take(tx, claimant, count, _Caps(tx, Limits()), list(NOBODY), take)


def not_sent(tx: Transaction, claimant: Claimant, runs: list[RunRow]) -> None:
    """These put no copy in the broker, so an outage does not lengthen their pause."""
    sql = f"UPDATE perdure_runs SET dispatches = 1, wake_at = ? WHERE id IN {marks(runs)} AND {_HANDED_OVER}"
    tx.run(sql, (tx.time + claimant.lease_seconds, *(run.id for run in runs)))
    tx.notice.woke = True


def claim_delivered(tx: Transaction, claimant: Claimant, run_id: str, family: bool, limits: Limits) -> list[Claim]:
    """Lease the run that a delivery names, or those of its family, if there is anything to do."""
    ids = [run.id for run in rows.family(tx, run_id) if not run.ended] if family else [run_id]
    handed_over = rows.select(tx, f"id IN {marks(ids)} AND {_HANDED_OVER}{tx.for_update}", ids)
    for run in handed_over:
        rows.enqueue(tx, run)
        rows.save(tx, run)
    claims = claim(tx, replace(claimant, ids=ids), 100, limits)
    for run in handed_over:
        if all(run.id != claimed.run.id for claimed in claims):  # it is over a cap, or for another program
            run.ready_at, run.wake_at = None, tx.time + min(run.dispatches, 30)
            rows.save(tx, run)
    return claims
