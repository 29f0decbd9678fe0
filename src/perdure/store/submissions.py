"""Every way that a run comes to exist: submit, a child, a retry and a fork."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from perdure.core.content import require_content
from perdure.core.errors import Conflict, UsageError
from perdure.core.events import Entry, Event, fork_prefix, retry_prefix, unknown_calls
from perdure.core.ids import new_id, run_id
from perdure.core.jsontext import digest
from perdure.store import claims, erasure, holds, lifecycle, rows
from perdure.store.claims import Claim, Claimant
from perdure.store.rows import RunRow
from perdure.store.transaction import Transaction

OnBusy = Literal["queue", "reject", "interrupt", "steer"]


_TRIES = """WITH RECURSIVE tries (id, retry_of) AS (
    SELECT id, retry_of FROM perdure_runs WHERE id = ?
    UNION ALL SELECT earlier.id, earlier.retry_of FROM perdure_runs earlier JOIN tries ON earlier.id = tries.retry_of
) SELECT id FROM tries"""
"""The ids of a run and of the runs that it retries."""


@dataclass(slots=True)
class Submission:
    run: RunRow
    queued: dict[str, Any]
    """The data of `run.queued`: the input, the metadata and the program's options."""
    on_busy: OnBusy = "queue"
    idempotency_key: str | None = None
    claimant: Claimant | None = None
    """A worker with a free slot, which takes the lease in the same transaction."""
    inherited: Sequence[Entry] = ()
    ambient: Mapping[str, Any] | None = None
    """Metadata that a door adds, such as the language. A request is the same whatever this holds."""
    titles: bool = False
    """Whether its input is something that a user said, and so may be its conversation's title."""
    guard: Callable[[Transaction], object] | None = None
    """Raises if the run may not start now. It is not asked of one that waits its turn."""
    request: Any = None
    """What the idempotency key stands for, where `queued` does not say it."""
    uploads: Sequence[str] = ()
    """The ids of the files that its input has copies of, which are erased with it."""


def submit(tx: Transaction, submission: Submission) -> Claim:
    """Store a run, or find the one that stands for it. It has events only if it was claimed."""
    run = replace(submission.run)
    if submission.idempotency_key and (earlier := _use_key(tx, submission)):
        run = rows.get(tx, earlier, tx.keep_row)
        erasure.attach(tx, run.id, submission.uploads)  # the same files may have been uploaded again
        return Claim(run, [])
    my_turn, state = True, holds.state_of(tx, run.program)
    if state == "stopped" and not run.retry_of:
        raise Conflict(**_stopped(run))
    if run.conversation and not run.parent:
        open_conversation(tx, run)
        if active_id := lifecycle.active_run(tx, run):
            active = rows.lock(tx, active_id) if submission.on_busy == "steer" else rows.get(tx, active_id)
            if submission.on_busy == "steer" and active.program == run.program and active.stop in (None, "pause"):
                return _steer(tx, active, submission)
            _make_way(tx, active, submission.on_busy)
        my_turn = take_turn(tx, run, submission.queued["input"] if submission.titles else None)
    if my_turn and submission.guard:
        submission.guard(tx)
    events = _begin(tx, run, submission, my_turn, state)
    rows.insert(tx, run, events)
    if submission.uploads:
        erasure.attach(tx, run.id, submission.uploads)
    if state == "stopped":  # a retry by policy is part of a sweep, which must not fail
        lifecycle.settle(tx, run, ("run.failed", {"error": _stopped(run)}))
    return Claim(run, events if run.worker else [])


def _begin(tx: Transaction, run: RunRow, submission: Submission, my_turn: bool, state: holds.State) -> list[Event]:
    """Lease or queue a new run, and return its first events."""
    if my_turn and submission.claimant and not run.start_at and state == "active":
        claims.lease(tx, run, submission.claimant)
    elif my_turn:
        rows.enqueue(tx, run)
    if "timeout" in submission.queued:
        run.deadline_at = (run.start_at or run.created_at) + submission.queued["timeout"]
    tx.notice.woke |= bool(run.ready_at or run.wake_at or run.deadline_at)
    queued = submission.queued
    if submission.ambient:
        queued = queued | {"metadata": {**queued.get("metadata", {}), **submission.ambient}}
    entries = [("run.queued", queued), *submission.inherited]
    return [Event(run.id, seq, type, run.created_at, data) for seq, (type, data) in enumerate(entries, 1)]


def _stopped(run: RunRow) -> dict[str, str]:
    return {"code": "agent_stopped", "message": f"{run.program!r} is stopped. An operator can start it."}


def start_children(tx: Transaction, submissions: Sequence[Submission]) -> None:
    """Runs in the transaction that stores their parent's `child.started` events."""
    parent = rows.lock(tx, submissions[0].run.parent or "")
    parent.dependants += len(submissions)
    rows.save(tx, parent)
    states = {name: holds.state_of(tx, name) for name in {each.run.program for each in submissions}}
    children = []
    for each in submissions:
        # The parent's row has the say, since an anonymous user's runs change hands at login.
        child = replace(each.run, tenant=parent.tenant, user_id=parent.user_id, conversation=parent.conversation)
        children.append((child, _begin(tx, child, each, True, "active" if child.held else states[child.program])))
    rows.insert_all(tx, children)
    for child, _ in children:
        if states[child.program] == "stopped" and not child.held:
            lifecycle.settle(tx, child, ("run.failed", {"error": _stopped(child)}))
        elif parent.stop:
            lifecycle.request_stop(tx, child.id, "pause" if parent.stop == "pause" else "cancel")


def retry(tx: Transaction, failed_id: str) -> RunRow:
    """Start again from where a run stopped. A run has one retry: a second would repeat the first's work."""
    members = rows.family(tx, rows.lock(tx, failed_id).id)
    failed = members[0]
    if failed.parent:
        raise Conflict(f"Run {failed_id} is a child. Retry its root, {failed.root}.")
    if failed.status not in ("failed", "cancelled"):
        raise Conflict(f"Run {failed_id} is {failed.status}. Only a failed or cancelled run is retried; try fork.")
    if not all(member.ended for member in members):
        raise Conflict(f"Children of run {failed_id} are still stopping. Try again in a moment.")
    for earlier in rows.select(tx, "retry_of = ?", (failed_id,)):
        return earlier
    failed.wake_at = None
    rows.save(tx, failed)
    new = run_id()
    return _retry(tx, failed, new, new, None)


def _retry(tx: Transaction, failed: RunRow, new: str, root: str, parent: str | None) -> RunRow:
    events = rows.journal(tx, failed.id)
    require_content(events[0], "retry it")
    prefix = retry_prefix(events)
    settled = {event.key for event in prefix if event.type == "child.completed"}
    has_children = any(event.type == "child.started" for event in prefix)  # most members of a family have none
    found = rows.select(tx, f"parent IN ({_TRIES})", (failed.id,)) if has_children else ()
    own_children = {child.id: child for child in found}
    inherited: list[Entry] = []
    children: list[tuple[RunRow, str]] = []
    for event in prefix:
        data = event.data
        if event.type == "child.started" and event.key not in settled and not data.get("held"):
            if not (child := own_children.get(data["run"])):
                continue  # it belongs to the run that this one was forked from, so it starts afresh
            if child.status == "completed":  # it ended too late for its parent to hear
                ending = rows.journal(tx, child.id, child.seq - 1)[0].data
                report = {"key": event.key, "run": child.id, "status": child.status, **ending}
                inherited += [(event.type, data), ("child.completed", report)]
                continue
            children.append((child, run_id()))
            data = {**data, "run": children[-1][1]}
        inherited.append((event.type, data))
    run = replace(
        _successor(tx, failed, new),
        root=root,
        parent=parent,
        parent_key=failed.parent_key,
        depth=failed.depth,
        retry_of=failed.id,
        dependants=len(children),
    )
    queued = {"lineage": failed.id, **events[0].data, "retry_of": failed.id, "inherited": len(inherited) + 1}
    queued["retries"] = queued.get("retries", 0) + 1
    run = submit(tx, Submission(run, queued, inherited=inherited)).run
    for child, child_id in children:
        _retry(tx, child, child_id, root, new)
    return run


def fork(
    tx: Transaction,
    origin_id: str,
    at: int | None,
    messages: Sequence[Any],
    options: dict[str, Any],
    *,
    key: str | None = None,
    titles: bool = False,
    uploads: Sequence[str] = (),
) -> RunRow:
    """Start a run that shares another's past up to `at`. In a conversation, it begins a new one."""
    origin, events = rows.get(tx, origin_id), rows.journal(tx, origin_id)
    require_content(events[0], "fork it")
    if at is not None and not 1 <= at <= len(events):
        raise UsageError(f"Run {origin_id} has events 1 to {len(events)}, so it cannot be forked at {at}.")
    inherited = [
        (event.type, event.data | {"forked": True} if event.data.get("outcome") == "unknown" else event.data)
        for event in fork_prefix(events, at or len(events))
    ]
    inherited += [("message.received", {"message": message}) for message in messages]
    run = _successor(tx, origin, run_id())
    run.conversation = (f"conv_{digest([origin_id, key])}" if key else new_id("conv")) if origin.turn else None
    if run.conversation:
        open_conversation(tx, run, origin)
    queued = {key: value for key, value in events[0].data.items() if key not in ("lineage", "retry_of", "retries")}
    # A call that was cut off after the fork point may have taken effect all the same.
    unknown = [*queued.get("unknown_calls", ()), *unknown_calls(events)]
    queued |= {"fork_of": origin_id, "inherited": len(inherited) + 1, "unknown_calls": unknown, **options}
    request = origin_id, at, messages, options  # the origin may have gone on by the time that it is repeated
    new = Submission(run, queued, "queue", key, inherited=inherited, titles=titles, request=request, uploads=uploads)
    return submit(tx, new).run


def _successor(tx: Transaction, old: RunRow, new: str) -> RunRow:
    owner = old.tenant, old.user_id, old.conversation
    queue = "default" if old.queue == claims.OWN_QUEUE else old.queue  # nobody has adopted the new family
    return RunRow(new, old.program, new, tx.time, *owner, queue=queue, priority=old.priority)


def _use_key(tx: Transaction, submission: Submission) -> str | None:
    """Reserve the idempotency key, or return the run that it already stands for."""
    run = submission.run
    key = run.tenant, run.user_id, submission.idempotency_key
    request = submission.request or {
        name: value for name, value in submission.queued.items() if name not in ("trace", "by")
    }
    body = digest([run.program, run.conversation, request])
    reserve = """INSERT INTO perdure_keys (tenant, user_id, key, digest, run) VALUES (?, ?, ?, ?, ?)
                 ON CONFLICT DO NOTHING RETURNING run"""
    if tx.row(reserve, (*key, body, run.id)):
        return None
    earlier_body, earlier = tx.row(
        "SELECT digest, run FROM perdure_keys WHERE tenant = ? AND user_id = ? AND key = ?", key
    )
    if earlier_body != body:
        raise Conflict(f"The idempotency key {key[2]!r} was used for a different request. Use a new key.")
    return str(earlier)


def run_of_key(tx: Transaction, tenant: str, user: str, first: str, last: str) -> str | None:
    """The run that stands for the greatest of a user's idempotency keys from `first` to `last`."""
    sql = "SELECT run FROM perdure_keys WHERE tenant = ? AND user_id = ? AND key BETWEEN ? AND ? ORDER BY key DESC"
    found = tx.row(f"{sql} LIMIT 1", (tenant, user, first, last))
    return str(found[0]) if found else None


def open_conversation(tx: Transaction, run: RunRow, base: RunRow | None = None) -> None:
    """Lock a run's conversation, creating it if it is new. With `base`, it inherits the turns before that run."""
    history = (base.conversation, base.turn) if base else (None, None)
    tx.run(
        """INSERT INTO perdure_conversations (tenant, user_id, id, base, base_turn, created_at, updated_at, uid, turns)
           VALUES (?, ?, ?, ?, ?, ?, ?, ?, 0)
           ON CONFLICT (tenant, user_id, id) DO UPDATE SET updated_at = excluded.updated_at""",
        (run.tenant, run.user_id, run.conversation, *history, tx.time, tx.time, run.id),
    )


def _steer(tx: Transaction, active: RunRow, submission: Submission) -> Claim:
    lifecycle.send(tx, active.id, submission.queued["input"], submission.uploads)
    tx.run("UPDATE perdure_keys SET run = ? WHERE run = ?", (active.id, submission.run.id))
    return Claim(active, [])


def _make_way(tx: Transaction, active: RunRow, on_busy: OnBusy) -> None:
    if on_busy == "reject":
        raise Conflict(
            f"Conversation {active.conversation!r} is busy with run {active.id}. Wait for it to end.", code="busy"
        )
    if on_busy == "interrupt":
        for run in reversed(lifecycle.open_turns(tx, active, active.turn or 0)):
            lifecycle.request_stop(tx, run.id, "cancel")


def take_turn(tx: Transaction, run: RunRow, input: Any = None) -> bool:
    """Give a run the next place in its conversation, and say whether it may start now."""
    text = input[0] if isinstance(input, list) and input else input
    title = (
        " ".join("".join(filter(str.isprintable, word)) for word in text[:80].split()) if isinstance(text, str) else ""
    )
    run.turn, active = tx.row(
        """UPDATE perdure_conversations SET turns = turns + 1, active_run = coalesce(active_run, ?),
               title = coalesce(title, ?), updated_at = ?
           WHERE tenant = ? AND user_id = ? AND id = ? RETURNING turns, active_run""",
        (None if run.ended else run.id, title or None, tx.time, run.tenant, run.user_id, run.conversation),
    )
    return bool(active == run.id)
