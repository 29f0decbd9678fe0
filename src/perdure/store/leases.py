"""What a worker does to the store. Each write for a run checks the epoch of its lease first."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

from perdure.core.events import Entry, Event
from perdure.core.usage import Usage
from perdure.store import lifecycle, rows
from perdure.store.claims import Claimant
from perdure.store.rows import Stop
from perdure.store.transaction import Fence, Rows, Transaction, marks


class Joint(NamedTuple):
    """An effect that is done at once for all its items in a row, as for the thousand children of a fan-out."""

    function: Callable[[Transaction, list[Any]], object]
    item: Any


Effect = Callable[[Transaction], object] | Joint
"""A change that must commit together with an event."""
PROGRESS = frozenset({"model.completed", "tool.completed", "step.completed", "step.failed"})


@dataclass(slots=True)
class Write:
    """What a holder commits in one go. `after` is the last `seq` that it knows to be stored."""

    run: str
    epoch: int
    after: int
    events: Sequence[Event]
    usage: Usage
    effects: Sequence[Effect]
    release: tuple[Entry | None, float | None] | None = None
    """To give up the lease as well: the last event that the holder wants, and when the run should wake."""

    @property
    def plain(self) -> bool:
        """Whether its fence is all that it needs."""
        return not (self.effects or self.release)


class Receipt(NamedTuple):
    """What the holder should look into after a write."""

    signals: int
    stop: Stop | None
    added: Sequence[Event] = ()
    """What the store added to the journal when the lease was given up."""


def renew(tx: Transaction, claimant: Claimant, held: Mapping[str, int]) -> set[str]:
    """Extend the leases that this worker still has, and return the runs whose epoch is still the one in `held`."""
    until = tx.now + claimant.lease_seconds
    tx.run("UPDATE perdure_workers SET alive_until = ? WHERE id = ?", (until, claimant.id))
    # Waiting for one run that a frozen process has locked would cost all the others their leases.
    sql = f"""UPDATE perdure_runs SET lease_until = ? WHERE id IN (
                  SELECT id FROM perdure_runs WHERE worker = ? AND id IN {marks(held)}{tx.skip_locked})
              RETURNING id, epoch"""
    return {run_id for run_id, epoch in tx.rows(sql, (until, claimant.id, *held)) if held[run_id] == epoch}


_FENCE = f"""
WITH w (run, epoch, old, new, progress, {rows.USAGE_COLUMNS}) AS ({{}})
UPDATE perdure_runs SET seq = w.new, crashes = crashes * (1 - w.progress), alone = alone * (1 - w.progress),
    {", ".join(f"{name} = w.{name}" for name in Usage._fields)}
FROM w WHERE id = w.run AND perdure_runs.epoch = w.epoch AND seq = w.old AND status = 'running'
RETURNING id, signals, stop"""
_FENCE_TYPES = "TEXT", *["INTEGER"] * 4, *["NUMERIC"] * (len(Usage._fields) - 1), "DOUBLE PRECISION"
_EVENT_TYPES = "TEXT", "INTEGER", "TEXT", "DOUBLE PRECISION", "TEXT"


def append(tx: Transaction, writes: Sequence[Write], *, whole: bool = False) -> list[Receipt | None]:
    """Commit for many runs at once. A write whose lease is gone gets None, and changes nothing.

    With `whole`, the transaction has no other work.
    """
    # A worker may claim a run again while its last attempt still has a write under way. From here on, one id is
    # one lease, or that write would pass the fence on its successor's receipt.
    latest = {write.run: write for write in sorted(writes, key=attrgetter("epoch"))}
    receipts = _append(tx, latest.values(), whole)
    return [(receipts.get(w.run) or _applied(tx, w)) if latest[w.run] is w else None for w in writes]


def fence(writes: Collection[Write]) -> Fence:
    """Updating the row takes its lock, so a takeover comes wholly before or wholly after."""
    runs = [
        (w.run, w.epoch, w.after, w.after + len(w.events), int(any(e.type in PROGRESS for e in w.events)), *w.usage)
        for w in writes
    ]
    events = rows.to_rows(event for write in writes for event in write.events)
    return Fence(_FENCE, Rows(_FENCE_TYPES, runs), rows.EVENTS, Rows(_EVENT_TYPES, events))


def _append(tx: Transaction, writes: Collection[Write], whole: bool) -> dict[str, Receipt]:
    passed = tx.fence(fence(writes), whole=whole and all(write.plain for write in writes))
    receipts = {run_id: Receipt(signals, stop) for run_id, signals, stop in passed}
    tx.notice.grew.update(receipts)
    for write in writes:
        _perform(tx, write.effects if write.run in receipts else ())
    if releases := {write.run: write.release for write in writes if write.release and receipts.pop(write.run, None)}:
        settled = _release(tx, releases)
        tx.notice.ended -= settled.keys()
        receipts |= {run_id: Receipt(0, None, added) for run_id, added in settled.items()}
    return receipts


def _perform(tx: Transaction, effects: Sequence[Any]) -> None:
    for joint, alike in groupby(effects, lambda effect: effect.function if isinstance(effect, Joint) else None):
        if joint:
            joint(tx, [effect.item for effect in alike])
        else:
            for effect in alike:
                effect(tx)


def _release(tx: Transaction, releases: dict[str, tuple[Entry | None, float | None]]) -> dict[str, list[Event]]:
    """Give up leases, and return the events that this adds to each run that still had its own."""
    runs = [run for run in rows.some(tx, releases) if run.status == "running"]
    # These are all saved before anybody is told of any, so one that is another's parent or watcher just ended first.
    simple = [
        (run, last) for run in runs if (last := releases[run.id][0]) and last[0] == "run.completed" and not run.signals
    ]
    settled = {run.id: added for (run, _), added in zip(simple, lifecycle.end(tx, simple), strict=True)}
    for run in [run for run in runs if run.id not in settled]:
        if run.id in tx.notice.changed:  # settling a relative, or the turn before it, may have changed it since
            run = rows.get(tx, run.id)
        if run.status == "running":
            settled[run.id] = lifecycle.settle(tx, run, *releases[run.id])
    return settled


def _applied(tx: Transaction, write: Write) -> Receipt | None:
    """A write is sent again when its commit went unanswered, and that commit may have happened."""
    if write.release:
        return None
    found = tx.row(
        "SELECT signals, stop FROM perdure_runs WHERE id = ? AND epoch = ? AND seq = ? AND status = 'running'",
        (write.run, write.epoch, write.after + len(write.events)),
    )
    return Receipt(*found) if found else None


def mark_alone(tx: Transaction, run_id: str, epoch: int) -> None:
    tx.run("UPDATE perdure_runs SET alone = 1 WHERE id = ? AND epoch = ? AND status = 'running'", (run_id, epoch))


def mark_checkpoint(tx: Transaction, run_id: str) -> None:
    """Later turns of the conversation need nothing from before this run."""
    tx.run("UPDATE perdure_runs SET checkpoint = 1 WHERE id = ?", (run_id,))
