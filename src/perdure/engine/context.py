"""What a program, a tool and a hook are given. Steps are matched to the journal by key, not by position.

Each durable method takes its key when it is called, not when it is awaited, so the order in which
concurrent work happens to finish can never swap two results.
"""

import asyncio
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Literal, Unpack, overload

from typing_extensions import TypeVar

from perdure.core import clock
from perdure.core.clock import seconds_of
from perdure.core.errors import Expired, RunCancelled, RunFailed, UsageError
from perdure.core.events import Event
from perdure.core.ids import new_id
from perdure.core.jsontext import clean, digest, plain
from perdure.core.usage import Usage
from perdure.engine import relations, steps
from perdure.engine.branch import Branch, Raised, current, current_step
from perdure.engine.children import SpawnOptions, child_report, raise_unless_completed, spawn
from perdure.engine.journal import warn_once
from perdure.engine.program import HasProgram, Program, read_output
from perdure.engine.storage import Storage, storage_of
from perdure.store import rows

if TYPE_CHECKING:
    from perdure.engine.attempt import Attempt
    from perdure.engine.run import Run

T = TypeVar("T")
Deps = TypeVar("Deps", default=Any)
Durable = Coroutine[Any, Any, T]


@dataclass(frozen=True, slots=True)
class Child:
    """A run that `ctx.spawn` started. Await it for its output."""

    id: str
    _output: Callable[[], Awaitable[Any]]

    def __await__(self) -> Generator[Any, None, Any]:
        return self._output().__await__()


class Context(Generic[Deps]):
    _key_of_run: str | None = None
    """Once it has been read between steps."""

    def __init__(self, attempt: "Attempt", call_id: str | None = None, tool: str | None = None) -> None:
        run = attempt.run
        self.attempt = attempt
        """The engine's side of this run. It is not part of the public API."""
        self.call_id, self.tool = call_id, tool
        """The tool call that this context is for, if any."""
        self.run_id, self.program, self.conversation = run.id, run.program, run.conversation
        self.user, self.tenant = run.user_id or None, run.tenant or None
        """Who submitted the run, whoever has approved or resumed it since."""
        self.parent = run.parent
        """The id of the run that started this one."""

    # Everywhere

    @property
    def input(self) -> Any:
        """What the run was submitted with, as JSON."""
        return plain(self.attempt.queued["input"])

    @property
    def metadata(self) -> dict[str, Any]:
        return plain(self.attempt.queued.get("metadata", {}))  # type: ignore[no-any-return]

    @property
    def envelope(self) -> dict[str, Any]:
        """What its parent said about this run, beside its input. Nobody else can set it."""
        return plain(self.attempt.queued.get("envelope", {}))  # type: ignore[no-any-return]

    @property
    def state(self) -> dict[str, Any]:
        """JSON that belongs to this run. Changes are stored when the tool or step that made them ends."""
        branch = current.get()
        if branch and branch.prefix and not (self.call_id or current_step.get()):
            raise UsageError(
                "Branches replay in another order, so inside ctx.gather or ctx.map, use ctx.state only in a step."
            )
        return self.attempt.state.values

    @property
    def deps(self) -> Deps:
        return self.attempt.deps  # type: ignore[no-any-return]

    @property
    def storage(self) -> Storage:
        """Entries, files and tables in this run's database, for its owner. In a workflow, use it inside a step."""
        return storage_of(self.attempt)

    @property
    def idempotency_key(self) -> str:
        """The same each time this call or step is tried, in this run and its retries. Give it to other services.

        Read it inside the step. Between steps it is the key of the whole run.
        """
        lineage = self.attempt.queued.get("lineage", self.run_id)
        if work := self.call_id or current_step.get():
            return f"{lineage}_{digest(work)[:16]}"
        self._key_of_run = str(lineage)
        return self._key_of_run

    def emit(self, name: str, value: Any = None) -> None:
        """Add a `custom` event to the journal, such as progress. Sync tools may call it from their thread."""
        attempt = self.attempt
        data = {"name": clean(str(name)), "value": plain(value, "emitted value")}
        if not self.call_id and not current_step.get():  # a workflow's body runs again on replay
            data["key"] = self._key("emit", name)
            if attempt.journal.find("custom", data["key"]):
                return

        self._on_loop(attempt.record, "custom", data)

    def show(self, text: str) -> None:
        """Send readers a `text.delta`, as when passing on another framework's stream. It is not stored."""
        self._on_loop(self.attempt.show, "text.delta", clean(text))

    def _on_loop(self, action: Callable[..., object], *args: Any) -> None:
        loop = self.attempt.worker.loop
        if asyncio._get_running_loop() is not loop:
            loop.call_soon_threadsafe(self._on_loop, action, *args)
        elif not self.attempt.sealed:  # a tool's thread can outlive its run
            action(*args)

    async def usage(self, *, family: bool = False) -> Usage:
        """What this run and its descendants have spent so far, or with `family` its root and all of that one's."""
        run = self.attempt.run
        if not (family and run.parent) and not self.attempt.journal.has_children:
            return self.attempt.journal.usage
        await self.attempt.worker.flush(run.root)
        return await self.attempt.read(rows.family_usage, run, whole=family)

    # Other runs of the same tenant and user. None of these three is journalled.

    async def get_run(self, run_id: str) -> "Run":
        """A handle to read or cancel a run with. Raises `NotFound`. Awaiting its result would hold the worker."""
        return await relations.get_run(self.attempt, run_id)

    async def events(self, type: str, *, of: str | None = None, earlier: bool = False) -> list[Event]:
        """This run's events of a type, or another's. With `earlier`, those of its conversation's past turns too."""
        return await relations.events(self.attempt, type, of, earlier)

    async def watch(self, run_id: str) -> bool:
        """Be sent `{"run": id, "status": ...}` when a run ends. Returns False if it has ended already."""
        return await relations.watch(self.attempt, run_id)

    # In workflows

    @overload
    def step(self, name: str, function: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any) -> Durable[T]: ...
    @overload
    def step(self, name: str, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Durable[T]: ...
    def step(
        self, name: str, function: Callable[..., Any], /, *args: Any, once: bool = False, **kwargs: Any
    ) -> Durable[Any]:
        """Call a sync or async function and journal its result, or return the result that is already there.

        A step that was cut off runs again. With `once`, it raises `OutcomeUnknown` instead.
        """
        if not isinstance(name, str) or not callable(function):
            raise UsageError("A step takes a name and a function, as in ctx.step('create', create_account, email).")
        if self._key_of_run and any(each is self._key_of_run for each in (*args, *kwargs.values())):
            warn_once(
                f"A step of {self.program!r} was given the run's idempotency key, which all its steps share. "
                "For a key of its own, pass it `ctx`, and read ctx.idempotency_key inside it."
            )
        work = partial(steps.run_step, self.attempt, clean(name), function, args, kwargs, once)
        return self._durable("step", name, work)

    def now(self) -> Durable[datetime]:
        """The time, which stays the same on replay."""
        read = partial(datetime.fromtimestamp, tz=UTC)
        return steps.constant(self.attempt, self._key("now", ""), "now", clock.now, read)

    def uuid(self) -> Durable[uuid.UUID]:
        """A random UUID, which stays the same on replay."""
        return steps.constant(self.attempt, self._key("uuid", ""), "uuid", lambda: str(uuid.uuid4()), uuid.UUID)

    def sleep(self, seconds: float | timedelta, *, key: str = "") -> Durable[None]:
        """Wait without holding a worker."""
        return self._durable("sleep", key, partial(steps.sleep, self.attempt, seconds=seconds_of(seconds)))

    def receive(self, *, timeout: float | timedelta | None = None, key: str = "") -> Durable[Any]:
        """Wait for the next message from `Run.send`. Raises `Expired` if none comes in time."""
        seconds = self.attempt.limits.person_seconds if timeout is None else seconds_of(timeout)
        return self._durable("receive", key, partial(steps.receive, self.attempt, seconds=seconds))

    def ask(
        self,
        question: str,
        *,
        options: Sequence[Any] | None = None,
        of: Literal["user", "operator"] = "user",
        timeout: float | timedelta | None = None,
        key: str | None = None,
    ) -> Durable[Any]:
        """Wait for a person's answer. Raises `Expired` if none comes in time."""
        seconds = self.attempt.limits.person_seconds if timeout is None else seconds_of(timeout)
        asked = plain({"id": new_id("ask"), "question": question, "options": options and list(options)}, "question")

        async def work(key: str) -> Any:
            data = asked | {"key": key, "needs": of}
            if (answered := await steps.request(self.attempt, "question.asked", key, data, seconds)).get("expired"):
                raise steps.blame(Expired(f"Nobody answered in time: {asked['question']}"), key)
            return plain(answered["answer"])

        if of not in ("user", "operator"):
            raise UsageError(f"A question is asked of the 'user' or an 'operator', not {of!r}.")
        if isinstance(options, str):
            raise UsageError("`options` must be a list, as in options=['yes', 'no'].")
        return self._durable("ask", key or question, work)

    def send(self, run_id: str, message: Any, *, watchers: bool = False, key: str = "") -> Durable[bool]:
        """Send a run, or its `watchers`, a message exactly once. Gives False if it had ended. A tool may too."""
        work = partial(relations.send, self.attempt, run_id=run_id, message=message, watchers=watchers)
        return work(self._call_key(key, run_id, message)) if self.call_id else self._durable("send", key, work)

    def call(
        self,
        program: Program | HasProgram | str,
        input: Any = None,
        *,
        key: str | None = None,
        **options: Unpack[SpawnOptions],
    ) -> Durable[Any]:
        """Run an agent or a workflow as a child and return its output. Raises `RunFailed` or `RunCancelled`."""
        self._check_may_wait("call")
        return _output_of(self.spawn(program, input, key=key, **options))

    def spawn(
        self,
        program: Program | HasProgram | str,
        input: Any = None,
        *,
        key: str | None = None,
        **options: Unpack[SpawnOptions],
    ) -> Durable[Child]:
        """Start a child and go on. It outlives this run only if this run completes. A tool cannot await it."""
        name = program if isinstance(program, str) else getattr(program, "name", "")
        work = partial(self._spawn, program=program, input=input, options=options)
        return work(self._call_key(key, name, input)) if self.call_id else self._durable("call", key or name, work)

    def _call_key(self, *what: Any) -> str:
        """A tool has no replay to count by. If it runs again, what it does with the same arguments is done already."""
        return f"{self.call_id}/{steps.fingerprint(what)}"

    async def _spawn(self, key: str, program: Program | HasProgram | str, input: Any, options: SpawnOptions) -> Child:
        attempt = self.attempt
        started = await spawn(attempt, key, program, input, options)

        async def output() -> Any:
            if self.call_id:
                self._check_may_wait("call")
            report = await self._whole(partial(child_report, attempt, started))
            try:
                raise_unless_completed(report["run"], report["status"], report)
            except (RunFailed, RunCancelled) as error:
                raise steps.blame(error, key) from None
            return read_output(attempt.scope.programs.get(started.data["program"]), report)

        return Child(started.data["run"], output)

    async def gather(self, *branches: Awaitable[Any], return_exceptions: bool = False) -> list[Any]:
        """Run coroutines side by side. If one fails, the others finish first, and the earliest listed is raised.

        The steps of a branch are keyed by its function's name, so a deploy can add and reorder branches.
        """
        seen, named = Counter[str](), {}
        for branch in branches:
            seen[name := getattr(branch, "__name__", "")] += 1
            named[f"{name}#{seen[name]}"] = branch
        try:
            return await self._branch(lambda branch: branch, named, return_exceptions)
        finally:
            for branch in branches:
                if isinstance(branch, Coroutine):
                    with suppress(RuntimeError):
                        branch.close()  # or one that never started would warn

    async def map(
        self, function: Callable[[Any], Awaitable[T]], items: Iterable[Any], *, limit: int | None = None
    ) -> list[T]:
        """`gather` an async function over items, at most `limit` at a time."""
        return await self._branch(function, {str(n): item for n, item in enumerate(items)}, False, limit)

    async def _branch(
        self, start: Callable[[Any], Any], items: Mapping[str, Any], return_exceptions: bool, limit: int | None = None
    ) -> list[Any]:
        self._key("gather", "")
        if limit is not None and limit < 1:
            raise UsageError(f"The limit must be at least 1, not {limit}.")
        results = await self.attempt.gather([partial(start, item) for item in items.values()], limit, list(items))
        errors = [result.error for result in results if isinstance(result, Raised)]
        if errors and not return_exceptions:
            raise steps.blame(errors[0], *(key for error in errors[1:] for key in steps.failed_keys(error)))
        return [result.error if isinstance(result, Raised) else result for result in results]

    def _durable(self, kind: str, name: str, work: Callable[[str], Awaitable[T]]) -> Durable[T]:
        key, unawaited = self._key(kind, name), self.attempt.unawaited
        unawaited[key] = f"ctx.{kind}({name!r})" if name else f"ctx.{kind}"

        async def begin() -> T:
            del unawaited[key]
            if kind in ("sleep", "receive", "ask"):
                self._own_branch(kind)
            return await self._whole(partial(work, key))

        return begin()

    async def _whole(self, work: Callable[[], Awaitable[T]]) -> T:
        """Do durable work. A race or a timeout of asyncio's leaves no record, so a replay would go another way."""
        try:
            return await work()
        except asyncio.CancelledError:
            self.attempt.fail(
                UsageError(
                    "A step or a wait was cancelled, which a replay cannot repeat. Give ctx.ask or ctx.receive a "
                    "timeout=, and put any other timeout inside the step's function."
                )
            )
            raise

    def _own_branch(self, kind: str) -> Branch:
        branch = current.get()
        if not branch or branch.attempt is not self.attempt or branch.task is not asyncio.current_task():
            raise UsageError(
                f"ctx.{kind} was used in a task of its own, where a replay could mix up its results. "
                "Use ctx.gather or ctx.map in place of asyncio's."
            )
        return branch

    def _check_may_wait(self, kind: str) -> None:
        if self.call_id or current_step.get():
            raise UsageError(
                f"ctx.{kind} cannot be used in a tool, a hook or a step, which run in one piece. "
                "Make the function a @workflow; an agent can have one among its tools."
            )

    def _key(self, kind: str, name: str) -> str:
        self._check_may_wait(kind)
        branch = self._own_branch(kind)
        name = clean(name)
        base = f"{branch.prefix}{kind}:{name if len(name) <= 80 and name.isprintable() else digest(name)}"
        counts = self.attempt.occurrences
        counts[base] = counts.get(base, 0) + 1
        return f"{base}#{counts[base]}"


async def _output_of(spawning: Awaitable[Child]) -> Any:
    return await (await spawning)
