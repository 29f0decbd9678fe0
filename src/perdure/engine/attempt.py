"""One worker's turn at one run, from taking the lease to giving it up.

A wait is a pending future, never an exception that user code could catch. When every branch waits and
nothing is in flight, the attempt is sealed: from then on it records nothing, and its task is cancelled.
"""

import asyncio
import inspect
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

from perdure.core import clock
from perdure.core.errors import LimitExceeded, UsageError
from perdure.core.events import Event
from perdure.core.failures import describe
from perdure.core.jsontext import plain
from perdure.engine import taps
from perdure.engine.branch import FAILURES, Branch, Raised, current, current_step, is_interruption
from perdure.engine.context import Context
from perdure.engine.journal import Journal, Release, log, persist
from perdure.engine.observers import Observers
from perdure.engine.program import Scope
from perdure.engine.state import State
from perdure.engine.steps import failed_keys
from perdure.engine.threads import invoke
from perdure.store import leases, lifecycle
from perdure.store.claims import SUSPECT_CRASHES, Claim
from perdure.store.leases import Effect, Receipt
from perdure.store.transaction import Transaction

if TYPE_CHECKING:
    from perdure.engine.worker import Worker

P = ParamSpec("P")
T = TypeVar("T")
_LISTED_WAITS = 20
"""Listing a thousand children each time that one of them ends would take quadratic space."""


@dataclass(slots=True, eq=False)
class _Wait:
    awaited: tuple[str, str | None]
    what: dict[str, Any] | None
    until: float | None
    branch: Branch
    future: asyncio.Future[Event | None]


class Attempt:
    finished: asyncio.Task[None]

    def __init__(self, worker: "Worker", claim: Claim, asked_at: float, scope: Scope) -> None:
        self.worker, self.run, self.scope, self.limits = worker, claim.run, scope, scope.limits
        self.journal = Journal(worker.db, claim, self._committed, self.hear)
        self.queued = claim.events[0].data
        self.state = State(claim.events, self.record)
        self.deps: Any = None
        self.occurrences: dict[str, int] = {}
        """How often each step's name has come up in each branch."""
        self.unawaited: dict[str, str] = {}
        self.ending: dict[str, Any] = {}
        """What the program adds to `run.completed`, beside its output."""
        self.leased_until = asked_at + worker.claimant.lease_seconds / 2 if worker.db.durable else math.inf
        self.sealed = False
        self._outcome: asyncio.Future[Release | None] = worker.loop.create_future()
        self._task: asyncio.Task[None] | None = None
        self._deps_over: asyncio.Event | None = None
        self._observers: Observers | None = None
        self._waits: dict[tuple[str, str | None], list[_Wait]] = {}
        self._root = Branch(self)
        self._active = 1
        """Branches that are not waiting."""
        self._in_flight = self._abandonable = 0
        self._stopping: str | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._signalled = self._listening = False

    async def execute(self) -> None:
        let_go = taps.begin(self)
        self._task = asyncio.create_task(self._main())
        self._task.add_done_callback(self._died)
        try:
            if self.run.signals or self.run.stop:
                self.hear(Receipt(self.run.signals, self.run.stop))
            if outcome := await self._outcome:
                await self.journal.release(outcome)
            if let_go:
                let_go(outcome is not None)
            if self._observers:
                await self._observers.finish()
        finally:
            self._seal(None)
            self.journal.close()
            self.worker.finished(self)
        if not self._task.done():
            await asyncio.wait([self._task], timeout=5)  # its `finally` blocks may still use `deps`
        if self._deps_over:
            self._deps_over.set()
        # Without these cycles the journal is freed now, and not by a garbage collection that scans every run.
        self._task = self._observers = self._timer = self._root.task = self.state.record = None
        del self._root

    def _died(self, task: asyncio.Task[None]) -> None:
        """Code can end its task in ways that no boundary catches, such as by cancelling it."""
        error = None if task.cancelled() else task.exception()
        if not self.sealed and not self._outcome.cancelled():
            self.fail(error or RuntimeError("The run's own code cancelled its task."))

    async def _build_deps(self, factory: Callable[[Context], Any], ctx: Context) -> Any:
        if not inspect.isasyncgenfunction(factory):
            return await invoke(factory, ctx)
        built, over = self.worker.loop.create_future(), asyncio.Event()
        self._deps_over = over

        async def keep() -> None:  # one task enters and leaves, which anyio's scopes insist on
            try:
                async with asynccontextmanager(factory)(ctx) as deps:
                    if not built.done():
                        built.set_result(deps)
                    await over.wait()
            except Exception as error:
                if built.done():
                    raise
                built.set_exception(error)

        self.worker.spawn(keep(), copy_context())
        return await built

    async def _main(self) -> None:
        self._root.task = asyncio.current_task()
        current.set(self._root)
        current_step.set(None)
        name, events = self.run.program, self.journal.events
        try:
            if self.worker.suppliers:
                await persist(partial(self.worker.find, name))
            if not (program := self.scope.programs.get(name)):
                raise UsageError(f"The program {name!r} no longer exists.", code="unknown_program")
            if self.run.crashes >= SUSPECT_CRASHES:
                await self.worker.isolate(self)
            observers = Observers.of(program, self)
            self.record("run.started", {"attempt": 1 + sum(event.type == "run.started" for event in events)})
            ctx = Context(self)
            if self.scope.before_attempt:
                await self.scope.before_attempt(ctx)
            if self.scope.deps:
                self.deps = await self._build_deps(self.scope.deps, ctx)
            self._observers = observers
            self.state.check_restorable()
            output = plain(await program.run(ctx, plain(self.queued["input"])), "output")
            if self.unawaited:
                raise UsageError(f"{', '.join(self.unawaited.values())} never happened. Put `await` before it.")
            self.state.save()
            self._seal((("run.completed", {"output": output, **self.ending}), None))
        except FAILURES as error:  # the boundary around a program
            if is_interruption(error):
                raise
            self.fail(error)

    # Recording

    def record(self, type: str, data: dict[str, Any], effect: Effect | None = None) -> Event:
        if len(self.journal.events) >= self.limits.events_per_run and not self.sealed:
            limit = self.limits.events_per_run
            self.fail(LimitExceeded(f"The run has {limit:,} events. Split it into child runs, or raise the limit."))
        self.check()
        event = self.journal.record(type, data, effect)
        if self._waits:
            for wait in list(self._waits.get((type, event.key), ())):
                self._resolve(wait, event)
        if self.run.crashes and type in leases.PROGRESS:
            self.run.crashes = 0
            self.worker.acquit(self)
        return event

    async def commit(self) -> None:
        await self.journal.commit()
        self.check()

    def read(self, op: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs) -> Awaitable[T]:
        """Read from the store, and outlast any outage."""
        return persist(partial(self.worker.db.read, op, *args, **kwargs))

    def show(self, type: str, text: str) -> None:
        """Send live text to readers."""
        if not self.sealed:
            self.journal.show(type, text)
            self.worker.feeds.wake(self.run.id, lazy=False)
            if self.worker.db.durable:
                self.worker.live_text.share(self)

    def check(self) -> None:
        if self.sealed:
            raise asyncio.CancelledError

    def _committed(self) -> None:
        # A lazy reader may have to ask a person: for a descendant, or for a held run, which never parks.
        self.worker.feeds.wake(self.run.id, lazy=self._listening or bool(self.run.held))
        if self._observers:
            self._observers.poke()

    # Work in flight

    async def enter(self, *, abandonable: bool = False, holding: asyncio.Semaphore | None = None) -> None:
        """Begin work that a pause or a shutdown should let finish. Pair it with `leave`."""
        if time.monotonic() > self.leased_until:  # this process may have been frozen and replaced
            await self.journal.sync()
        self.check()
        if self._stopping:
            if holding:  # work in flight may need that place to finish
                holding.release()
            await self.worker.loop.create_future()
        self._in_flight += 1
        self._abandonable += abandonable

    def leave(self, *, abandonable: bool = False) -> None:
        self._in_flight -= 1
        self._abandonable -= abandonable
        if self._stopping or not self._active:
            self._review_soon()

    # Waiting

    async def wait(
        self, type: str, key: str | None, what: dict[str, Any] | None = None, until: float | None = None
    ) -> Event | None:
        """Wait for an event, or give None at the time `until`. `what` describes the wait to readers."""
        if key and (found := self.journal.find(type, key)):
            return found
        if until is not None and until <= clock.now():
            return None
        self.check()
        wait = _Wait((type, key), what, until, self.branch(), self.worker.loop.create_future())
        self._waits.setdefault(wait.awaited, []).append(wait)
        self._block(wait.branch, 1)
        self._review_soon()
        try:
            return await wait.future
        finally:
            self._resolve(wait, None)

    def _resolve(self, wait: _Wait, event: Event | None) -> None:
        waits = self._waits.get(wait.awaited, [])
        if wait in waits:
            waits.remove(wait)
            if not waits:
                del self._waits[wait.awaited]
            self._block(wait.branch, -1)
            if not wait.future.done():
                wait.future.set_result(event)

    def _block(self, branch: Branch, change: int) -> None:
        self._active += (branch.waits + change == 0) - (branch.waits == 0)
        branch.waits += change

    def branch(self) -> Branch:
        branch = current.get()
        if not branch or branch.attempt is not self:
            raise UsageError("This context belongs to another run. Use the `ctx` that this function was given.")
        return branch

    async def gather(
        self, starts: Sequence[Callable[[], Awaitable[Any]]], limit: int | None = None, names: Sequence[str] = ()
    ) -> list[Any]:
        """Run branches side by side, and return each one's result or `Raised`. None is cut off by another."""
        parent, results = self.branch(), list[Any](starts)
        turns, lanes = iter(range(len(starts))), min(len(starts), limit or len(starts))

        async def lane() -> None:
            nonlocal lanes
            branch = None
            try:
                for index in turns:
                    branch = Branch(self, f"{parent.prefix}{names[index] if names else index}/", asyncio.current_task())
                    current.set(branch)
                    try:
                        results[index] = await starts[index]()
                    except FAILURES as error:
                        if is_interruption(error):
                            raise
                        results[index] = Raised(error)
            finally:
                if branch:  # this cycle would keep every branch's frames until a garbage collection
                    branch.task = None
                self._active, lanes = self._active - 1, lanes - 1
                if not lanes:
                    self._block(parent, -1)
                elif not self._active:
                    self._review_soon()

        if lanes:
            self._active += lanes
            self._block(parent, 1)
            await asyncio.gather(*[lane() for _ in range(lanes)])
        return results

    def _review_soon(self) -> None:
        # Parking costs a replay, so a long journal is worth a longer pause for news.
        self._review_in(0 if self._stopping else min(0.002 + len(self.journal.events) * 2e-5, 1.0))

    def _review_in(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        if not self.sealed:
            self._timer = self.worker.loop.call_later(seconds, self.review)

    def review(self) -> None:
        """Fire the timers that are due, and stop if there is nothing left to do here."""
        now, waits = clock.now(), [wait for waits in self._waits.values() for wait in waits]
        timers = [wait.until for wait in waits if wait.until is not None and wait.until > now]
        for wait in waits:
            if wait.until is not None and wait.until <= now:
                self._resolve(wait, None)
        if self._stopping == "pause" and not self._in_flight:
            self._seal((None, None))
        elif self._stopping == "handover" and self._in_flight == self._abandonable:
            self.abandon()
        elif not (self._active or self._in_flight or self.run.held):
            awaited = sorted((wait.what for wait in waits if wait.what), key=lambda what: what["type"] == "child")
            self._seal((("run.waiting", {"for": awaited[:_LISTED_WAITS]}), min(timers, default=None)))
        elif timers:
            self._review_in(min(timers) - now)

    # Stopping

    def hear(self, receipt: Receipt | None) -> None:
        """Act on what the store says of this run. None means that the lease is gone."""
        if receipt is None:
            self._seal(None)
        elif receipt.stop in ("cancel", "deadline"):
            self._seal((None, None))
        elif receipt.stop:
            self.wind_down("pause")
        if receipt and receipt.signals and not self.sealed:
            self._signalled = True
            if not self._listening:
                self._listening = True
                self.worker.spawn(self._move_signals())

    async def _move_signals(self) -> None:
        while self._signalled and not self.sealed:
            self._signalled = False
            for number, entry in await self.read(lifecycle.signals, self.run.id):
                self.record(*entry, leases.Joint(lifecycle.drop_signals, (self.run.id, number)))
            await self.journal.commit()  # or the next read would find the same signals
        self._listening = False

    def wind_down(self, reason: str) -> None:
        """Start nothing new, and let go of the run once its tools have finished."""
        if self._stopping != "handover":
            self._stopping = reason
        self._review_soon()

    def abandon(self) -> None:
        self._seal((lifecycle.HANDOVER, clock.now()))

    def fail(self, error: BaseException) -> None:
        if self.sealed:  # parking cancels each wait, and each reports that here
            return
        failure = describe(error)
        if keys := failed_keys(error):
            failure["keys"] = keys
        if "traceback" in failure:
            log.warning("Run %s failed.\n%s", self.run.id, failure["traceback"])
        self._seal((("run.failed", {"error": failure}), None))

    def _seal(self, outcome: Release | None) -> None:
        if self.sealed:
            return
        self.sealed = True
        if self._timer:
            self._timer.cancel()
        if not self._outcome.done():
            self._outcome.set_result(outcome)
        if self._task and self._task is not asyncio.current_task():
            self._task.cancel()
