"""Who goes next, how many go at once, and what is tried again, with several runtimes on one database."""

import asyncio
import random
from collections import Counter
from datetime import timedelta

import pytest

from perdure import Abort, Context, Limits, Retry, RunFailed, Runtime, UsageError, workflow
from perdure.store import claims, rows
from tests.world import asked, output, reaches, until


@pytest.fixture
def order():
    return []


@pytest.fixture
def note(order):
    @workflow
    async def note(ctx: Context, input) -> None:
        order.append(input)

    return note


async def finish(runs):
    return await asyncio.gather(*map(output, runs))


async def test_each_queue_goes_to_its_workers_and_a_child_stays_in_its_parents(shared_database):
    @workflow
    async def where(ctx: Context, nested: bool) -> str:
        return await ctx.call("where", False) if nested else ctx.deps

    def serving(queue):
        return Runtime([where], database=shared_database, queues=[queue], deps=lambda ctx: queue)

    async with serving("default") as plain, serving("gpu"):
        unserved = await plain.submit(where, False, queue="batch")
        runs = [await plain.submit(where, True, queue=queue) for queue in ("gpu", "default") * 3]
        assert await finish(runs) == ["gpu", "default"] * 3
        assert await unserved.status() == "queued"
        async with serving("batch"):
            assert await output(unserved) == "batch"


async def test_priority_comes_before_a_tenants_turn(shared_database, note, order):
    async with Runtime([note], database=shared_database, concurrency=0) as client:
        plan = [(priority, tenant) for priority in ("low", "normal", "high", "critical") for tenant in "aab"]
        runs = [await client.submit(note, priority, priority=priority, tenant=tenant) for priority, tenant in plan]
        async with Runtime([note], database=shared_database, concurrency=1):
            await finish(runs)
    assert order == [priority for priority, _ in reversed(plan)]


@pytest.mark.parametrize("concurrency", [1, 16])
async def test_a_tenants_runs_go_by_age_whatever_their_programs_and_queues(shared_database, order, concurrency):
    async def body(ctx: Context, number: int) -> None:
        order.append(number)

    programs = [workflow(name=name)(body) for name in "ba"]
    async with Runtime(programs, database=shared_database, concurrency=0) as client:
        runs = [await client.submit("aab"[n % 3], n, queue="xy"[n % 2]) for n in range(18)]
        async with Runtime(programs, database=shared_database, concurrency=concurrency):
            await finish(runs)
    assert order == list(range(18))


def work_of_a_claim(tx, claimant, **limits):
    """SQLite's instructions in fours, or the rows and index entries that PostgreSQL read."""
    steps, read = [], "SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class WHERE relname ~ '^perdure_runs'"
    before = tx.row(read)[0] if tx.postgres else tx.cursor.connection.set_progress_handler(lambda: steps.append(1), 4)
    (claim,) = claims.claim(tx, claimant, 1, Limits(**limits))
    assert (claim.run.program, claim.run.queue) == ("mine", "default")
    return tx.row(read)[0] - before if tx.postgres else len(steps)


async def test_a_claim_does_not_read_the_ready_runs_of_other_programs_and_queues(shared_database):
    lanes = [("another", "default"), ("mine", "batch"), ("paused", "default")] * 1000 + [("mine", "default")] * 1000
    ready = [
        rows.RunRow(f"r{n}", name, f"r{n}", 1, queue=queue, ready_at=n + 1) for n, (name, queue) in enumerate(lanes)
    ]
    async with Runtime(database=shared_database, concurrency=0) as runtime:
        await runtime.write(rows.insert_all, [(run, []) for run in ready])
        await runtime.write(lambda tx: tx.run("INSERT INTO perdure_holds VALUES ('paused', 'paused')"))
    async with Runtime(database=shared_database, concurrency=0) as runtime:
        assert (
            0 < await runtime.write(work_of_a_claim, claims.Claimant("w", 60, ["mine", "paused"], ["default"])) < 2000
        )


async def test_a_claim_does_not_read_the_backlog_of_a_tenant_at_its_cap(shared_database):
    tenants, claimant = ["big"] * 5000 + ["small"], claims.Claimant("w", 60)
    ready = [rows.RunRow(f"r{n}", "mine", f"r{n}", 1, tenant, ready_at=n + 1) for n, tenant in enumerate(tenants)]
    async with Runtime(database=shared_database, concurrency=0) as runtime:
        await runtime.write(rows.insert_all, [(run, []) for run in ready])
        await runtime.write(claims.claim, claimant, 1, Limits())
        await runtime.write(lambda tx: tx.postgres and tx.run("ANALYZE perdure_runs"))
        assert 0 < await runtime.write(lambda tx: work_of_a_claim(tx, claimant, runs_per_tenant=1)) < 2000


async def test_a_claim_does_not_read_a_capped_users_backlog_at_a_lower_priority(shared_database):
    users, claimant = ["big"] * 5000 + ["small"], claims.Claimant("w", 60)
    ready = [rows.RunRow(f"r{n}", "mine", f"r{n}", 1, "", user, ready_at=n + 1) for n, user in enumerate(users)]
    ready[0].priority = ready[-1].priority = 0
    async with Runtime(database=shared_database, concurrency=0) as runtime:
        await runtime.write(rows.insert_all, [(run, []) for run in ready])
        await runtime.write(claims.claim, claimant, 1, Limits())
        await runtime.write(lambda tx: tx.postgres and tx.run("ANALYZE perdure_runs"))
        assert 0 < await runtime.write(lambda tx: work_of_a_claim(tx, claimant, runs_per_user=1)) < 2000


@pytest.mark.parametrize("seed", range(5))
async def test_each_claim_takes_the_run_whose_turn_it_is_within_the_caps(shared_database, seed):
    pick, claimant, served, running = (
        random.Random(seed).choice,
        claims.Claimant("w", 60),
        list(claims.NOBODY),
        Counter(),
    )
    ready = [rows.RunRow(f"r{n}", pick("pq"), f"r{n}", 1, pick(["", *"abcdef"]), ready_at=n + 1) for n in range(60)]
    for run in ready:
        run.priority, run.queue = pick([0, 2, 2, 3]), pick("xy")
    async with Runtime(database=shared_database, concurrency=0) as runtime:
        await runtime.write(rows.insert_all, [(run, []) for run in ready])
        while free := [run for run in ready if not run.tenant or running[run.tenant] < 3]:
            due = min(free, key=lambda r: (r.priority, r.tenant <= served[r.priority], r.tenant, r.ready_at))
            (claim,) = await runtime.write(claims.claim, claimant, 1, Limits(runs_per_tenant=3), served)
            assert claim.run.id == due.id
            ready.remove(due)
            served[due.priority], running[due.tenant] = due.tenant, running[due.tenant] + 1
        assert await runtime.write(claims.claim, claimant, 1, Limits(runs_per_tenant=3), served) == []


@pytest.mark.parametrize("concurrency", [1, 16])
async def test_a_busy_tenant_does_not_starve_the_others(shared_database, note, order, concurrency):
    async with Runtime([note], database=shared_database, concurrency=0) as client:
        runs = await asyncio.gather(*[client.submit(note, "busy", tenant="busy") for _ in range(40)])
        runs += [await client.submit(note, tenant, tenant=tenant) for tenant in ("a", "z", None) * 2]
        async with Runtime([note], database=shared_database, concurrency=concurrency):
            await finish(runs)
    assert Counter(order[:8]) == {"busy": 2, "a": 2, "z": 2, None: 2}


async def test_urgent_runs_do_not_set_the_turns_of_the_others_back(shared_database, order):
    @workflow
    async def note(ctx: Context, tenant: str) -> None:
        order.append(tenant)
        if tenant != "a":
            await client.submit(note, "a", tenant="a", priority="high")

    async with Runtime([note], database=shared_database, concurrency=0) as client:
        runs = [await client.submit(note, tenant, tenant=tenant) for tenant in "bbccdd"]
        async with Runtime([note], database=shared_database, concurrency=1):
            await finish(runs)
    assert "".join(order[:11]) == "bacadabacad"


async def test_tenants_take_turns_where_the_database_sorts_as_a_dictionary_does(postgres, order):
    async def body(ctx: Context, tenant: str) -> None:
        order.append(tenant)

    url = postgres.create_database("TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE 'en'")
    programs = [workflow(name=name)(body) for name in "ab"]
    async with Runtime(programs, database=url, concurrency=0) as client:
        runs = [await client.submit(tenant.lower(), tenant, tenant=tenant) for tenant in "aaaBBB"]
        async with Runtime(programs, database=url, concurrency=1):
            await finish(runs)
    assert "".join(order) == "aBaBaB"


async def test_a_delay_and_a_deadline_outlive_the_runtime_that_set_them(shared_database, note, order, clock):
    async with Runtime([note], database=shared_database) as first:
        delayed = await first.submit(note, "delayed", delay=timedelta(hours=1), timeout=60)
        stranded = await first.submit(note, "stranded", delay=10, timeout=60, queue="unserved", retry=Retry())
        await first.submit(note, "never", delay=7200)
    async with Runtime([note], database=shared_database, queues=["default"]) as second:
        clock.advance(3599)
        with pytest.raises(RunFailed) as caught:
            await output(await second.get(stranded.id))
        assert (caught.value.code, order) == ("deadline", [])
        clock.advance(2)
        await output(await second.get(delayed.id))
    assert order == ["delayed"]


# Caps

CAPS = {
    "program": (Limits(runs_per_program={"held": 2}), {"program": "other"}),
    "tenant": (Limits(runs_per_tenant=2), {"tenant": "other"}),
    "user": (Limits(runs_per_user=2), {"user": "other"}),
    "user of another tenant": (Limits(runs_per_user=2), {"tenant": "other"}),
}


@pytest.mark.parametrize("cap", CAPS)
async def test_a_cap_holds_across_runtimes_and_lets_others_past(shared_database, gate, cap):
    (limits, other), capped = CAPS[cap], {"program": "held", "tenant": "t", "user": "u"}
    inside, counts = set(), []

    async def body(ctx: Context, held: bool) -> None:
        if held:
            inside.add(ctx.run_id)
            counts.append(len(inside))
            await gate.through()
            inside.remove(ctx.run_id)

    programs = [workflow(name=name)(body) for name in ("held", "other")]
    options = {"database": shared_database, "limits": limits, "concurrency": 3}
    async with Runtime(programs, **options) as first, Runtime(programs, **options) as second:
        runs = await asyncio.gather(*[runtime.submit(input=True, **capped) for runtime in (first, second) * 5])
        await gate.reached(2)
        await output(await first.submit(input=False, **capped | other))
        assert Counter([await run.status() for run in runs]) == {"running": 2, "queued": 8}
        gate.open()
        await finish(runs)
    assert (max(counts), len(counts)) == (2, 10)


async def test_runs_that_wait_do_not_count_against_a_cap(database):
    @workflow
    async def nested(ctx: Context, depth: int) -> str:
        return await (ctx.call("nested", depth - 1) if depth else ctx.ask("Well?"))

    async with Runtime([nested], database=database, limits=Limits(runs_per_user=1)) as runtime:
        runs = [await runtime.submit(nested, 2, user="u") for _ in range(2)]
        for run, question in [(run, await asked(run)) for run in runs]:
            await run.answer(question.id, "yes")
        assert await finish(runs) == ["yes", "yes"]


# Retries


@pytest.fixture
def broken():
    """The code with which `flaky` fails for each input."""
    return {}


@pytest.fixture
def flaky(order, broken):
    @workflow
    async def flaky(ctx: Context, input: str) -> str:
        await ctx.step("charge", order.append, input)
        if input in broken:
            raise Abort("Not now.", code=broken[input])
        return input

    return flaky


async def failures(runtime, count):
    """Wait for this many failed runs, and give the time at which the last is to be retried."""

    async def found():
        failed = await runtime.runs(status="failed")
        return len(failed) == count and failed

    last = await runtime.get((await until(found))[0].id)
    return (await last.journal())[-1].data.get("retry_at")


async def test_a_policy_backs_off_retries_once_and_repeats_no_step(shared_database, flaky, broken, order, clock):
    broken["a"] = "outage"
    async with Runtime([flaky], database=shared_database) as first, Runtime([flaky], database=shared_database):
        run = await first.submit(flaky, "a", retry=Retry(times=5, seconds=10))
        for count, seconds in enumerate([10, 20, 40], 1):
            assert await failures(first, count) == pytest.approx(clock.now().timestamp() + seconds, abs=0.001)
            if count == 3:
                broken.clear()
            clock.advance(seconds + 0.001)
        assert await output(run) == "a"
        assert [info.status for info in await first.runs()] == ["completed", "failed", "failed", "failed"]
    assert order == ["a"]


@pytest.mark.parametrize(("code", "tries"), [("outage", 3), ("auth", 1)])
async def test_a_policy_keeps_to_its_count_and_its_codes(database, flaky, broken, code, tries):
    broken["a"] = code
    async with Runtime([flaky], database=database) as runtime:
        with pytest.raises(RunFailed) as caught:
            await output(await runtime.submit(flaky, "a", retry=Retry(times=2, seconds=0)))
        assert (caught.value.code, len(await runtime.runs())) == (code, tries)


@pytest.mark.parametrize(("action", "statuses"), [("cancel", ["failed"]), ("retry", ["completed", "failed"])])
async def test_a_person_can_overtake_a_policy(database, flaky, broken, clock, action, statuses):
    broken["a"] = "outage"
    async with Runtime([flaky], database=database) as runtime:
        run = await runtime.submit(flaky, "a", retry=Retry(seconds=10), user="u")
        await failures(runtime, 1)
        broken.clear()
        if retry := await getattr(run, action)():
            await output(retry)
        later = await runtime.submit(flaky, "later", delay=20)
        clock.advance(30)
        await output(later)
        assert [info.status for info in await runtime.runs(user="u")] == statuses


@pytest.mark.parametrize("options", [{"times": -1}, {"seconds": -1}, {"codes": "outage"}, {"seconds": float("nan")}])
def test_a_bad_policy_is_refused(options):
    with pytest.raises(UsageError):
        Retry(**options)


async def test_failed_runs_are_retried_in_bulk_by_code_and_only_once(shared_database, flaky, broken, order, clock):
    broken.update(old="outage", a="outage", b="outage", theirs="outage", key="auth")
    async with Runtime([flaky], database=shared_database) as first, Runtime(database=shared_database) as second:
        await reaches(await first.submit(flaky, "old", tenant="t"), "failed")
        clock.advance(60)
        for input in "a", "b", "key", "fine", "theirs":
            await first.submit(flaky, input, tenant="other" if input == "theirs" else "t")
        await failures(first, 5)
        broken.clear()
        assert await first.retry_failed("outage", program="another") == []
        since = clock.now() - timedelta(seconds=30)
        both = await asyncio.gather(*[each.retry_failed("outage", tenant="t", since=since) for each in (first, second)])
        assert sorted(await finish({run.id: run for runs in both for run in runs}.values())) == ["a", "b"]
        assert await finish(await second.retry_failed("outage")) == ["old", "theirs"]
        assert await first.retry_failed("outage") == []
    assert set(Counter(order).values()) == {1}


async def test_a_bulk_retry_keeps_turns_in_order_and_skips_a_conversation_that_moved_on(database, flaky, broken):
    broken.update(first="outage", second="outage", stale="outage")
    async with Runtime([flaky], database=database) as runtime:
        for input, conversation in ("first", "c"), ("second", "c"), ("stale", "d"), ("fresh", "d"):
            last = await runtime.submit(flaky, input, conversation=conversation)
        await output(last)
        await failures(runtime, 3)
        broken.clear()
        assert await finish(await runtime.retry_failed("outage")) == ["first", "second"]


# Dispatch


async def test_the_pause_before_a_run_is_sent_again_grows_only_while_the_broker_takes_it(shared_database, note, clock):
    sent, away = [], [True]

    def dispatch(run_id, queue):
        sent.append(run_id)
        if away:
            raise ConnectionError

    async def sends_in(leases):
        before = len(sent)
        for _ in range(leases):
            clock.advance(15)
            await runtime.drain()
        return len(sent) - before

    async with Runtime([note], database=shared_database, dispatch=dispatch) as runtime:
        await runtime.submit(note)
        await runtime.drain()
        assert await sends_in(7) == 7
        away.clear()
        assert await sends_in(7) == 3
