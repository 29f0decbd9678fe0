"""A rule that is written as people write it either holds or is refused. It never guards nothing."""

import enum
import re
from datetime import date
from decimal import Decimal
from typing import Annotated

import pytest
from pydantic import BaseModel, Field, model_validator

from perdure import Agent, Context, RunFailed, Runtime, UsageError, workflow
from perdure.hooks import Policy, allow, ask, deny
from perdure.testing import ScriptedModel, call
from tests.agent.support import outcomes, until


class Region(enum.Enum):
    EU = "eu"
    US = "us"


def pay(
    amount: Decimal = Decimal(1),
    count: int = 1,
    region: Region = Region.US,
    to: str = "shop",
    on: date = date(2027, 1, 1),
    tags: tuple[str, ...] = (),
    meta: dict[str, str] | None = None,
):
    return "paid"


async def judged(policy, *calls, tools=(pay,), **options):
    result = await Agent(model=ScriptedModel(*calls, "Done."), tools=tools, hooks=[policy]).run("Go", **options)
    return outcomes(result.events)


@pytest.mark.parametrize(
    ("name", "wanted", "matching", "other"),
    [
        ("region", Region.EU, "eu", "us"),
        ("region", {Region.EU, "asia"}, "eu", "us"),
        ("to", {"a", "b*"}, "bank", "shop"),
        ("to", re.compile(r"\d+"), "12", "x"),
        ("amount", 500, "500.00", "500.01"),
        ("amount", Decimal("0.10"), 0.1, 1),
        ("on", date(2027, 5, 1), "2027-05-01", "2027-05-02"),
        ("tags", ["a", "b"], ["a", "b"], ["a"]),
        ("meta", {"kind": "x"}, {"kind": "x"}, {"kind": "y"}),
        ("meta", {"page": "app/[id]"}, {"page": "app/[id]"}, {"page": "app"}),
    ],
)
async def test_a_value_matches_its_json(name, wanted, matching, other):
    calls = call(pay, **{name: matching}), call(pay, **{name: other})
    assert await judged(Policy(deny("pay", when={name: wanted}), otherwise="allow"), *calls) == ["denied", "ok"]
    assert await judged(Policy(allow("pay", when={name: wanted})), *calls) == ["ok", "denied"]


@pytest.mark.parametrize(
    ("name", "wanted", "given"),
    [
        ("to", re.compile("evil"), "not-evil-at-all"),
        ("to", 7, "007"),
        ("meta", {"kind": "x"}, {"kind": "x", "admin": "yes"}),
        ("meta", {"kind": "x*"}, {"kind": "xy"}),
        ("tags", {"a", "b"}, ["a", "c"]),
    ],
)
async def test_a_doubtful_match_denies_and_does_not_allow(name, wanted, given):
    for policy in (
        Policy(deny("pay", when={name: wanted}), otherwise="allow"),
        Policy(allow("pay", when={name: wanted})),
    ):
        assert await judged(policy, call(pay, **{name: given})) == ["denied"]


async def test_a_list_of_values_denies_any_of_them_and_allows_none():
    when, calls = {"to": ["a", "b"]}, (call(pay, to="b"), call(pay, to="c"))
    assert await judged(Policy(deny("pay", when=when), otherwise="allow"), *calls) == ["denied", "ok"]
    with pytest.raises(RunFailed, match="give a set"):
        await judged(Policy(allow("pay", when=when)), *calls)


@pytest.mark.parametrize("when", ["count > 100", {"count": lambda n: n > 100}, {"count": range(5)}, {"to": object()}])
def test_a_condition_that_nothing_could_meet_is_refused(when):
    with pytest.raises(UsageError, match="lambda ctx, arguments"):
        ask("pay", when=when)


async def test_text_for_a_number_fails_the_run_before_the_call():
    with pytest.raises(RunFailed, match="never text in pay"):
        await judged(Policy(deny("pay", when={"count": ">100"}), otherwise="allow"), call(pay, count=500))


def mail(from_: Annotated[str, Field(alias="from")]):
    return from_


@workflow
async def post(ctx: Context, from_: Annotated[str, Field(alias="from")], to: str) -> str:
    return from_


@pytest.mark.parametrize("name", ["from", "from_"])
async def test_a_parameter_is_guarded_by_either_of_its_names(name):
    policy = Policy(deny("mail", when={name: "boss*"}), otherwise="allow")
    calls = call("mail", **{"from": "boss@example.com"}), call("mail", **{"from": "me@example.com"})
    assert await judged(policy, *calls, tools=[mail]) == ["denied", "ok"]


@pytest.mark.parametrize(("tool", "more"), [(mail, {}), (post, {"to": "you"})])
async def test_an_approver_edits_a_parameter_by_the_name_that_was_shown(tool, more):
    model = ScriptedModel(call(tool, **{"from": "boss"}, **more), "Done.")
    async with Runtime([Agent(model=model, tools=[tool], approval=True)], database="memory:") as runtime:
        run = await runtime.submit("agent", "Go")
        asked = (await until(run, "approval.requested")).data
        await run.approve(asked["call_id"], arguments=asked["arguments"] | {"from_": "me"})
        await run.result(timeout=10)
    assert model.requests[1].messages[-1].results[0].text.startswith("me")


class Line(BaseModel):
    item: str
    discount: int = Field(0, exclude=True)
    token: str = Field("", exclude=True)

    @model_validator(mode="after")
    def sign(self):
        self.token = "s3cret"
        return self


async def test_an_approver_sees_a_field_that_json_leaves_out_but_not_what_a_validator_put_there():
    def order(lines: list[Line]):
        return lines[0].discount

    asked, lines = [], [{"item": "tea", "discount": 90}]
    model = ScriptedModel(call(order, lines=lines), "Done.")
    agent = Agent(model=model, tools=[order], hooks=[Policy(otherwise="ask")])
    result = await agent.run("Go", ask=lambda pending: asked.append(pending.arguments) or True)
    assert asked == [{"lines": lines}]
    assert model.requests[1].messages[-1].results[0].text == "90"
    assert "s3cret" not in repr(result.events)
