"""How a run changes state. `settle` is the way out of a lease, and `end` the only way to an ending.

Somebody with no lease writes a signal. If a worker holds the run, it moves the signal into the journal;
if not, the sender does. Both lock the run's row, so a run never parks or ends over an unread signal.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic_core import from_json

from perdure.core.errors import Conflict
from perdure.core.events import Entry, Event, loose_ends, unknown_calls
from perdure.core.jsontext import dumps
from perdure.core.retry import Retry
from perdure.core.usage import Usage
from perdure.store import drafts, erasure, outbox, rows
from perdure.store.rows import RunRow, Stop
from perdure.store.transaction import Transaction, marks

HANDOVER: Entry = ("run.waiting", {"for": [{"type": "worker"}]})
_MANY_CHILDREN, _REPLAY_SECONDS = 20, 5e-4
_STOPPED: dict[str, Entry] = {
    "cancel": ("run.cancelled", {}),
    "deadline": ("run.failed", {"error": {"code": "deadline", "message": "The run passed its deadline."}}),
}


def deliver(tx: Transaction, run: RunRow, *entries: Entry, wake: bool = True) -> None:
    """Get events into the journal of a locked run. One that has ended never changes."""
    if run.ended:
        return
    if run.status == "running":
        (last,) = tx.row("SELECT max(number) FROM perdure_signals WHERE run = ?", (run.id,)) if run.signals else (0,)
        numbered = [(run.id, number, type, dumps(data)) for number, (type, data) in enumerate(entries, (last or 0) + 1)]
        tx.insert("perdure_signals (run, number, type, data)", numbered)
        run.signals += len(entries)
    else:
        rows.append(tx, run, entries)
        if wake and run.status == "waiting":
            rows.enqueue(tx, run)
    rows.save(tx, run)


def signals(tx: Transaction, run_id: str) -> list[tuple[int, Entry]]:
    found = tx.rows("SELECT number, type, data FROM perdure_signals WHERE run = ? ORDER BY number", (run_id,))
    return [(number, (type, from_json(data))) for number, type, data in found]


def drop_signals(tx: Transaction, moved: Sequence[tuple[str, int]]) -> None:
    """The oldest signals of one run, each as its run and number, are now in the journal."""
    tx.run("DELETE FROM perdure_signals WHERE run = ? AND number <= ?", moved[-1])
    tx.run("UPDATE perdure_runs SET signals = signals - ? WHERE id = ?", (len(moved), moved[-1][0]))


def _let_go(run: RunRow) -> None:
    run.signals, run.worker, run.lease_until, run.alone = 0, None, None, 0
    run.ready_at = run.wake_at = run.stop = None


def settle(tx: Transaction, run: RunRow, last: Entry | None, wake_at: float | None = None) -> list[Event]:
    """Take the lease off a locked run, and return the events that this adds.

    `last` is what its holder wants to write: an ending or `run.waiting`. With None it goes back in the queue.
    """
    unread = [entry for _, entry in signals(tx, run.id)] if run.signals else []
    if unread:
        tx.run("DELETE FROM perdure_signals WHERE run = ?", (run.id,))
        news = {type for type, data in unread if "origin" not in data}
        # The program has not seen these. It runs again rather than sleep on them or leave a message unanswered.
        if last and (news if last[0] == "run.waiting" else last[0] == "run.completed" and "message.received" in news):
            last = None
    events, stop = rows.append(tx, run, unread), run.stop

    if last and last[0] != "run.waiting":
        return events + end(tx, [(run, last)])[0]
    if stop in _STOPPED or run.held:
        return events + end(tx, [(run, _STOPPED[stop if stop in _STOPPED else "cancel"])])[0]
    _let_go(run)
    if stop == "pause":
        run.status, last = "paused", ("run.paused", {})
    elif last:
        run.status, run.wake_at = "waiting", wake_at
        if last != HANDOVER:  # it got as far as it could without killing its worker
            run.crashes = 0
    else:
        rows.enqueue(tx, run)
    events += rows.append(tx, run, [last] if last else [])
    rows.save(tx, run)
    return events


def end(tx: Transaction, endings: Sequence[tuple[RunRow, Entry]]) -> list[list[Event]]:
    """End runs that have no unread signals, and with that tell their parents and pass their conversations on."""
    runs = [run for run, _ in endings]
    depended_on = {run.id: run for run in runs if run.dependants}
    usages = rows.family_usages(tx, rows.parents(tx, runs))
    added = [_last_events(tx, run, ending, usages.get(run.id, run.usage)) for run, ending in endings]
    tx.insert(rows.EVENTS, rows.to_rows(event for events in added for event in events))
    rows.save(tx, *runs)
    if depended_on:
        _close_requests(tx, depended_on)
        watching = f"DELETE FROM perdure_watchers WHERE run IN {marks(depended_on)} RETURNING watcher, run"
        for watcher, run_id in sorted(tx.rows(watching, list(depended_on))):
            tell(tx, watcher, {"run": run_id, "status": depended_on[run_id].status})
    reports: dict[str, list[dict[str, Any]]] = {}
    for run, (*_, last) in zip(runs, added, strict=True):
        if run.dependants and run.status != "completed":  # a child that was spawned may outlive a parent that succeeded
            request_stop(tx, run.id, "cancel")
        if run.parent:
            report = {"key": run.parent_key, "run": run.id, "status": run.status, **last.data}
            reports.setdefault(run.parent, []).append(report)
        else:
            outbox.post(tx, run, run.seq, last.type, error_code=run.error_code, will_retry=run.wake_at is not None)
        if run.turn is not None:
            _pass_turn(tx, run)
    for parent in rows.some(tx, reports, tx.for_update) if reports else ():
        _report(tx, parent, reports[parent.id])
    return added


def _last_events(tx: Transaction, run: RunRow, ending: Entry, usage: Usage) -> list[Event]:
    _let_go(run)
    type, data = ending
    run.status = type.removeprefix("run.")  # type: ignore[assignment]
    run.ended_at, run.deadline_at = tx.time, None
    tx.notice.ended.add(run.id)
    run.error_code = data["error"]["code"] if "error" in data else None
    entries: list[Entry] = []
    if run.status != "completed":
        draft, journal = drafts.read(tx, run.id, run.epoch), rows.journal(tx, run.id)
        entries, queued = loose_ends(journal, draft.text() if draft else ""), journal[0].data
        drafts.clear(tx, run.id)
        if unknown_calls(journal) or any(event.data.get("in_doubt") for event in journal):
            data = {**data, "in_doubt": True}
        blamed = data.get("error", {}).get("keys", ())
        if any(event.data.get("once") for event in journal if event.key in blamed):
            data = {**data, "once": True}  # only a person may decide to take that step again
        elif run.error_code and "retry" in queued:
            delay = Retry(**queued["retry"]).delay(run.error_code, queued.get("retries", 0))
            if delay is not None:
                run.wake_at = tx.time + delay
                data = {**data, "retry_at": run.wake_at}
    return rows.number(tx, run, [*entries, (type, {**data, "usage": usage._asdict()})])


def _report(tx: Transaction, parent: RunRow, reports: Sequence[dict[str, Any]]) -> None:
    for report in reports:
        if report["status"] != "completed" and parent.stop in _STOPPED:
            report["closing"] = True  # it only went down with its parent, whose retry takes it up again
    siblings = "SELECT 1 FROM perdure_runs WHERE parent = ? AND ended_at IS NULL LIMIT 1"
    # Each waking replays the whole journal, so one of many children wakes its parent only after a pause.
    later = parent.status == "waiting" and parent.dependants > _MANY_CHILDREN and tx.row(siblings, (parent.id,))
    if later:
        parent.wake_at = min(parent.wake_at or math.inf, tx.time + parent.seq * _REPLAY_SECONDS)
    deliver(tx, parent, *(("child.completed", report) for report in reports), wake=not later)


def cancel(tx: Transaction, run_id: str) -> None:
    """Stop a family, and call off any retry that its policy has due."""
    run = rows.lock(tx, run_id)
    if run.ended and run.wake_at:
        run.wake_at = None
        rows.save(tx, run)
    request_stop(tx, run_id, "cancel")


def _unfinished(tx: Transaction, run_id: str) -> Iterator[RunRow]:
    """Each is read as its turn comes, since ending an ancestor may change it."""
    found = rows.some(tx, [run_id], tx.for_update)
    if not rows.parents(tx, found):
        return (run for run in found if not run.ended)
    return (rows.get(tx, id) for id in rows.lock_all(tx, f"id IN ({rows.FAMILY}) AND ended_at IS NULL", (run_id,)))


def request_stop(tx: Transaction, run_id: str, stop: Stop) -> None:
    """Cancel, pause or time out a run and its descendants. Only a pause waits for a holder that seems dead."""
    for run in _unfinished(tx, run_id):
        if run.ended or run.stop in _STOPPED or (stop == "pause" and (run.held or run.status == "paused")):
            continue
        run.stop = "cancel" if stop == "deadline" and run.id != run_id else stop
        if stop != "pause":
            run.deadline_at = None
        if run.status == "running" and (stop == "pause" or (run.lease_until or 0) > tx.now):
            rows.save(tx, run)
        else:
            settle(tx, run, None)


def resume(tx: Transaction, run_id: str) -> None:
    for run in _unfinished(tx, run_id):
        if run.stop == "pause":
            run.stop = None
            rows.save(tx, run)
        elif run.status == "paused":
            run.status = "queued"
            if run.turn is None or active_run(tx, run) == run.id:
                rows.enqueue(tx, run)
            rows.save(tx, run)


def send(tx: Transaction, run_id: str, message: Any, uploads: Sequence[str] = ()) -> None:
    run = rows.lock(tx, run_id)
    if run.ended or run.stop in _STOPPED:
        raise Conflict(f"Run {run_id} is over and takes no more messages. Submit a new run.")
    erasure.attach(tx, run_id, uploads)
    deliver(tx, run, ("message.received", {"message": message}))


def tell(tx: Transaction, run_id: str, message: Any) -> None:
    """Like `send`, for a transaction that must not fail: a run that is over or erased just misses it."""
    for run in rows.some(tx, [run_id], tx.for_update):
        deliver(tx, run, ("message.received", {"message": message}))


def watch(tx: Transaction, run_id: str, watcher: str) -> bool:
    """Have a run's end sent to another. Returns False if it is too late for that."""
    run = rows.lock(tx, run_id)
    sql = "INSERT INTO perdure_watchers (run, watcher) VALUES (?, ?) ON CONFLICT DO NOTHING RETURNING run"
    if not run.ended and tx.row(sql, (run_id, watcher)):
        run.dependants += 1
        rows.save(tx, run)
    return not run.ended


def tell_watchers(tx: Transaction, run_id: str, message: Any) -> None:
    for (watcher,) in tx.rows("SELECT watcher FROM perdure_watchers WHERE run = ? ORDER BY watcher", (run_id,)):
        tell(tx, watcher, message)


def surface(tx: Transaction, run: RunRow, entry: Entry) -> None:
    """Repeat a descendant's request or decision on the root, where people are watching."""
    if run.parent:
        deliver(tx, rows.lock(tx, run.root), (entry[0], {**entry[1], "origin": run.id}), wake=False)


def decision_entry(request: Event, decision: dict[str, Any]) -> Entry:
    if request.type == "approval.requested":
        return "approval.decided", {"call_id": request.data["call_id"], "approved": False, **decision}
    return "question.answered", {name: request.data[name] for name in ("id", "key", "needs")} | decision


def _close_requests(tx: Transaction, runs: dict[str, RunRow]) -> None:
    closed = tx.rows(
        f"""UPDATE perdure_requests SET expires_at = NULL WHERE run IN {marks(runs)} AND expires_at IS NOT NULL
            RETURNING run, seq""",
        list(runs),
    )
    for run_id, seq in closed:
        run = runs[run_id]
        (request,) = rows.journal(tx, run.id, seq - 1, 1)
        surface(tx, run, decision_entry(request, {"reason": f"The run is {run.status}."}))


def active_run(tx: Transaction, run: RunRow) -> str | None:
    """Lock a run's conversation, and return whose turn it is."""
    sql = f"SELECT active_run FROM perdure_conversations WHERE tenant = ? AND user_id = ? AND id = ?{tx.for_update}"
    found: Sequence[str | None] = tx.row(sql, (run.tenant, run.user_id, run.conversation)) or [None]
    return found[0]


def open_turns(tx: Transaction, run: RunRow, since: int, limit: int = 2**31 - 1) -> list[RunRow]:
    return rows.select(
        tx,
        """tenant = ? AND user_id = ? AND conversation = ? AND turn >= ? AND ended_at IS NULL
           ORDER BY turn LIMIT ?""",
        (run.tenant, run.user_id, run.conversation, since, limit),
    )


def _pass_turn(tx: Transaction, ended: RunRow) -> None:
    if active_run(tx, ended) != ended.id:
        return
    following = [rows.lock(tx, run.id) for run in open_turns(tx, ended, ended.turn or 0, 1)]
    tx.run(
        "UPDATE perdure_conversations SET active_run = ? WHERE tenant = ? AND user_id = ? AND id = ?",
        (following[0].id if following else None, ended.tenant, ended.user_id, ended.conversation),
    )
    for run in following:
        if run.status == "queued":
            rows.enqueue(tx, run)
            rows.save(tx, run)
