"""The appends that a quiet process sends to PostgreSQL from its event loop."""

import asyncio
import os
import select
from contextlib import closing

import psycopg
import pytest
import uvloop

from perdure import Context, Runtime, Usage, workflow
from perdure.store import database, leases, shortcut
from perdure.store.line import Line
from perdure.store.postgres import in_one
from tests.services import PgBouncer
from tests.world import PATIENCE_SECONDS, check_journal, data_of, until

STEPS = 12
OURS = "FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'perdure'"


@pytest.fixture
def receipts(monkeypatch):
    """What the shortcut answered, for each write that it was given. Here a write waits for it to connect."""
    seen, append = [], shortcut.Shortcut.append

    async def noting(self, write):
        if not (receipt := await append(self, write)) and self._connecting and not self._connecting.done():
            await self._connecting
            receipt = await append(self, write)
        seen.append(receipt)
        return receipt

    monkeypatch.setattr(shortcut.Shortcut, "append", noting)
    monkeypatch.setattr(shortcut, "_RECONNECT_SECONDS", 0)
    return seen


def counting(done, step=lambda number: None, steps=STEPS):
    async def work(number):
        done.append(number)
        return step(number)

    @workflow
    async def count(ctx: Context) -> list:
        return [await ctx.step("work", work, number, once=True) for number in range(steps)]

    return count


async def finish(runtime):
    result = await (await runtime.submit("count")).result(timeout=30)
    stored = await (await runtime.get(result.events[0].run)).journal()
    check_journal(stored)
    assert [(event.type, event.data) for event in stored] == [(event.type, event.data) for event in result.events]
    return result.output


async def test_events_that_are_too_large_for_jsonb_go_as_json(postgres_url, monkeypatch, receipts):
    monkeypatch.setattr("perdure.store.postgres._JSONB_CHARS", 0)
    assert "jsonb" not in in_one(leases.fence([]))[0]
    texts = ["", 'it\'s \\ "$1" ? \x00 é 🙂', 0.1] * (STEPS // 3)
    async with Runtime([counting([], texts.__getitem__)], database=postgres_url) as runtime:
        assert await finish(runtime) == texts
    assert not any(receipts)


async def test_any_text_of_any_size_is_stored_as_it_was(postgres_url, receipts):
    texts = ["", 'it\'s \\ "$1" ? %s \n é 🙂', "x" * 3_000_000] * (STEPS // 3)
    async with Runtime([counting([], texts.__getitem__)], database=postgres_url) as runtime:
        assert await finish(runtime) == texts
    assert receipts
    assert all(receipts)


async def test_a_write_whose_answer_is_lost_is_stored_once(postgres_url, receipts, monkeypatch):
    append, done = shortcut.Shortcut.append, []

    async def deaf(self, write):
        await append(self, write)

    monkeypatch.setattr(shortcut.Shortcut, "append", deaf)
    async with Runtime([counting(done)], database=postgres_url) as runtime:
        await finish(runtime)
    assert done == list(range(STEPS))
    assert any(receipts)


async def test_a_run_goes_on_when_its_connections_are_cut(postgres, postgres_url, receipts):
    done, before = [], []

    def cut(number):
        if number == 3:
            before.extend(receipts)
            postgres.sql(f"SELECT pg_terminate_backend(pid) {OURS}", postgres_url)

    async with Runtime([counting(done, cut)], database=postgres_url) as runtime:
        await finish(runtime)
    assert done == list(range(STEPS))
    assert any(before)
    assert receipts[-1]


async def test_a_worker_that_lost_its_lease_starts_no_further_step(postgres, postgres_url, receipts):
    done = []

    def take_over(number):
        if number == 3:
            postgres.sql("UPDATE perdure_runs SET epoch = epoch + 1", postgres_url)

    async with Runtime([counting(done, take_over)], database=postgres_url) as runtime:
        run = await runtime.submit("count")
        await until(lambda: done and not runtime._worker.attempts)
        assert len(await data_of(run, "step.completed")) == 3
    assert done == [0, 1, 2, 3]
    assert any(receipts)


async def test_a_run_that_is_always_committing_misses_no_renewal(postgres, postgres_url, receipts, monkeypatch):
    """A renewal skips a locked row, and here the row is locked nearly all the time."""
    slow = """CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql
                  AS 'BEGIN PERFORM pg_sleep(0.03); RETURN NULL; END';
              CREATE TRIGGER slow AFTER UPDATE OF seq ON perdure_runs FOR EACH ROW EXECUTE FUNCTION slow()"""
    renew, renewed = leases.renew, []

    def noting(tx, claimant, held):
        kept = renew(tx, claimant, held)
        renewed.extend(run in kept for run in held)
        return kept

    monkeypatch.setattr(leases, "renew", noting)
    monkeypatch.setattr(database, "_GIVE_WAY_SECONDS", 30)
    async with Runtime([counting([], steps=10_000)], database=postgres_url, lease_seconds=1) as runtime:
        await asyncio.to_thread(postgres.sql, slow, postgres_url)
        await runtime.submit("count")
        await until(lambda: len(renewed) >= 5)
        assert all(renewed)
    assert any(receipts)


async def test_a_process_holds_four_connections_and_leaves_none(postgres, postgres_url, receipts):
    async with Runtime([counting([])], database=postgres_url) as runtime:
        await finish(runtime)
        assert postgres.sql(f"SELECT count(*) {OURS}", postgres_url) == [(4,)]
    await until(lambda: postgres.sql(f"SELECT count(*) {OURS}", postgres_url) == [(0,)])


async def test_no_run_waits_for_a_connection_that_a_full_pool_holds_back(postgres, postgres_url):
    with PgBouncer(postgres, pool_mode="session", default_pool_size=3) as pooler:
        async with Runtime([counting([])], database=pooler.url_for(postgres_url)) as runtime:
            await runtime._worker.hints.tried.wait()
            await runtime.usage()
            await finish(runtime)


def test_a_write_from_another_loop_is_left_to_the_thread(postgres_url, receipts):
    db, write = database.connect(postgres_url, 15), leases.Write("run", 1, 1, (), Usage(), ())
    asyncio.run(db.open(lambda notice: None))
    try:
        assert [asyncio.run(db.append(write)) for _ in range(2)] == receipts == [None, None]
    finally:
        asyncio.run(db.close())


def test_a_statement_fails_on_uvloop_when_the_servers_goodbye_comes_with_a_reset(postgres, postgres_url):
    async def cut_off():
        with closing(await Line.open(postgres_url)) as line:

            def send(sql):
                line.libpq.send_query(sql)
                while not postgres.sql(f"SELECT 1 {OURS} AND wait_event = 'PgSleep'", postgres_url):
                    pass
                os.write(line.libpq.socket, b"S")  # a socket that closes with bytes unread is reset
                postgres.sql(f"SELECT pg_terminate_backend(pid, 30000) {OURS}", postgres_url)

            with pytest.raises(psycopg.OperationalError):
                await asyncio.wait_for(line.ask(send, b"SELECT pg_sleep(600)"), PATIENCE_SECONDS)

    uvloop.run(cut_off())


async def test_a_broken_connection_that_a_forked_child_shares_leaves_the_loop_idle(postgres, postgres_url):
    line = await Line.open(postgres_url)
    with open(os.dup(line.libpq.socket), "rb"):  # noqa: ASYNC230 - as a child would have it
        postgres.sql(f"SELECT pg_terminate_backend(pid) {OURS}", postgres_url)
        await line.closed.wait()
        await until(lambda: not select.select([line.loop._selector], [], [], 0)[0])
