"""What the search index and the totals say is what the runs themselves say, on each database."""

import asyncio
import random
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from math import ceil

import pytest

from perdure import Agent, Context, Runtime, models, workflow
from perdure.api import Api, Request, Settings, queries
from perdure.api.console import indexing, listing
from perdure.core.audience import Identity
from perdure.core.errors import ModelError
from perdure.hooks import Budget
from perdure.testing import Clock, ScriptedModel, call
from tests.world import until

WORDS = ["apple", "birch", "cedar", "delta", "ember", "fjord"]


def _reply(request):
    last = request.messages[-1]
    if "broken" in last.text:
        raise ModelError("No.", code="bad_request")
    return call("helper", input="assist") if "delegate" in last.text else "answered"


def _agent(name, **options):
    return Agent(name, model=ScriptedModel(respond=_reply, name=f"m:{name}", price=models.Price(3, 15)), **options)


@workflow
async def nap(ctx: Context, input: str) -> None:
    await ctx.sleep(float(input.split()[0]))


PROGRAMS = [_agent("front", tools=[_agent("helper")]), _agent("back"), nap]


async def _nothing():
    yield b""


@asynccontextmanager
async def console(runtime):
    async with Api(runtime, Settings(api_keys={})) as api:

        async def get(page, operator_of=None, **query):
            identity = Identity("operator", operator_of, operator=True)
            query = {name: str(value) for name, value in query.items() if value is not None}
            while await api.indexer.step():
                pass
            response = await api.handle(Request("GET", ["console", page], query, {}, _nothing(), vouched=identity))
            assert response.status == 200, response.body
            return response.body

        yield get


async def found(get, **query):
    ids, cursor = [], None
    while True:
        page = await get("runs", cursor=cursor, **query)
        ids += [item["id"] for item in page["items"]]
        if not (cursor := page["next"]):
            return ids


@pytest.fixture
def clock():
    with Clock(datetime(2030, 1, 10, 12, tzinfo=UTC)) as clock:
        yield clock


@pytest.fixture
async def runtime(shared_database, clock):
    async with Runtime(PROGRAMS, database=shared_database) as runtime:
        yield runtime


async def test_any_mix_of_filters_finds_exactly_the_runs_that_match(runtime, clock, monkeypatch):
    monkeypatch.setattr(listing, "_NEWEST_ROWS", 10)
    chance, made = random.Random(1), []
    async with console(runtime) as get:
        for number in range(60):
            clock.advance(chance.choice([0.002, 60, 40_000]))
            agent = chance.choice(["front", "back", "nap"])
            said = [str(chance.choice([1, 1e9])), *chance.sample([*WORDS, "broken"], 3)]
            whose = {"user": chance.choice(["ada", "bob", None]), "tenant": chance.choice(["acme", "zeta", None])}
            run = await runtime.submit(agent, " ".join(said), **whose)
            made.append({"id": run.id, "agent": agent, "said": said, "at": clock.now(), **whose})
            if number % 10 == 0:  # so that some are listed before they end, and again after
                await get("runs")
        await runtime.drain()
        statuses = {run.id: run.status for run in await runtime.runs(limit=100)}
        assert {"completed", "failed", "waiting"} <= set(statuses.values())
        sizes = []
        for _ in range(80):
            like, other = (run | {"status": statuses[run["id"]]} for run in chance.sample(made, 2))
            equal = {name: like[name] for name in chance.sample(["agent", "status", "user", "tenant"], 2) if like[name]}
            sought = chance.sample(WORDS, chance.randrange(3))
            since, until = chance.choice([(None, None), (other["at"], None), sorted([like["at"], other["at"]])])
            expected = [
                run["id"]
                for run in reversed(made)
                if equal.items() <= (run | {"status": statuses[run["id"]]}).items()
                and {*sought} <= {*run["said"]}
                and (since or run["at"]) <= run["at"]
                and (not until or run["at"] < until)
            ]
            query = equal | {"q": " ".join(sought).upper(), "since": since, "until": until}
            assert await found(get, limit=4, **query) == expected, query
            sizes.append(len(expected))
        assert max(sizes) > 8


async def test_words_are_found_whatever_their_case_accents_or_script_and_are_never_syntax(runtime):
    async with console(runtime) as get:
        texts = "Crème BRÛLÉE for ada@example.com", "東京タワーへ行きます", "Größe 42", "x" * 30_000 + " late"
        creme, tokyo, size, long = [(await runtime.submit("back", text)).id for text in texts]
        await runtime.drain()
        cases = {"creme brulee": [creme], "ADA@example.com": [creme], "東京": [tokyo], "京東": [], "grösse": [size]}
        cases |= {'"42" OR': [], "42*": [size], "'); --": [], "%": [], "late": []}
        for text, ids in cases.items():
            assert await found(get, q=text) == ids, text
        assert long in await found(get, status="completed")


async def test_totals_equal_the_runs_and_count_each_once_under_two_servers(runtime, shared_database, clock):
    chance = random.Random(2)
    other = Runtime(PROGRAMS, database=shared_database, concurrency=0)
    async with console(runtime) as get, console(other) as get_there:
        for _ in range(8):
            clock.advance(hours=5)
            for _ in range(5):
                text = chance.choice(["hello", "delegate", "broken"])
                await runtime.submit("front", text, user=chance.choice("abc"), tenant=chance.choice(["acme", None]))
            await asyncio.gather(runtime.drain(), get("runs"), get_there("runs"))
        await (await runtime.get((await runtime.runs(status="completed"))[0].id)).fork()
        await runtime.drain()
        roots, children = await runtime.runs(), await found(get, agent="helper")
        for tenant in None, "acme":
            spent = await runtime.usage(tenant=tenant)
            own = [run for run in roots if tenant in (None, run.tenant)]
            charts = {by: await get("charts", tenant, by=by, window="7d") for by in ("agent", "model", "user")}
            for chart in charts.values():
                for lines in [chart["all"]], chart["lines"]:
                    totals = [line["total"] for line in lines]
                    assert sum(total["cost"] for total in totals) == pytest.approx(spent.cost)
                    assert sum(total["input_tokens"] for total in totals) == spent.input_tokens
                    assert sum(total["failures"] for total in totals) == sum(r.status == "failed" for r in own)
            assert charts["user"]["all"]["total"]["volume"] == len(own)
            assert {line["name"] for line in charts["model"]["lines"]} == {"m:front", "m:helper"}
            for line in charts["user"]["lines"]:
                theirs = [run for run in own if (run.tenant or "", run.user) == (line["tenant"], line["name"])]
                assert sum(point["volume"] for point in line["points"]) == len(theirs)
        by_agent = (await get("charts", window="7d"))["lines"]
        assert [(line["name"], line["total"]["volume"]) for line in by_agent] == [
            ("front", 41),
            ("helper", len(children)),
        ]
        assert (await get("charts", by="user", window="24h"))["all"]["total"]["volume"] == 26
        assert (await get("charts", by="user", window="1h"))["all"]["total"]["volume"] == 6


async def test_a_call_that_a_budget_refused_is_no_failure_of_the_model(clock):
    thrifty = _agent("thrifty", tools=[_agent("helper")], hooks=[Budget(calls=1)])
    async with Runtime([thrifty], database="memory:") as runtime, console(runtime) as get:
        for text in "delegate", "broken":
            await runtime.submit(thrifty, text)
        await runtime.drain()
        assert {run.error_code for run in await runtime.runs()} == {"budget_exceeded", "bad_request"}
        (line,) = (await get("charts", by="model"))["lines"]
        assert (line["name"], line["total"]["volume"], line["total"]["failures"]) == ("m:thrifty", 2, 1)


async def test_percentiles_are_within_two_percent(clock):
    chance = random.Random(3)
    taken = sorted(chance.lognormvariate(1, 1.5) for _ in range(120))
    async with Runtime([nap], database="memory:") as runtime, console(runtime) as get:
        for seconds in taken:
            await runtime.submit(nap, f"{seconds} s")
        await runtime.drain()
        began = clock.now().timestamp()
        for seconds in taken:
            clock.set(datetime.fromtimestamp(began + seconds + 1e-5, UTC))
            await runtime.drain()
        total = (await get("charts"))["all"]["total"]
    for rank in 50, 95, 99:
        assert total[f"p{rank}"] == pytest.approx(taken[ceil(120 * rank / 100) - 1], rel=0.0201)


async def test_a_rating_that_changes_counts_as_it_stands(runtime):
    async with console(runtime) as get:
        run = await runtime.submit("back", "hello", user="ada")
        for score, counted in (1, (1, 0)), (-1, (0, 1)), (0, (0, 0)):
            await runtime.write(queries.rate, run.id, "user", score, None)
            await runtime.drain()
            for by in "agent", "model", "user":
                (total,) = (line["total"] for line in (await get("charts", by=by))["lines"])
                assert (total["up"], total["down"], total["volume"]) == (*counted, 1)


async def test_erasing_a_user_leaves_neither_their_words_nor_their_name(runtime, shared_database, clock):
    async with console(runtime) as get:
        for user in "zelda", "bob":
            await runtime.submit("back", f"secret{user}", user=user, tenant="acme")
        await runtime.drain()
        assert len(await found(get, q="secretzelda")) == 1
        await runtime.erase(user="zelda", tenant="acme")
        assert (await found(get, q="secretzelda"), len(await found(get, q="secretbob"))) == ([], 1)
        stored = await runtime.read(lambda tx: [tx.rows(f"SELECT * FROM perdure_{t}") for t in ("listing", "totals")])
        assert len(stored[0]) == 1
        assert "zelda" not in repr(stored)

        clock.advance(hours=1)
        await runtime.prune(60)
        assert await runtime.read(lambda tx: tx.rows("SELECT * FROM perdure_listing")) == []
        assert (await get("charts"))["all"]["total"]["volume"] == 2


async def test_a_visitors_runs_follow_them_at_login_and_count_once(runtime):
    async with console(runtime) as get:
        run = await runtime.submit("back", "hello", user="anonymous:place:u1")
        await runtime.drain()
        await get("runs")
        await runtime.write(queries.adopt, "anonymous:place:u1", "acme", "ada")
        assert await found(get, operator_of="acme", user="ada") == [run.id]
        lines = (await get("charts", by="user"))["lines"]
        assert [(line["name"], line["total"]["volume"]) for line in lines] == [("anonymous:", 1)]


async def test_an_odd_run_does_not_stop_the_index(runtime):
    run = await runtime.submit("back", "hello")
    await runtime.drain()
    for number, odd in enumerate([{"usage": {}}, {"model": "a\0b"}, {"seconds": "slow"}, {"model": None}]):
        document = await runtime.export(run.id)
        (saved,) = document["runs"]
        saved["id"] = f"run_{number}"
        next(event for event in saved["events"] if event["type"] == "model.completed")["data"] |= odd
        await runtime.import_runs(document)
    async with console(runtime) as get:
        assert len(await found(get, q="hello")) == 5
        assert {line["name"] for line in (await get("charts", by="model"))["lines"]} == {"ab", "m:back"}


async def test_a_preview_is_the_start_of_the_input_wherever_that_is_cut():
    texts = ["a" * shift + piece * 2_000 for piece in ("\1", "🫐", '"\\', "é\n") for shift in range(6)]
    async with Runtime(PROGRAMS, database="memory:") as runtime, console(runtime) as get:
        for text in texts:
            await runtime.submit("back", text)
        assert [item["input"] for item in (await get("runs"))["items"]] == [text[:160] for text in reversed(texts)]


async def test_the_first_visit_builds_no_index_over_what_is_stored(runtime):
    def indexes(tx):
        catalog = "indexname, tablename FROM pg_indexes" if tx.postgres else "name, tbl_name FROM sqlite_master"
        return {row for row in tx.rows(f"SELECT {catalog}") if row[1] in ("perdure_runs", "perdure_feedback")}

    before = await runtime.read(indexes)
    async with console(runtime) as get:
        await get("runs")
    assert await runtime.read(indexes) == before and len(before) > 10


async def test_it_works_in_the_background_only_once_the_console_has_been_visited(runtime, monkeypatch):
    def listed(tx):
        return tx.column("SELECT run FROM perdure_listing WHERE ended = 1")

    looks, has_begun = [], indexing._has_begun
    monkeypatch.setattr(indexing, "_IDLE_SECONDS", 0.01)
    monkeypatch.setattr(indexing, "_has_begun", lambda tx: looks.append(has_begun(tx)) or looks[-1])
    await (await runtime.submit("back", "first")).result()
    assert await runtime.storage().read(indexing.TABLES, listed) == []  # as after a migration
    async with console(runtime) as get:
        await until(lambda: len(looks) > 2)
        assert await runtime.read(listed) == []
        await get("runs")
        await (await runtime.submit("back", "second")).result()
        while len(await runtime.read(listed)) < 2:  # noqa: ASYNC110
            await asyncio.sleep(0.01)


async def test_both_are_rebuilt_from_the_journal(runtime):
    async with console(runtime) as get:
        run = await runtime.submit("front", "delegate apple", user="ada")
        await runtime.drain()
        await runtime.write(queries.rate, run.id, "user", 1, None)
        before = await get("charts")
        await runtime.write(lambda tx: tx.run("DELETE FROM perdure_tables WHERE name = 'console'"))
        assert (await get("charts"), await found(get, q="apple")) == (before, [run.id])
