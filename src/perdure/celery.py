"""Celery as the dispatcher. A message says only "advance this run", so it may come once, twice or never.

Timers, retries and results stay in Perdure's database, and a runtime is never open in a process that will fork.
"""

import logging
import mmap
import threading
from collections.abc import Mapping
from typing import Any
from weakref import WeakSet

from perdure.core.errors import StoreError, UsageError, missing_extra
from perdure.core.failures import describe
from perdure.engine.runtime import Runtime

try:
    from celery import Celery, signals
    from celery.concurrency.prefork import TaskPool as PreforkPool
    from celery.exceptions import QueueNotFound
except ImportError:
    raise missing_extra("perdure.celery", "celery") from None

__all__ = ["TASK", "attach"]
TASK = "perdure.advance"
log = logging.getLogger("perdure")
_attached: WeakSet[Celery] = WeakSet()


def attach(app: Celery, runtime: Runtime, *, queues: Mapping[str, str] | None = None) -> None:
    """Make the workers of `app` execute the runs of `runtime`. Call it where the app is defined.

    A Celery worker opens the runtime by itself. Any other process opens it as usual, to submit and watch.

    Args:
        queues: The Celery queue for each of Perdure's. Otherwise `default` goes wherever Celery routes the task
            `perdure.advance`, and any other to the queue of the same name.
    """
    if runtime.dispatch or runtime.is_open:
        raise UsageError("This runtime is already open or attached. Call attach once, right after making it.")
    if app in _attached:
        raise UsageError("A Celery app takes one runtime. Give all the agents and workflows to the first.")
    if runtime.database == "memory:":
        raise UsageError("Celery's workers cannot see a database in memory. Give the runtime a PostgreSQL URL.")
    routes, keeper = {"default": None, **(queues or {})}, _Keeper(runtime)

    def advance(run_id: str) -> None:
        keeper.advance(run_id)

    # These override the app's settings, because the database already does what they are for.
    task = app.task(
        name=TASK,
        shared=False,
        acks_late=False,
        ignore_result=True,
        store_errors_even_if_ignored=False,
        track_started=False,
    )(advance)

    def dispatch(run_id: str, queue: str) -> None:
        try:
            task.apply_async((run_id,), queue=routes.get(queue, queue), retry=False)
        except QueueNotFound:  # unlike an outage, this is no reason to hold back the runs behind it
            log.error("Celery has no queue %r for %s. Add it to task_queues, or map it in attach().", queue, run_id)

    runtime.dispatch = dispatch
    _attached.add(app)
    for signal, receiver in (
        (signals.worker_process_init, keeper.start),
        (signals.worker_ready, keeper.start_unless_forking),
        (signals.task_prerun, keeper.wait),
        (signals.worker_shutting_down, keeper.drain),
        (signals.worker_process_shutdown, keeper.stop),
        (signals.worker_shutdown, keeper.stop),
    ):
        signal.connect(receiver, dispatch_uid=id(keeper))  # weakly: it lasts for as long as the task


class _Keeper:
    """Keeps the runtime open in each process that executes tasks, even an idle one: it is what fires the timers."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._thread: threading.Thread | None = None
        self._tried, self._stopped = threading.Event(), threading.Event()
        # Celery does not tell its children of a shutdown. They share this byte, and no death can leave it locked.
        self._draining = mmap.mmap(-1, 1)

    def start(self, **_: Any) -> None:
        # On a thread, because Celery kills a child that takes four seconds to start.
        if not self._thread:
            self._thread = threading.Thread(target=self._keep_open, name="perdure-celery", daemon=True)
            self._thread.start()

    def start_unless_forking(self, sender: Any, **_: Any) -> None:
        if not isinstance(sender.pool, PreforkPool):
            self.start()

    def wait(self, **_: Any) -> None:
        """Before any task, since the app's own may submit runs."""
        if self._thread:
            self._tried.wait(10)

    def drain(self, **_: Any) -> None:
        self._draining[0] = 1

    def stop(self, **_: Any) -> None:
        self._stopped.set()
        if self._thread:
            self._thread.join()

    def advance(self, run_id: str) -> None:
        try:
            self._runtime.sync(self._runtime.advance(run_id))
        except (StoreError, UsageError) as error:  # the database is away, or the runtime has closed
            if not self._draining[0]:
                log.warning("Run %s could not be advanced, and will be sent again: %s", run_id, error)

    def _keep_open(self) -> None:
        pause = 0.0
        while not self._stopped.wait(pause) and not self._draining[0]:
            try:
                with self._runtime:
                    self._tried.set()
                    while not self._stopped.wait(0.1) and not self._draining[0]:
                        pass
            except Exception as error:  # the boundary: the app's own tasks must go on
                pause = min(2 * pause + 0.25, 10)
                log.error("Perdure could not start, and will try again: %s", describe(error)["message"])
            finally:
                self._tried.set()
        self._tried.set()
