"""A value that passes through the journal is the same afterwards, or is refused."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial
from http import HTTPMethod, HTTPStatus
from typing import Any, Generic, TypeVar

import pytest
from pydantic import BaseModel, Field, field_serializer, field_validator
from typing_extensions import TypedDict

from perdure import Agent, Context, RunFailed, Runtime, StepFailed, UsageError, tool, workflow
from perdure.core.jsontext import plain
from perdure.core.messages import ToolCall
from perdure.engine.journal import warn_once
from perdure.testing import ScriptedModel
from tests.world import asked, data_of, output

T = TypeVar("T")


class Fee(BaseModel):
    fee: int = Field(0, serialization_alias="feeMinor")


class Cents(BaseModel):
    amount: int

    @field_validator("amount")
    @classmethod
    def from_whole(cls, amount):
        return amount * 100


@dataclass
class Doubled:
    amount: int

    def __post_init__(self):
        self.amount *= 2


class Paid(BaseModel):
    id: int


class Declined(BaseModel):
    id: int


class PaidLate(Paid):
    days: int


class Page(BaseModel, Generic[T]):
    items: list[T]


class Receipt(BaseModel):
    at: datetime
    risk: int = Field(0, exclude=True)
    more: dict[str, Any] = {}
    tags: set[str] = set()

    @field_serializer("at")
    def to_the_second(self, at):
        return at.isoformat(timespec="seconds")


class Signed(Receipt):
    by: str = "Ada"


class Report(TypedDict):
    paid: Paid
    declined: Declined
    tags: list[str]


def programs(kind, value):
    def give() -> kind:
        return value

    @workflow
    async def steps(ctx: Context) -> None:
        await ctx.step("give", give)

    @workflow
    async def takes(ctx: Context, given: kind) -> None:
        pass

    @workflow
    async def returns(ctx: Context) -> kind:
        return value

    @workflow
    async def calls(ctx: Context) -> None:
        await ctx.call(returns)

    return steps, takes, returns, calls


@pytest.mark.parametrize(
    ("kind", "value", "how"),
    [
        (Fee, Fee(fee=5), "Fee.fee gets another value"),
        (list[Cents], [Cents(amount=0), Cents(amount=5)], "Cents.amount gets"),
        (dict[str, Doubled], {"a": Doubled(1)}, "Doubled.amount gets"),
        (Paid | Declined, Declined(id=1), "Declined is read as Paid"),
        (Page[Paid | Declined], Page(items=[Declined(id=1)]), "Declined is read as Paid"),
    ],
)
async def test_a_model_that_would_come_back_changed_is_refused(kind, value, how):
    steps, takes, returns, calls = all = programs(kind, value)
    async with Runtime(all, database="memory:") as runtime:
        for failing in steps, calls:
            with pytest.raises(RunFailed, match=how) as caught:
                await output(await runtime.submit(failing))
            assert caught.value.code == "altered"
        with pytest.raises(UsageError, match=f"input .* {how}"):
            await runtime.submit(takes, value)
        run = await runtime.submit(returns)
        with pytest.raises(UsageError, match=f"output .* {how}"):
            await output(run)
        assert await run.status() == "completed"


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Cents, {"amount": 5}),
        (Paid, PaidLate(id=1, days=2)),
        (Page[Paid], Page(items=[Paid(id=1)])),
        (Receipt, Receipt(at=datetime(2030, 1, 1, 0, 0, 0, 5, UTC), risk=9, more={"a": Decimal(1)}, tags=set("abc"))),
        (Receipt, Signed(at=datetime(2030, 1, 1, 0, 0, 0, 5, UTC))),
        (Report, {"declined": Declined(id=1), "paid": Paid(id=2), "tags": ("a",)}),
        (list[float], [float("nan"), 1]),
    ],
)
async def test_what_an_annotation_or_a_serializer_asks_for_is_no_change(kind, value):
    all = programs(kind, value)
    async with Runtime(all, database="memory:") as runtime:
        for program in all:
            run = await runtime.submit(program, value if program.name == "takes" else None)
            await output(run)
            assert await run.status() == "completed"


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ({7: "1.10"}, "ctx.state['paid'] has a key of type int"),
        ([1, {"sum": Decimal("1.10")}], "ctx.state['paid'] has a value of type Decimal"),
        (datetime(2030, 1, 2, tzinfo=UTC), "has a value of type datetime"),
        ([("a", 1)], "ctx.state['paid'] has a value of type tuple"),
        ({"a"}, "has a value of type set"),
        (Fee(), "has a value of type Fee"),
        (float("nan"), "is not finite"),
    ],
)
async def test_state_that_would_come_back_changed_fails_the_run_when_it_resumes(value, cause, caplog):
    done = []

    @workflow
    async def pays(ctx: Context, waits: bool) -> bool:
        ctx.state["paid"] = value
        await ctx.step("note", len, "")
        if waits:
            await ctx.ask("Go on?")
            await ctx.step("pay", done.append, 1)
        return ctx.state["paid"] is value

    warn_once.cache_clear()
    async with Runtime([pays], database="memory:") as runtime:
        assert await output(await runtime.submit(pays, False)) is True
        assert cause in caplog.text
        run = await runtime.submit(pays, True)
        await run.answer((await asked(run)).id, "yes")
        with pytest.raises(RunFailed, match=re.escape(cause)) as failure:
            await output(run)
    assert failure.value.code == "altered" and not done


async def test_a_retry_goes_on_from_refused_state_and_repeats_nothing(database):
    done = []

    def book(ctx: Context) -> str:
        ctx.state["sum"] = Decimal("9.50")
        done.append("book")
        return "R1"

    @tool(approval=True)
    def mail(ctx: Context) -> str:
        done.append("mail")
        return ctx.state["sum"]

    agent = Agent("books", model=ScriptedModel([ToolCall("book"), ToolCall("mail")], "Done."), tools=[book, mail])
    async with Runtime([agent], database=database) as runtime:
        run = await runtime.submit(agent, "Go")
        await run.approve((await asked(run)).id)
        with pytest.raises(RunFailed, match="has a value of type Decimal"):
            await output(run)
        assert done == ["book"]
        assert await output(retry := await run.retry()) == "Done."
        assert [data["result"] for data in await data_of(retry, "tool.completed")] == ["R1", "9.50"]
    assert done == ["book", "mail"]


async def test_the_retry_of_another_failure_does_not_change_state_unnoticed():
    @workflow
    async def sums(ctx: Context) -> None:
        await ctx.step("note", lambda: ctx.state.update(sum=Decimal(1)))
        await ctx.step("send", lambda: 1 / 0)

    async with Runtime([sums], database="memory:") as runtime:
        run = await runtime.submit(sums)
        for code in "step_failed", "altered", "step_failed":
            with pytest.raises(RunFailed) as failure:
                await output(run)
            assert failure.value.code == code
            run = await run.retry()


@pytest.mark.parametrize("fault", ["result", "annotation", "state"])
async def test_a_once_only_step_that_cannot_be_stored_is_not_repeated(fault):
    done = []

    def pay(ctx) -> int:
        done.append("pay")
        ctx.state["card"] = object() if fault == "state" else None
        return {"result": object(), "annotation": "many"}.get(fault, 1)

    @workflow
    async def pays(ctx: Context) -> None:
        for _ in range(3):
            with suppress(StepFailed):
                await ctx.step("pay", pay, ctx, once=True)
                break

    async with Runtime([pays], database="memory:") as runtime:
        run = await runtime.submit(pays)
        for _ in range(2):
            with pytest.raises(RunFailed, match="Step 'pay' ran") as failure:
                await output(run)
            assert failure.value.code == "outcome_unknown"
            run = await run.retry()
    assert done == ["pay"]


@pytest.mark.parametrize(("old", "new"), [(1, True), ([0], [False]), (1, 1.0), ({"a": 1, "b": 2}, {"b": 2, "a": 1})])
async def test_a_change_of_state_that_python_finds_equal_is_stored(old, new):
    @workflow
    async def changes(ctx: Context) -> str:
        for value in old, new:
            await ctx.step("set", partial(ctx.state.update, value=value))
        await ctx.ask("Go on?")
        return repr(ctx.state["value"])

    async with Runtime([changes], database="memory:") as runtime:
        run = await runtime.submit(changes)
        await run.answer((await asked(run)).id, "yes")
        assert await output(run) == repr(new)


async def test_state_of_other_types_that_come_back_equal_is_kept():
    kept = {"counts": Counter("aab"), "status": HTTPStatus.OK, "method": HTTPMethod.GET, "rest": [1.5, None, True]}

    @workflow
    async def keeps(ctx: Context) -> bool:
        await ctx.step("keep", lambda: ctx.state.update(kept))
        await ctx.ask("Go on?")
        return ctx.state == kept

    async with Runtime([keeps], database="memory:") as runtime:
        run = await runtime.submit(keeps)
        await run.answer((await asked(run)).id, "yes")
        assert await output(run) is True


async def test_state_that_a_thread_changes_as_it_is_saved_is_not_refused(monkeypatch, caplog):
    def then_changed(value, *what):
        copy = plain(value, *what)
        value["seen"].append(len(value["seen"]))
        return copy

    @workflow
    async def sees(ctx: Context) -> int:
        ctx.state["seen"] = []
        return await ctx.step("count", lambda: len(ctx.state["seen"]))

    monkeypatch.setattr("perdure.engine.state.plain", then_changed)
    async with Runtime([sees], database="memory:") as runtime:
        assert await output(await runtime.submit(sees)) == 1
    assert not caplog.messages


async def test_a_key_that_steps_share_is_pointed_out(caplog):
    keys = []

    @workflow
    async def pays(ctx: Context, careless: bool) -> None:
        await ctx.step("note", len, ctx.run_id)
        for _ in range(2):
            own = (lambda: keys.append(ctx.idempotency_key),)
            await ctx.step("pay", *((keys.append, ctx.idempotency_key) if careless else own))

    warn_once.cache_clear()
    async with Runtime([pays], database="memory:") as runtime:
        await output(await runtime.submit(pays, False))
        assert len(set(keys)) == 2 and not caplog.messages
        await output(await runtime.submit(pays, True))
    (warning,) = caplog.messages
    assert "all its steps share" in warning
