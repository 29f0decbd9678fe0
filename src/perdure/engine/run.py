"""A handle on a run. It holds no state, so every process that has one sees and does the same."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property, partial
from typing import Any, Concatenate, Generic, Literal, ParamSpec

from typing_extensions import TypeVar

from perdure.core.content import require_content
from perdure.core.errors import NotFound, UsageError
from perdure.core.events import Event, Status
from perdure.core.history import Transcript
from perdure.core.ids import check_name
from perdure.core.jsontext import plain
from perdure.core.messages import Message
from perdure.core.usage import Usage
from perdure.engine.branch import current
from perdure.engine.children import raise_unless_completed
from perdure.engine.journal import log, persist, persist_once
from perdure.engine.program import Program, Scope, read_output
from perdure.engine.threads import block_on
from perdure.engine.worker import Worker
from perdure.store import lifecycle, reads, requests, rows, submissions, workers
from perdure.store.rows import RunRow
from perdure.store.transaction import Transaction

P = ParamSpec("P")
T = TypeVar("T", default=Any)


@dataclass(frozen=True)
class Result(Generic[T]):
    output: T
    usage: Usage
    """With that of its children."""
    events: list[Event] = field(repr=False)

    @cached_property
    def messages(self) -> list[Message]:
        """The `history` that the run was given, then its own messages."""
        return Transcript(self.events).prompt()

    @staticmethod
    def check(ending: Event) -> None:
        raise_unless_completed(ending.run, ending.type.removeprefix("run."), ending.data)

    @staticmethod
    def of(program: Program | None, events: list[Event]) -> "Result":
        Result.check(events[-1])
        require_content(events[-1], "give its result")
        return Result(read_output(program, events[-1].data), Usage(**events[-1].data["usage"]), events)


@dataclass(frozen=True, slots=True)
class Pending:
    """An approval or a question that waits for a person."""

    kind: Literal["approval", "question"]
    id: str
    """What `approve`, `deny` or `answer` takes."""
    run: str
    """The run that asked, which may be a descendant."""
    needs: Literal["operator", "user"]
    expires_at: datetime
    name: str | None = None
    arguments: dict[str, Any] | None = None
    reason: str | None = None
    question: str | None = None
    options: list[Any] | None = None

    @property
    def call_id(self) -> str:
        return self.id

    @classmethod
    def of(cls, request: Event) -> "Pending":
        data = request.data
        return cls(
            "approval" if request.type == "approval.requested" else "question",
            requests.id_of(request),
            data.get("origin", request.run),
            data["needs"],
            datetime.fromtimestamp(data["expires_at"], UTC),
            *map(data.get, ("name", "arguments", "reason", "question", "options")),
        )


@dataclass(frozen=True, slots=True)
class RunInfo:
    """A run as it stood when it was read."""

    id: str
    program: str
    status: Status
    user: str | None
    tenant: str | None
    conversation: str | None
    parent: str | None
    queue: str
    priority: str
    created_at: datetime
    ended_at: datetime | None
    error_code: str | None
    usage: Usage
    """With that of its children."""

    @classmethod
    def read(cls, tx: Transaction, run: RunRow) -> "RunInfo":
        return cls(
            run.id,
            run.program,
            run.status,
            run.user_id or None,
            run.tenant or None,
            run.conversation,
            run.parent,
            run.queue,
            rows.PRIORITIES[run.priority],
            datetime.fromtimestamp(run.created_at, UTC),
            datetime.fromtimestamp(run.ended_at, UTC) if run.ended_at else None,
            run.error_code,
            rows.family_usage(tx, run) if run.dependants else run.usage,
        )


class Run:
    guard: Callable[[Transaction], None] | None = None
    """For Perdure's own doors: raises, in the same transaction, if no retry or fork may start now."""
    uploads: Sequence[str] = ()
    """For Perdure's own doors: the ids of the files that a message or a fork's input has copies of."""

    def __init__(self, worker: Worker, row: RunRow, scope: Scope | None = None) -> None:
        self._worker, self._scope = worker, scope or worker.scope_of(row)
        self._identify(row)

    def _identify(self, row: RunRow) -> None:
        self.id, self.root, self.program, self.conversation = row.id, row.root, row.program, row.conversation
        self.last_status = row.status
        """As it was when this handle was made."""

    def __repr__(self) -> str:
        return f"<Run {self.id} of {self.program}>"

    # Reading

    async def info(self) -> RunInfo:
        return await self._read(lambda tx: RunInfo.read(tx, rows.get(tx, self.id)))

    async def status(self) -> Status:
        return (await self.info()).status

    async def pending(self) -> list[Pending]:
        """The open approvals and questions of this run and its descendants."""
        return [Pending.of(request) for request in await self._read(requests.pending, self.id)]

    async def journal(self) -> list[Event]:
        """The events stored so far."""
        return await self._read(lambda tx: rows.journal(tx, rows.get(tx, self.id).id))

    async def events(self, after: int = 0, *, children: bool = False) -> AsyncGenerator[Event, None]:
        """Stored events past `after`, then live ones, until the run ends. Closing it never stops the run.

        With `children`, the events of descendants that start past `after` come too; `event.run` tells whose.
        """
        async with aclosing(self.batches(after, children=children)) as batches:
            async for batch in batches:
                for event in batch:
                    yield event

    def batches(self, after: int = 0, *, children: bool = False) -> AsyncGenerator[list[Event], None]:
        """The same as `events`, in lists of those that are ready together."""
        if after < 0:
            raise UsageError(f"`after` is the last seq that was seen, so it cannot be {after}.")
        worker = self._worker
        return worker.from_home(
            _family_batches(worker, self.id, after) if children else worker.feeds.follow(self.id, after)
        )

    async def result(self, *, timeout: float | None = None) -> Result:
        """Wait for the end. Raises `RunFailed`, `RunCancelled`, or `TimeoutError`, which leaves the run going.

        If its retry policy retries the run, this waits for that.
        """
        if timeout is None and self.conversation and self.last_status == "queued":  # it could be days, with no word
            read = partial(self._worker.db.read, reads.halted_before, self.id)
            if earlier := await self._worker.at_home(persist(read)):
                remedy = 'Decide or cancel that one, or submit with on_busy="interrupt".'
                log.warning(
                    "Run %s is behind run %s of its conversation, which waits for a person. %s",
                    self.id,
                    earlier,
                    remedy,
                )
        try:
            events = await asyncio.wait_for(self._worker.at_home(self._collect(self.id)), timeout)
        except TimeoutError:
            raise TimeoutError(
                f"Run {self.id} has not ended within {timeout} s. It goes on; see its status()."
            ) from None
        return Result.of(self._scope.programs.get(self.program), events)

    async def _collect(self, run_id: str) -> list[Event]:
        async with aclosing(self._worker.feeds.follow(run_id, 0, lazy=True)) as batches:
            events = [event async for batch in batches for event in batch]
        due = events[-1].data.get("retry_at")
        while due:
            retry, expected = await persist(partial(self._worker.db.read, reads.retry_of, run_id))
            if retry:
                return await self._collect(retry.id)
            if not expected:
                break
            await asyncio.sleep(0.25)
        return events

    def result_sync(self, *, timeout: float | None = None) -> Result:
        return block_on(self.result(timeout=timeout), self._worker.loop)

    # Deciding. The caller acts as an operator, unless it names the end user that it acts for.

    async def approve(
        self,
        call_id: str,
        *,
        arguments: dict[str, Any] | None = None,
        reason: str | None = None,
        by: str | None = None,
        as_user: str | None = None,
    ) -> None:
        """Let a call run, with other `arguments` if given. Saying the same twice does nothing."""
        if arguments is not None and not isinstance(arguments, dict):
            raise UsageError("Edited arguments must be a dict with one key for each parameter.")
        edit = {} if arguments is None else {"arguments": arguments}
        await self._decide("approval.requested", call_id, {"approved": True, "reason": reason, **edit}, by, as_user)

    async def deny(
        self, call_id: str, reason: str | None = None, *, by: str | None = None, as_user: str | None = None
    ) -> None:
        """Refuse a call. The model is told the reason."""
        await self._decide("approval.requested", call_id, {"approved": False, "reason": reason}, by, as_user)

    async def answer(self, id: str, answer: Any, *, by: str | None = None, as_user: str | None = None) -> None:
        await self._decide("question.asked", id, {"answer": self._scope.accept("", answer)}, by, as_user)

    async def _decide(self, type: str, id: str, decision: dict[str, Any], by: str | None, user: str | None) -> None:
        decision = plain({**decision, "by": by or user or "operator"}, "decision")
        await self._write(requests.decide, self.id, type, check_name("id", id), decision, user)

    # Steering

    async def send(self, message: Any) -> None:
        """Give a workflow a message to `receive`, or an agent one to read before its next model call."""
        await self._write(lifecycle.send, self.id, await self._accept(message), self.uploads)

    async def _accept(self, message: Any) -> Any:
        await self._check_published()
        return self._scope.accept(self.program, message)

    async def _check_published(self) -> None:
        if self.program not in self._scope.programs:
            await self._read(workers.check_published, self.program, to_start=False)

    async def cancel(self) -> None:
        """Stop the run and its descendants. It needs no worker, and what has ended stays as it is."""
        await self._write(lifecycle.cancel, self.id)

    async def pause(self) -> None:
        """Hold the run and its descendants once their calls in flight have finished."""
        await self._write(lifecycle.request_stop, self.id, "pause")

    async def resume(self) -> None:
        await self._write(lifecycle.resume, self.id)

    async def retry(self) -> "Run":
        """A new run that takes over from this failed or cancelled one, and repeats none of its finished work."""
        return await self._succeed(submissions.retry, self.id)

    async def fork(
        self,
        at: int | None = None,
        *,
        message: Any = None,
        model: str | None = None,
        input: Any = None,
        idempotency_key: str | None = None,
    ) -> "Run":
        """A new run that shares this one's whole rounds up to event `at`, and then goes its own way.

        A `message` follows what it shares. With another `input` it starts over, and shares only earlier turns.
        """
        messages = [] if message is None else [await self._accept(message)]
        options: dict[str, Any] = {"model": model} if model else {}
        if input is not None:
            if at not in (None, 1):
                raise UsageError("A fork with another `input` starts over. Leave out `at`, or send a `message`.")
            await self._check_published()
            at, options["input"] = 1, self._scope.first_input(self.program, input)
        titles = "input" in options and getattr(self._scope.programs.get(self.program), "converses", False)
        key = None if idempotency_key is None else check_name("idempotency key", idempotency_key)
        fork = partial(submissions.fork, key=key, titles=titles, uploads=self.uploads)
        return await self._succeed(fork, self.id, at, messages, options)

    async def _succeed(
        self, op: Callable[Concatenate[Transaction, P], RunRow], *args: P.args, **kwargs: P.kwargs
    ) -> "Run":
        worker = self._worker

        def guarded(tx: Transaction) -> RunRow:
            if self.guard:
                self.guard(tx)
            return op(tx, *args, **kwargs)

        async def start() -> Run:
            await worker.flush(self.root)
            row = await worker.db.write(guarded)
            if self._scope is not worker.scope or worker.claimant.roots is not None:
                worker.scopes[row.root] = self._scope
                worker.poke()
            return Run(worker, row)

        return await worker.at_home(start())

    async def _read(self, op: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        def read() -> Awaitable[T]:
            return self._worker.query(self._worker.db.read(op, *args, **kwargs), self.root)

        return await (persist(read) if current.get() else read())  # a run outlasts an outage, and a caller is told

    async def _write(self, op: Callable[Concatenate[Transaction, P], None], *args: P.args, **kwargs: P.kwargs) -> None:
        async def write() -> None:
            if current.get():
                await persist_once(self._worker.db.write, lambda tx: op(tx, *args, **kwargs))
            else:
                await self._worker.db.write(op, *args, **kwargs)
            await self._worker.catch_up()  # so that a run held here starts nothing after `cancel` returns

        await self._worker.at_home(write())


async def _family_batches(worker: Worker, root: str, after: int) -> AsyncGenerator[list[Event], None]:
    """A run's batches with its descendants' among them. Each child's come before its `child.completed`."""
    merged: asyncio.Queue[list[Event] | Exception] = asyncio.Queue(1)
    pumps: dict[str, asyncio.Task[None]] = {}

    async def pump(run_id: str, after: int) -> None:
        try:
            async with aclosing(worker.feeds.follow(run_id, after)) as batches:
                async for batch in batches:
                    for event in batch:
                        child = event.data.get("run", "") if event.type.startswith("child.") else ""
                        if event.type == "child.completed" and child in pumps:
                            await pumps[child]
                        await merged.put([event])
                        if event.type == "child.started":
                            pumps[child] = asyncio.create_task(pump(child, 0))
        except Exception as error:
            if run_id == root or not isinstance(error, NotFound):  # a fork names the children of its origin
                await merged.put(error)
        if run_id == root:
            await merged.put([])

    pumps[root] = asyncio.create_task(pump(root, after))
    try:
        while batch := await merged.get():
            if isinstance(batch, Exception):
                raise batch
            yield batch
    finally:
        for task in pumps.values():
            task.cancel()
