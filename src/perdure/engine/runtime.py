"""The front door: a database, the programs that this process knows, and a worker."""

import asyncio
import os
import signal
import socket
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import suppress
from contextvars import copy_context
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any, Concatenate, Literal, ParamSpec, Self, TypeVar, get_args

from perdure.core import clock
from perdure.core.errors import StoreError, UsageError
from perdure.core.events import Status
from perdure.core.history import Transcript, history_to_json
from perdure.core.ids import check_name, new_id, run_id
from perdure.core.limits import Limits
from perdure.core.messages import Message
from perdure.core.usage import Usage
from perdure.engine.context import Context, seconds_of
from perdure.engine.program import HasProgram, Program, Scope, as_program, register
from perdure.engine.run import Run, RunInfo
from perdure.engine.threads import block_on
from perdure.engine.worker import Worker
from perdure.store import archive, erasure, reads, rows, workers
from perdure.store.database import connect
from perdure.store.leases import Claimant
from perdure.store.rows import PRIORITIES, RunRow
from perdure.store.submissions import OnBusy, Submission
from perdure.store.transaction import Transaction
from perdure.store.workers import WorkerInfo

P = ParamSpec("P")
T = TypeVar("T")
Priority = Literal["critical", "high", "normal", "low"]


def queued_data(
    scope: Scope,
    name: str,
    input: Any,
    metadata: Mapping[str, Any] | None,
    history: Iterable[Message | Mapping[str, Any]] | None,
) -> dict[str, Any]:
    """The data of `run.queued`, checked and made plain."""
    data = {"input": scope.first_input(name, input)}
    if metadata:
        if not isinstance(metadata, Mapping):
            raise UsageError(f"Metadata must be a dict, not {type(metadata).__name__}.")
        data["metadata"] = scope.accept("", dict(metadata), "metadata")
    if history:
        data["history"] = history_to_json(history)
    return data


def owner(tenant: str | None, user: str | None) -> tuple[str, str]:
    return "" if tenant is None else check_name("tenant", tenant), "" if user is None else check_name("user", user)


def _one_of(what: str, value: str, allowed: Sequence[str]) -> str:
    if value not in allowed:
        raise UsageError(f"{what} must be one of {', '.join(allowed)}, not {value!r}.")
    return value


def _lease_seconds(given: float | None) -> float:
    setting = given if given is not None else os.environ.get("PERDURE_LEASE_SECONDS") or 15
    with suppress(ValueError):
        if 0.1 <= float(setting) <= 86_400:
            return float(setting)
    raise UsageError(f"The lease must be 0.1 to 86400 seconds, not {setting!r}. Check PERDURE_LEASE_SECONDS.")


class Runtime:
    """Use it as `async with`, or from sync code as `with`. While it is open, it executes runs.

    Args:
        programs: Agents and workflows. Those that they reach are registered with them.
        database: A URL. The default is `PERDURE_DATABASE_URL`, else a SQLite file under `.perdure/`.
        concurrency: How many runs execute here at once. With 0, it only submits and watches.
        deps: Builds `ctx.deps` from the context on each attempt. An async generator can clean up after it.
        queues: The queues to take runs from. The default is all of them.
        own_runs_only: Execute only what was submitted, retried, forked or adopted through this runtime.
    """

    def __init__(
        self,
        programs: Iterable[Program | HasProgram] = (),
        *,
        database: str | None = None,
        concurrency: int = 100,
        deps: Callable[[Context], Any] | None = None,
        limits: Limits | None = None,
        queues: Sequence[str] | None = None,
        lease_seconds: float | None = None,
        own_runs_only: bool = False,
    ) -> None:
        if deps is not None and not callable(deps):
            raise UsageError("`deps` must be a function of the context, as in deps=lambda ctx: client.")
        if concurrency < 0 or isinstance(queues, str):
            raise UsageError("`concurrency` must be 0 or more, and `queues` a list of names.")
        self.programs: dict[str, Program] = {}
        register(self.programs, programs)
        self._database, self._concurrency, self._deps, self._limits = (database, concurrency, deps, limits or Limits())
        self._queues, self._own_runs_only = queues and list(queues), own_runs_only
        self._lease_seconds = _lease_seconds(lease_seconds)
        self._published: set[str] = set()
        self._opened: Worker | None = None

    async def __aenter__(self) -> Self:
        if self._opened:
            raise UsageError("This runtime is already open.")
        names = list(self.programs) if self._concurrency else []
        claimant = Claimant(new_id("worker"), self._lease_seconds, names, self._queues or None)
        scope = Scope(self.programs, self._deps, self._limits, copy_context())
        worker = Worker(connect(self._database), claimant, self._concurrency, scope)
        if self._own_runs_only:
            worker.claimant = replace(claimant, roots=worker.scopes.keys())
        await worker.db.open(worker.notice)
        try:
            if names and not self._own_runs_only:
                queues = list(self._queues) if self._queues else None
                info = WorkerInfo(claimant.id, socket.gethostname(), os.getpid(), names, queues, self._concurrency)
                await worker.db.write(workers.announce, info, self._lease_seconds)
        except BaseException:
            await worker.db.close()
            raise
        self._opened = worker
        worker.start()
        worker.poke()
        return self

    async def __aexit__(self, *_: object) -> None:
        worker = self._worker
        try:
            await worker.close()
            with suppress(StoreError):
                await worker.db.write(workers.retire, worker.claimant.id)
        finally:
            self._opened = None
            await worker.db.close()
            worker.feeds.wake_all()  # they raise, rather than wait for ever

    def __enter__(self) -> Self:
        return block_on(self.__aenter__())

    def __exit__(self, *_: object) -> None:
        block_on(self.__aexit__())

    @property
    def _worker(self) -> Worker:
        if not self._opened:
            raise UsageError("This runtime is not open. Use it inside `async with Runtime(...) as runtime:`.")
        return self._opened

    def sync(self, call: Coroutine[Any, Any, T]) -> T:
        """Wait in sync code for any call on this runtime or its runs, as in `runtime.sync(run.cancel())`."""
        return block_on(call, self._opened.loop if self._opened else None)

    async def work(self) -> None:
        """Execute runs until SIGINT or SIGTERM. Leaving the runtime then hands them over."""
        if not self._opened:
            async with self:
                return await self.work()
        loop, stop = asyncio.get_running_loop(), asyncio.Event()
        earlier = {
            number: signal.signal(number, lambda *_: loop.call_soon_threadsafe(stop.set))
            for number in (signal.SIGINT, signal.SIGTERM)
        }
        try:
            await stop.wait()
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)
        return None

    # Runs

    async def submit(
        self,
        program: str | Program | HasProgram,
        input: Any = None,
        *,
        user: str | None = None,
        tenant: str | None = None,
        conversation: str | None = None,
        on_busy: OnBusy = "queue",
        idempotency_key: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        history: Iterable[Message | Mapping[str, Any]] | None = None,
        model: str | None = None,
        priority: Priority = "normal",
        queue: str = "default",
        delay: float | timedelta | None = None,
        timeout: float | timedelta | None = None,
    ) -> Run:
        """Store a run. Once this returns, the run will end, whichever processes die.

        Args:
            on_busy: What to do if the conversation has a run already: wait in the `queue`, `reject` this one,
                `interrupt` that one, or `steer` it with this input and return it.
            idempotency_key: The same key and request give the same run. Another request raises `Conflict`.
            model: A `provider:name` in place of the agent's own.
            delay: Seconds before the run may start.
            timeout: Seconds from its earliest start until the run fails with the code `deadline`.
        """
        worker, now = self._worker, clock.now()
        name = check_name("program's name", program if isinstance(program, str) else as_program(program).name)
        id = run_id()
        run = RunRow(id, name, id, now, *owner(tenant, user), queue=check_name("queue", queue))
        run.conversation = None if conversation is None else check_name("conversation", conversation)
        run.priority = PRIORITIES.index(_one_of("priority", priority, PRIORITIES))
        run.start_at = now + seconds_of(delay) if delay else None
        run.deadline_at = None if timeout is None else (run.start_at or now) + seconds_of(timeout)
        _one_of("on_busy", on_busy, get_args(OnBusy))
        key = None if idempotency_key is None else check_name("idempotency key", idempotency_key)
        queued = queued_data(worker.scope, name, input, metadata, history)
        if model is not None:
            queued["model"] = check_name("model", model)
        if name not in self.programs and name not in self._published:
            self._published = await self._read(workers.programs)
            if name not in self._published:
                known = ", ".join(sorted({*self.programs, *self._published})) or "none"
                raise UsageError(
                    f"No worker has ever had a program named {name!r} (known: {known}). Pass it to Runtime.",
                    code="unknown_program",
                )
        if self._own_runs_only:
            worker.scopes[id] = worker.scope
        stored = Run(worker, await worker.at_home(worker.submit(Submission(run, queued, on_busy, key))))
        if self._own_runs_only and stored.id != id:
            self.adopt(stored)
        return stored

    def submit_sync(self, program: str | Program | HasProgram, input: Any = None, **options: Any) -> Run:
        return self.sync(self.submit(program, input, **options))

    async def get(self, run_id: str) -> Run:
        """The run with this id, from any process. Raises `NotFound`."""
        return Run(self._worker, await self._read(rows.get, check_name("run id", run_id)))

    def adopt(self, run: Run) -> None:
        """Count a run's family among this runtime's own."""
        self._worker.scopes[run.root] = self._worker.scope
        self._worker.notice(None, True)

    async def runs(
        self,
        *,
        program: str | None = None,
        status: Status | None = None,
        user: str | None = None,
        tenant: str | None = None,
        conversation: str | None = None,
        error_code: str | None = None,
        before: str | None = None,
        limit: int = 50,
    ) -> list[RunInfo]:
        """Runs that are not children, newest first. For the next page, pass the last id as `before`."""
        status = status and _one_of("status", status, get_args(Status))  # type: ignore[assignment]
        equal = _given(
            program=program,
            status=status,
            user_id=user,
            tenant=tenant,
            conversation=conversation,
            error_code=error_code,
        )
        return await self._read(lambda tx: [RunInfo.read(tx, run) for run in reads.runs(tx, equal, before, limit)])

    async def history(self, conversation: str, *, user: str | None = None, tenant: str | None = None) -> list[Message]:
        """Every message of a conversation, those that were since summarised included."""
        name = check_name("conversation", conversation)
        events = await self._read(reads.history, *owner(tenant, user), name, None)
        return Transcript(event for event in events if event.type != "context.compacted").prompt()

    async def usage(
        self,
        *,
        user: str | None = None,
        tenant: str | None = None,
        program: str | None = None,
        since: datetime | None = None,
    ) -> Usage:
        """The total of the runs that match and were submitted since then, erased ones included."""
        equal = _given(user_id=user, tenant=tenant, program=program)
        return await self._read(reads.usage, equal, since.timestamp() if since else 0)

    async def workers(self) -> list[WorkerInfo]:
        """The workers that are alive, in any process."""
        return await self._read(workers.alive)

    # Data

    async def export(self, *run_ids: str) -> dict[str, Any]:
        """The runs and their families as one JSON document."""
        return await self._read(archive.export, [check_name("run id", run_id) for run_id in run_ids])

    async def import_runs(self, document: Mapping[str, Any]) -> list[Run]:
        """Add an export, whole or not at all. Runs that had not ended arrive paused."""
        return [Run(self._worker, row) for row in await self._write(archive.restore, archive.parse(document))]

    async def erase(
        self, *, user: str | None = None, tenant: str | None = None, conversation: str | None = None
    ) -> int:
        """Erase one conversation of a user, or all that belongs to the user. Returns how many runs went."""
        if conversation is not None:
            name = check_name("conversation", conversation)
            return await self._write(erasure.erase_conversation, *owner(tenant, user), name)
        if user is None:
            raise UsageError("Name the user or the conversation to erase.")
        return await self._write(erasure.erase_user, *owner(tenant, user))

    async def prune(self, older_than: float | timedelta) -> int:
        """Erase what has been over for this long, in whole conversations and families. Returns how many runs went."""
        before, total = clock.now() - seconds_of(older_than), 0
        while count := await self._write(erasure.prune, before, 200):
            total += count
        return total

    async def _read(self, op: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._worker.query(self._worker.db.read(op, *args, **kwargs))

    async def _write(self, op: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._worker.query(self._worker.db.write(op, *args, **kwargs))


def _given(**columns: str | None) -> dict[str, str]:
    return {name: check_name(name.removesuffix("_id"), value) for name, value in columns.items() if value is not None}
