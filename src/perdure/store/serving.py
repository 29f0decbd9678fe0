"""What servers share through the database: allowances, secrets and the figures for metrics."""

import secrets
from collections.abc import Sequence
from typing import NamedTuple

from perdure.core.errors import RateLimited
from perdure.store.transaction import Transaction, marks


class Allowance(NamedTuple):
    """`amount` more out of `most`, in a window of `seconds` that opens at the first use of `key`."""

    key: str
    most: int
    seconds: float
    amount: int = 1


def spend(tx: Transaction, allowances: Sequence[Allowance]) -> float:
    """Take from all the allowances and return 0, or take from none and return the seconds to wait."""
    keys = sorted(allowance.key for allowance in allowances)
    for key in keys:
        tx.serialize(key)
    sql = f"SELECT key, used, resets_at FROM perdure_counters WHERE key IN {marks(keys)} AND resets_at > ?"
    found = {key: (used, resets_at) for key, used, resets_at in tx.rows(sql, (*keys, tx.time))}
    updates, wait = [], 0.0
    for key, most, seconds, amount in allowances:
        used, resets_at = found.get(key, (0, tx.time + seconds))
        updates.append((key, max(used + amount, 0), resets_at))
        wait = max(wait, resets_at - tx.time) if amount > 0 and used + amount > most else wait
    for update in () if wait else updates:
        tx.run(
            """INSERT INTO perdure_counters (key, used, resets_at) VALUES (?, ?, ?)
               ON CONFLICT (key) DO UPDATE SET used = excluded.used, resets_at = excluded.resets_at""",
            update,
        )
    return wait


def drop_spent_counters(tx: Transaction) -> None:
    tx.run("DELETE FROM perdure_counters WHERE resets_at <= ?", (tx.time,))


def check_executing(tx: Transaction, tenant: str, user: str, most: int, *, prefix: bool = False) -> None:
    """Raise if a user, or all users whose names begin so, have this many runs executing or about to."""
    tx.serialize(f"executing {tenant} {user}")
    whose = "substr(user_id, 1, length(?)) = ?" if prefix else "user_id = ?"
    (count,) = tx.row(
        f"""SELECT count(DISTINCT root) FROM perdure_runs WHERE ended_at IS NULL AND tenant = ? AND {whose}
              AND stop IS NULL AND (worker IS NOT NULL OR ready_at IS NOT NULL OR dispatches > 0)""",
        (tenant, *[user] * (1 + prefix)),
    )
    if count >= most:
        message = f"You have {count} runs going, which is the most at once. Wait for one, or cancel it."
        raise RateLimited(message, retry_after_seconds=1, code="too_many_runs")


def secret(tx: Transaction, name: str) -> str:
    """A random value that every process of this database agrees on."""
    sql = "INSERT INTO perdure_secrets (name, value) VALUES (?, ?) ON CONFLICT DO NOTHING"
    tx.run(sql, (name, secrets.token_urlsafe(32)))
    return str(tx.row("SELECT value FROM perdure_secrets WHERE name = ?", (name,))[0])


class Census(NamedTuple):
    runs: list[tuple[str, str, int]]
    """Program, status and count, of those that have not ended."""
    oldest_ready_seconds: float
    open_requests: int
    workers: int


def census(tx: Transaction) -> Census:
    runs = tx.rows("SELECT program, status, count(*) FROM perdure_runs WHERE ended_at IS NULL GROUP BY program, status")
    oldest, requests, workers = tx.row(
        """SELECT (SELECT min(ready_at) FROM perdure_runs WHERE ready_at IS NOT NULL),
                  (SELECT count(*) FROM perdure_requests WHERE expires_at IS NOT NULL),
                  (SELECT count(*) FROM perdure_workers WHERE alive_until > ?)""",
        (tx.now,),
    )
    return Census(runs, tx.time - (oldest or tx.time), requests, workers)
