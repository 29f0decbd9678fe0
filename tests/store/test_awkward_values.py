"""Every store gives back the same plain JSON, and refuses at the door what it cannot keep."""

import asyncio
from datetime import UTC, datetime
from decimal import Decimal
from types import SimpleNamespace

import pytest

from perdure import (
    Agent,
    Context,
    LimitExceeded,
    Limits,
    Message,
    NotFound,
    Reply,
    RunFailed,
    Runtime,
    Text,
    Usage,
    UsageError,
    workflow,
)
from perdure.testing import ScriptedModel, call
from tests.provider import Provider, calls
from tests.world import asked, check_journal, data_of, output, rounds


@workflow
async def echo(ctx: Context, input):
    ctx.state["input"] = input
    ctx.emit("input", input)
    return await ctx.step("echo", lambda: input)


@workflow
async def unstorable(ctx: Context, where: str):
    if where == "state":
        ctx.state["socket"] = object()
    return await ctx.step("make", object) if where == "step" else object() if where == "output" else None


@pytest.fixture
async def runtime(database):
    async with Runtime([echo, unstorable], database=database, limits=Limits(input_bytes=10_000)) as runtime:
        yield runtime


@pytest.mark.parametrize(
    "name",
    [
        "runs.db?timeout=5",
        "runs.db?nolock",
        "runs.db?vfs=a/b",
        "file:runs.db?mode=ro&uri=true",
        ":memory:?cache=shared",
    ],
)
async def test_options_in_a_sqlite_url_do_not_make_a_new_database(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match="takes no options"):
        async with Runtime([echo], database=f"sqlite:///{name}"):
            pass
    assert not list(tmp_path.iterdir())


async def test_a_database_whose_name_looks_like_options_opens(tmp_path):
    (tmp_path := tmp_path / "why?x=1").mkdir()
    async with Runtime([echo], database=f"sqlite:///{tmp_path}/runs.db") as runtime:
        await (run := await runtime.submit(echo, "kept")).result()
    for file in list(tmp_path.iterdir()):
        file.rename(tmp_path / file.name.replace("runs.db", "runs.db?timeout=5"))
    async with Runtime([echo], database=f"sqlite:///{tmp_path}/runs.db?timeout=5") as runtime:
        assert (await (await runtime.get(run.id)).result()).output == "kept"


def nested(depth):
    return [nested(depth - 1)] if depth else 0


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ("a\x00b", "a\x00b"),
        ({"a\x00": "\\u0000 ? %s ' \u2028 😀"}, {"a\x00": "\\u0000 ? %s ' \u2028 😀"}),
        (["\ud83d", {"\udcff": 1}], ["\ufffd", {"\ufffd": 1}]),
        ([Decimal("1.5"), datetime(2030, 1, 2, tzinfo=UTC), (1, 2)], ["1.5", "2030-01-02T00:00:00Z", [1, 2]]),
        ([2**70, 0.1, float("inf")], [2**70, 0.1, "Infinity"]),
        ({"z": 1, "a": 2}, {"z": 1, "a": 2}),
        (nested(90), nested(90)),
    ],
    ids=["nul", "escapes", "surrogates", "not-json", "numbers", "key-order", "deep"],
)
async def test_a_value_comes_back_the_same_from_everywhere(runtime, given, kept):
    run = await runtime.submit(echo, given, metadata={"value": given})
    assert repr(await output(run)) == repr(kept)
    queued = (await data_of(run, "run.queued"))[0]
    stored = [queued["input"], queued["metadata"]["value"], (await data_of(run, "custom"))[0]["value"]]
    assert repr(stored) == repr([kept] * 3)


@pytest.mark.parametrize("field", ["user", "tenant", "conversation", "idempotency_key", "queue"])
async def test_a_name_that_a_store_might_change_is_refused(runtime, field):
    for name in "a\x00b", "\ud83d", "x" * 1000, 7:
        with pytest.raises(UsageError):
            await runtime.submit(echo, 1, **{field: name})
    assert await runtime.runs() == []


async def test_a_bad_run_id_is_an_ordinary_error(runtime):
    with pytest.raises(UsageError):
        await runtime.get("run\x00")
    with pytest.raises(NotFound):
        await runtime.get("run_0")


async def test_input_that_cannot_be_kept_is_refused_at_submit(runtime):
    circular = []
    circular.append(circular)
    for value in "x" * 10_001, nested(101), circular:
        with pytest.raises(LimitExceeded):
            await runtime.submit(echo, value)
    with pytest.raises(UsageError, match="JSON"):
        await runtime.submit(echo, 1, metadata={"socket": object()})
    assert await runtime.runs() == []


@pytest.mark.parametrize("option", ["delay", "timeout"])
async def test_a_duration_that_is_not_a_number_is_refused(runtime, option):
    with pytest.raises(UsageError):
        await runtime.submit(echo, 1, **{option: float("nan")})


@pytest.mark.parametrize("where", ["step", "state", "output"])
async def test_a_value_that_is_not_json_fails_its_own_run_and_no_other(runtime, where):
    bad, *good = await asyncio.gather(runtime.submit(unstorable, where), *(runtime.submit(echo, n) for n in range(5)))
    with pytest.raises(RunFailed, match="JSON"):
        await output(bad)
    assert [await output(run) for run in good] == list(range(5))


def replying(part, **fields):
    return Reply(Message("assistant", (part,)), **fields)


@pytest.mark.parametrize("then", ["answer", "tool", "approval"])
@pytest.mark.parametrize("fields", [{"usage": Usage(10**30, 1)}, {"stop": object()}], ids=["huge", "not-json"])
async def test_a_reply_that_the_database_refuses_fails_its_run(database, fields, then):
    def act() -> str:
        return "ok"

    heard = []
    model = ScriptedModel(call(act), replying(Text("Hi") if then == "answer" else call(act), **fields), "Bye", "Next")
    observer = SimpleNamespace(on_event=lambda ctx, event: heard.append(event))
    approval = lambda ctx, arguments: then == "approval" and len(model.requests) == 2  # noqa: E731
    agent = Agent(model=model, tools=[act], approval=approval, hooks=[observer])
    async with Runtime([agent], database=database, lease_seconds=3600) as runtime:
        run = await runtime.submit(agent, "Go.", conversation="c")
        with pytest.raises(RunFailed, match="database refused") as failure:
            await output(run)
        assert (failure.value.code, await run.status()) == ("not_stored", "failed")
        check_journal(journal := await run.journal())
        assert [(event.seq, event.type) for event in heard] == [(event.seq, event.type) for event in journal]
        assert await output(await runtime.submit(agent, "Again.", conversation="c"))


async def test_counts_that_fit_a_column_but_not_a_sum_spoil_no_family_and_no_bill(database):
    child = Agent(model=ScriptedModel(respond=lambda request: replying(Text("Hi"), usage=Usage(2**62, 1))))

    @workflow
    async def pair(ctx: Context) -> None:
        await ctx.gather(ctx.call(child, "One"), ctx.call(child, "Two"))

    async with Runtime([pair], database=database, lease_seconds=3600) as runtime:
        with pytest.raises(RunFailed, match="tokens"):
            await output(await runtime.submit(pair))
        assert (await runtime.usage()).input_tokens == 0


async def test_a_run_with_no_runtime_fails_too_when_its_work_is_refused():
    def act() -> str:
        return "ok"

    agent = Agent(model=ScriptedModel(replying(call(act), usage=Usage(10**30, 1))), tools=[act], approval=True)
    with pytest.raises(RunFailed, match="database refused"):
        await asyncio.wait_for(agent.run("Go.", ask=lambda pending: True), 30)


async def test_awkward_text_from_a_tool_reaches_the_provider_in_this_turn_and_the_next(database):
    def read() -> str:
        return "a\x00b \ud83d"

    async with Provider(calls(read={}), default="Fine.") as provider:
        agent = Agent(model=provider.model(), tools=[read])
        async with Runtime([agent], database=database) as runtime:
            for _ in range(2):
                assert await output(await runtime.submit(agent, "Go \udcff", conversation="c")) == "Fine."
    assert [request["messages"][2]["content"] for request in provider.requests[1:]] == ["a\x00b \ufffd"] * 2


async def test_awkward_text_in_a_decision_is_kept(database):
    async def refund() -> str:
        return "refunded"

    agent = Agent(model=rounds(call(refund)), tools=[refund], approval=True)
    async with Runtime([agent], database=database) as runtime:
        run = await runtime.submit(agent, "Go.")
        await run.deny((await asked(run)).id, "no\x00 \ud83d")
        assert await output(run) == "denied"
        assert (await data_of(run, "approval.decided"))[0]["reason"] == "no\x00 \ufffd"


async def test_a_question_with_no_time_limit_can_still_be_listed(database):
    @workflow
    async def patient(ctx: Context) -> str:
        try:
            return await ctx.ask("Ready?", timeout=float("inf"))
        except UsageError:
            return await ctx.ask("Ready?")

    async with Runtime([patient], database=database) as runtime:
        run = await runtime.submit(patient)
        await run.answer((await asked(run)).id, "yes")
        assert await output(run) == "yes"
