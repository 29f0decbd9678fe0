"""What a run may do to other runs. It reaches only those of its own tenant and user."""

from functools import partial
from typing import TYPE_CHECKING, Any

from perdure.core.errors import Conflict
from perdure.core.events import ENDED, Event
from perdure.core.ids import check_name
from perdure.engine.journal import persist
from perdure.engine.submitting import new_submission
from perdure.store import lifecycle, owned, reads, rows
from perdure.store.rows import RunRow
from perdure.store.transaction import Transaction

if TYPE_CHECKING:
    from perdure.engine.attempt import Attempt
    from perdure.engine.run import Run


async def _row(attempt: "Attempt", run_id: str) -> RunRow:
    def read(tx: Transaction) -> RunRow:
        # From the store, since an anonymous user's runs change hands at login.
        (own,) = rows.some(tx, [attempt.run.id]) or (attempt.run,)
        return owned.run(tx, owned.Owner(own.tenant, own.user_id), check_name("run id", run_id))

    await attempt.commit()  # it may be a child that was only just started
    if not attempt.worker.db.durable:
        await attempt.worker.flush(attempt.run.root)
    return await attempt.read(read)


async def get_run(attempt: "Attempt", run_id: str) -> "Run":
    from perdure.engine.run import Run  # which imports this module, by way of the worker

    return Run(attempt.worker, await _row(attempt, run_id), attempt.scope)


async def events(attempt: "Attempt", type: str, run_id: str | None, earlier: bool) -> list[Event]:
    if run_id is None:
        run, found = attempt.run, [event for event in attempt.journal.events if event.type == type]
    else:
        run = await _row(attempt, run_id)
        found = await attempt.read(reads.of_type, run_id, type)
    if earlier and run.conversation and run.turn:
        found[:0] = await attempt.read(reads.history, run.tenant, run.user_id, run.conversation, run.turn, only=type)
    return found


async def send(attempt: "Attempt", key: str, run_id: str, message: Any, watchers: bool) -> bool:
    """The message is delivered in the transaction that stores the step, so it goes exactly once."""
    if not (sent := attempt.journal.find("step.completed", key)):
        run = await get_run(attempt, run_id)
        deliver = lifecycle.tell_watchers if watchers else lifecycle.tell
        effect = partial(deliver, run_id=run_id, message=await run._accept(message))
        taken = run.last_status not in ENDED
        sent = attempt.record("step.completed", {"key": key, "name": "send", "result": taken, "to": run_id}, effect)
    return bool(sent.data["result"])


async def watch(attempt: "Attempt", run_id: str) -> bool:
    await _row(attempt, run_id)
    return await persist(partial(attempt.worker.db.write, lifecycle.watch, run_id, attempt.run.id))


async def turns_since_root(attempt: "Attempt") -> tuple[list[str], str | None]:
    """The turns of a run's conversation from its root on, and the first of them that has not ended."""

    def read(tx: Transaction) -> list[RunRow]:
        root = rows.get(tx, attempt.run.root)
        where = "tenant = ? AND user_id = ? AND conversation = ? AND turn >= ? ORDER BY turn"
        return rows.select(tx, where, (root.tenant, root.user_id, root.conversation, root.turn))

    turns = await attempt.read(read)
    return [turn.id for turn in turns], next((turn.id for turn in turns if not turn.ended), None)


async def follow_up(attempt: "Attempt", key: str, message: str, most_in_a_row: int) -> bool:
    """Add a turn like its root's to a run's conversation, once for each key. Gives False while that is busy."""
    root = await _row(attempt, attempt.run.root)
    (queued,) = await events(attempt, "run.queued", root.id, False)
    if (in_a_row := queued.data.get("unprompted", 0) + 1) > most_in_a_row:
        return True
    submission = new_submission(attempt.scope, root.program, message, {"on_busy": "reject", "idempotency_key": key})
    run = submission.run
    run.tenant, run.user_id, run.conversation = root.tenant, root.user_id, root.conversation
    run.queue, run.priority = root.queue, root.priority
    kept = "metadata", "model", "retry", "timeout", "by"
    submission.queued |= {name: queued.data[name] for name in kept if name in queued.data} | {"unprompted": in_a_row}
    submission.guard = partial(rows.get, run_id=root.id)  # or it could bring back an erased conversation
    try:
        await persist(partial(attempt.worker.submit, submission))
    except Conflict as error:
        return error.code != "busy"
    return True
