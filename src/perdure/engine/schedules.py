"""Work that recurs. Every runtime that has it keeps time, and the database lets one of them fire each occurrence."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any, Unpack
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from perdure.core import clock
from perdure.core.errors import UsageError
from perdure.core.failures import describe
from perdure.core.ids import check_name
from perdure.engine.journal import log, persist
from perdure.engine.program import HasProgram, Program
from perdure.engine.submitting import SubmitOptions, check_options, new_submission
from perdure.engine.worker import Worker
from perdure.store import sweeps
from perdure.store.database import Database
from perdure.store.submissions import Submission


class Schedule:
    """Submits a run on a cron schedule. Occurrences that pass while no runtime is open fire once, late.

    Args:
        name: What the database remembers the last occurrence by.
        cron: Five fields, as in `30 7 * * MON-FRI`. A time that a change of clocks skips or repeats fires once.
        options: Those of `Runtime.submit`, such as `tenant` or `queue`.
    """

    def __init__(
        self,
        name: str,
        cron: str,
        program: str | Program | HasProgram,
        input: Any = None,
        *,
        timezone: str = "UTC",
        **options: Unpack[SubmitOptions],
    ) -> None:
        import cronsim

        check_options(options, SubmitOptions.__optional_keys__ | {"timezone"})
        self.name, self.cron, self.program = check_name("schedule's name", name), cron, program
        self.input, self.options, self.timezone = input, options, timezone
        if options.get("idempotency_key"):
            raise UsageError(f"With an idempotency key, schedule {name!r} would only ever start one run. Drop the key.")
        try:
            self._zone = ZoneInfo(timezone)
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise UsageError(f"{timezone!r} is not a time zone. Use an IANA name, such as 'Europe/Oslo'.") from None
        try:
            self.next_after(clock.now())
        except (cronsim.CronSimError, StopIteration) as error:
            raise UsageError(f"Schedule {name!r} has a cron expression that never fires: {cron!r}. {error}") from None

    def next_after(self, timestamp: float) -> float:
        import cronsim

        times = (time.timestamp() for time in cronsim.CronSim(self.cron, datetime.fromtimestamp(timestamp, self._zone)))
        return next(time for time in times if time > timestamp)  # an hour that repeats can give an earlier one


async def keep_schedule(worker: Worker, schedule: Schedule) -> None:
    def submission() -> Submission:
        return new_submission(worker.scope, schedule.program, schedule.input, schedule.options)

    submission()  # a mistake in it raises now, not at three in the morning
    name = f"cron:{schedule.name}"
    last = await worker.db.write(sweeps.last_fired, name)

    async def fire(due: float) -> None:
        await worker.db.write(sweeps.fire, name, due, submission())

    worker.serve(_recur(worker.db, name, last, schedule.next_after, fire))


async def keep_pruning(worker: Worker, prune: Callable[[], Awaitable[int]]) -> None:
    async def fire(due: float) -> None:
        if await worker.db.write(sweeps.fire, "retention", due, None):
            await persist(prune)

    last = await worker.db.write(sweeps.last_fired, "retention")
    worker.serve(_recur(worker.db, "retention", last, lambda last: last + 3_600, fire))


async def _recur(
    db: Database, name: str, last: float, next_after: Callable[[float], float], fire: Callable[[float], Awaitable[Any]]
) -> None:
    while True:
        await _sleep_until(due := next_after(last))
        try:
            await persist(partial(fire, due))
        except Exception as error:  # the boundary: one occurrence must not end the schedule
            await persist(partial(db.write, sweeps.fire, name, due, None))  # or the next runtime to open would fire it
            log.error("Schedule %r failed: %s", name, describe(error)["message"])
        last = max(due, await persist(partial(db.write, sweeps.last_fired, name)))


async def _sleep_until(timestamp: float) -> None:
    moved = asyncio.Event()
    watcher = partial(asyncio.get_running_loop().call_soon_threadsafe, moved.set)
    clock.watchers.add(watcher)
    try:
        while (left := timestamp - clock.now()) > 0:
            moved.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(min(left, 60)):  # the system's clock can be set too
                    await moved.wait()
    finally:
        clock.watchers.discard(watcher)
