"""Runs the store's synchronous operations for async code, and reports what they changed.

For a file or a server, one thread writes and one reads. Writes that queue up while a commit syncs share the next
transaction, so the cost of durability is paid once for all of them. In memory, calls run inline.
"""

import asyncio
import os
import queue
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Protocol, TypeVar

from perdure.core.errors import StoreError, UsageError
from perdure.store import leases, schema
from perdure.store.sqlite import SQLite
from perdure.store.transaction import BATCH_ROWS, Contended, Notice, Transaction

if TYPE_CHECKING:
    from perdure.store.shortcut import Shortcut

P = ParamSpec("P")
T = TypeVar("T")
DEFAULT_URL = "sqlite:///.perdure/perdure.db"
_CLOSED = "This runtime is closed. Use it inside its `async with` block."
_POLL_SECONDS = 0.02
_CONTENDED_TRIES = 150
_GIVE_WAY_SECONDS = 0.1

Listener = Callable[[Notice], None]
"""Any thread may call it."""


class Connection(Protocol):
    def transact(self, body: Callable[[Transaction], T], *, write: bool) -> tuple[T, Transaction]: ...
    def close(self) -> None: ...


class Database(Protocol):
    durable: bool

    async def open(self, listener: Listener) -> None: ...
    async def close(self) -> None: ...
    async def read(self, op: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs) -> T: ...
    async def write(self, op: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs) -> T: ...
    async def append(self, write: leases.Write) -> leases.Receipt | None: ...


def database_url(url: str | None = None) -> str:
    return url or os.environ.get("PERDURE_DATABASE_URL") or DEFAULT_URL


def is_postgres(url: str) -> bool:
    return url.startswith(("postgresql://", "postgres://"))


def sqlite_file(url: str) -> Path | None:
    """The file that a URL names. Options, as other libraries take after a `?`, must not name a new, empty one."""
    name = url.removeprefix("sqlite:///")
    if name in (url, "", ":memory:"):
        return None
    path = Path(os.path.expanduser(name)).absolute()
    asking = [each for each in (path, *path.parents) if "?" in each.name]
    return path if all(map(os.path.exists, asking)) else None


def connect(url: str, lease_seconds: float) -> Database:
    if url == "memory:":
        return MemoryDatabase()
    if is_postgres(url):
        from perdure.store.postgres import Postgres
        from perdure.store.shortcut import Shortcut

        return ThreadedDatabase(partial(Postgres, url, lease_seconds), Shortcut(url, lease_seconds))
    if path := sqlite_file(url):
        return ThreadedDatabase(partial(SQLite, path))
    raise UsageError(
        "The database URL must be 'postgresql://user:password@host/name', 'sqlite:///relative/path.db', "
        "'sqlite:////absolute/path.db' or 'memory:'. A SQLite URL takes no options after a '?'."
    )


class MemoryDatabase:
    """A hop to a thread would cost more than the operation."""

    durable = False
    _connection: SQLite | None = None

    def start(self, listener: Listener) -> None:
        self._connection, self._listener = SQLite(None), listener
        self.run(schema.migrate)

    async def open(self, listener: Listener) -> None:
        self.start(listener)

    def run(self, op: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        if not self._connection:
            raise UsageError(_CLOSED)
        result, tx = self._connection.transact(lambda tx: op(tx, *args, **kwargs), write=True)
        self._listener(tx.notice)
        return result

    async def write(self, op: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        return self.run(op, *args, **kwargs)

    read = write

    async def append(self, write: leases.Write) -> leases.Receipt | None:
        return self.run(leases.append, [write])[0]

    async def close(self) -> None:
        self.__del__()

    def __del__(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None


@dataclass(slots=True)
class _Job:
    work: Callable[[Transaction], Any] | leases.Write
    future: asyncio.Future[Any]
    result: Any = None
    error: Exception | None = None
    tries: int = 0


class _Lane(threading.Thread):
    """A thread and its connection."""

    def __init__(self, connect: Callable[[], Connection], listener: Listener | None) -> None:
        super().__init__(name=f"perdure-{'write' if listener else 'read'}", daemon=True)
        self._connect, self._listener = connect, listener
        self._connection: Connection | None = None
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._closed = False
        self.quiet = False
        """Whether it has nothing to do, and its last commit was not shared."""
        self.shortcut = threading.Lock()
        """Held while a write goes past it."""
        self.start()

    def post(self, work: Callable[[Transaction], T] | leases.Write) -> asyncio.Future[T]:
        if self._closed:
            raise UsageError(_CLOSED)
        job = _Job(work, asyncio.get_running_loop().create_future())
        self.quiet = False
        self._jobs.put(job)
        return job.future

    def stop(self) -> None:
        self._closed, self.quiet = True, False
        self._jobs.put(None)

    def run(self) -> None:
        taken: list[_Job | None] = []
        while None not in taken:
            # SQLite can tell when another process has committed. For PostgreSQL there is `engine.hints`.
            taken, polled = [], self._connection if self._listener and isinstance(self._connection, SQLite) else None
            with suppress(queue.Empty):
                taken.append(self._jobs.get(timeout=_POLL_SECONDS if polled else None))
                while len(taken) < BATCH_ROWS:
                    taken.append(self._jobs.get_nowait())
            if jobs := [job for job in taken if job]:
                self._commit(jobs)
            if self._listener and polled and polled.changed_elsewhere():
                self._listener(Notice(anything=True))
        if self._connection:
            self._connection.close()

    def _commit(self, jobs: Sequence[_Job]) -> None:
        # Or a renewal would skip that write's row as locked. The loop that should let go may be blocked, though.
        if self.shortcut.acquire(timeout=_GIVE_WAY_SECONDS):
            self.shortcut.release()
        tx = None
        try:
            self._connection = self._connection or self._connect()
            _, tx = self._connection.transact(lambda tx: _perform(tx, jobs), write=bool(self._listener))
        except Exception as error:
            if len(jobs) > 1 and not isinstance(error, StoreError):
                for job in jobs:  # so that one refusal or bad value fails only its own caller
                    self._commit([job])
                return
            if isinstance(error, Contended):
                jobs[0].tries += 1
                if jobs[0].tries < _CONTENDED_TRIES and not self._closed:
                    self._jobs.put(jobs[0])  # to the back, so that it holds up nothing else
                    return
                error = StoreError("Another process has kept a lock in the database for too long.")
            if isinstance(error, StopIteration):  # a future cannot hold it, and its waiter would hang
                error = RuntimeError("The operation raised StopIteration.")
            for job in jobs:
                job.error = error
        self.quiet = bool(tx) and len(jobs) == 1 and self._jobs.empty()
        report = partial(self._listener, tx.notice) if self._listener and tx else None
        for loop in {job.future.get_loop() for job in jobs}:
            with suppress(RuntimeError):  # the loop has closed, and nobody waits
                # The notice goes with the first answers, since waking a loop is the dearest part of this.
                loop.call_soon_threadsafe(_answer, [job for job in jobs if job.future.get_loop() is loop], report)
                report = None
        if report:
            report()


def _perform(tx: Transaction, jobs: Sequence[_Job]) -> None:
    appends: list[tuple[_Job, leases.Write]] = []
    for job in jobs:
        if isinstance(job.work, leases.Write):
            appends.append((job, job.work))
        else:
            job.result = job.work(tx)
    if appends:
        receipts = leases.append(tx, [write for _, write in appends], whole=len(appends) == len(jobs))
        for (job, _), receipt in zip(appends, receipts, strict=True):
            job.result = receipt


def _answer(jobs: Sequence[_Job], report: Callable[[], None] | None) -> None:
    for job in jobs:
        if job.future.done():
            continue
        if job.error:
            job.future.set_exception(job.error)
        else:
            job.future.set_result(job.result)
    if report:
        report()


class ThreadedDatabase:
    durable = True

    def __init__(self, connect: Callable[[], Connection], shortcut: "Shortcut | None" = None) -> None:
        self._connect, self._shortcut = connect, shortcut

    async def open(self, listener: Listener) -> None:
        self._listener = listener
        self._writer, self._reader = _Lane(self._connect, listener), _Lane(self._connect, None)
        try:
            await self.write(schema.migrate)
        except BaseException:
            await self.close()
            raise

    async def read(self, op: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._reader.post(lambda tx: op(tx, *args, **kwargs))

    async def write(self, op: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._writer.post(lambda tx: op(tx, *args, **kwargs))

    async def append(self, write: leases.Write) -> leases.Receipt | None:
        if self._shortcut and write.plain and self._writer.quiet and self._writer.shortcut.acquire(blocking=False):
            try:
                receipt = await self._shortcut.append(write)
            finally:
                self._writer.shortcut.release()
            if receipt:
                self._listener(Notice(grew={write.run}))
                return receipt
        return await self._writer.post(write)

    def stop(self) -> None:
        """Have the threads finish what is queued and disconnect, without waiting for them."""
        self._reader.stop()
        self._writer.stop()

    async def close(self) -> None:
        if self._shortcut:
            self._shortcut.close()
        # In turn: SQLite empties its log into the file only as a connection closes that knows itself to be the last.
        try:
            for lane in self._reader, self._writer:
                lane.stop()
                await asyncio.to_thread(lane.join)
        finally:
            self.stop()
