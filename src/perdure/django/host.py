"""This process's runtime and API. They live on Perdure's own event loop, whatever serves Django."""

import logging
import os
import signal
import sys
import threading
import time
from collections.abc import AsyncIterator, Coroutine
from concurrent.futures import Future
from contextlib import asynccontextmanager
from contextvars import Context
from datetime import timedelta
from typing import Any, TypeVar

from asgiref.sync import async_to_sync
from django.db import connections

from perdure.api import Api
from perdure.core.errors import UsageError
from perdure.core.failures import describe
from perdure.django import calling, conf, database, users
from perdure.engine import threads
from perdure.engine.context import Context as RunContext
from perdure.engine.runtime import Runtime

T = TypeVar("T")
log = logging.getLogger("perdure")
_RETRY_SECONDS = 5
_START_SECONDS = 2
"""How long one request waits for the worker to start."""


def in_tests() -> bool:
    """Whether Django's test runner or pytest-django has set up this process."""
    return hasattr(getattr(sys.modules.get("django.test.utils"), "_TestState", None), "saved_data")


def new_runtime(**options: Any) -> Runtime:
    """A runtime as the settings describe it. Keywords replace its arguments."""
    as_given = "concurrency", "deps", "limits", "lease_seconds", "metadata_only", "schedules", "webhooks"
    described = {name: conf.get(name.upper()) for name in as_given}
    described["retention"] = (days := conf.get("RETENTION_DAYS")) and timedelta(days=days)
    if "database" not in options:
        options["database"] = database.url()
    runtime = Runtime(conf.programs().values(), **described | options)
    runtime.before_attempt = _before_attempt
    return runtime


async def _before_attempt(ctx: RunContext) -> None:
    calling.serve_this_task()
    users.restore_locale(ctx)


class Host:
    def __init__(self, runtime: Runtime) -> None:
        self.pid, self.runtime = os.getpid(), runtime
        # Nothing that runs here may inherit a request's variables, such as its thread for the ORM.
        self._variables = Context()
        self._variables.run(threads.calling.set, calling.in_a_worker)
        self.api = Api(runtime, conf.api_settings())
        self.block_on(self.api.__aenter__())
        database.listeners.append(runtime.notice)
        # Ordinary exit handlers come after Python has shut its thread pools, too late for a tool to finish.
        threading._register_atexit(self.close)  # type: ignore[attr-defined]

    def block_on(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return self._variables.copy().run(threads.block_on, coroutine)

    def spawn(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        return self._variables.copy().run(threads.in_background, coroutine)

    def close(self) -> None:
        if self.pid == os.getpid() and self.runtime.is_open:
            database.listeners.remove(self.runtime.notice)
            self.block_on(self.api.__aexit__())


_lock = threading.Lock()
_hosts: dict[bool, Host] = {}
"""By whether it serves. One that does not only watches runs, for a shell or a task that waits for a result."""
_failed_at = -float(_RETRY_SECONDS)
_starting: threading.Thread | None = None
_signals_pid = 0


def _running(serving: bool) -> Host | None:
    host = _hosts.get(serving)
    return host if host and host.pid == os.getpid() else None


def current(*, serving: bool) -> Host:
    with _lock:
        if not (host := _running(True) or _running(serving)):
            quiet = {} if serving else {"concurrency": 0, "own_runs_only": True}
            host = _hosts[serving] = Host(new_runtime(**quiet))
        return host


def serve(runtime: Runtime) -> Host:
    """Make this the runtime that serves in this process."""
    host = _hosts[True] = Host(runtime)
    return host


def start() -> None:
    """Execute runs in this process from now on. Its first request does the same, so this only makes it sooner."""
    if not in_tests():
        current(serving=True)


def _start_aside(patience: float) -> None:
    """On a thread, so that a database which hangs or is locked does not hold up the rest of the site."""
    global _starting

    def attempt() -> None:
        global _failed_at
        try:
            start()
        except Exception as error:  # the boundary: the rest of the site must go on
            _failed_at = time.monotonic()
            log.error("Perdure could not start, and will try again: %s", describe(error)["message"])
        finally:
            connections.close_all()  # an agents.py may make queries

    if not (_starting and _starting.is_alive()) and time.monotonic() - _failed_at >= _RETRY_SECONDS:
        _starting = thread = threading.Thread(target=attempt, name="perdure-start", daemon=True)
        thread.start()
        thread.join(patience)


def on_reload(**_: Any) -> None:
    """After an edit, runs go on with no request to wake them. Other commands use the reloader too."""
    if sys.argv[1:2] == ["runserver"]:
        _start_aside(0)


def on_request(sender: Any = None, scope: Any = None, **_: Any) -> None:
    # Shells and commands render pages with the test client.
    if in_tests() or getattr(sender, "__module__", None) == "django.test.client":
        return
    if not _running(True):
        _start_aside(_START_SECONDS)
    if scope and _signals_pid != os.getpid():
        async_to_sync(_hand_over_on_signal)()  # which takes it to the server's thread


async def _hand_over_on_signal() -> None:
    """An ASGI server may wait for streams that never end, and then die with no exit handler."""
    global _signals_pid

    async def hand_over(host: Host) -> None:
        await host.runtime.hand_over()
        host.api.streams.drain()

    def handle(number: int, frame: object) -> None:
        for caught, handler in earlier.items():
            signal.signal(caught, handler)
        if host := _running(True):
            host.spawn(hand_over(host)).add_done_callback(lambda _: signal.raise_signal(number))
        else:
            signal.raise_signal(number)  # on Windows, os.kill would end the process with no handler

    first, _signals_pid = _signals_pid != os.getpid(), os.getpid()
    if first and threading.current_thread() is threading.main_thread():
        # A handler that was not set from Python reads as None, and could not be put back.
        earlier = {n: was for n in (signal.SIGINT, signal.SIGTERM) if (was := signal.getsignal(n)) is not None}
        for number in earlier:
            signal.signal(number, handle)


@asynccontextmanager
async def on_test_connection(concurrency: int) -> AsyncIterator[Runtime]:
    if not in_tests():
        raise UsageError("This is for tests, under Django's test runner or pytest-django.")
    database.check_is_for_tests()
    quiet = {"schedules": (), "webhooks": (), "retention": None}
    with calling.using(calling.on_the_waiting_thread):
        async with new_runtime(database=database.Borrowed(), concurrency=concurrency, **quiet) as runtime:
            yield runtime


async def adrain() -> None:
    """Execute the test database's runs until each has ended or waits."""
    async with on_test_connection(100) as runtime:
        await runtime.drain()
