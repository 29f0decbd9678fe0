from functools import lru_cache, partial, wraps
from xmlrpc.client import ServerProxy

import pytest

from perdure import Agent, RunWaiting, Tool, UsageError, tool
from perdure.testing import ScriptedModel, call


@tool(approval=True, timeout=5)
def refund(order: int) -> str:
    """Refund an order."""
    return f"Refunded {order}."


async def test_a_renamed_tool_keeps_its_parameters_and_its_approval():
    renamed = tool(refund, name="repay")
    assert (renamed.spec.parameters, renamed.timeout, refund.name) == (refund.spec.parameters, 5, "refund")
    with pytest.raises(RunWaiting):
        await Agent(model=ScriptedModel(call("repay", order=7)), tools=[renamed]).run("Go")
    model = ScriptedModel(call("repay", order="7"), "Done")
    await Agent(model=model, tools=[tool(renamed, approval=False)]).run("Go")
    assert model.requests[1].messages[-1].results[0].text == "Refunded 7."


def test_a_tool_is_not_wrapped_in_another():
    with pytest.raises(UsageError, match="a tool already"):
        Tool(refund)


def logged(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


@pytest.mark.parametrize("wrap", [logged, lru_cache, partial, lambda inner: logged(partial(inner))])
def test_a_wrapper_cannot_take_away_an_approval(wrap):
    for make in lambda: Agent(model=ScriptedModel(), tools=[wrap(refund)]), lambda: Tool(wrap(refund), name="repay"):
        with pytest.raises(UsageError, match="Put @tool outermost"):
            make()


def test_a_method_is_not_lost_under_a_decorator():
    class Shop:
        @logged
        @tool(approval=True)
        def refund(self, order: int): ...

    with pytest.raises(UsageError, match="Put @tool outermost"):
        Agent(model=ScriptedModel(), tools=[Shop()])


def test_a_class_may_hold_a_client_that_makes_up_attributes():
    class Shop:
        client = ServerProxy("http://shop.invalid")

        @tool
        def stock(self): ...

    Agent(model=ScriptedModel(), tools=[Shop()])


async def test_static_and_class_methods_keep_their_parameters():
    class Sums:
        @tool
        @staticmethod
        def double(n: int):
            return 2 * n

        @tool
        @classmethod
        def label(cls, n: int):
            return f"{cls.__name__} {n}"

    model = ScriptedModel([call("double", n=2), call("label", n=3)], "Done")
    await Agent(model=model, tools=[Sums()]).run("Go")
    assert [result.text for result in model.requests[1].messages[-1].results] == ["4", "Sums 3"]
