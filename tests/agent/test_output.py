import enum
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Annotated, Literal

import pytest
from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from perdure import Agent, Message, Reply, RunFailed, Runtime, Text, Thinking, ToolCall, UsageError
from perdure.testing import ScriptedModel
from tests.agent.support import outcomes, results


class Recipe(BaseModel):
    name: str
    minutes: int = Field(gt=0)


class Strict(BaseModel):
    model_config = ConfigDict(strict=True)
    due: date = Field(alias="dueOn")


class Tree(BaseModel):
    below: list["Tree"]


@dataclass
class Point:
    x: int


class Mood(enum.Enum):
    GLAD = "glad"


SOUP = Recipe(name="Soup", minutes=5)


@pytest.mark.parametrize(
    ("kind", "reply", "expected"),
    [
        (Recipe, '{"name": "Soup", "minutes": 5}', SOUP),
        (Recipe, 'Here:\n```json\n{"name": "Soup", "minutes": 5}\n```', SOUP),
        (Recipe | Point, '{"value": {"x": 1}}', Point(1)),
        (Recipe | None, '{"value": null}', None),
        (list[Recipe], '{"value": "[{\\"name\\": \\"Soup\\", \\"minutes\\": 5}]"}', [SOUP]),
        (list[int], "[1, 2]", [1, 2]),
        (dict[str, int], '{"value": {"value": 1}}', {"value": 1}),
        (dict[str, int], '{"value": 1}', {"value": 1}),
        (Strict, '{"dueOn": "2026-01-02"}', Strict(dueOn=date(2026, 1, 2))),
        (Tree, '{"value": {"below": [{"below": []}]}}', Tree(below=[Tree(below=[])])),
        (Mood, '{"value": "glad"}', Mood.GLAD),
        (Literal["yes", "no"], '{"value": "no"}', "no"),
        (bool, '{"value": false}', False),
        (Decimal, '{"value": "1.10"}', Decimal("1.10")),
        (tuple[int, str], '{"value": [1, "a"]}', (1, "a")),
        (Annotated[int, AfterValidator(lambda n: n + 1)], '{"value": 1}', 2),
    ],
)
async def test_any_type_is_an_output(kind, reply, expected):
    model = ScriptedModel(reply, reply)
    agent = Agent(model=model, output=kind)
    async with Runtime([agent], database="memory:") as runtime:
        stored = await (await runtime.submit(agent, "Go")).result()
    assert stored.output == (await agent.run("Go")).output == expected
    assert model.requests[0].output.schema["type"] == "object"


def test_a_type_that_cannot_be_validated_is_refused():
    with pytest.raises(UsageError, match="Pydantic"):
        Agent(output=type("Opaque", (), {}))


async def test_repairs_say_what_is_wrong_and_are_bounded():
    model = ScriptedModel("Soup!", {"name": "Soup", "minutes": 0}, SOUP)
    assert (await Agent(model=model, output=Recipe).run("Go")).output == SOUP
    assert "not JSON" in model.requests[1].messages[-1].text
    assert "minutes: Input should be greater than 0" in model.requests[2].messages[-1].text

    model = ScriptedModel(respond=lambda request: "Soup!")
    with pytest.raises(RunFailed) as failure:
        await Agent(model=model, output=Recipe, max_repairs=1).run("Go")
    assert (failure.value.code, len(model.requests)) == ("invalid_output", 2)


async def test_partial_objects_grow_and_start_over_on_a_repair():
    model = ScriptedModel('{"name": "Stew" }', '{"name": "Pea soup", "minutes": 5}')
    events = [event async for event in Agent(model=model, output=Recipe).stream("Go")]
    partials = [event.data["output"] for event in events if event.type == "output.partial"]
    assert partials[0] == {"name": "Stew"}
    assert {"name": "Pea "} in partials
    assert partials[-1] == {"name": "Pea soup", "minutes": 5}


@pytest.mark.parametrize(
    ("part", "stop", "code", "words"),
    [
        (Text('{"name": "Soup", "minutes": 5}'), "length", "output_limit", "max_tokens"),
        (Thinking("Hm"), "length", "output_limit", "max_tokens"),
        (Text("I will not."), "refused", "refused", "I will not."),
    ],
)
@pytest.mark.parametrize("kind", [str, Recipe])
async def test_a_cut_off_or_refused_reply_is_no_answer(kind, part, stop, code, words):
    model = ScriptedModel(Reply(Message("assistant", (part,)), stop=stop))
    with pytest.raises(RunFailed, match=words) as failure:
        await Agent(model=model, output=kind).run("Go")
    assert (failure.value.code, len(model.requests)) == (code, 1)


async def test_a_call_that_was_cut_off_does_not_run():
    def write(text: str = ""):
        return text

    calls = ToolCall("write", {"text": "whole"}), ToolCall("write")
    model = ScriptedModel(Reply(Message("assistant", calls), stop="length"), "Done.")
    assert sorted(outcomes((await Agent(model=model, tools=[write]).run("Go")).events)) == ["error", "ok"]
    assert "token limit" in results(model.requests[1])[1].text


async def test_an_empty_reply_is_retried_and_leaves_no_trace_in_history():
    result = await Agent(model=ScriptedModel(" ", "Hello.")).run("Hi")
    assert [message.text for message in result.messages] == ["Hi", "Hello."]
    with pytest.raises(RunFailed, match=r"model's reply was empty") as failure:
        await Agent(model=ScriptedModel("", "", "")).run("Hi")
    assert failure.value.code == "bad_reply"


async def test_thinking_is_kept_apart_from_the_answer():
    events = [event async for event in Agent(model=ScriptedModel([Thinking("Let me see"), "Four"])).stream("2+2")]
    text = {kind: "".join(e.data["text"] for e in events if e.type == f"{kind}.delta") for kind in ("thinking", "text")}
    assert text == {"thinking": "Let me see", "text": "Four"}
    assert events[-1].data["output"] == "Four"


async def test_a_paused_turn_is_continued_within_a_bound():
    paused = Reply(Message("assistant", (Text("Searching."),)), stop="paused")
    assert (await Agent(model=ScriptedModel(paused, "Found.")).run("Go")).output == "Found."
    with pytest.raises(RunFailed, match="max_rounds"):
        await Agent(model=ScriptedModel(respond=lambda request: paused), max_rounds=2).run("Go")


@pytest.mark.parametrize("ref", ["#/$defs/a~1b/anyOf/0", "#/%24defs/a~1b"])
async def test_a_schema_may_use_any_json_pointer(ref):
    schema = {"$defs": {"a/b": {"anyOf": [{"type": "array"}]}}, "properties": {"items": {"$ref": ref}}}
    assert (await Agent(model=ScriptedModel({"items": "[1]"}), output=schema).run("Go")).output == {"items": [1]}


async def test_a_decimal_keeps_digits_that_a_float_would_lose():
    class Transfer(BaseModel):
        amount: Decimal
        rate: float

    model = ScriptedModel('{"amount": 1.234567890123456789, "rate": 0.33333333333333333333333}')
    result = await Agent(model=model, output=Transfer).run("Go")
    assert result.output == Transfer(amount=Decimal("1.234567890123456789"), rate=1 / 3)


@pytest.mark.parametrize(
    ("format", "wrong", "right"),
    [("date", "next Friday", "2027-01-08"), ("date-time", "2027-02-30T09:00:00Z", "2027-02-28t09:00:00z")],
)
async def test_a_schemas_format_is_checked(format, wrong, right):
    schema = {"properties": {"due": {"type": "string", "format": format}}}
    model = ScriptedModel({"due": wrong}, {"due": right})
    assert (await Agent(model=model, output=schema).run("Go")).output == {"due": right}
    assert f"is not a '{format}'" in model.requests[1].messages[-1].text
