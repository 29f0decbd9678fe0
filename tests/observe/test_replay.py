import json
import subprocess
import sys
from dataclasses import replace

import pytest

from perdure import (
    Agent,
    Context,
    Denied,
    ModelError,
    Runtime,
    StepFailed,
    Summarize,
    ToolError,
    UsageError,
    observe,
    tool,
    workflow,
)
from perdure.observe import replay
from perdure.teams import Swarm, Team
from perdure.testing import Clock, ScriptedModel, call
from perdure.toolsets import Python
from tests.provider import calls
from tests.world import Gate, asked, reaches, rounds


async def record(program, input="Hi", person=None):
    async with Runtime([program], database="memory:") as runtime:
        run = await runtime.submit(program, input, user="ada", conversation="c1", metadata={"plan": "pro"})
        run = (person and await person(run)) or run
        await runtime.drain()
        return await runtime.export(run.id)


def shop(effects, *, model=None, status="sent", gated=True, **options):
    def lookup(ctx: Context, order: int) -> str:
        """Look up an order."""
        effects.append("lookup")
        ctx.state["order"] = order
        return status

    @tool(approval=gated)
    def refund(order: int) -> str:
        """Refund an order."""
        effects.append("refund")
        raise ToolError("Too late.")

    def broken() -> None:
        """Fail."""
        raise KeyError("gone")

    clerk = Agent("clerk", model=model and rounds(call(refund, order=7), "Refused."), tools=[refund])
    defaults = {
        "instructions": lambda ctx: f"Help {ctx.user} ({ctx.metadata['plan']}).\nOrder: {ctx.state.get('order')}",
        "tools": [lookup, broken, clerk],
    }
    return Agent("support", model=model, **defaults | options)


async def edit_and_approve(run):
    await run.approve((await asked(run)).id, arguments={"order": 8})


@pytest.fixture
async def recording():
    script = [call("lookup", order=7), call("broken")], call("clerk", input="Refund it"), "Sorry."
    return await record(shop([], model=rounds(*script)), person=edit_and_approve)


def test_unchanged_code_replays_with_no_model_and_no_effect(recording):
    class Audit:
        def on_event(self, ctx, event):
            effects.append(event)

    effects = []
    assert replay(shop(effects, hooks=[Audit()]), recording).same and not effects


class NoLookups:
    async def around_tool(self, ctx, request, proceed):
        if request.name == "lookup":
            raise Denied("No.")
        return await proceed(request)


class NextOrder:
    async def around_tool(self, ctx, request, proceed):
        return await proceed(replace(request, arguments={"order": 9}) if request.name == "lookup" else request)


class Shouts:
    def after_run(self, ctx, output):
        return output.upper()


@pytest.mark.parametrize(
    ("change", "where", "lines"),
    [
        ({"instructions": "Help ada (pro).\nBe brief."}, "the instructions", ["- Order: None", "+ Be brief."]),
        ({"tools": []}, "the definition of tool lookup", ["+ (nothing)"]),
        ({"gated": False}, "the approval of refund", ["clerk, event", "- asked of the operator"]),
        ({"hooks": [NoLookups()]}, "the call of lookup", ["- ok", "+ denied"]),
        ({"hooks": [NextOrder()]}, "the call of lookup", ['- {"order": 7}', '+ {"order": 9}']),
        ({"hooks": [Shouts()]}, "its output", ["- Sorry.", "+ SORRY."]),
        ({"output": int}, "model call 3", ["That answer is not valid", "replay_diverged"]),
    ],
)
def test_it_shows_where_changed_code_parts(recording, change, where, lines):
    replayed = replay(shop([], **change), recording)
    assert replayed.differences[0].what == where, str(replayed)
    assert all(line in str(replayed) for line in lines), str(replayed)


def test_a_named_tool_really_runs_and_a_kind_can_be_ignored(recording):
    replayed = replay(shop(effects := [], status="lost"), recording, live=["lookup"])
    assert [(d.recorded, d.today) for d in replayed.differences] == [("sent", "lost")] and effects == ["lookup"]
    assert replay(shop([], instructions="Other."), recording, ignore=["instructions"]).same


def onboarding(effects, *, address="a", extra=False):
    def create(name: str, key: str, when: object) -> int:
        effects.append(name)
        return 1 // len(name)

    writer = Agent("writer", model=ScriptedModel(respond=lambda request: effects.append("model") or "Dear you"))

    @workflow
    async def onboard(ctx: Context, input: str) -> list:
        when = [await ctx.now(), await ctx.uuid()]
        made = await ctx.map(lambda name: ctx.step("create", create, name, ctx.idempotency_key, when), [address, "bb"])
        try:
            await ctx.step("create", create, "", "", None)
        except StepFailed as error:
            made.append(str(error))
        if extra:
            await ctx.step("mail", effects.append, "mail")
        await ctx.sleep(3_600)
        return [made, await ctx.call(writer, input), await ctx.ask("Send?"), await ctx.receive()]

    return onboard


async def test_a_workflow_replays_its_steps_clocks_answers_and_messages():
    async def person(run):
        await reaches(run, "waiting")
        clock.advance(days=1)
        await run.answer((await asked(run)).id, "yes")
        await run.send("bye")

    with Clock() as clock:
        recording = await record(onboarding([]), person=person)
    effects = []
    assert recording["runs"][0]["events"][-1]["data"]["output"][1:] == ["Dear you", "yes", "bye"]
    assert (replayed := replay(onboarding(effects), recording)).same, str(replayed)
    assert "arguments of step create" in replay(onboarding(effects, address="z"), recording).differences[0].what
    assert replay(onboarding(effects, extra=True), recording).differences[0].what == "step mail"
    assert not effects


async def test_steered_failed_retried_and_cancelled_runs_replay_as_they_went():
    gate = Gate()

    async def slow(request):
        await gate.through()
        return "First."

    async def steer(run):
        await gate.reached()
        await run.send("And another thing")
        gate.open()

    async def retry(run):
        await reaches(run, "failed")
        return await run.retry()

    async def cancel(run):
        await asked(run)
        await run.cancel()

    refused, to_clerk = ModelError("No.", code="bad_request"), call("clerk", input="Go")
    for replies, person in [
        ((slow, "Second."), steer),
        ((call("lookup", order=1), refused), None),
        ((call("lookup", order=1), refused, "Now it works."), retry),
        ((to_clerk,), cancel),
    ]:
        recording = await record(shop([], model=ScriptedModel(*replies)), person=person)
        assert (replayed := replay(shop([]), recording)).same, str(replayed)


async def test_swarms_background_tasks_scripts_and_memories_replay_too():
    def member(name, *replies):
        return Agent(name, model=ScriptedModel(*replies), instructions=f"You are {name}.")

    def lookup(order: int) -> int:
        """Look up an order."""
        effects.append(order)
        return order * 2

    def wait(request):
        return call("wait_for_tasks", task_ids=[json.loads(request.messages[-1].results[0].text)["task_id"]])

    def remember(request):
        facts = [{"key": "home", "text": "Lives in Oslo.", "confidence": 1}]
        return {"facts": facts, "forget": []} if request.output else "Noted."

    starts, script = call("start_task", agent="c", task="Go"), call("python", code="print(lookup(order=2))")
    effects, programs = (
        [],
        [
            Swarm("swarm", [member("a", call("transfer_to_b")), member("b", "One.", "Two.")]),
            Team("team", [member("c", "C.", "C.")], background=True, model=ScriptedModel(*[starts, wait, "Done."] * 2)),
            Agent("coder", model=rounds(script, "Four."), tools=[Python(), lookup]),
            Agent("friend", model=ScriptedModel(respond=remember), instructions="Be kind.", memory=True),
        ],
    )
    async with Runtime(programs, database="memory:") as runtime:
        for program in programs * 2:  # the second turn rests on the first, which its recording lacks
            run = await runtime.submit(program, "I live in Oslo", user="ada", conversation=program.name)
            await run.result()
            await runtime.drain()
            assert (replayed := replay(programs, await runtime.export(run.id))).same, str(replayed)
        assert "Lives in Oslo" in str(await run.journal()) and effects == [2, 2]


async def test_a_turn_replays_after_those_before_it_also_in_a_fork_and_past_a_summary():
    async def instructions(ctx: Context):
        return f"Before: {[event.data['input'] for event in await ctx.events('run.queued', earlier=True)][-2:]}"

    model = ScriptedModel(respond=lambda request: "Noted.")
    agent = Agent("helper", model=model, instructions=instructions, hooks=[Summarize(trigger_messages=6)])
    async with Runtime([agent], database="memory:") as runtime:
        for turn in range(8):
            run = await runtime.submit(agent, f"Turn {turn}. " * 20, user="ada", conversation="c1")
            await run.result()
            for each in run, await run.fork(at=1):
                await each.result()
                recording = await observe.record(runtime, each.id)
                assert (replayed := replay(agent, recording)).same, str(replayed)
        assert 0 < len(recording["earlier"]) < 7
        assert not replay(agent, await runtime.export(run.id)).same


async def test_what_cannot_be_replayed_is_refused(recording):
    with pytest.raises(UsageError, match="not among these programs"):
        replay(Agent("other"), recording)
    with pytest.raises(UsageError, match=r"no tool or step 'lokup'\. It has: .*lookup"):
        replay(shop([]), recording, live=["lokup"])
    with pytest.raises(UsageError, match="had not ended"):
        replay(shop([]), await record(shop([], model=rounds(call("clerk", input="Go")))))


def test_one_command_writes_a_test_that_fails_once_the_code_parts(perdure):
    def run_the_test():
        command = [sys.executable, "-c", "import test_late; test_late.test_late()"]
        return subprocess.run(command, cwd=perdure.folder / "tests/replays", capture_output=True, text=True)

    perdure.provider.default = lambda body: calls(lookup={"order": 1}) if len(body["messages"]) == 1 else "It came."
    perdure("run", "--app", "shop.py", "Where is it?")
    out, err = perdure("replay", "last", "--app", "shop.py", "--name", "late")
    assert "Today's code does what run_" in out and "tests/replays/test_late.py" in err
    app = perdure.folder / "shop.py"
    app.write_text(app.read_text().replace("order: int) -> str", "order: int, full: bool = True) -> str"))
    failed = run_the_test()
    assert failed.returncode and '+ {"order": 1, "full": true}' in failed.stderr
    assert perdure.ledger == ["lookup 1"] and len(perdure.provider.requests) == 2


def test_a_test_or_a_recording_is_replaced_only_on_request(perdure):
    def saved():
        return test.read_text(), recording.read_text()

    test, recording = (perdure.folder / "tests/replays" / name for name in ("test_one.py", "one.json"))
    command = "replay", "last", "--app", "shop.py", "--name", "one"
    perdure.provider.default = lambda body: "Hello."
    perdure("run", "--app", "shop.py", "First")
    perdure(*command)
    perdure(*command)  # which loses nothing
    test.write_text("# Mine\n")
    before = saved()
    assert "--overwrite" in perdure(*command, code=1)[1] and saved() == before
    perdure("run", "--app", "shop.py", "Second")
    test.unlink()
    assert "one.json is there" in perdure(*command, code=1)[1] and not test.exists()
    perdure(*command, "--overwrite")
    assert "Second" in saved()[1]
