"""Tells other processes to look at the store. A lost hint costs only time, because each process also polls.

Hints go over PostgreSQL's NOTIFY, or over Redis, which carries live text too. They are sent after the commit and
in batches: a NOTIFY inside every commit would halve the throughput.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing, suppress
from typing import TYPE_CHECKING, Any

from pydantic_core import from_json

from perdure.core.errors import UsageError, missing_extra
from perdure.core.events import Draft
from perdure.core.jsontext import dumps
from perdure.engine.journal import log
from perdure.store.database import is_postgres
from perdure.store.transaction import Notice

if TYPE_CHECKING:
    from perdure.engine.worker import Worker
    from perdure.store.line import Line

_CHANNEL = "perdure"
_NOTIFY = b"SELECT set_config('synchronous_commit', 'off', true), pg_notify($1, $2)"
_BATCH_SECONDS, _NOTIFY_SECONDS = 0.005, 0.04
"""A NOTIFY costs as much as a commit, so one that brings no new work waits longer."""
_MOST_BYTES = 7_800
"""Of a hint's ids, since NOTIFY refuses 8,000."""


class Hints:
    @classmethod
    def of(cls, worker: "Worker", url: str) -> "Hints | None":
        """SQLite needs none: it can tell when another process has committed."""
        if worker.db.durable and (redis_url := os.environ.get("PERDURE_REDIS_URL")):
            _redis(redis_url)  # so that a bad setting fails the start
            return cls(worker, "Redis", lambda: _RedisLink.open(_redis(redis_url)))
        if is_postgres(url):
            return cls(worker, "PostgreSQL", lambda: _PostgresLink.open(os.environ.get("PERDURE_LISTEN_URL") or url))
        return None

    def __init__(
        self, worker: "Worker", carrier: str, connect: "Callable[[], AbstractAsyncContextManager[Link]]"
    ) -> None:
        self._worker, self.carrier, self._connect = worker, carrier, connect
        self._link: Link | None = None
        self._changed: set[str] = set()
        self._woke, self._closing = asyncio.Event(), False
        self._texts: list[tuple[str, str]] = []
        self._due, self._sent, self.tried = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._sent.set()

    @property
    def arriving(self) -> bool:
        return bool(self._link and self._link.hears)

    @property
    def poll_seconds(self) -> float:
        return 1.0 if self.arriving else 0.1

    @property
    def carries_text(self) -> bool:
        return self.arriving and self.carrier == "Redis"

    def tell(self, notice: Notice) -> None:
        if self._link and (notice.changed or notice.grew or notice.woke):
            self._changed |= notice.changed | notice.grew
            if notice.woke:
                self._woke.set()
            self.nudge()

    def show(self, run_id: str, draft: Draft) -> None:
        self._texts.append((f"{_CHANNEL}:{run_id}", dumps(["text", run_id, draft.after, draft.first, draft.pieces])))
        self.nudge()

    def nudge(self) -> None:
        self._sent.clear()
        self._due.set()

    async def drain(self) -> None:
        """A process that submits and exits must not take its hint with it."""
        self._closing = True
        self.tell(Notice({"*"}, woke=True))  # a commit is answered before it is told, so the last may be untold
        with suppress(TimeoutError):
            async with asyncio.timeout(0.5 if self._link else 0):
                await self._sent.wait()

    async def connect(self) -> None:
        warned = False
        while True:
            try:
                async with self._connect() as self._link, asyncio.TaskGroup() as tasks:
                    warned = False
                    self.tried.set()
                    self.tell(Notice({"*"}))  # for whatever happened with no link
                    self._worker.poke()
                    tasks.create_task(self._link.listen(self._hear))
                    tasks.create_task(self._send(self._link))
            except Exception as error:  # the boundary: the carrier is a convenience
                if not warned:
                    log.warning("No hints from %s (%s). Polling until it is back.", self.carrier, _cause(error))
                warned = True
            finally:
                self._link, self._texts = None, []
                self.tried.set()
            if self._closing:  # a link that fails as it is cancelled raises its error in place of the cancellation
                return
            self._worker.poke()
            await asyncio.sleep(0.5)

    async def _send(self, link: "Link") -> None:
        while True:
            await self._due.wait()
            self._due.clear()
            messages, changed, woke = self._texts, self._changed, self._woke.is_set()
            self._texts, self._changed = [], set()
            self._woke.clear()
            if changed or woke:
                ids = list(changed) if len(dumps(list(changed)).encode()) < _MOST_BYTES else ["*"]
                messages.insert(0, (_CHANNEL, dumps(["hint", self._worker.claimant.id, woke, ids])))
            async with asyncio.timeout(5):
                await link.publish(messages)
                if isinstance(link, _RedisLink):
                    await link.subscribe([f"{_CHANNEL}:{run_id}" for run_id in self._worker.feeds.elsewhere()])
            if not self._due.is_set():
                self._sent.set()
            await asyncio.sleep(_BATCH_SECONDS)
            with suppress(TimeoutError):
                async with asyncio.timeout(0 if self.carries_text else _NOTIFY_SECONDS):
                    await self._woke.wait()

    def _hear(self, payload: str | bytes) -> None:
        with suppress(ValueError, TypeError):  # other applications may use the channel
            match from_json(payload):
                case ["hint", sender, woke, ids] if sender != self._worker.claimant.id:
                    self._worker.react(Notice(set(ids), woke=woke, anything="*" in ids))
                case ["text", run_id, after, first, pieces]:
                    self._worker.feeds.offer(run_id, Draft(after, pieces, first))


class _PostgresLink:
    def __init__(self, line: "Line") -> None:
        self._line, self.hears = line, line.direct

    @classmethod
    @asynccontextmanager
    async def open(cls, url: str) -> AsyncIterator["Link"]:
        from perdure.store.line import Line

        with closing(await Line.open(url)) as line:
            if line.direct:  # LISTEN through a pooler would hear nothing, and litter its connections
                await line.ask(line.libpq.send_query, f"LISTEN {_CHANNEL}".encode())
            yield cls(line)

    async def publish(self, messages: Sequence[tuple[str, str]]) -> None:
        for channel, text in messages:
            await self._line.ask(self._line.libpq.send_query_params, _NOTIFY, [channel.encode(), text.encode()])

    async def listen(self, hear: Callable[[str | bytes], None]) -> None:
        self._line.on_notify = hear
        await self._line.closed.wait()
        raise ConnectionError


class _RedisLink:
    hears = True

    def __init__(self, client: Any, subscriber: Any) -> None:
        self._client, self._subscriber = client, subscriber
        self._channels: set[str] = set()

    @classmethod
    @asynccontextmanager
    async def open(cls, client: Any) -> AsyncIterator["Link"]:
        async with client, client.pubsub() as subscriber:
            async with asyncio.timeout(5):
                await subscriber.subscribe(_CHANNEL)
            yield cls(client, subscriber)

    async def publish(self, messages: Sequence[tuple[str, str]]) -> None:
        pipeline = self._client.pipeline(transaction=False)
        for message in messages:
            pipeline.publish(*message)
        await pipeline.execute()

    async def subscribe(self, channels: Collection[str]) -> None:
        before, self._channels = self._channels, set(channels)
        if new := self._channels - before:
            await self._subscriber.subscribe(*new)
        if gone := before - self._channels:
            await self._subscriber.unsubscribe(*gone)

    async def listen(self, hear: Callable[[str | bytes], None]) -> None:
        while True:
            if message := await self._subscriber.get_message(ignore_subscribe_messages=True, timeout=60):
                hear(message["data"])


Link = _PostgresLink | _RedisLink


def _redis(url: str) -> Any:
    try:
        from redis.asyncio import Redis

        # With a socket timeout the client uses `wait_for`, which on Python 3.11 can swallow a cancellation.
        return Redis.from_url(url, socket_connect_timeout=2, socket_timeout=None)
    except ImportError:
        raise missing_extra("PERDURE_REDIS_URL", "redis") from None
    except ValueError:
        raise UsageError("PERDURE_REDIS_URL must look like redis://host:6379/0.") from None


def _cause(error: BaseException) -> str:
    return _cause(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else type(error).__name__
