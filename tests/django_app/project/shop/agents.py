"""`support` calls the tool that a message names, as in "refund 7", and answers with its result. Else it echoes."""

from django.utils import timezone, translation

from perdure import Agent, Context, tool, workflow
from perdure.django import aget_user, get_user
from perdure.testing import ScriptedModel, call
from shop.models import Order


def _about(user, orders):
    return f"{user} {orders} {translation.get_language()} {timezone.get_current_timezone_name()}"


def who(ctx: Context) -> str:
    """Describe the customer."""
    user = get_user(ctx)
    return _about(user, Order.objects.filter(customer_id=user.pk).count())


async def awho(ctx: Context) -> str:
    """Describe the customer."""
    user = await aget_user(ctx)
    return _about(user, await Order.objects.filter(customer_id=user.pk).acount())


@tool(approval=True)
def refund(order: int) -> str:
    """Refund an order."""
    return f"Refunded {Order.objects.filter(pk=order).update(refunded=True)} order."


def _respond(request):
    if (last := request.messages[-1]).role == "tool":
        return last.results[0].text
    name, _, order = last.text.partition(" ")
    if name == "refund":
        return call(name, order=int(order))
    return call(name) if name in ("who", "awho") else f"You said: {last.text}"


support = Agent("support", model=ScriptedModel(respond=_respond), tools=[who, awho, refund], access="users")


@workflow
async def remind(ctx: Context, seconds: float) -> str:
    """Describe the customer after a while."""
    await ctx.sleep(seconds)
    return await ctx.step("who", who, ctx)


@workflow
async def survey(ctx: Context) -> list:
    """Ask a question, then wait for a message."""
    return [await ctx.ask("Satisfied?"), await ctx.receive()]
