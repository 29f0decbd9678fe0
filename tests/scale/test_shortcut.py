"""The appends that a quiet process sends to PostgreSQL from its event loop."""

import asyncio

import pytest

from perdure import Context, Runtime, workflow
from perdure.store import database, leases, shortcut
from tests.world import check_journal, data_of, until

STEPS = 12
OURS = "FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'perdure'"


@pytest.fixture
def receipts(monkeypatch):
    """What the shortcut answered, for each write that it was given."""
    seen, append = [], shortcut.Shortcut.append

    async def noting(self, write):
        seen.append(await append(self, write))
        return seen[-1]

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
