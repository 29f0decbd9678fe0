"""Queries that change nothing."""

from collections.abc import Collection
from typing import Any, NamedTuple

from perdure.core.events import Draft, Event
from perdure.core.history import SAID
from perdure.core.usage import Usage
from perdure.store import drafts, rows
from perdure.store.leases import Claimant, Receipt
from perdure.store.rows import RunRow
from perdure.store.transaction import Transaction, marks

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


class Outlook(NamedTuple):
    """Everything that a process waits for, from one look at the store."""

    ready_in: float | None
    """Seconds until this worker has a run to claim."""
    expiry_in: float | None
    recovery_in: float | None
    """Seconds until another worker's lease runs out."""
    held: dict[str, Receipt]
    marks: dict[str, tuple[int, int]]
    """For each watched run that exists, a value that changes when there is more to read."""


def outlook(tx: Transaction, claimant: Claimant, held: Collection[str], watched: Collection[str]) -> Outlook:
    allowed, parameters = claimant.filter()
    firsts = [
        f"""(SELECT ready_at FROM perdure_runs WHERE priority = {priority} AND ready_at IS NOT NULL{allowed}
             ORDER BY ready_at LIMIT 1)"""
        for priority in range(len(rows.PRIORITIES))
    ]
    *ready, deadline, expiry = tx.row(
        f"""SELECT {", ".join(firsts)},
            (SELECT min(deadline_at) FROM perdure_runs WHERE deadline_at IS NOT NULL),
            (SELECT min(expires_at) FROM perdure_requests WHERE expires_at IS NOT NULL)""",
        parameters * len(firsts),
    )
    leased = tx.rows("SELECT id, worker, lease_until, signals, stop FROM perdure_runs WHERE worker IS NOT NULL")
    mine = {id: Receipt(signals, stop) for id, worker, _, signals, stop in leased if worker == claimant.id}
    others = [until for id, _, until, _, _ in leased if id not in held]
    seen = watched and tx.rows(
        f"""SELECT id, seq, (SELECT count(*) FROM perdure_drafts WHERE run = id)
            FROM perdure_runs WHERE id IN {marks(watched)}""",
        list(watched),
    )
    return Outlook(
        _seconds_until(ready, tx.time),
        _seconds_until([deadline, expiry], tx.time),
        _seconds_until(others, tx.now),
        mine,
        {id: (seq, pieces) for id, seq, pieces in seen or ()},
    )


def _seconds_until(times: Collection[float | None], now: float) -> float | None:
    return min((time - now for time in times if time is not None), default=None)


_TURNS = """r.tenant = ? AND r.user_id = ? AND r.conversation = ? AND r.turn < ?
    AND NOT EXISTS (SELECT 1 FROM perdure_runs retry WHERE retry.retry_of = r.id AND retry.turn <= ?)"""


def history(tx: Transaction, tenant: str, user: str, conversation: str, before: int | None) -> list[Event]:
    """What was said in a conversation. A retry stands in for the run that it retried.

    With `before`, this is what that turn needs: the earlier ones, from the last checkpoint on.
    """
    said: list[Event] = []
    link = conversation, before or 2**31 - 1
    while link and link[0]:
        turns = tenant, user, *link, link[1]
        latest = f"SELECT turn FROM perdure_runs r WHERE {_TURNS} AND checkpoint = 1 ORDER BY turn DESC LIMIT 1"
        (first,) = (before and tx.row(latest, turns)) or (0,)
        sql = f"""SELECT e.* FROM perdure_runs r JOIN perdure_events e ON e.run = r.id
                  WHERE {_TURNS} AND r.turn >= ? AND e.type IN {marks(SAID)} ORDER BY r.turn, e.seq"""
        said[:0] = rows.to_events(tx.rows(sql, (*turns, first, *SAID)))
        base = "SELECT base, base_turn FROM perdure_conversations WHERE tenant = ? AND user_id = ? AND id = ?"
        link = None if first else tx.row(base, turns[:3])  # type: ignore[assignment]
    return said


def runs(tx: Transaction, equal: dict[str, Any], before: str | None, limit: int) -> list[RunRow]:
    """Roots whose columns have the given values, newest first."""
    where = "".join(f" AND {column} = ?" for column in equal)
    older, cursor = (" AND id < ?", [before]) if before else ("", [])
    return rows.select(tx, f"parent IS NULL{where}{older} ORDER BY id DESC LIMIT ?", (*equal.values(), *cursor, limit))


def usage(tx: Transaction, equal: dict[str, Any], since: float) -> Usage:
    """What the runs that began at or after `since` have spent, erased ones included."""
    where = "".join(f" AND {column} = ?" for column in equal)
    kept, erased = (
        rows.total_usage(tx, f"{table} WHERE created_at >= ?{where}", (since, *equal.values()))
        for table in ("perdure_runs", "perdure_spent")
    )
    return kept.plus(erased)
