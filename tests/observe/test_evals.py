import asyncio
import itertools
import json
import random
import sqlite3
from contextlib import closing
from xml.etree import ElementTree

import pytest
from pydantic import BaseModel

from perdure import Agent, Context, ModelError, Runtime, Tool, UsageError, tool, workflow
from perdure.models import Price
from perdure.observe import Case, evaluate
from perdure.observe.reports import chance_of_drop, interval
from perdure.teams import Swarm, Team
from perdure.testing import Clock, ScriptedModel, call
from tests.provider import calls, fails
from tests.world import Gate, asked, rounds, until


def saying(*answers, **options):
    """An agent that gives these answers in turn, or with none repeats its input."""
    turns = itertools.cycle(answers)
    return Agent(model=ScriptedModel(respond=lambda r: next(turns) if answers else r.messages[-1].text, **options))


class City(BaseModel):
    name: str
    people: int


async def test_each_check_passes_and_fails_as_it_should():
    table = [
        (" Oslo\n", {"expected": "Oslo"}, True),
        ("oslo", {"expected": "Oslo"}, False),
        ("a\u030a b", {"expected": "å\xa0b"}, True),
        ("7", {"expected": "007"}, False),
        ("4", {"expected": 4}, True),
        ("1", {"expected": True}, False),
        ('```json\n{"b": 1, "a": 2}\n```', {"expected": '{"a": 2, "b": 1}'}, True),
        ('{"a": 1}', {"expected": {"a": True}}, False),
        ("It is  oslo.", {"expected": "is Oslo", "match": "contains"}, True),
        ("It is 14 or 4.5", {"expected": 4, "match": "contains"}, False),
        ("-5, \N{MINUS SIGN}5, .5 or -$5", {"expected": 5, "match": "contains"}, False),
        ("$-5, or € -5", {"expected": 5, "match": "contains"}, False),
        ("It is -$5", {"expected": "$5", "match": "contains"}, False),
        ("It is \N{MINUS SIGN}5.", {"expected": -5, "match": "contains"}, True),
        *[
            (said, {"expected": 5, "match": "contains"}, True)
            for said in ("- 5", "3-5", "3%-5%", "3€-5€", "So...5.", "$5", "共5个")
        ],
        ("Blåbær", {"expected": "blå", "match": "contains"}, False),
        ("Tromsø", {"expected": "Troms", "match": "contains"}, False),
        ("A Refund", {"contains": "refund", "not_contains": ["sorry"]}, True),
        ("A refund", {"contains": ["refund", "today"]}, False),
        ("Sorry", {"not_contains": "sorry"}, False),
        ("order 12", {"pattern": r"order \d+"}, True),
        ("order x", {"pattern": r"order \d+"}, False),
        ('{"name": "Oslo", "people": 1}', {"schema": City}, True),
        ('{"name": "Oslo"}', {"schema": City}, False),
        ("prose", {"schema": {"type": "object"}}, False),
        ("a", {"max_cost": 1}, True),
        ("a", {"max_cost": 1e-9}, False),
        ("a", {"check": lambda result: result.output == "a"}, True),
        ("a", {"check": lambda result: None}, False),
        ("a", {"check": lambda result: 1 / 0}, False),
    ]
    report = await evaluate(saying(price=Price(1, 1)), [Case(input=said, **checks) for said, checks, _ in table])
    assert [case.passed for case in report.cases] == [passed for *_, passed in table]
    assert report.cases[1].problems == ["expected: expected 'Oslo', got 'oslo'"]
    assert len({case.name for case in report.cases}) == len(table) and not report.passed


async def test_a_cost_that_is_unknown_is_not_within_any_limit():
    report = await evaluate(saying(price=None), [Case(input="a", max_cost=100)])
    assert "price is unknown" in report.cases[0].problems[0] and report.summary()["cost"] is None


async def test_latency_is_that_of_the_run():
    with Clock() as clock:
        agent = Agent(model=ScriptedModel(respond=lambda _: clock.advance(3) or "a"))
        report = await evaluate(agent, [Case(input="a", max_seconds=s) for s in (4, 2)], concurrency=1)
    assert [(case.passed, case.trials[0].seconds) for case in report.cases] == [(True, 3), (False, 3)]


async def test_tools_count_across_the_family_and_approvals_are_denied_unless_the_case_says():
    refunded = []

    @tool(approval=True)
    def refund(order: int, note: str = "") -> None:
        """Refund an order."""
        refunded.append(order)

    clerk = Agent("clerk", model=rounds(call(refund, order=7), "ok"), tools=[refund])
    agent = Agent("support", model=rounds(call("clerk", input="go"), "ok"), tools=[clerk])
    wanted = [["clerk", {"refund": {"order": 7}}], {"refund": {"order": 8}}, "lookup"]
    report = await evaluate(agent, [*(Case(input="a", tools=t) for t in wanted), Case(input="a", not_tools="refund")])
    assert [case.passed for case in report.cases] == [True, False, False, False] and not refunded
    assert (await evaluate(agent, [Case(input="a", tools="refund", approve=True)])).passed and refunded == [7]


async def test_a_misspelt_name_does_not_let_a_forbidden_call_pass():
    def refund() -> None:
        """Refund the order."""

    def refunds() -> None:
        """List the refunds."""

    agent = Agent(model=rounds(call(refund), "ok"), tools=[refund, refunds])
    report = await evaluate(agent, [Case(input="a", not_tools=name) for name in ("refnud", "refunds", "delete")])
    assert [case.passed for case in report.cases] == [False, True, True]


async def test_the_tool_of_an_agent_that_never_ran_is_not_taken_for_a_misspelling():
    def read_order() -> None:
        """Read the order."""

    def refund_order() -> None:
        """Refund the order."""

    billing = Agent("billing", description="Bills.", model=rounds("ok"), tools=[refund_order])
    agent = Agent(model=rounds(call(read_order), "ok"), tools=[read_order, billing])
    names = "refund_order", "read_ordre", "read-order", "readOrder", "read_*", "read_order, pay", "pay or read_order"
    report = await evaluate(agent, [Case(input="a", not_tools=name) for name in names])
    assert [case.passed for case in report.cases] == [True, *[False] * 6]


async def test_a_forbidden_name_may_be_spelt_in_another_style():
    def send_email_to_user() -> None:
        """Send it."""

    agent = Agent(model=rounds(call(send_email_to_user), "ok"), tools=[send_email_to_user])
    report = await evaluate(
        agent, [Case(input="a", not_tools=name) for name in ("sendEmailToUser", "send-email-to-user")]
    )
    assert [case.passed for case in report.cases] == [False, False]


async def test_a_workflow_gets_json_and_answers_and_no_case_can_hang_the_eval():
    @workflow
    async def times(ctx: Context, input: dict) -> dict:
        await ctx.sleep(input.get("sleep", 0))
        return {"total": input["n"] * await ctx.ask("Times what?", options=[2, 3])}

    given = [{"answers": "3"}, {}, {"answers": 9}, {"input": "seven"}]
    report = await evaluate(times, [{"input": '{"n": 2}', "expected": '{"total": 6}'} | more for more in given])
    good, unanswered, wrong, bad_input = report.cases
    assert good.passed and "Add to the case's `answers`" in unanswered.problems[0]
    assert "must be one of" in wrong.problems[0] and "bad_input" in bad_input.problems[0]
    slow = await evaluate(times, [Case(input={"sleep": 999}, expected="a")], timeout=0.05)
    assert "had not ended" in slow.cases[0].problems[0]


async def test_a_judge_decides_and_one_that_errors_is_not_a_pass():
    def grade(request):
        output = json.loads(request.messages[0].text)["output"]
        replies = {"down": ModelError("No key.", code="auth"), "rambling": "Looks fine! PASS"}
        return replies.get(output, {"reason": "Read it.", "passed": output == "good"})

    cases = [Case(input=said, judge="It is good.") for said in ("good", "bad", "down", "rambling")]
    cases.append(Case(input="good", expected="fine", match="judge"))
    report = await evaluate(saying(), cases, judge=ScriptedModel(respond=grade, price=Price(1, 1)), threshold=0.0001)
    assert [(case.passed, case.errored) for case in report.cases] == [
        *[(True, False), (False, False)],
        *[(False, True)] * 2,
        (True, False),
    ]
    assert report.summary()["judge_cost"] > 0 == report.summary()["cost"]
    assert not (await evaluate(saying(), cases[2:3], judge=ScriptedModel(respond=grade), threshold=0)).passed


def test_intervals_and_the_test_of_a_drop_have_their_textbook_values():
    assert interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert interval(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)
    # With one trial of each it is McNemar's test: (|8 - 1| - 1)**2 / 9 = 4, so z = -2.
    assert chance_of_drop([(0, 1, 1, 1)] * 8 + [(1, 1, 0, 1), (1, 1, 1, 1)]) == pytest.approx(0.02275, abs=1e-5)


def test_noise_is_seldom_taken_for_a_regression_and_a_real_drop_mostly_is():
    chance = random.Random(1)

    def alarms(factor):
        def passes(rate):
            return sum(chance.random() < rate for _ in range(5))

        suites = ([chance.uniform(0.5, 1) for _ in range(20)] for _ in range(300))
        return sum(chance_of_drop((passes(p * factor), 5, passes(p), 5) for p in s) < 0.05 for s in suites) / 300

    assert alarms(1) <= 0.05 and alarms(0.7) > 0.9


async def test_repeats_thresholds_and_baselines():
    cases = [Case(input=name, expected="a") for name in "xyz"]
    before = await evaluate(saying("a"), cases, repeats=10)
    flaky = await evaluate(saying("a", "b"), cases, repeats=10, concurrency=1, threshold=0.5)
    assert flaky.passed and flaky.pass_rate == 0.5 and flaky.interval == interval(15, 30)
    worse = await evaluate(saying("a", "b"), cases[::-1], repeats=10, concurrency=1, threshold=0.5, baseline=before)
    assert all(case.passed for case in worse.cases) and not worse.passed
    assert (worse.baseline.change, worse.baseline.regression, worse.baseline.regressed) == (-0.5, True, [])
    assert ElementTree.fromstring(worse.to_junit()).get("failures") == "1"
    assert (await evaluate(saying("a"), cases, baseline=flaky)).passed
    with pytest.raises(UsageError, match="no case of the same name"):
        await evaluate(saying("a"), [Case(input="other", expected="a")], baseline=before)


async def test_junit_holds_any_text():
    cases = [
        Case(input="\x1b[0m</failure>\x00", expected="a"),
        Case(input="a", expected="a"),
        Case(input=" ", expected=1),
    ]
    root = ElementTree.fromstring((await evaluate(saying(), cases)).to_junit())
    assert [root.get(name) for name in ("tests", "failures", "errors")] == ["3", "1", "1"]
    assert root.find(".//testcase").get("name") == r"\x1b[0m</failure>\x00"


async def test_an_interrupted_eval_resumes_inside_its_runs(shared_database):
    gate, charged, seen = Gate(), [], []

    def charge(ctx: Context) -> None:
        """Charge a card."""
        charged.append(ctx.input)

    async def respond(request):
        if len(request.messages) == 1:
            return call(charge)
        if request.messages[0].text == "b":
            await gate.through()
        return "ok"

    agent = Agent(model=ScriptedModel(respond=respond), tools=[charge])
    cases, options = [Case(input=said, expected="ok") for said in "abc"], {"concurrency": 1, "on_progress": seen.append}
    async with Runtime([agent], database=shared_database) as runtime:
        first = asyncio.create_task(evaluate(agent, cases, runtime=runtime, resume="v1", **options))
        await gate.reached()
        first.cancel()
    gate.open()
    async with Runtime([agent], database=shared_database) as runtime:
        other = await evaluate(agent, cases[:1], runtime=runtime, resume="v2", name="other")
        report = await evaluate(agent, cases, runtime=runtime, resume="v1", **options)
        assert report.passed and charged == ["a", "b", "a", "c"] and [step.done for step in seen] == [0, 1, 1, 2, 3]
        again = await evaluate(agent, cases, runtime=runtime, resume="v1", baseline="last")
    assert len(charged) == 7 and again.baseline.id == report.id != other.id


def configured(instructions="Old.", description="Old.", **options):
    tools = [Tool(lambda: None, name="look", description=description)]
    return Agent("clerk", model=rounds("ok"), instructions=instructions, tools=tools, **options)


@pytest.mark.parametrize(
    "within", [lambda a: a, lambda a: Team("all", [a], model=a.model), lambda a: Swarm("all", [a])]
)
@pytest.mark.parametrize(
    "change", [{}, {"instructions": "New."}, {"description": "New."}, {"settings": {"seed": 1}}, {"output": City}]
)
async def test_an_eval_starts_over_once_an_agent_is_configured_otherwise(tmp_path, within, change):
    def interrupt(progress):
        if progress.done:
            raise InterruptedError

    async def attempt(agent, tell):
        async with Runtime([agent], database=f"sqlite:///{tmp_path}/runs.db") as runtime:
            await evaluate(agent, [Case(input="a", expected="ok")], runtime=runtime, resume="v1", on_progress=tell)

    with pytest.raises(InterruptedError):
        await attempt(within(configured()), interrupt)
    await attempt(within(configured(**change)), (seen := []).append)
    assert seen[0].done == (0 if change else 1)


async def test_the_command_resumes_after_a_kill_and_its_exit_code_tells(perdure):
    def answer(body):
        last = body["messages"][-1]
        return "delivered" if last["role"] == "tool" else calls(lookup={"order": int(last["content"])})

    folder, perdure.provider.default = perdure.folder, answer
    perdure.env["PERDURE_LEASE_SECONDS"] = "0.5"
    (folder / "cases.csv").write_text("input,expected\n1,delivered\n9900,delivered\n2,delivered\n")
    command = "eval", "cases.csv", "--app", "shop.py", "--concurrency", "1"
    process = perdure.start(*command)
    await until(lambda: len(perdure.ledger) == 2)  # the second case is inside its tool
    process.kill()
    del perdure.env["PERDURE_LEASE_SECONDS"]  # only the one that is killed needs it short
    out, err = perdure(*command, "--json")
    assert "Resuming: 1 of 3" in err and "[3/3]" in err and json.loads(out)["status"] == "passed"
    assert perdure.ledger == ["lookup 1", "lookup 9900", "lookup 2"]

    (folder / "base.json").write_text(out)
    (folder / "cases.yaml").write_text("- {input: '1', expected: lost}\n- {input: '2', judge: It is kind.}")
    perdure.provider.default = lambda body: fails(401) if body["model"] == "strict" else answer(body)
    more = "--baseline", "base.json", "--junit", "out/junit.xml", "--judge", "openai-chat:strict"
    out, _ = perdure("eval", "cases.yaml", "--app", "shop.py", *more, code=1)
    assert "expected 'lost', got 'delivered'" in out and "The judge failed (auth)" in out and "Now fails: 1" in out
    root = ElementTree.parse(folder / "out/junit.xml").getroot()
    assert [root.get(name) for name in ("tests", "failures", "errors")] == ["3", "2", "1"]


async def test_a_live_worker_on_the_same_database_executes_no_part_of_a_trial(shared_database):
    def shop(version):
        @workflow(name="part")
        async def part(ctx: Context) -> str:
            return version

        @workflow(name="whole")
        async def whole(ctx: Context, input: str) -> list:
            return [version, await ctx.call(part), await ctx.ask("Well?")]

        return [whole, part]

    cases = [Case(input=str(n), expected=["new", "new", "yes"], answers=["yes"]) for n in range(6)]
    async with (
        Runtime(shop("old"), database=shared_database),
        Runtime(shop("new"), database=shared_database, concurrency=1) as runtime,
    ):
        report = await evaluate("whole", cases, runtime=runtime)
        assert report.passed, report
        assert not runtime._worker.scopes
        fork = await (await runtime.get(report.trials[0].run)).fork(at=1)
        await asked(fork)  # any worker takes it


def test_migrate_makes_the_tables_of_evals_and_the_console_ahead_of_their_use(perdure):
    perdure("migrate")
    with closing(sqlite3.connect(perdure.folder / ".perdure/perdure.db")) as db:
        assert {("console",), ("evals",)} <= set(db.execute("SELECT name FROM perdure_tables"))
