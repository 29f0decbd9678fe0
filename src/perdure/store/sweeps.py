"""What comes due with time. Any open runtime does these, whichever programs it has, and twice is harmless."""

from collections.abc import Collection

from perdure.core.events import Entry
from perdure.store import lifecycle, requests, rows, submissions
from perdure.store.transaction import Transaction

_ROWS = 200
_LATER_TURN = "SELECT 1 FROM perdure_runs WHERE tenant = ? AND user_id = ? AND conversation = ? AND turn > ? LIMIT 1"
_POISONED: Entry = (
    "run.failed",
    {"error": {"code": "crash_loop", "message": "The run keeps killing its worker, even when it runs alone."}},
)


def recover(tx: Transaction, mine: Collection[str]) -> None:
    """Take back the runs of workers that died or froze."""
    expired = f"SELECT id FROM perdure_runs WHERE worker IS NOT NULL AND lease_until <= ?{tx.skip_locked}"
    for (run_id,) in tx.rows(expired, (tx.now,)):
        run = rows.get(tx, run_id)  # ending a relative may have changed it
        if run.id not in mine and run.status == "running":
            run.crashes += 1
            lifecycle.settle(tx, run, _POISONED if run.alone and not run.stop else None)


def expire(tx: Transaction) -> None:
    """Act on deadlines, timers and requests that nobody decided. Call it again while any are due."""
    due = "SELECT id FROM perdure_runs WHERE deadline_at <= ? ORDER BY deadline_at LIMIT ?"
    for (run_id,) in tx.rows(due + tx.skip_locked, (tx.time, _ROWS)):
        lifecycle.request_stop(tx, run_id, "deadline")
    for run in rows.select(tx, f"wake_at <= ? ORDER BY wake_at LIMIT ?{tx.skip_locked}", (tx.time, _ROWS)):
        if not run.ended:
            rows.enqueue(tx, run)
        elif run.turn and tx.row(_LATER_TURN, (run.tenant, run.user_id, run.conversation, run.turn)):
            run.wake_at = None  # its conversation has moved on
        elif all(member.ended for member in rows.family(tx, run.id)):  # its retry policy's turn
            submissions.retry(tx, run.id)
            continue
        else:
            run.wake_at = tx.time + 0.5
        rows.save(tx, run)
    requests.expire(tx, _ROWS)


def last_fired(tx: Transaction, name: str) -> float:
    """When a recurring task last fired. A new one counts from now."""
    tx.run("INSERT INTO perdure_schedules (name, fired_at) VALUES (?, ?) ON CONFLICT DO NOTHING", (name, tx.time))
    return float(tx.row("SELECT fired_at FROM perdure_schedules WHERE name = ?", (name,))[0])


def fire(tx: Transaction, name: str, due: float, submission: submissions.Submission | None) -> bool:
    """Take the occurrence at `due`, and store its run. Of all who try, one gets True."""
    sql = "UPDATE perdure_schedules SET fired_at = ? WHERE name = ? AND fired_at < ? RETURNING name"
    won = bool(tx.row(sql, (max(tx.time, due), name, due)))
    if won and submission:
        submissions.submit(tx, submission)
    return won
