"""A lease holder's end of a run's journal. It has one write in flight, and readers see only what committed."""

import asyncio
import json
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import lru_cache, partial, reduce
from typing import Any, TypeVar

from perdure.core import clock
from perdure.core.errors import StoreError
from perdure.core.events import ENDINGS, Draft, Entry, Event
from perdure.core.failures import describe
from perdure.core.jsontext import loads
from perdure.core.usage import Usage
from perdure.store import drafts, reads, rows
from perdure.store.claims import Claim
from perdure.store.database import Database, MemoryDatabase
from perdure.store.leases import Effect, Receipt, Write
from perdure.store.reads import Page
from perdure.store.transaction import Transaction

T = TypeVar("T")
Release = tuple[Entry | None, float | None]
"""The last event that a holder wants, and when the run should wake."""
log = logging.getLogger("perdure")
_MOST_TOKENS = 10**13
"""For one run. A few larger counts would overflow every sum of their family's and their tenant's usage."""


@lru_cache(maxsize=256)
def warn_once(message: str) -> None:
    log.warning("%s", message)


async def persist(operation: Callable[[], Awaitable[T]], give_up: Callable[[], bool] = bool) -> T:
    """Keep trying while the database is away or full. Nothing that depends on the operation starts meanwhile."""
    delay = 0.05
    while True:
        try:
            return await operation()
        except StoreError as error:
            if give_up():
                raise
            if delay == 0.05:
                log.warning("%s Waiting for it.", error)
            await asyncio.sleep(delay)
            delay = min(delay * 2, 1.0)


async def persist_once(
    write: Callable[[Callable[[Transaction], T]], Awaitable[T]], op: Callable[[Transaction], T]
) -> T:
    """The same for an operation that is not safe to repeat. Once it has begun, its commit may have happened."""
    begun = False

    def once(tx: Transaction) -> T:
        nonlocal begun
        begun = True
        return op(tx)

    return await persist(partial(write, once), lambda: begun)


def _ignore(*_: object) -> None:
    pass


class Journal:
    _refusal: str | None = None
    """Why the database would not take a write, where no outage was the reason."""

    def __init__(
        self, db: Database, claim: Claim, on_commit: Callable[[], None], on_receipt: Callable[[Receipt | None], None]
    ) -> None:
        self._db, self._run, self._on_commit, self._on_receipt = db, claim.run, on_commit, on_receipt
        self.events = claim.events
        self.usage = self._stored_usage = claim.run.usage
        self.unbilled: list[Callable[[], Usage]] = []
        """What each model call in flight has used so far. Every write counts it, so no stop or crash makes it free."""
        self.committed = len(self.events)
        self.closed = False
        self.draft: Draft | None = None
        self._drafts: deque[Draft] = deque(maxlen=8)  # a reader further behind gets each text in one piece
        self._sent: dict[str, int] = {}
        self.stored = claim.run.seq
        """How many events the database has. With none, it has no row either: see `Worker.run_unstored`."""
        self._effects: list[Effect] = []
        self._index: dict[tuple[str, str | None], Event] = {}
        self.messages: list[Any] = []
        self.taken = 0
        """How many of the messages a `receive` has taken."""
        self.has_children = False
        for event in self.events:
            self._note(event)
        self._writer: asyncio.Task[None] | None = None
        self._written = asyncio.Event()
        self._due = self._releasing = self._lost = False

    def find(self, type: str, key: str) -> Event | None:
        """The latest event of a type about a step, call, child or question."""
        return self._index.get((type, key))

    def record(self, type: str, data: dict[str, Any], effect: Effect | None = None) -> Event:
        """Add an event, whose data must be plain JSON. Its commit starts at once, and is not waited for."""
        seq = len(self.events) + 1
        event = Event(self._run.id, seq, type, clock.now(), data)
        self.events.append(event)
        self._note(event)
        if effect:
            self._effects.append(effect)
        if self.draft and type in drafts.ENDS:
            if "store" in self._sent:
                self._effects.append(partial(drafts.clear, run_id=self._run.id))
            self.draft.closed_by, self.draft = seq, None
        if self._db.durable or self._effects or self._writer:
            self._start_writing()
        else:  # memory cannot outlive this process, so the rows can wait until somebody needs them
            self.committed = seq
            self._on_commit()
        return event

    def _note(self, event: Event) -> None:
        self._index[event.type, event.key] = event
        if event.type == "message.received":
            self.messages.append(event.data["message"])
        elif event.type == "step.completed":
            self.taken += "message" in event.data
        elif event.type == "child.started":
            self.has_children = True

    def spent(self) -> Usage:
        """With the calls in flight."""
        return reduce(Usage.plus, [so_far() for so_far in self.unbilled], self.usage)

    def show(self, type: str, text: str) -> None:
        if self.draft is None:
            self.draft, self._sent = Draft(len(self.events), []), {}
            self._drafts.append(self.draft)
        self.draft.pieces.append((type, text))

    def new_pieces(self, channel: str) -> Draft | None:
        """The live text that has not gone to other processes by this channel. Calling this counts as sending it."""
        draft, first = self.draft, self._sent.get(channel, 0)
        if not draft or first == len(draft.pieces):
            return None
        self._sent[channel] = len(draft.pieces)
        return Draft(draft.after, draft.pieces[first:], first)

    def page(self, after: int) -> Page:
        events = self.events[after : self.committed]
        live = [d for d in self._drafts if d.after <= self.committed and (d.closed_by or after + 1) > after]
        return Page(events, live, False, self.closed and self.events[self.committed - 1].type in ENDINGS)

    async def commit(self) -> None:
        """Wait until everything recorded so far is stored."""
        target = len(self.events)
        while self.committed < target and not self.closed:
            await self._written.wait()

    async def sync(self) -> None:
        """Write now, even with nothing to say, which proves that the lease still stands."""
        self._start_writing()
        while self._writer and not self.closed:
            await self._written.wait()

    def _start_writing(self) -> None:
        self._due = True
        if not self._writer and not self._releasing:
            self._writer = asyncio.create_task(self._write())

    def _take(self, release: Release | None) -> Write:
        if not self.stored:
            assert isinstance(self._db, MemoryDatabase)
            self._db.run(rows.insert, self._run, self.events[:1])
            self.stored = 1
        effects, self._effects, self._due = self._effects, [], False
        usage = self._stored_usage if self._refusal else self.spent() if self.unbilled else self.usage
        if max(usage[:-1]) > _MOST_TOKENS:
            raise OverflowError(f"it has counted more than {_MOST_TOKENS:,} tokens")
        return Write(self._run.id, self._run.epoch, self.stored, self.events[self.stored :], usage, effects, release)

    async def _write(self) -> None:
        await asyncio.sleep(0)  # lets the calls of a round add their `tool.started` to the same commit
        try:
            while self._due and not self._releasing:
                if receipt := await self._send():
                    self.committed = max(self.committed, self.stored)
                    self._on_commit()
                elif self._refusal:  # the attempt stops as for a cancel, and `release` fails the run
                    self._releasing, receipt = True, Receipt(0, "cancel")
                else:
                    self._releasing = self._lost = True
                self._on_receipt(receipt)
                self._wake_waiters()
        finally:
            self._writer = None

    async def _send(self, release: Release | None = None) -> Receipt | None:
        try:
            write = self._take(release)
            receipt = await persist(partial(self._db.append, write))
            if release and not receipt:
                receipt = await persist(partial(self._db.read, reads.released, write))
        except Exception as error:  # the boundary for a value that the database refuses
            self._refusal = describe(error)["message"]
            log.error("Run %s could not be stored: %s", self._run.id, self._refusal)
            return None
        if receipt:
            self.stored, self._stored_usage = self.stored + len(write.events), write.usage
        return receipt

    def _wake_waiters(self) -> None:
        self._written.set()
        self._written.clear()

    async def release(self, release: Release) -> None:
        """Write what is left and give up the lease."""
        self._releasing = True
        if self._writer:
            await self._writer
        if self._lost:
            return
        last = release[0]
        if not self.stored and not self._effects and last and last[0] == "run.completed":
            self.record(last[0], {**last[1], "usage": self.usage._asdict()})
            return
        if self.draft and "store" in self._sent:
            self._effects.append(partial(drafts.clear, run_id=self._run.id))
        if self.draft and not (last and last[0] == "run.completed"):  # so that a cancel keeps all that was shown
            whole = self._run.id, self._run.epoch, len(self.events), self.draft
            self._effects.append(partial(drafts.write, drafts=[whole]))
        receipt = None if self._refusal else await self._send(release)
        if self._refusal:
            receipt = await self._fail()
        if receipt:
            self.events += receipt.added
            self.committed = len(self.events)
            if self.draft and receipt.added:
                self.draft.closed_by = receipt.added[0].seq

    async def _fail(self) -> Receipt | None:
        """End the run where its readers are. What was refused goes, as in a crash, with its effects and its usage."""
        # In memory, readers have seen events that are not stored yet, and one of those may be the reason.
        seen = self.events[self.stored : self.committed]
        self.events[self.stored :] = [replace(e, data=loads(json.dumps(e.data, default=str))) for e in seen]
        self._effects.clear()
        self._drafts.clear()
        message = f"The database refused this run's work ({self._refusal}). Check what its model and hooks return."
        return await self._send((("run.failed", {"error": {"code": "not_stored", "message": message}}), None))

    def close(self) -> None:
        self.closed = self._releasing = True
        self._on_commit = self._on_receipt = _ignore  # a reader may keep this long after the attempt
        self._wake_waiters()
