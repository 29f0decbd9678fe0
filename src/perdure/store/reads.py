"""Queries that change nothing."""

import math
from collections.abc import Collection, Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from perdure.core.events import Draft, Event
from perdure.core.history import SAID
from perdure.core.usage import Usage
from perdure.store import claims, drafts, rows
from perdure.store.claims import HELD_BACK, Claimant
from perdure.store.leases import Receipt, Write
from perdure.store.rows import RunRow
from perdure.store.transaction import Routine, Transaction, marks

_PAGE_EVENTS = 500


class Page(NamedTuple):
    """What a reader has not seen yet."""

    events: list[Event]
    drafts: list[Draft]
    more: bool
    ended: bool


def page(tx: Transaction, run_id: str, after: int, known: tuple[int, int] | None) -> Page:
    """Events past `after`, and live text past `known` unless that is None."""
    run = rows.get(tx, run_id)
    draft = drafts.read(tx, run_id, run.epoch, known) if known and run.status == "running" else None
    events = rows.journal(tx, run_id, after, _PAGE_EVENTS) if run.seq > after else []
    more = len(events) == _PAGE_EVENTS
    return Page(events, [draft] if draft and not more else [], more, run.ended and not more)


def released(tx: Transaction, write: Write) -> Receipt | None:
    """For a release that found no lease. It is sent again when its commit went unanswered, and may have happened."""
    found, count, added = rows.journal(tx, write.run, write.after), len(write.events), []
    if rows.to_rows(found[:count]) != rows.to_rows(write.events):
        return None
    for event in takewhile(lambda event: event.type != "run.started", found[count:]):
        added.append(event)
        if event.type in ("run.waiting", "run.paused"):  # what follows is news for the next attempt
            break
    return Receipt(0, None, added)


class Outlook(NamedTuple):
    """Everything that a process waits for, from one look at the store."""

    ready: bool
    """Whether this worker has a run to claim."""
    expiry_in: float
    recovery_in: float
    """Seconds until another worker's lease runs out."""
    held: dict[tuple[str, int], Receipt]
    """By run and epoch."""
    marks: dict[str, tuple[int, int]]
    """For each watched run that exists, a value that changes when there is more to read."""


_TIMERS = Routine("""SELECT (SELECT min(wake_at) FROM perdure_runs WHERE wake_at IS NOT NULL),
    (SELECT min(deadline_at) FROM perdure_runs WHERE deadline_at IS NOT NULL),
    (SELECT min(expires_at) FROM perdure_requests WHERE expires_at IS NOT NULL)""")
# A run whose program was paused winds down like any paused one. With no `stop` in its row, it is then queued.
_LEASED = f"""SELECT id, epoch, worker, lease_until, signals,
    coalesce(stop, CASE WHEN held = 0 AND {HELD_BACK} THEN 'pause' END) FROM perdure_runs WHERE worker IS NOT NULL"""


def outlook(tx: Transaction, claimant: Claimant, held: Collection[str], watched: Collection[str]) -> Outlook:
    timers, leased = tx.row(_TIMERS), tx.rows(_LEASED)
    mine = {(id, epoch): Receipt(*news) for id, epoch, worker, _, *news in leased if worker == claimant.id}
    seen = watched and tx.rows(
        f"""SELECT id, seq, (SELECT count(*) FROM perdure_drafts WHERE run = id)
            FROM perdure_runs WHERE id IN {marks(watched)}""",
        list(watched),
    )
    return Outlook(
        claimant.programs != [] and bool(claims.heads(tx, claimant)),
        min((due for due in timers if due is not None), default=math.inf) - tx.time,
        min((until for id, _, _, until, _, _ in leased if id not in held), default=math.inf) - tx.now,
        mine,
        {id: (seq, pieces) for id, seq, pieces in seen or ()},
    )


_TURNS = """r.tenant = ? AND r.user_id = ? AND r.conversation = ? AND r.turn < ? AND r.dropped IS NULL
    AND NOT EXISTS (SELECT 1 FROM perdure_runs retry WHERE retry.retry_of = r.id AND retry.turn <= ?)"""


def history(
    tx: Transaction, tenant: str, user: str, conversation: str, before: int | None, *, only: str | None = None
) -> list[Event]:
    """What was said in a conversation. A retry stands in for the run that it retried.

    With `before`, this is what that turn needs: the earlier ones, from the last checkpoint on.
    With `only`, it is the events of that type instead, from the start.
    """
    said: list[Event] = []
    types = (only,) if only else SAID
    link = conversation, before or 2**31 - 1
    while link and link[0]:
        turns = tenant, user, *link, link[1]
        latest = f"SELECT turn FROM perdure_runs r WHERE {_TURNS} AND checkpoint = 1 ORDER BY turn DESC LIMIT 1"
        (first,) = (before and not only and tx.row(latest, turns)) or (0,)
        sql = f"""JOIN perdure_runs r ON e.run = r.id
                  WHERE {_TURNS} AND r.turn >= ? AND e.type IN {marks(types)} ORDER BY r.turn, e.seq"""
        said[:0] = rows.events(tx, sql, (*turns, first, *types))
        base = "SELECT base, base_turn FROM perdure_conversations WHERE tenant = ? AND user_id = ? AND id = ?"
        link = None if first else tx.row(base, turns[:3])  # type: ignore[assignment]
    return said


def of_type(tx: Transaction, run_id: str, type: str) -> list[Event]:
    return rows.events(tx, "WHERE run = ? AND type = ? ORDER BY seq", (run_id, type))


def _matching(equal: dict[str, Any]) -> str:
    return "".join(f" AND {column} = ?" for column in equal)


def runs(tx: Transaction, equal: dict[str, Any], before: str | None, limit: int) -> list[RunRow]:
    """Roots whose columns have the given values, newest first."""
    older, cursor = (" AND id < ?", [before]) if before else ("", [])
    where = f"parent IS NULL{_matching(equal)}{older} ORDER BY id DESC LIMIT ?"
    return rows.select(tx, where, (*equal.values(), *cursor, limit))


def unfinished(tx: Transaction, program: str) -> dict[str, int]:
    sql = "SELECT status, count(*) FROM perdure_runs WHERE program = ? AND ended_at IS NULL GROUP BY status"
    return dict.fromkeys(("queued", "running", "waiting", "paused"), 0) | dict(tx.rows(sql, (program,)))


def halted_before(tx: Transaction, run_id: str) -> str | None:
    """The turn that holds up this run's conversation, if that one is paused or waits for a person."""
    sql = """SELECT active.id FROM perdure_runs r
             JOIN perdure_conversations c ON (c.tenant, c.user_id, c.id) = (r.tenant, r.user_id, r.conversation)
             JOIN perdure_runs active ON active.id = c.active_run
             WHERE r.id = ? AND active.turn < r.turn AND (active.status = 'paused' OR EXISTS (
                 SELECT 1 FROM perdure_requests q WHERE q.root = active.id AND q.expires_at IS NOT NULL))"""
    return next(iter(tx.column(sql, (run_id,))), None)


def retry_of(tx: Transaction, run_id: str) -> tuple[RunRow | None, bool]:
    """A failed run's retry, and whether its policy has yet to make one."""
    due = rows.get(tx, run_id).wake_at is not None
    return next(iter(rows.select(tx, "retry_of = ?", (run_id,))), None), due


def unretried(tx: Transaction, equal: dict[str, Any], since: float) -> list[str]:
    """Failed roots that have no retry. A turn that its conversation has moved on from is left out."""
    return tx.column(
        f"""SELECT id FROM perdure_runs r WHERE error_code IS NOT NULL AND parent IS NULL AND ended_at >= ?
            {_matching(equal)}
            AND NOT EXISTS (SELECT 1 FROM perdure_runs later WHERE later.retry_of = r.id)
            AND NOT EXISTS (SELECT 1 FROM perdure_runs later
                            WHERE later.tenant = r.tenant AND later.user_id = r.user_id
                              AND later.conversation = r.conversation AND later.turn > r.turn
                              AND later.status <> 'failed')
            ORDER BY id""",
        (since, *equal.values()),
    )


def usage(tx: Transaction, equal: dict[str, Any], since: float) -> Usage:
    """What the runs that began at or after `since` have spent, erased ones included."""
    return _spent(tx, equal, since, {"perdure_runs WHERE TRUE": (), "perdure_spent WHERE TRUE": ()})[0]


def usage_beside(
    tx: Transaction, equal: dict[str, Any], since: float, moment: float, *, after: bool
) -> tuple[Usage, int]:
    """`usage` in two parts: of what was over before `moment`, or of the rest. With how many runs began before it.

    The first part grows only when a run that spans the moment is erased, since its end is then forgotten.
    """
    side = ">=" if after else "<"
    ended = {f"perdure_runs WHERE ended_at {side} ?": [moment], f"perdure_spent WHERE created_at {side} ?": [moment]}
    return _spent(tx, equal, since, ended | {"perdure_runs WHERE ended_at IS NULL": []} if after else ended, moment)


def _spent(
    tx: Transaction, equal: dict[str, Any], since: float, sources: Mapping[str, Sequence[float]], moment: float = 0
) -> tuple[Usage, int]:
    columns = f"created_at, {rows.USAGE_COLUMNS}"
    parts = [f"SELECT {columns} FROM {source} AND created_at >= ?{_matching(equal)}" for source in sources]
    values = [value for own in sources.values() for value in (*own, since, *equal.values())]
    sql = f"SELECT {rows.TOTALS}, count(CASE WHEN created_at < ? THEN 1 END) FROM ({' UNION ALL '.join(parts)}) spent"
    *totals, earlier = tx.row(sql, (moment, *values))
    return Usage(*totals), earlier
