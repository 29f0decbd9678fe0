from __future__ import annotations

import enum
import functools
import json
from dataclasses import dataclass
from datetime import date
from typing import Annotated, Literal, TypedDict

import pytest
from pydantic import BaseModel, Field

from perdure import Agent, Context, Tool, ToolCall, UsageError, tool
from perdure.core.messages import wire_name
from perdure.testing import ScriptedModel, call
from tests.agent.support import outcomes, results


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Slot(BaseModel):
    day: int


class Node(BaseModel):
    children: list[Node] = []


@dataclass
class Point:
    x: int
    y: int = 0


async def use(thing, name, /, **arguments):
    """What the model is told of one call."""
    model = ScriptedModel(call(name, **arguments), "Done.")
    await Agent(model=model, tools=[thing]).run("Go")
    return results(model.requests[1])[0]


def google(city: str, days: int = 1):
    """Return the forecast.

    Args:
        city: Where it is,
            by name.
        days (int): How far ahead.

    Raises:
        ValueError: Never.
    """


def numpy(city: str, days: int = 1):
    """Return the forecast.

    Parameters
    ----------
    city : str
        Where it is,
        by name.
    days : int, optional
        How far ahead.
    """


def sphinx(city: str, days: int = 1):
    """Return the forecast.

    :param city: Where it is,
        by name.
    :param int days: How far ahead.
    :type city: str
    """


@pytest.mark.parametrize("function", [google, numpy, sphinx])
def test_docstrings_describe_parameters(function):
    spec = Tool(function).spec
    assert spec.description == "Return the forecast."
    assert spec.parameters["required"] == ["city"]
    assert spec.parameters["properties"] == {
        "city": {"type": "string", "description": "Where it is, by name."},
        "days": {"type": "integer", "default": 1, "description": "How far ahead."},
    }


@pytest.mark.parametrize(
    ("hint", "sent", "received"),
    [
        (Slot, {"day": 3}, Slot(day=3)),
        (Slot, '{"day": 3}', Slot(day=3)),
        (list[Slot] | None, ['{"day": 3}'], [Slot(day=3)]),
        (str, "[1]", "[1]"),
        (str | list[int], "[1]", "[1]"),
        (tuple[Slot, int], ['{"day": 3}', 1], (Slot(day=3), 1)),
        (Node, {"children": [{}]}, Node(children=[Node()])),
        (Point, {"x": 1}, Point(1)),
        (Colour, "red", Colour.RED),
        (int | None, None, None),
        (int, "7", 7),
        (date, "2026-01-02", date(2026, 1, 2)),
        (set[int], [1, 1], {1}),
        (dict[int, str], {"1": "a"}, {1: "a"}),
        (Literal["a", "b"], "b", "b"),
    ],
)
async def test_arguments_arrive_as_their_types(hint, sent, received):
    got = []

    def take(value):
        got.append(value)

    take.__annotations__ = {"value": hint}
    assert (await use(take, "take", value=sent)).outcome == "ok"
    assert got == [received]
    assert type(got[0]) is type(received)


async def test_local_classes_resolve_under_postponed_annotations():
    class Local(BaseModel):
        n: Annotated[int, Field(gt=0)]

    def double(ctx: Context, value: Local) -> int:
        return value.n * 2

    assert (await use(double, "double", value={"n": 2})).text == "4"
    assert "value.n: Input should be greater than 0" in (await use(double, "double", value={"n": 0})).text


async def test_a_typed_dict_from_typing_is_usable_or_explained():
    class Row(TypedDict):
        n: int

    def first(row: Row) -> int:
        return row["n"]

    try:
        assert (await use(first, "first", row={"n": 1})).text == "1"
    except UsageError as error:  # Pydantic needs the backport before Python 3.12
        assert "typing_extensions" in str(error)


@pytest.mark.parametrize("hint", [Context, "Context", "perdure.Context", "Context | None", Context | None])
async def test_the_context_is_never_shown_to_the_model(hint):
    def who(context, n: int):
        return context.tool

    who.__annotations__["context"] = hint
    assert list(Tool(who).spec.parameters["properties"]) == ["n"]
    assert (await use(who, "who", n=1)).text == "who"


async def test_a_field_may_be_a_default():
    def page(size: int = Field(10, le=50, description="Rows."), tags: list[str] = Field(default_factory=list)):  # noqa: B008
        tags.append("x")
        return [size, tags]

    assert Tool(page).spec.parameters["properties"]["size"]["description"] == "Rows."
    assert [(await use(page, "page")).text for _ in range(2)] == ['[10,["x"]]'] * 2


async def test_a_partial_hides_what_it_fixes():
    def query(database: object, key: str, text: str) -> str:
        """Search."""
        return f"{database}/{key}/{text}"

    fixed = functools.partial(query, "db", key="secret")
    assert (Tool(fixed).spec.description, list(Tool(fixed).spec.parameters["properties"])) == ("Search.", ["text"])
    assert (await use(fixed, "query", text="a")).text == "db/secret/a"
    assert (await use(fixed, "query", text="a", key="mine")).outcome == "error"


async def test_extra_keywords_cannot_override_a_partial():
    def query(key: str, **filters: int):
        return [key, filters]

    fixed = functools.partial(query, key="secret")
    assert (await use(fixed, "query", n=1)).text == '["secret",{"n":1}]'
    assert (await use(fixed, "query", key=1)).outcome == "error"


async def test_methods_callables_and_decorated_functions():
    class Shop:
        def __init__(self, name):
            self.name = name

        @tool
        def sign(self, ctx: Context, loud: bool = False) -> str:
            return self.name

        async def __call__(self, n: int) -> int:
            return n

        def private(self): ...

    def logged(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            return function(*args, **kwargs)

        return wrapper

    @logged
    async def add(a: int, b: int) -> int:
        return a + b

    assert [(await use(Shop(name), "sign")).text for name in "ab"] == ["a", "b"]
    assert "no tool named" in (await use(Shop("a"), "private")).text
    assert (await use(Tool(Shop("a"), name="shop"), "shop", n=1)).text == "1"
    assert (await use(add, "add", a=1, b=2)).text == "3"


async def test_an_explicit_schema_is_sent_and_enforced():
    schema = {"type": "object", "properties": {"n": {"type": "integer", "minimum": 1}}, "required": ["n"]}
    echo = Tool(lambda **arguments: arguments, name="echo", description="Echo.", parameters=schema)
    assert echo.spec.parameters == schema
    assert (await use(echo, "echo", n=2)).text == '{"n":2}'
    assert "n: 0 is less than the minimum of 1" in (await use(echo, "echo", n=0)).text


def takes_a_socket(connection: functools.partial): ...
def unresolved(value: Missing): ...  # noqa: F821
def generator():
    yield


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        (lambda: [takes_a_socket], "deps"),
        (lambda: [unresolved], "cannot be resolved"),
        (lambda: [generator], "generator"),
        (lambda: [lambda: 1], "lambda"),
        (lambda: [Slot], "instance"),
        (lambda: [3], "not a tool"),
        (lambda: google, r"tools=\[google\]"),
        (lambda: [tool(google, retries=1)], "idempotent=True"),
        (lambda: [tool(google, approval="yes")], "approval must be"),
        (lambda: [tool(google, name="a.b"), tool(numpy, name="a_b")], "would both be"),
        (lambda: [tool(google, parameters={"properties": 3})], "not valid"),
    ],
)
def test_misuse_raises_at_definition(tools, message):
    with pytest.raises(UsageError, match=message):
        Agent(model=ScriptedModel(), tools=tools())


@pytest.mark.parametrize("name", ["math.factorial", "x" * 70, "天気", "1st"])
async def test_a_name_that_providers_refuse_is_mapped_back(name):
    assert (await use(Tool(lambda: "ran", name=name), wire_name(name))).name == name


def expected(options):
    """BFCL lists the accepted values of each argument, with "" where it may be left out."""
    if isinstance(options, dict):
        given = {key: [value for value in values if value not in ("", None)] for key, values in options.items()}
        return {key: expected(values[0]) for key, values in given.items() if values}
    return [expected(item) for item in options] if isinstance(options, list) else options


async def test_every_bfcl_schema_loads_and_takes_its_call(data):
    cases = [json.loads(line) for path in (data / "bfcl").glob("*.jsonl") for line in path.read_text().splitlines()]
    failed = {}
    for case in cases:
        tools = [Tool(lambda **arguments: arguments, **function) for function in case["function"]]
        calls = [
            ToolCall(wire_name(name), expected(options))
            for truth in case["ground_truth"]
            for name, options in truth.items()
        ]
        model = ScriptedModel(*[calls] * bool(calls), "Done.")
        result = await Agent(model=model, tools=tools).run("Go")
        if outcomes(result.events) != ["ok"] * len(calls):
            failed[case["id"]] = [item.text for item in results(model.requests[1]) if item.outcome != "ok"]
    assert len(cases) == 350
    assert failed == {}
