"""What only a database server brings: poolers, restarts, roles, locks and quoting."""

import asyncio
import itertools
import os
import random
import signal
import time
import traceback
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from urllib.parse import quote

import psycopg
import pytest

from perdure import Agent, Conflict, Context, RunCancelled, Runtime, StoreError, UsageError, tool, workflow
from perdure.store import leases, schema
from perdure.store import postgres as store
from perdure.testing import call
from tests.world import (
    Tap,
    asked,
    check_journal,
    children,
    collect,
    data_of,
    die,
    exit_code,
    outcomes,
    output,
    rounds,
    until,
)


@workflow
async def echo(ctx: Context, input):
    return input


async def round_trip(url, input="hello", **options):
    async with Runtime([echo], database=url) as runtime:
        return await output(await runtime.submit(echo, input, **options))


def gated(gate):
    return Agent("gated", model=rounds([call("through")]), tools=[tool(gate.through)])


# Poolers


@pytest.mark.parametrize("direct", [False, True])
async def test_runs_cross_runtimes_through_a_pooler_and_leave_nothing_in_its_sessions(
    postgres, postgres_url, pgbouncer, monkeypatch, direct
):
    @workflow
    async def polite(ctx: Context, input: int) -> list:
        return [await ctx.call(echo, input), await ctx.ask("May I?")]

    url = pgbouncer.url_for(postgres_url)
    if direct:
        monkeypatch.setenv("PERDURE_LISTEN_URL", postgres_url)
    async with Runtime([polite, echo], database=url), Runtime(database=url, concurrency=0) as client:
        assert ("notified by PostgreSQL" if direct else "set PERDURE_LISTEN_URL") in client.live_updates()
        runs = [await client.submit("polite", number) for number in range(12)]
        for run in runs:
            await run.answer((await asked(run)).id, "yes")
        assert [await output(run) for run in runs] == [[number, "yes"] for number in range(12)]

    leftovers = """SELECT (SELECT count(*) FROM pg_listening_channels()), (SELECT count(*) FROM pg_prepared_statements),
        (SELECT count(*) FROM pg_settings WHERE source = 'session' AND name ~ 'timeout|commit')"""
    name = url.rpartition("/")[2]
    sessions = postgres.sql(f"SELECT 1 FROM pg_stat_activity WHERE datname = '{name}'")
    async with AsyncExitStack() as stack:
        for _ in sessions:  # each open transaction pins another of the pooler's connections
            assert stack.enter_context(psycopg.connect(url)).execute(leftovers).fetchall() == [(0, 0, 0)]
    assert sessions


async def test_a_run_outlives_its_pooler(postgres_url, pgbouncer, gate):
    async with Runtime([gated(gate)], database=pgbouncer.url_for(postgres_url)) as runtime:
        run = await runtime.submit("gated", "Go.")
        await gate.reached()
        pgbouncer.kill()
        gate.open()
        await asyncio.to_thread(pgbouncer.start)
        assert await output(run) == "through"
        assert gate.arrivals == 1


# Outages


@pytest.mark.parametrize("how", ["stop", "kill"])
async def test_an_outage_longer_than_the_lease_is_not_a_crash(postgres, postgres_url, gate, how):
    options = {"database": postgres_url, "lease_seconds": 3, "concurrency": 3}
    async with Runtime([gated(gate)], **options) as first, Runtime([gated(gate)], **options) as second:
        runs = [await runtime.submit("gated", "Go.") for runtime in (first, second) * 2]
        await gate.reached(4)
        reader = asyncio.create_task(collect((await second.get(runs[0].id)).events()))
        await asyncio.to_thread(getattr(postgres, how))
        await asyncio.sleep(3)  # leases go by the real clock
        await asyncio.to_thread(postgres.start)
        renewed = "SELECT count(*) FROM perdure_runs WHERE lease_until > extract(epoch FROM now())"
        await until(lambda: postgres.sql(renewed, postgres_url) == [(4,)])
        gate.open()
        for run in runs:
            assert await output(run) == "through"
            assert await data_of(run, "run.started") == [{"attempt": 1}]
        assert [event for event in await reader if event.seq] == await runs[0].journal()
        await until(lambda: first.live_updates() == "notified by PostgreSQL")
    assert gate.arrivals == 4


def dying(ledger):
    @workflow
    async def fragile(ctx: Context, input: None) -> str:
        if not ledger["died"]:
            ledger.add("died")
            die()
        return "recovered"

    return [fragile]


async def test_an_outage_in_the_middle_of_a_takeover_strands_no_run(
    postgres, postgres_url, processes, ledger, monkeypatch
):
    outages = []

    @asynccontextmanager
    async def interrupt_recovery(operation):
        if operation == "recover" and not outages:
            outages.append(await asyncio.to_thread(postgres.kill))
        yield

    async with Runtime(dying(ledger), database=postgres_url, concurrency=0) as client:
        run = await client.submit("fragile")
    await exit_code(processes.worker(dying, ledger, database=postgres_url, lease_seconds=1))
    monkeypatch.setattr(store, "_RECONNECT_SECONDS", 0)
    Tap.install(interrupt_recovery, monkeypatch.setattr)
    async with Runtime(dying(ledger), database=postgres_url, lease_seconds=2) as heir:
        await until(lambda: outages)
        await asyncio.to_thread(postgres.start)
        await until(lambda: heir.live_updates() == "notified by PostgreSQL")
        assert await output(await heir.get(run.id)) == "recovered"


async def test_a_submit_during_an_outage_is_refused_and_the_next_one_works(postgres, postgres_url, monkeypatch):
    monkeypatch.setattr(store, "_RECONNECT_SECONDS", 0)
    async with Runtime([echo], database=postgres_url) as runtime:
        await asyncio.to_thread(postgres.stop)
        with pytest.raises(StoreError, match="PostgreSQL is not available"):
            await runtime.submit(echo, "lost")
        await asyncio.to_thread(postgres.start)
        assert await output(await runtime.submit(echo, "kept")) == "kept"
        assert len(await runtime.runs()) == 1


async def test_a_commit_whose_answer_is_lost_is_not_applied_twice(postgres_url, gate, monkeypatch):
    losses = itertools.cycle([True, False])

    @asynccontextmanager
    async def lose_each_first_answer(operation):
        yield
        if operation == "append" and next(losses):
            raise StoreError("The connection was lost.")

    Tap.install(lose_each_first_answer, monkeypatch.setattr)
    gate.open()
    async with Runtime([gated(gate)], database=postgres_url) as runtime:
        result = await (await runtime.submit("gated", "Go.")).result(timeout=30)
    check_journal(result.events)
    assert (result.output, gate.arrivals) == ("through", 1)


def test_a_slow_answer_does_not_set_the_databases_clock_back(postgres_url, monkeypatch):
    monkeypatch.setattr(store, "_CLOCK_SECONDS", -1)
    connection, fetchall = store.Postgres(postgres_url, 15), psycopg.Cursor.fetchall
    before, _ = connection.transact(lambda tx: tx.now, write=False)
    monkeypatch.setattr(psycopg.Cursor, "fetchall", lambda cursor: time.sleep(0.2) or fetchall(cursor))
    after, _ = connection.transact(lambda tx: tx.now, write=False)
    connection.close()
    assert after - before > 0.19


# Migrations and roles


def open_at_once(barrier, url):
    barrier.wait()
    assert asyncio.run(round_trip(url)) == "hello"


@pytest.mark.parametrize("pooled", [False, True])
async def test_many_processes_migrate_an_empty_database_at_once(postgres, postgres_url, pgbouncer, processes, pooled):
    barrier, url = processes.barrier(6), pgbouncer.url_for(postgres_url) if pooled else postgres_url
    started = [processes.start(open_at_once, barrier, url) for _ in range(6)]
    assert [await exit_code(process) for process in started] == [0] * 6
    assert postgres.sql("SELECT count(*) FROM perdure_format", postgres_url) == [(schema.FORMAT,)]


async def test_a_newer_schema_is_refused(postgres, postgres_url):
    await round_trip(postgres_url)
    postgres.sql("INSERT INTO perdure_format VALUES (999)", postgres_url)
    with pytest.raises(UsageError, match=r"format 999.*Upgrade Perdure"):
        await round_trip(postgres_url)


async def test_a_role_that_may_not_create_tables_is_told_what_to_do_and_can_then_work(postgres, postgres_url):
    password = "p@ss/w:rd?%"
    postgres.sql(f"CREATE ROLE app LOGIN PASSWORD '{password}'")
    postgres.sql("REVOKE CREATE ON SCHEMA public FROM PUBLIC", postgres_url)
    url = postgres_url.replace("postgres@", f"app:{quote(password, safe='')}@")
    with pytest.raises(UsageError, match="perdure migrate"):
        await round_trip(url)
    await round_trip(postgres_url)
    postgres.sql("GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO app", postgres_url)
    assert await round_trip(url) == "hello"


async def test_two_schemas_of_one_database_keep_apart(postgres, postgres_url):
    postgres.sql("CREATE SCHEMA other", postgres_url)
    await round_trip(postgres_url)
    async with Runtime(database=f"{postgres_url}?options=-csearch_path%3Dother") as runtime:
        assert await runtime.runs() == []


async def test_a_database_that_cannot_hold_all_text_is_refused(postgres):
    with pytest.raises(UsageError, match="LATIN1"):
        await round_trip(postgres.create_database("TEMPLATE template0 ENCODING 'LATIN1'"))


# Text


@pytest.mark.parametrize("conforming", ["on", "off"])
async def test_awkward_text_comes_back_unchanged(postgres_url, conforming):
    names = ["\\", "\\'; --", "''\"", "%s %(a)s 100%", "? ?| $1 $$", "\\u0000 E'\\n'", "é😀"]
    texts = [*names, "a\x00b", "\r\n\u2028", "", -1, 1e-320, 2**70]
    url = f"{postgres_url}?options=-cstandard_conforming_strings%3D{conforming}"
    async with Runtime([echo], database=url), Runtime(database=url, concurrency=0) as client:
        for name in names:
            owned = {"user": name, "tenant": name, "conversation": name}
            run = await client.submit("echo", texts, queue=name, idempotency_key=name, **owned)
            assert await output(run) == texts
            assert [(info.id, info.user, info.queue) for info in await client.runs(**owned)] == [(run.id, name, name)]
        with pytest.raises(UsageError):
            await client.submit("echo", user="a\x00b")


async def refusal(url, kind):
    with pytest.raises(kind) as caught:
        await round_trip(url)
    return "".join(traceback.format_exception(caught.value))


async def test_a_failure_to_connect_says_why_without_the_password(postgres, postgres_url):
    password = os.urandom(8).hex()
    url = postgres_url.replace("postgres@", f"stranger:{password}@")
    refused = await refusal(url, StoreError)
    await asyncio.to_thread(postgres.stop)
    absent = await refusal(url, StoreError)
    assert "password authentication failed" in refused
    assert "PostgreSQL is not available" in absent
    assert password not in refused + absent


@pytest.mark.parametrize("mark", ["%zz", "@", "/", "/?"])
async def test_a_password_that_is_not_encoded_is_refused_without_being_shown(monkeypatch, mark):
    monkeypatch.setattr(psycopg, "connect", None)  # half of the password would be taken for the host
    half = os.urandom(8).hex()
    refused = await refusal(f"postgresql://app:{half}{mark}{half}@127.0.0.1/app", UsageError)
    assert "Percent-encode" in refused
    assert half not in refused


# Locks


def freezing(ledger, reading):
    """An agent whose worker stops dead in the transaction that would store `tool.started`."""
    append = leases.append

    def freeze(tx, writes, whole=False):
        receipts = append(tx, writes)  # as when it shares its transaction with other work
        if any(event.type == "tool.started" for write in writes for event in write.events) and not ledger["frozen"]:
            if reading:
                tx.cursor.send_query(b"SELECT repeat('x', 1000000) FROM generate_series(1, 200)")
            ledger.add("frozen")
            signal.raise_signal(signal.SIGSTOP)  # sent to the process, it could let this thread go on to commit
        return receipts

    leases.append, leases.Write.plain = freeze, False
    return [paying(ledger)]


def paying(ledger):
    async def pay() -> str:
        ledger.add("paid", os.getpid())
        return "paid"

    return Agent("payer", model=rounds([call(pay)]), tools=[pay])


@pytest.mark.parametrize("reading", [False, True], ids=["idle", "with a large result unread"])
async def test_a_worker_frozen_inside_a_transaction_does_not_block_takeover(postgres_url, processes, ledger, reading):
    frozen = processes.worker(freezing, ledger, reading, database=postgres_url, lease_seconds=2)
    async with Runtime([paying(ledger)], database=postgres_url, concurrency=0) as client:
        run = await client.submit("payer", "Pay.")
        await until(lambda: ledger["frozen"])
        async with Runtime([paying(ledger)], database=postgres_url):
            assert await output(run) == "paid"
        journal = await run.journal()
        os.kill(frozen.pid, signal.SIGCONT)
        assert await output(await client.submit("payer", "Pay.")) == "paid"
        assert await run.journal() == journal
    assert ledger["paid"] == [os.getpid(), frozen.pid]


async def test_a_lock_on_one_run_does_not_cost_its_neighbour_the_lease(postgres, postgres_url, gate):
    async with Runtime([gated(gate)], database=postgres_url, lease_seconds=2) as runtime:
        locked, neighbour = [await runtime.submit("gated", "Go.") for _ in range(2)]
        await gate.reached(2)
        renewed = f"SELECT 1 FROM perdure_runs WHERE id = '{neighbour.id}' AND lease_until > {time.time() + 3}"
        try:
            with psycopg.connect(postgres_url) as stuck:  # as a process would that froze while it cancelled the run
                stuck.execute("SELECT 1 FROM perdure_runs WHERE id = %s FOR UPDATE", [locked.id])
                async with asyncio.timeout(10):
                    await until(lambda: postgres.sql(renewed, postgres_url))
        finally:
            gate.open()
        assert await outcomes_at_end(locked) == await outcomes_at_end(neighbour) == ["ok"]


async def outcomes_at_end(run):
    await output(run)
    return await outcomes(run)


async def test_a_write_that_waits_for_a_lock_holds_up_no_other(postgres, postgres_url):
    async with Runtime([echo], database=postgres_url) as runtime:
        locked = await runtime.submit(echo, delay=3600)
        with psycopg.connect(postgres_url) as stuck:
            stuck.execute("SELECT 1 FROM perdure_runs WHERE id = %s FOR UPDATE", [locked.id])
            cancelling = asyncio.create_task(locked.cancel())
            await until(lambda: postgres.sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
            assert await output(await runtime.submit(echo, "past")) == "past"
            assert not cancelling.done()
        await cancelling
        assert await locked.status() == "cancelled"


async def test_a_cancel_that_deadlocks_is_tried_again(postgres, postgres_url):
    @workflow
    async def napper(ctx: Context, depth: int) -> None:
        await (ctx.call("napper", depth - 1) if depth else ctx.ask("Well?"))

    async with Runtime([napper], database=postgres_url) as runtime:
        parent = await runtime.submit(napper, 1)
        await asked(parent)
        (child,) = await children(runtime, parent)
        lock = "SELECT 1 FROM perdure_runs WHERE id = %s FOR UPDATE"
        with psycopg.connect(postgres_url, options="-cdeadlock_timeout=60s") as ending:  # locks as a child's end does
            ending.execute(lock, [child.id])
            cancelling = asyncio.create_task(parent.cancel())
            await until(lambda: postgres.sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
            await asyncio.to_thread(ending.execute, lock, [parent.id])
        await cancelling
        for run in parent, child:
            with pytest.raises(RunCancelled):
                await output(run)


async def test_families_that_are_steered_from_all_sides_on_several_workers_all_end(postgres, postgres_url, caplog):
    @workflow
    async def tree(ctx: Context, depth: int) -> int:
        return sum(await ctx.map(lambda _: ctx.call("tree", depth - 1), range(3))) if depth else 1

    async def meddle(runtime, run, chance):
        run = await runtime.get(run.id)
        await until(lambda: children(runtime, run))
        for action in chance.choices([run.pause, run.resume, lambda: run.send("hello")], k=3):
            with suppress(Conflict):
                await action()
        await run.resume()
        if chance.random() < 0.4:
            await run.cancel()
        with suppress(RunCancelled):
            assert await output(run) == 9

    async with AsyncExitStack() as stack:
        runtimes = [
            await stack.enter_async_context(Runtime([tree], database=postgres_url, concurrency=6)) for _ in range(3)
        ]
        runs = [await runtimes[n % 3].submit(tree, 2, conversation=f"c{n % 4}") for n in range(8)]
        await asyncio.gather(*[meddle(runtimes[(n + 1) % 3], run, random.Random(n)) for n, run in enumerate(runs)])
        await until(lambda: not postgres.sql("SELECT 1 FROM perdure_runs WHERE ended_at IS NULL", postgres_url))
        for (run_id,) in postgres.sql("SELECT id FROM perdure_runs", postgres_url):
            check_journal(await (await runtimes[0].get(run_id)).journal())
    assert [record.message for record in caplog.records if record.levelname == "ERROR"] == []
