"""Cron and retention happen once, however many runtimes keep time."""

import asyncio
from contextlib import AsyncExitStack
from datetime import UTC, datetime, timedelta

import pytest

from perdure import Agent, Context, NotFound, Runtime, Schedule, UsageError, workflow
from tests.world import asked, output, rounds, until


@workflow
async def report(ctx: Context, input=None):
    return await ctx.ask("Well?") if input == "ask" else input


def at(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


async def fired(runtime, count, **which):
    """Wait for at least this many runs, and give the times of all."""

    async def times():
        found = sorted(info.created_at for info in await runtime.runs(**which))
        return len(found) >= count and found

    return await until(times)


async def test_an_occurrence_fires_once_however_many_runtimes_keep_time(shared_database, clock):
    clock.set(at("2031-01-03 06:00"))  # a Friday
    schedule = Schedule("daily", "30 7 * * MON-FRI", report, "news", timezone="Europe/Oslo", tenant="t", queue="q")
    times = [at("2031-01-03 06:30"), at("2031-01-06 06:30"), at("2031-01-07 06:30")]
    async with Runtime(database=shared_database, concurrency=0) as client:
        async with AsyncExitStack() as stack:
            for _ in range(3):
                await stack.enter_async_context(Runtime(database=shared_database, schedules=[schedule]))
            for count, time in enumerate(times, 1):
                clock.set(time)
                await fired(client, count)
            info, *_ = await client.runs()
            assert (info.tenant, info.queue, await output(await client.get(info.id))) == ("t", "q", "news")
        assert await fired(client, 3) == times


@pytest.mark.parametrize(
    ("cron", "start", "expected"),
    [
        ("30 2 * * *", "03-29 00:00", ["03-29 01:30", "03-30 01:00", "03-31 00:30"]),
        ("30 2 * * *", "10-25 00:00", ["10-25 00:30", "10-26 00:30", "10-27 01:30"]),
        ("30 2 * * *", "10-26 01:10", ["10-27 01:30"]),
        ("30 * * * *", "10-25 23:00", ["10-25 23:30", "10-26 00:30", "10-26 01:30", "10-26 02:30"]),
    ],
    ids=["skipped", "repeated", "opened in the repeat", "hourly"],
)
async def test_a_time_that_a_change_of_clocks_skips_or_repeats_fires_once(clock, cron, start, expected):
    clock.set(at(f"2031-{start}"))
    schedule, times = Schedule("night", cron, report, timezone="Europe/Oslo"), [at(f"2031-{t}") for t in expected]
    async with Runtime(database="memory:", schedules=[schedule]) as runtime:
        for count, time in enumerate(times, 1):
            assert schedule.next_after(clock.now().timestamp()) == time.timestamp()
            clock.set(time)
            assert await fired(runtime, count) == times[:count]


async def test_occurrences_that_nobody_was_there_for_fire_once(shared_database, clock):
    clock.set(at("2031-01-01 00:10"))
    runtime = Runtime(database=shared_database, schedules=[Schedule("hourly", "0 * * * *", report)])
    async with runtime:
        assert await runtime.runs() == []
    clock.set(at("2031-01-02 05:10"))
    async with runtime:
        await fired(runtime, 1)
    async with runtime:
        clock.set(at("2031-01-02 06:00"))
        assert await fired(runtime, 2) == [at("2031-01-02 05:10"), at("2031-01-02 06:00")]


async def test_an_occurrence_that_is_refused_is_skipped_for_good(shared_database, clock, caplog):
    clock.set(at("2031-01-01 00:10"))
    schedule = Schedule("hourly", "0 * * * *", report, conversation="c", on_busy="reject")
    async with Runtime(database=shared_database, schedules=[schedule]) as runtime:
        busy = await runtime.submit(report, "ask", conversation="c")
        clock.set(at("2031-01-01 01:00"))
        await until(lambda: "is busy" in caplog.text)
        await busy.cancel()
    async with runtime:
        await output(await runtime.submit(report))
        clock.set(at("2031-01-01 02:00"))
        assert await fired(runtime, 2, conversation="c") == [at("2031-01-01 00:10"), at("2031-01-01 02:00")]


@pytest.mark.parametrize("turns", range(6))
async def test_a_runtime_closes_even_as_the_clock_moves(clock, turns):
    runtime = await Runtime(database="memory:", schedules=[Schedule("yearly", "0 0 1 1 *", report)]).__aenter__()
    await output(await runtime.submit(report))
    clock.advance(0)
    for _ in range(turns):
        await asyncio.sleep(0)
    closed, _ = await asyncio.wait([asyncio.create_task(runtime.__aexit__())], timeout=10)
    assert closed


@pytest.mark.parametrize(
    "mistake",
    [
        {"cron": "every day"},
        {"cron": "0 0 30 2 *"},
        {"timezone": "Europe/Atlantis"},
        {"timezone": "Europe"},
        {"priority": "urgent"},
        {"idempotency_key": "k"},
    ],
    ids=str,
)
async def test_a_mistake_in_a_schedule_is_raised_before_its_first_occurrence(mistake):
    with pytest.raises(UsageError):
        schedule = Schedule(**{"name": "s", "cron": "0 3 * * *", "program": report, **mistake})
        await Runtime(database="memory:", schedules=[schedule]).__aenter__()


async def test_retention_prunes_on_its_own_and_spares_what_is_still_needed(database, clock, monkeypatch):
    @workflow
    async def starter(ctx: Context, input=None) -> None:
        await ctx.spawn(report, "ask")

    async def gone(run):
        try:
            await run.info()
        except NotFound:
            return True

    chat = Agent("chat", model=rounds("Hello."))
    monkeypatch.setenv("PERDURE_RETENTION_DAYS", "7")
    async with Runtime([report, starter, chat], database=database) as runtime:

        async def done(program, **options):
            await output(run := await runtime.submit(program, "Hi.", **options))
            return run

        old, parent, waiting = await done(report), await done(starter), await runtime.submit(report, "ask")
        idle, continued, forked = [await done(chat, conversation=name) for name in ("idle", "continued", "forked")]
        await asked(waiting)
        clock.advance(days=6)
        recent, fork = await done(chat, conversation="continued"), await forked.fork(message="More.")
        await output(fork)
        spent = await runtime.usage()
        clock.advance(days=2)
        await until(lambda: gone(old))
        await until(lambda: gone(idle))
        assert {info.id for info in await runtime.runs()} == {
            run.id for run in (parent, waiting, continued, forked, recent, fork)
        }
        assert len(await runtime.history("continued")) == 4
        assert await runtime.usage() == spent
        clock.advance(days=7)
        await until(lambda: gone(forked))


async def test_without_retention_nothing_is_pruned_and_a_bad_one_is_refused(clock):
    async with Runtime(database="memory:", schedules=[Schedule("yearly", "0 0 1 1 *", report)]) as runtime:
        await output(await runtime.submit(report))
        clock.advance(days=400)
        assert len(await fired(runtime, 2)) == 2
    with pytest.raises(UsageError, match="RETENTION"):
        Runtime(retention=timedelta(days=-1))
    with pytest.raises(UsageError, match=r"timedelta\(days=30\)"):
        Runtime(retention=30)
