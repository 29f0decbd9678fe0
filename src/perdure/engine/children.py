"""Child runs. A child is inserted in the transaction that stores its parent's `child.started`."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from perdure.core import clock
from perdure.core.errors import LimitExceeded, RunCancelled, RunFailed, UsageError
from perdure.core.events import Event
from perdure.core.ids import run_id
from perdure.engine import steps, taps
from perdure.engine.journal import persist
from perdure.engine.program import HasProgram, Program, Scope, as_program, register
from perdure.engine.submitting import check_options, choose
from perdure.store import submissions, workers
from perdure.store.claims import Claim
from perdure.store.leases import Joint
from perdure.store.rows import RunRow
from perdure.store.submissions import Submission

if TYPE_CHECKING:
    from perdure.engine.attempt import Attempt


async def enlist(attempt: "Attempt", program: Program | HasProgram | str) -> str:
    """Return a program's name, once it is sure that a worker will be able to run it."""
    scope = attempt.scope
    name = program if isinstance(program, str) else as_program(program).name
    if not isinstance(program, str) and (scope.open or name in scope.programs):
        register(scope.programs, [program])
    if name not in scope.programs and attempt.worker.suppliers:
        await persist(attempt.worker.refresh)
    if name not in scope.programs and (attempt.run.held or name not in await attempt.read(workers.programs)):
        raise UsageError(f"No worker has the program {name!r}. Add it to the list given to Runtime.")
    return name


def new_child(attempt: "Attempt", key: str, name: str, queued: dict[str, Any], held: bool = False) -> Submission:
    """A held child runs here and now, in its caller's slot. So do the children of such a run."""
    parent, limit = attempt.run, attempt.limits.child_depth
    if parent.depth >= limit:
        raise LimitExceeded(f"Child runs are already {limit} deep. Flatten the work, or raise Limits.child_depth.")
    child = RunRow(
        run_id(),
        name,
        parent.root,
        clock.now(),
        parent.tenant,
        parent.user_id,
        parent.conversation,
        parent=parent.id,
        parent_key=key,
        depth=parent.depth + 1,
        held=int(held or parent.held),
        queue=parent.queue,
        priority=parent.priority,
    )
    queued = {key: attempt.queued[key] for key in ("metadata", "budgets") if key in attempt.queued} | queued
    queued |= taps.trace()
    return Submission(child, queued, claimant=attempt.worker.claimant if child.held else None)


async def start_child(attempt: "Attempt", submission: Submission, scope: Scope | None = None, **more: Any) -> Event:
    """Returns `child.started`. `scope` is for a held child that does not share its parent's."""
    child = submission.run
    data = {"key": child.parent_key, "run": child.id, "program": child.program, "held": bool(child.held), **more}
    started = attempt.record("child.started", data, Joint(submissions.start_children, submission))

    async def launch(asked_at: float) -> None:
        await attempt.journal.commit()
        if attempt.journal.stored >= (started.seq or 0):
            queued = Event(child.id, 1, "run.queued", child.created_at, submission.queued)
            claim = Claim(replace(child, status="running", epoch=1, seq=1), [queued])
            attempt.worker.launch(claim, asked_at, scope or attempt.scope)

    if child.held:  # if the caller is cancelled now, the child must still be there to hear that
        await asyncio.shield(attempt.worker.spawn(launch(time.monotonic())))
        attempt.check()
    return started


async def child_report(attempt: "Attempt", started: Event) -> dict[str, Any]:
    """Wait for a child to end, and return the data of `child.completed`."""
    what = {"type": "child", "run": started.data["run"]}
    completed = await attempt.wait("child.completed", started.data["key"], what)
    assert completed
    return completed.data


class SpawnOptions(TypedDict, total=False):
    model: str | None
    """A `provider:name` in place of the child agent's own."""
    metadata: Mapping[str, Any] | None
    """Laid over what the child inherits."""
    priority: Literal["critical", "high", "normal", "low"] | None
    """The default is its parent's."""
    timeout: float | timedelta | None
    """Seconds until the child fails with the code `deadline`."""
    envelope: Mapping[str, Any] | None
    """JSON about the job, which the child finds in `ctx.envelope`. Its own children do not inherit it."""


async def spawn(
    attempt: "Attempt", key: str, program: Program | HasProgram | str, input: Any, options: SpawnOptions
) -> Event:
    """Start the child that has this key, unless that was done before, and return `child.started`."""
    check_options(options, SpawnOptions.__optional_keys__)
    started, arguments = attempt.journal.find("child.started", key), steps.fingerprint([input])
    name = await enlist(attempt, program)
    steps.check_same(attempt, started, arguments, f"The call of {name!r}")
    if started:
        return started
    about = (
        {"envelope": attempt.scope.accept("", envelope, "envelope")} if (envelope := options.get("envelope")) else {}
    )
    child = new_child(attempt, key, name, {"input": attempt.scope.first_input(name, input), **about})
    choose(attempt.scope, child.run, child.queued, options)
    return await start_child(attempt, child, arguments=arguments, **about)


def raise_unless_completed(run: str, status: str, data: dict[str, Any]) -> None:
    if status == "failed":
        raise RunFailed(data["error"]["message"], code=data["error"]["code"], run=run)
    if status == "cancelled":
        raise RunCancelled(f"Run {run} was cancelled.")
