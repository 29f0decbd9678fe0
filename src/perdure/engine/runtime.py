"""The front door: a database, the programs that this process knows, and a worker."""

import asyncio
import os
import signal
import socket
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import suppress
from contextvars import copy_context
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack, get_args

from perdure.core import clock, content
from perdure.core.errors import Conflict, NotFound, StoreError, UsageError
from perdure.core.events import Status
from perdure.core.history import Transcript
from perdure.core.ids import check_name, new_id
from perdure.core.limits import Limits
from perdure.core.messages import Message
from perdure.core.usage import Usage
from perdure.engine.content import drop_content, keep_dropping
from perdure.engine.context import Context
from perdure.engine.hints import Hints
from perdure.engine.program import HasProgram, Program, Scope, register
from perdure.engine.run import Run, RunInfo
from perdure.engine.schedules import Schedule, keep_pruning, keep_schedule
from perdure.engine.storage import Storage
from perdure.engine.submitting import SubmitOptions, new_submission, one_of, owner
from perdure.engine.threads import block_on
from perdure.engine.webhooks import Webhook, deliver
from perdure.engine.worker import Worker
from perdure.store import erasure, holds, outbox, reads, rows, workers
from perdure.store.claims import ENDLESS, OWN_QUEUE, Claimant
from perdure.store.database import Database, connect, database_url
from perdure.store.transaction import Notice, Transaction
from perdure.store.workers import WorkerInfo

P = ParamSpec("P")
T = TypeVar("T")


def _setting(given: float | None, variable: str, least: float, most: float) -> float | None:
    setting = given if given is not None else os.environ.get(variable) or None
    with suppress(ValueError):
        if setting is None or least <= float(setting) <= most:
            return None if setting is None else float(setting)
    raise UsageError(f"{variable}, or its argument, must be a number from {least:g} to {most:g}, not {setting!r}.")


class Runtime:
    """Use it as `async with`, or from sync code as `with`. While it is open, it executes runs.

    Args:
        programs: Agents and workflows. Those that they reach are registered with them.
        database: A URL. The default is `PERDURE_DATABASE_URL`, else a SQLite file under `.perdure/`.
        concurrency: How many runs execute here at once. With 0, it only submits and watches.
        deps: Builds `ctx.deps` from the context on each attempt. An async generator can clean up after it.
        queues: The queues to take runs from. The default is all of them.
        own_runs_only: Execute only what was submitted, retried, forked or adopted through this runtime.
        schedules: Runs to submit on a cron schedule.
        retention: Prune, every hour, what has been over for this long. The default is `PERDURE_RETENTION_DAYS`,
            else to keep everything.
        metadata_only: Keep prompts and outputs from operators, and drop them once no run needs them. The default is
            `PERDURE_METADATA_ONLY`.
        webhooks: Where to report runs that end or need a person.
        dispatch: Takes the id and queue of each run that is ready, for an outside engine to deliver to
            `advance`. The runtime then claims nothing by itself.
    """

    def __init__(
        self,
        programs: Iterable[Program | HasProgram] = (),
        *,
        database: str | Database | None = None,
        concurrency: int = 100,
        deps: Callable[[Context], Any] | None = None,
        limits: Limits | None = None,
        queues: Sequence[str] | None = None,
        lease_seconds: float | None = None,
        own_runs_only: bool = False,
        schedules: Iterable[Schedule] = (),
        retention: float | timedelta | None = None,
        metadata_only: bool | None = None,
        webhooks: Iterable[Webhook] = (),
        dispatch: Callable[[str, str], object] | None = None,
    ) -> None:
        if not isinstance(programs, Iterable):
            raise UsageError("A runtime takes a list of agents and workflows, as in Runtime([agent]).")
        if deps is not None and not callable(deps):
            raise UsageError("`deps` must be a function of the context, as in deps=lambda ctx: client.")
        if concurrency < 0 or isinstance(queues, str):
            raise UsageError("`concurrency` must be 0 or more, and `queues` a list of names.")
        self.programs: dict[str, Program] = {}
        register(self.programs, programs)
        self.schedules, self._webhooks = list(schedules), list(webhooks)
        register(self.programs, (item.program for item in self.schedules if not isinstance(item.program, str)))
        if len({schedule.name for schedule in self.schedules}) < len(self.schedules):
            raise UsageError("Two schedules have the same name. Rename one.")
        if len({webhook.id for webhook in self._webhooks}) < len(self._webhooks):
            raise UsageError("Two webhooks have the same URL. Keep one.")
        named = database is None or isinstance(database, str)
        self._borrowed: Database | None = None if named else database  # type: ignore[assignment]
        self.database: str | None = database if named else "memory:"  # type: ignore[assignment]
        self.concurrency, self.queues = concurrency, queues
        self.own_runs_only, self.dispatch = own_runs_only, dispatch
        """These five can be changed until the runtime is opened."""
        self._deps, self.limits = deps, limits or Limits()
        self._lease_seconds = _setting(lease_seconds, "PERDURE_LEASE_SECONDS", 0.1, 86_400) or 15
        if isinstance(retention, int | float) and retention < 86_400:  # taken for days, it would erase nearly all
            raise UsageError(f"`retention` needs its unit, as in retention=timedelta(days={retention:g}).")
        days = None if retention is None else clock.seconds_of(retention) / 86_400
        self._retention_days = _setting(days, "PERDURE_RETENTION_DAYS", 1e-6, 1e5)
        self.metadata_only = content.metadata_only(metadata_only)
        self.before_attempt: Callable[[Context], Awaitable[None]] | None = None
        self._opened: Worker | None = None

    async def __aenter__(self) -> Self:
        if self._opened:
            raise UsageError("This runtime is already open.")
        url, queues = database_url(self.database), list(self.queues) if self.queues else None
        db = self._borrowed or connect(url, self._lease_seconds)
        names = list(self.programs) if self.concurrency or self.dispatch else []
        claimant = Claimant(new_id("worker"), self._lease_seconds if db.durable else ENDLESS, names, queues)
        scope = Scope(self.programs, self._deps, self.limits, copy_context(), self.before_attempt)
        worker = Worker(db, claimant, 0 if self.dispatch else self.concurrency, scope)
        worker.metadata_only = self.metadata_only
        worker.dispatch, worker.hints = self.dispatch, Hints.of(worker, url)
        adopted = worker.scopes.keys()
        worker.claimant = replace(worker.claimant, adopted=adopted, roots=adopted if self.own_runs_only else None)
        await worker.db.open(worker.notice)
        self._opened = worker
        try:
            if names and not self.own_runs_only:
                info = WorkerInfo(claimant.id, socket.gethostname(), os.getpid(), names, queues, worker.concurrency)
                redacting = [name for name in names if getattr(self.programs[name], "redact", None)]
                await worker.db.write(workers.announce, info, self._lease_seconds, redacting)
            await self._start_services(worker)
        except BaseException:
            await self.__aexit__()
            raise
        worker.start()
        worker.poke()
        return self

    async def _start_services(self, worker: Worker) -> None:
        if worker.hints:
            worker.serve(worker.hints.connect())
            await worker.hints.tried.wait()
        if self.metadata_only:
            worker.serve(keep_dropping(worker))
        if self.own_runs_only:  # a command that is about to exit keeps nobody's time
            return
        for webhook in self._webhooks:
            await worker.db.write(outbox.subscribe, [webhook.id])
            worker.serve(deliver(worker.db, webhook))
        for schedule in self.schedules:
            await keep_schedule(worker, schedule)
        if self._retention_days:
            await keep_pruning(worker, partial(self.prune, self._retention_days * 86_400))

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
    def is_open(self) -> bool:
        return self._opened is not None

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

    async def hand_over(self) -> None:
        """Stop executing, as leaving the runtime would, but stay open to submit and watch."""
        await self._worker.at_home(self._worker.hand_over())

    async def drain(self) -> None:
        """Return once every run that this runtime could execute has ended or waits. It is meant for tests."""
        await self._worker.at_home(self._worker.drain())

    # Runs

    async def submit(
        self, program: str | Program | HasProgram, input: Any = None, **options: Unpack[SubmitOptions]
    ) -> Run:
        """Store a run. Once this returns, the run will end, whichever processes die."""
        worker = self._worker
        if worker.suppliers and isinstance(program, str):
            await worker.at_home(worker.find(program))
        submission = new_submission(worker.scope, program, input, options)
        id, name = submission.run.id, submission.run.program
        if name not in self.programs:
            await self.read(workers.check_published, name, to_start=True, redacted=not isinstance(program, str))
        if own := self.own_runs_only or submission.run.queue == OWN_QUEUE:
            worker.scopes[id] = worker.scope
        stored = Run(worker, await worker.at_home(worker.submit(submission)))
        if own and stored.id != id:
            del worker.scopes[id]
            self.adopt(stored)
        return stored

    def submit_sync(
        self, program: str | Program | HasProgram, input: Any = None, **options: Unpack[SubmitOptions]
    ) -> Run:
        return self.sync(self.submit(program, input, **options))

    async def get(self, run_id: str) -> Run:
        """The run with this id, from any process. Raises `NotFound`."""
        return Run(self._worker, await self.read(rows.get, check_name("run id", run_id)))

    def adopt(self, run: Run) -> None:
        """Count a run's family among this runtime's own."""
        self._worker.scopes[run.root] = self._worker.scope
        self._worker.notice(Notice(anything=True))

    def release(self, run: Run) -> None:
        """Undo `adopt` for a family that is over. Every claim names the families that are left."""
        self._worker.scopes.pop(run.root, None)

    async def advance(self, run_id: str, *, family: bool = False) -> Status | None:
        """Execute a run here until it ends or waits, and return its status, or None if it was erased.

        An outside engine may call this any number of times, from anywhere. A call that finds nothing to do, or
        finds the run held elsewhere, returns at once. With `family`, its descendants are executed too.
        """
        worker = self._worker

        async def advance() -> None:
            await asyncio.shield(worker.spawn(worker.advance(check_name("run id", run_id), family)))

        with suppress(NotFound):
            await worker.at_home(advance())
            return (await self.read(rows.get, run_id)).status
        return None

    async def retry_failed(
        self, code: str, *, program: str | None = None, tenant: str | None = None, since: datetime | None = None
    ) -> list[Run]:
        """Retry every run that failed with this code, unless it has a retry or its conversation has moved on."""
        equal = _given(error_code=code, program=program, tenant=tenant)
        retries, start = [], since.timestamp() if since else 0
        for run_id in await self.read(reads.unretried, equal, start):  # in order, which a conversation's turns keep
            with suppress(Conflict, NotFound):  # its children are still stopping, or it was just erased
                retries.append(await (await self.get(run_id)).retry())
        return retries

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
        status = status and one_of("status", status, get_args(Status))  # type: ignore[assignment]
        equal = _given(
            program=program,
            status=status,
            user_id=user,
            tenant=tenant,
            conversation=conversation,
            error_code=error_code,
        )
        return await self.read(lambda tx: [RunInfo.read(tx, run) for run in reads.runs(tx, equal, before, limit)])

    async def history(self, conversation: str, *, user: str | None = None, tenant: str | None = None) -> list[Message]:
        """Every message of a conversation, those that were since summarised included."""
        name = check_name("conversation", conversation)
        events = await self.read(reads.history, *owner(tenant, user), name, None)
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
        return await self.read(reads.usage, equal, since.timestamp() if since else 0)

    def live_updates(self) -> str:
        """How this process learns of what others commit, in words."""
        hints = self._worker.hints
        if hints and not hints.arriving:
            remedy = "set PERDURE_LISTEN_URL to a direct connection" if hints.carrier == "PostgreSQL" else "start it"
            return f"polling every 0.1 s, because nothing can be heard from {hints.carrier}: {remedy}"
        return f"notified by {hints.carrier if hints else 'SQLite'}"

    async def workers(self) -> list[WorkerInfo]:
        """The workers that are alive, in any process."""
        return await self.read(workers.alive)

    # Programs

    async def set_state(self, program: str, state: holds.State) -> None:
        """In every process: "paused" makes a program's runs wait, and "stopped" cancels them and refuses new ones."""
        if check_name("program's name", program) not in self.programs and program not in await self.read(
            workers.programs
        ):
            raise NotFound(f"No worker has ever had a program named {program!r}.")
        one_of("state", state, get_args(holds.State))
        await self.write(holds.set_state, program, state)
        while await self.write(holds.cancel_some, program):
            pass
        await self._worker.at_home(self._worker.catch_up())

    async def refresh(self) -> None:
        """Bring `programs` up to date with the agents that are stored as data. With no catalog it does nothing."""
        if self._worker.suppliers:
            await self._worker.at_home(self._worker.refresh())

    # Data

    def storage(
        self, *, tenant: str | None = None, user: str | None = None, conversation: str | None = None
    ) -> Storage:
        """What `ctx.storage` is in the runs of this owner."""
        return Storage.on(self.read, self.write).owned_by(tenant=tenant, user=user, conversation=conversation)

    async def export(self, *run_ids: str) -> dict[str, Any]:
        """The runs and their families as one JSON document."""
        from perdure.store import archive  # its models take long to build

        ids = [check_name("run id", run_id) for run_id in run_ids]
        return await self.read(archive.export, ids, content=not self.metadata_only)

    async def import_runs(self, document: Mapping[str, Any]) -> list[Run]:
        """Add an export, whole or not at all. Runs that had not ended arrive paused."""
        from perdure.store import archive

        return [Run(self._worker, row) for row in await self.write(archive.restore, archive.parse(document))]

    async def erase(
        self, *, user: str | None = None, tenant: str | None = None, conversation: str | None = None
    ) -> int:
        """Erase one conversation of a user, or all that belongs to the user. Returns how many runs went."""
        if conversation is not None:
            name = check_name("conversation", conversation)
            count = await self.write(erasure.erase_conversation, *owner(tenant, user), name)
            if not count and user is None and (others := await self.runs(conversation=name, tenant=tenant, limit=1)):
                named = {"user": others[0].user, "tenant": others[0].tenant}
                whose = " of ".join(f"{kind} {name!r}" for kind, name in named.items() if name)
                raise UsageError(f"Nothing was erased: a conversation {name!r} belongs to {whose}. Name its owner too.")
            return count
        if user is None:
            raise UsageError("Name the user or the conversation to erase.")
        return await self.write(erasure.erase_user, *owner(tenant, user))

    async def prune(self, older_than: float | timedelta) -> int:
        """Erase what has been over for this long, in whole conversations and families. Returns how many runs went."""
        before, total = clock.now() - clock.seconds_of(older_than), 0
        while count := await self.write(erasure.prune, before, 200):
            total += count
        return total

    async def drop_content(self) -> int:
        """Do now what metadata-only mode does every minute. Returns how many conversations and families lost theirs."""
        return await drop_content(self._worker)

    # For Perdure's own doors. The store's operations are not part of the public API.

    def notice(self, notice: Notice) -> None:
        """Hear of a commit that was made on another connection of this process."""
        if self._opened:
            self._opened.notice(notice)

    def handle(self, row: rows.RunRow) -> Run:
        return Run(self._worker, row)

    async def read(self, op: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._worker.query(self._worker.db.read(op, *args, **kwargs))

    async def write(self, op: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._worker.query(self._worker.db.write(op, *args, **kwargs))


def _given(**columns: str | None) -> dict[str, str]:
    given = {name: check_name(name.removesuffix("_id"), value) for name, value in columns.items() if value is not None}
    return {"tenant": "", **given} if "user_id" in given else given  # users of two tenants may share a name
