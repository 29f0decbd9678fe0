import asyncio
from contextlib import AsyncExitStack, closing, nullcontext
from datetime import timedelta
from decimal import Decimal

import pytest

from perdure import Agent, Context, Message, ModelRequest, Reply, RunFailed, Runtime, Text, Tool, UsageError, workflow
from perdure.agent import budgets, meter
from perdure.hooks import Budget, Guardrail, Summarize, When
from perdure.models import Fallback, Price, Throttle
from perdure.store import reads
from perdure.testing import Clock, ScriptedModel, call
from tests import world
from tests.agent.support import calls_then, until
from tests.provider import Provider, Response, calls, chunk, fails, hangs, says

UNFINISHED = Response([chunk(content="word " * 400)])


async def step():
    return "x" * 40


def endless(**options):
    return ScriptedModel(respond=lambda request: call(step), **options)


async def code_of(awaitable):
    try:
        await awaitable
    except RunFailed as error:
        return error.code


async def turn(runtime, **options):
    return await code_of((await runtime.submit("agent", "Go", **options)).result())


@pytest.mark.parametrize("per", ["run", "family", "user", "tenant"])
@pytest.mark.parametrize("amount", [{"calls": 3}, {"tokens": 200}, {"cost": 200}])
async def test_a_run_stops_before_the_call_that_would_pass_its_budget(amount, per):
    model = endless(price=Price(1e6, 1e6))
    agent = Agent(model=model, tools=[step], hooks=[Budget(**amount, per=per)])
    async with Runtime([agent], database="memory:") as runtime:
        assert await turn(runtime) == "budget_exceeded"
        usage = await runtime.usage()
    assert usage.calls == len(model.requests) == 3
    assert usage.cost <= 200


async def test_a_budget_survives_a_restart(shared_database):
    model = endless()
    agent = Agent(model=model, tools=[step], approval=True, hooks=[Budget(calls=1)])
    async with Runtime([agent], database=shared_database) as runtime:
        run = await runtime.submit(agent, "Go")
        asked = await until(run, "approval.requested")
    async with Runtime([agent], database=shared_database) as runtime:
        run = await runtime.get(run.id)
        await run.approve(asked.data["call_id"])
        assert (await code_of(run.result()), len(model.requests)) == ("budget_exceeded", 1)


@pytest.mark.parametrize("route", ["tool", "held", "workflow"])
async def test_a_roots_budget_binds_parallel_children_that_have_no_hook(database, route):
    model = endless()
    child = Agent("child", model=model, tools=[step])

    async def held(input: str):
        await child.run(input)

    @workflow
    async def relay(ctx: Context, input: str):
        await ctx.call(child, input)

    tool = Tool({"tool": child, "held": held, "workflow": relay}[route], name="delegate")
    lead = ScriptedModel([call("delegate", input=str(n)) for n in range(6)])
    async with Runtime([Agent(model=lead, tools=[tool], hooks=[Budget(calls=5)])], database=database) as runtime:
        assert await turn(runtime) == "budget_exceeded"
        assert (len(model.requests), (await runtime.usage()).calls) == (4, 5)


async def test_a_child_in_another_worker_is_bound(shared_database):
    model = endless()
    child = Agent("child", model=model, tools=[step])

    @workflow
    async def relay(ctx: Context, input: str):
        await ctx.call("child", input)

    lead = Agent(model=ScriptedModel(call(relay, input="Go")), tools=[relay], hooks=[Budget(calls=3)])
    async with Runtime([child], database=shared_database), Runtime([lead], database=shared_database) as runtime:
        assert await turn(runtime) == "budget_exceeded"
    assert len(model.requests) == 2


@pytest.mark.parametrize("where", ["child", "root"])
async def test_each_child_may_have_its_own_allowance(where):
    model = endless()
    child = Agent("child", model=model, tools=[step], hooks=[Budget(calls=2)] * (where == "child"))
    lead = ScriptedModel(respond=calls_then("Done.", *[call("child", input="Go")] * 2))
    result = await Agent(model=lead, tools=[child], hooks=[Budget(calls=2, per="run")] * (where == "root")).run("Go")
    assert (result.output, len(model.requests)) == ("Done.", 4)


async def test_users_and_tenants_have_their_own_budgets_which_renew(database):
    hooks = [Budget(calls=2, per="user", period=timedelta(days=1)), Budget(calls=4, per="tenant")]
    with Clock() as clock:
        async with Runtime([Agent(model=ScriptedModel(respond=lambda r: "Hi"), hooks=hooks)], database=database) as rt:
            burst = await asyncio.gather(*[turn(rt, user="a", tenant="t") for _ in range(5)])
            assert burst.count(None) == 2
            clock.advance(60)
            assert await rt.prune(1) == 5
            assert await turn(rt, user="a", tenant="t") == "budget_exceeded"
            assert await turn(rt, user="b", tenant="t") is await turn(rt, user="a", tenant="other") is None
            clock.advance(days=2)
            assert [await turn(rt, user="a", tenant="t") for _ in range(2)] == [None, "budget_exceeded"]


async def test_a_budget_may_depend_on_the_run():
    agent = Agent(model=ScriptedModel("Hi"), hooks=[When(lambda ctx: ctx.user == "free", Budget(calls=0))])
    assert [await code_of(agent.run("Go", user=user)) for user in ("free", "paid")] == ["budget_exceeded", None]


async def test_time_stops_the_next_call_and_cuts_off_the_present_one():
    with Clock() as clock:
        model, tool = endless(), Tool(lambda: clock.advance(40), name="step")
        assert (
            await code_of(Agent(model=model, tools=[tool], hooks=[Budget(seconds=60)]).run("Go")) == "budget_exceeded"
        )
    assert len(model.requests) == 2

    async def hang(request):
        await asyncio.sleep(60)

    slow = ScriptedModel(hang)
    assert await code_of(Agent(model=slow, hooks=[Budget(seconds=0.05)]).run("Go")) == "budget_exceeded"


async def test_missing_usage_still_bites():
    def silent(body):
        response = calls(step={})
        del response.pieces[-2]
        return response

    async with Provider(default=silent) as provider:
        agent = Agent(model=provider.model(), tools=[step], hooks=[Budget(tokens=150)])
        assert await code_of(agent.run("Go")) == "budget_exceeded"
    own = ScriptedModel(Reply(Message("assistant", (Text("Hi"),))), price=Price(1, 1))
    usage = (await Agent(model=own).run("Go")).usage
    assert (usage.calls, usage.estimated_calls, usage.cost > 0) == (1, 1, True)


async def test_money_cannot_be_budgeted_without_a_price():
    unpriced = ScriptedModel("Summary", price=None)
    assert await code_of(Agent(model=unpriced, hooks=[Budget(cost=1)]).run("Go")) == "unknown_price"
    hooks = [Budget(cost=1), Summarize(model=unpriced, trigger_messages=2)]
    assert await code_of(Agent(model=endless(), tools=[step], hooks=hooks).run("Go")) == "unknown_price"
    assert unpriced.requests == []


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cost": -1},
        {"cost": "1"},
        {"calls": 1, "per": "day"},
        {"seconds": 1, "per": "user"},
        {"calls": 1, "period": 1},
    ],
)
def test_a_senseless_budget_is_refused(options):
    with pytest.raises(UsageError):
        Budget(**options)


@pytest.mark.parametrize("amount", [{"tokens": 500}, {"cost": 1000}])
async def test_a_reply_may_be_no_longer_than_the_budget_has_room_for(amount):
    async with Provider(says("Once upon", finish="length")) as provider:
        model = provider.model("gpt-5", price=Price(2e6, 2e6))
        assert await code_of(Agent(model=model, hooks=[Budget(**amount)]).run("Go")) == "budget_exceeded"
    assert 490 < provider.requests[0]["max_completion_tokens"] < 500


@pytest.mark.parametrize(("options", "tokens"), [({"max_tokens": 100}, 500), ({}, 50_000)])
async def test_a_budget_never_asks_for_more_than_the_model_is_set_or_known_to_write(options, tokens):
    async with Provider("Hi") as provider:
        await Agent(model=Fallback(provider.model(**options)), hooks=[Budget(tokens=tokens)]).run("Go")
    assert provider.requests[0].get("max_tokens") == options.get("max_tokens")


async def test_stopping_a_reply_before_its_end_does_not_make_it_free(database):
    async with Provider(default=hangs("word " * 400)) as provider:
        agent = Agent(model=provider.model(price=Price(1, 1)), hooks=[Budget(tokens=500, per="user")])
        async with Runtime([agent], database=database) as runtime:
            run = await runtime.submit(agent, "Go", user="a")
            await until(run, "text.delta")
            await run.cancel()
            await until(run, "run.cancelled")
            usage = await runtime.usage()
            assert (usage.output_tokens, usage.estimated_calls, usage.cost > 0) == (500, 1, True)
            assert await turn(runtime, user="a") == "budget_exceeded"


async def test_a_call_that_is_cancelled_before_its_first_word_is_not_free(database):
    asked = asyncio.Event()

    async def ponder(request):
        asked.set()
        await asyncio.Event().wait()

    async with Runtime([Agent(model=ScriptedModel(ponder, price=Price(1, 1)))], database=database) as runtime:
        run = await runtime.submit("agent", "word" * 1_000)
        await asked.wait()
        await run.cancel()
        await until(run, "run.cancelled")
        usage = await runtime.usage()
    assert (usage.estimated_calls, usage.input_tokens >= 1_000, usage.cost > 0) == (1, True, True)


@pytest.mark.parametrize("stop", ["run", "hook"])
@pytest.mark.parametrize("hooks", [[], [Budget(calls=9)]])
async def test_a_call_that_is_cancelled_in_a_throttles_queue_is_free(database, gate, hooks, stop):
    class Arrivals(Throttle):
        count = 0

        async def respond(self, request):
            self.count += 1
            return await super().respond(request)

    async def check(ctx, text):
        if text == "First" or stop == "run":
            return None
        await world.until(lambda: model.count == 2)
        return "No."

    async def wait(request):
        return await gate.through()

    model = Arrivals(ScriptedModel(wait), parallel=1)
    agent = Agent(model=Fallback(model), hooks=[*hooks, Guardrail(check, when="beside")])
    async with Runtime([agent], database=database) as runtime:
        sent = await runtime.submit(agent, "First")
        await gate.reached()
        queued = await runtime.submit(agent, "Second")
        await world.until(lambda: model.count == 2)
        if stop == "run":
            await queued.cancel()
        await world.reaches(queued, "cancelled" if stop == "run" else "failed")
        await sent.cancel()
        await world.reaches(sent, "cancelled")
        assert [(await run.info()).usage.calls for run in (sent, queued)] == [1, 0]


async def test_a_call_that_a_throttle_turned_away_is_billed_where_it_was_sent(gate):
    async def wait(request):
        return await gate.through()

    model = Fallback(Throttle(ScriptedModel("Hi"), per_minute=1), ScriptedModel(wait))
    async with Runtime([Agent(model=model)], database="memory:") as runtime:
        await turn(runtime)
        run = await runtime.submit("agent", "Go")
        await gate.reached()
        await run.cancel()
        await world.reaches(run, "cancelled")
        assert (await run.info()).usage.calls == 1


async def test_a_call_that_is_cancelled_as_its_budget_admits_it_is_free(shared_database, monkeypatch, gate):
    async def read(self, operation, *args):
        found = await self._database.read(operation, *args)
        if operation is budgets.standings and found[0].spent.calls:
            await gate.through()
        return found

    world.Tap.install(nullcontext, monkeypatch.setattr)
    monkeypatch.setattr(world.Tap, "read", read, raising=False)
    agent = Agent(model=ScriptedModel("Hi"), hooks=[Budget(calls=1)])
    async with Runtime([agent], database=shared_database) as runtime:
        run = await runtime.submit(agent, "Go")
        await gate.reached()
        await run.cancel()
        await world.reaches(run, "cancelled")
        assert ((await runtime.usage()).calls, agent.model.requests) == (0, [])


@pytest.mark.parametrize("chained", [False, True])
async def test_streams_that_keep_dying_spend_the_budget(chained):
    async with Provider(default=UNFINISHED) as provider:
        model = Fallback(provider.model("a"), provider.model("b")) if chained else provider.model()
        assert await code_of(Agent(model=model, hooks=[Budget(tokens=1000)]).run("Go")) == "budget_exceeded"
    assert len(provider.requests) == 2


async def test_a_fallback_pays_for_the_model_that_died():
    async with Provider(UNFINISHED, "Hi") as provider:
        usage = (await Agent(model=Fallback(provider.model("a"), provider.model("b"))).run("Go")).usage
    assert (usage.calls, usage.estimated_calls, usage.output_tokens > 500) == (2, 1, True)


async def test_a_workflow_binds_its_children_together(database):
    model = endless()
    child = Agent("child", model=model, tools=[step])

    @workflow
    async def survey(ctx: Context):
        Budget(calls=3).apply(ctx)
        return [str(each) for each in await ctx.gather(*[ctx.call(child, "Go") for _ in "ab"], return_exceptions=True)]

    async with Runtime([survey], database=database) as runtime:
        errors = (await (await runtime.submit(survey)).result()).output
    assert (len(model.requests), ["budget of calls=3" in error for error in errors]) == (3, [True, True])


async def test_workers_do_not_each_spend_the_last_of_a_budget(shared_database):
    model = endless()
    agent = Agent(model=model, tools=[step], hooks=[Budget(calls=7, per="tenant")])
    async with AsyncExitStack() as stack:
        workers = [await stack.enter_async_context(Runtime([agent], database=shared_database)) for _ in range(3)]
        assert await asyncio.gather(*map(turn, workers * 2)) == ["budget_exceeded"] * 6
        assert 0 < (await workers[0].usage()).calls == len(model.requests) <= 7


def cut_short():
    meter._WATCH_SECONDS = 0.01

    async def ramble(request):
        request.on_delta("text.delta", "word" * 500)
        await asyncio.Event().wait()

    return [Agent(model=ScriptedModel(respond=ramble), hooks=[Budget(calls=2)])]


@pytest.fixture
def processes(shared_database):
    with closing(world.Processes()) as started:
        yield started


async def test_a_call_whose_worker_is_killed_stays_counted(shared_database, processes):
    model = endless()
    agent = Agent(model=model, tools=[step], hooks=[Budget(calls=2)])
    async with Runtime([agent], database=shared_database, concurrency=0) as client:
        run = await client.submit(agent, "Go")
        old = processes.worker(cut_short, database=shared_database, lease_seconds=world.LONG_LEASE)

        async def stored():
            return (await client.usage()).output_tokens == 500

        await world.until(stored)
        await world.bury(old, client)
        async with Runtime([agent], database=shared_database):
            assert await code_of(run.result()) == "budget_exceeded"
        usage = await client.usage()
    assert (len(model.requests), usage.calls, usage.output_tokens > 500) == (1, 2, True)


@pytest.mark.parametrize("where", ["step", "branch"])
async def test_a_budget_is_refused_where_a_replay_would_lose_or_move_it(where):
    @workflow
    async def survey(ctx: Context):
        async def bind(_=None):
            Budget(calls=3).apply(ctx)

        await (ctx.step("bind", bind) if where == "step" else ctx.map(bind, "a"))

    async with Runtime([survey], database="memory:") as runtime:
        with pytest.raises(RunFailed, match="top of the workflow's body"):
            await (await runtime.submit(survey)).result()


async def test_a_budget_in_money_can_be_spent_to_the_cent():
    model = endless(price=Price(0, 0, per_call=0.1))
    assert await code_of(Agent(model=model, tools=[step], hooks=[Budget(cost=0.3)]).run("Go")) == "budget_exceeded"
    assert len(model.requests) == 3


async def test_replies_that_outgrow_their_share_are_cut_off_together(monkeypatch):
    monkeypatch.setattr(meter, "_WATCH_SECONDS", 0.01)
    both = asyncio.Barrier(2)

    async def ramble(request):
        await both.wait()
        request.on_delta("text.delta", "word" * 2_000)
        await asyncio.Event().wait()

    model, hooks = ScriptedModel(respond=ramble), [Budget(tokens=3_000, per="user")]
    agent = Agent(model=model, settings={"max_tokens": 1_000}, hooks=hooks)
    async with Runtime([agent], database="memory:") as runtime:
        runs = [asyncio.create_task(turn(runtime, user="a")) for _ in range(2)]
        ended, _ = await asyncio.wait(runs, timeout=30, return_when=asyncio.FIRST_COMPLETED)
        assert ended.pop().result() == "budget_exceeded"
        for run in await runtime.runs():
            await (await runtime.get(run.id)).cancel()
        await asyncio.gather(*runs, return_exceptions=True)


async def test_a_long_past_is_summed_once_a_minute_and_new_spending_counts_at_once(database, monkeypatch):
    monkeypatch.setattr(budgets, "_MANY_CALLS", 1)
    sums, usage_beside = [], reads.usage_beside
    monkeypatch.setattr(
        reads, "usage_beside", lambda *args, after: sums.append(after) or usage_beside(*args, after=after)
    )
    agent = Agent(model=ScriptedModel(respond=lambda request: "Hi"), hooks=[Budget(calls=3, per="user")])
    with Clock() as clock:
        async with Runtime([agent], database=database) as runtime:
            assert await turn(runtime, user="a") is None
            clock.advance(600)
            sums.clear()
            assert await turn(runtime, user="a", conversation="c") is None
            await runtime.erase(user="a", conversation="c")
            assert [await turn(runtime, user="a") for _ in range(2)] == [None, "budget_exceeded"]
    assert sums.count(False) == 1


@pytest.mark.parametrize("ended", [False, True])
async def test_erasing_a_long_run_hides_none_of_its_spending(database, monkeypatch, ended):
    monkeypatch.setattr(budgets, "_MANY_CALLS", 1)
    model = ScriptedModel("Hi", call(step), *["Hi"] * 4)
    agent = Agent(model=model, tools=[step], approval=True, hooks=[Budget(calls=3 + ended, per="user")])
    with Clock() as clock:
        async with Runtime([agent], database=database) as runtime:
            assert await turn(runtime, user="a") is None
            long = await runtime.submit(agent, "Go", user="a", conversation="c")
            asked = await until(long, "approval.requested")
            clock.advance(600)
            if ended:
                await long.approve(asked.data["call_id"])
                await long.result()
            assert await turn(runtime, user="a") is None
            await runtime.erase(user="a", conversation="c")
            assert await turn(runtime, user="a") == "budget_exceeded"


def reasons(body):
    """As much as it may, and shows none of it."""
    written = min(body.get("max_tokens") or body.get("max_completion_tokens") or 128_000, 128_000)
    return says("Hi", usage={"prompt_tokens": 5, "completion_tokens": written})


@pytest.mark.parametrize("name", ["gpt-5", "gpt-6-sol", "openai/gpt-5"])
@pytest.mark.parametrize("tokens", [50_000, 120_000, 300_000])
async def test_parallel_calls_that_reason_unseen_stay_within_the_budget(name, tokens):
    async with Provider(default=reasons) as provider:
        agent = Agent(model=provider.model(name), hooks=[Budget(tokens=tokens, per="user")])
        async with Runtime([agent], database="memory:") as runtime:
            await asyncio.gather(*[turn(runtime, user="a") for _ in range(4)])
            usage = await runtime.usage()
    assert tokens - 100 < usage.input_tokens + usage.output_tokens <= tokens


async def test_each_model_of_a_chain_is_capped_if_it_could_pass_the_budget():
    async with Provider(fails(400), reasons) as provider:
        model = Fallback(provider.model("gpt-4o-mini"), provider.model("gpt-5"))
        usage = (await Agent(model=model, hooks=[Budget(tokens=50_000)]).run("Go")).usage
    assert "max_completion_tokens" not in provider.requests[0]
    assert 49_900 < usage.output_tokens <= 50_000


@pytest.mark.parametrize("in_a_tool", [False, True])
async def test_a_guardrails_model_does_not_wait_for_the_call_that_it_checks(in_a_tool):
    writing, judged = asyncio.Event(), asyncio.Event()

    async def write(request):
        writing.set()
        await judged.wait()
        return "Hi"

    async def safe(ctx, text):
        await writing.wait()
        await Agent("judge", model=ScriptedModel("Safe.")).run(text)
        judged.set()

    async def consult() -> str:
        return (await writer.run("Go")).output

    writer = Agent("writer", model=ScriptedModel(write), hooks=[Budget(tokens=1_000), Guardrail(safe, when="beside")])
    caller = Agent(model=world.rounds(call(consult)), tools=[consult])
    assert (await (caller if in_a_tool else writer).run("Go")).output == "Hi"


async def test_a_guardrails_call_waits_neither_for_the_reply_that_it_checks_nor_for_calls_behind_that(gate):
    judged, judge = {}, ScriptedModel(respond=lambda request: "Safe.")

    async def write(request):
        await gate.through()
        await judged[request.messages[0].text].wait()
        return "Hi"

    async def safe(ctx, text):
        judged[text] = asyncio.Event()
        await gate.through()
        await ctx.respond(ModelRequest(judge, [Message.user(text)]))
        judged[text].set()

    hooks = [Budget(tokens=1_000, per="user"), Guardrail(safe, when="beside")]
    async with Runtime([Agent(model=ScriptedModel(respond=write), hooks=hooks)], database="memory:") as runtime:
        runs = [await runtime.submit("agent", text) for text in "ab"]
        await gate.reached(3)
        gate.open()
        assert [await world.output(run) for run in runs] == ["Hi", "Hi"]


@pytest.mark.parametrize("as_the_reply", [False, True])
async def test_a_call_that_a_model_makes_does_not_wait_for_that_models_own(as_the_reply):
    class Router:
        async def around_model(self, ctx, request, proceed):
            def by_way_of(model):
                async def relay(_):
                    return await ctx.respond(ModelRequest(model, request.messages))

                return ScriptedModel(relay)

            routed = ModelRequest(by_way_of(by_way_of(request.model)), request.messages)
            return await (proceed if as_the_reply else ctx.respond)(routed)

    agent = Agent(model=ScriptedModel("Hi"), hooks=[Budget(tokens=1_000), Router()])
    assert (await asyncio.wait_for(agent.run("Go"), world.PATIENCE_SECONDS)).output == "Hi"


async def test_a_hooks_own_calls_take_turns_and_stay_within_the_budget():
    class BestOf:
        async def around_model(self, ctx, request, proceed):
            return (await asyncio.gather(*[ctx.respond(request) for _ in range(4)], return_exceptions=True))[0]

    async with Provider(default=reasons) as provider:
        agent = Agent(model=provider.model("gpt-5"), hooks=[Budget(tokens=50_000), BestOf()])
        assert 49_900 < (await agent.run("Go")).usage.output_tokens <= 50_000


@pytest.mark.parametrize("order", [1, -1])
async def test_a_hooks_call_beside_the_reply_stays_within_the_budget(order):
    class Hedge:
        async def around_model(self, ctx, request, proceed):
            async def call(respond):
                return await respond(request)

            return (await asyncio.gather(*map(call, [proceed, ctx.respond][::order]), return_exceptions=True))[0]

    async with Provider(default=reasons) as provider:
        agent = Agent(model=provider.model("gpt-5"), hooks=[Budget(tokens=50_000), Hedge()])
        assert 49_900 < (await agent.run("Go")).usage.output_tokens <= 50_000


async def test_a_call_is_sized_once_however_many_look_for_room_behind_it(gate):
    class Sized(ScriptedModel):
        asked = 0

        @property
        def max_tokens(self):
            self.asked += 1
            return 100

    async def wait(request):
        return await gate.through()

    agent = Agent(model=Sized(respond=wait), hooks=[Budget(tokens=1_000_000, per="user")])
    async with Runtime([agent], database="memory:") as runtime:
        runs = asyncio.gather(*[turn(runtime) for _ in range(40)])
        await gate.reached(40)
        gate.open()
        assert (await runs, agent.model.asked) == ([None] * 40, 40)


async def test_one_users_calls_hold_no_room_in_anothers_budget():
    together = asyncio.Barrier(2)

    async def meet(request):
        await together.wait()
        return "Hi"

    hooks = [Budget(tokens=1_000, per="user"), Budget(tokens=1_000_000, per="tenant")]
    async with Runtime([Agent(model=ScriptedModel(respond=meet), hooks=hooks)], database="memory:") as runtime:
        runs = [await runtime.submit("agent", "Go", user=user) for user in "ab"]
        assert [await world.output(run) for run in runs] == ["Hi", "Hi"]


async def test_calls_that_take_turns_do_not_all_look_at_the_budget_as_each_ends(monkeypatch):
    looks = []
    monkeypatch.setattr(meter, "standings", lambda *args: looks.append(1) or budgets.standings(*args))
    gate = world.Gate()

    async def wait(request):
        await gate.through()
        return "Hi"

    agent = Agent(model=ScriptedModel(respond=wait), hooks=[Budget(tokens=4_000, per="user")])
    async with Runtime([agent], database="memory:") as runtime:
        runs = [await runtime.submit(agent, "Go", user="a") for _ in range(40)]
        await world.until(lambda: len(looks) > 40)
        gate.open()
        assert [await world.output(run) for run in runs] == ["Hi"] * 40
    assert len(looks) < 40 * 8


def test_a_cost_may_be_a_decimal():
    assert Budget(cost=Decimal("0.50")) == Budget(cost=0.5)
