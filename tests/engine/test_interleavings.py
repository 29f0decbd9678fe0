"""Seeded mixtures of everything that people and crashes do to runs. The promises hold in whatever order they land."""

import asyncio
import random
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import pairwise

import pytest

from perdure import Agent, Conflict, Context, Runtime, tool
from perdure.testing import ScriptedModel, call
from tests.world import ENDINGS, check_history, check_journal, children, exit_code, round_of, said, until

MOVES = {"submit": 8, "resubmit": 1, "decide": 8, "cancel": 2, "pause": 1, "resume": 2, "retry": 2, "fork": 1}


def programs(ledger):
    async def pay(ctx: Context, order: str) -> str:
        ledger.add("pay", ctx.call_id)
        await asyncio.sleep(0.02)  # long enough for a cancel or a kill to land inside
        return "paid"

    @tool(approval=True)
    async def refund(ctx: Context, order: str) -> str:
        ledger.add("refund", ctx.call_id)
        return "refunded"

    def model(plan):
        async def respond(request):
            check_history(request.messages)  # a failure here fails the run, which the test notices
            order = said(request)[-1]
            return [*plan(order), f"Done with {order} now."][round_of(request)]

        return ScriptedModel(respond=respond)

    def both(order):
        return [call(pay, order=order), call(refund, order=order)]

    clerk = Agent("clerk", model=model(lambda order: [both(order)]), tools=[pay, refund])
    plan = model(lambda order: [both(order), call(clerk, input=order)][: int(order) % 3])
    return [Agent("desk", model=plan, tools=[pay, refund, clerk])]


class Machine:
    def __init__(self, runtime, rng):
        self.runtime, self.rng = runtime, rng
        self.runs, self.readers, self.keyed = {}, {}, []
        self.approved = set()

    def keep(self, run):
        async def read():
            return [event async for event in run.events() if event.seq]

        if run.id not in self.runs:
            self.runs[run.id], self.readers[run.id] = run, asyncio.create_task(read())
        return run

    def recent(self):
        return self.rng.choice(list(self.runs.values())[-8:])

    async def submit(self):
        order, choice = str(self.rng.randrange(10**9)), self.rng.choice
        options = {
            "user": choice("ab"),
            "conversation": choice(["c1", "c2", None]),
            "on_busy": choice(["queue", "reject", "interrupt", "steer"]),
            "idempotency_key": order,
        }
        run = self.keep(await self.runtime.submit("desk", order, **options))
        self.keyed.append((order, options, run.id))

    async def resubmit(self):
        order, options, run_id = self.rng.choice(self.keyed)
        assert (await self.runtime.submit("desk", order, **options)).id == run_id

    async def decide(self, run=None):
        run, approve = run or self.recent(), self.rng.random() < 0.7
        for pending in await run.pending():
            await (run.approve if approve else run.deny)(pending.id)
            if approve:
                self.approved.add(pending.id)

    async def cancel(self):
        await self.recent().cancel()

    async def pause(self):
        await self.recent().pause()

    async def resume(self):
        await self.recent().resume()

    async def retry(self):
        self.keep(await self.recent().retry())

    async def fork(self):
        run, share = self.recent(), self.rng.random()
        self.keep(await run.fork(1 + int(share * len(await run.journal()))))

    async def help_along(self):
        going = [run for run in self.runs.values() if not self.readers[run.id].done()]
        for run in going:
            await run.resume()
            with suppress(Conflict):  # a cancel may still be on its way
                await self.decide(run)
        await asyncio.sleep(0.02)
        return not going


@pytest.mark.parametrize("seed", range(3))
async def test_the_promises_hold_under_any_mixture(seed, shared_database, processes, ledger):
    def start():
        return processes.worker(programs, ledger, database=shared_database, lease_seconds=0.5)

    rng, workers = random.Random(seed), [start(), start()]
    async with Runtime(programs(ledger), database=shared_database, concurrency=0) as runtime:
        machine = Machine(runtime, rng)
        await until(runtime.workers)
        await machine.submit()
        for number, move in enumerate(rng.choices(list(MOVES), list(MOVES.values()), k=150), 1):
            with suppress(Conflict):
                await getattr(machine, move)()
            await asyncio.sleep(rng.random() * 0.01)
            if number % 30 == 0:
                doomed = workers.pop(0)
                rng.choice([doomed.kill, doomed.kill, doomed.terminate])()
                await exit_code(doomed)
                workers.append(start())
        await until(machine.help_along)

        turns, paid, journals = defaultdict(list), set(), {}
        for run in machine.runs.values():
            events = journals[run.id] = await run.journal()
            assert await machine.readers[run.id] == events
            info = await run.info()
            assert info.error_code in (None, "crash_loop"), events[-1]
            if run.conversation and (starts := [event for event in events if event.type == "run.started"]):
                turns[info.user, run.conversation].append((starts[0].timestamp, events[-1].timestamp))
            for member in run, *await children(runtime, run):
                await until(lambda member=member: ended(member))
                check_journal(own := await member.journal())
                paid |= {event.key for event in own if event.type == "tool.started"}
        for (user, conversation), spans in turns.items():
            assert all(first[1] <= second[0] for first, second in pairwise(spans))
            check_history(await runtime.history(conversation, user=user))

    effects = Counter(ledger["pay"] + ledger["refund"])
    assert set(effects.values()) == {1}
    assert effects.keys() <= paid
    assert set(ledger["refund"]) <= machine.approved
    for order, _, run_id in machine.keyed:
        heard = [event.data.get("input", event.data.get("message")) for event in journals[run_id]]
        assert heard.count(order) == 1
        if journals[run_id][-1].type == "run.completed":
            replies = [event for event in journals[run_id] if event.type == "model.completed"]
            assert replies[-1].seq > heard.index(order) + 1


async def ended(run):
    return f"run.{await run.status()}" in ENDINGS
