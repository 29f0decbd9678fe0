"""Whose orders the tools reach comes from the login, so nothing that the model says can widen it."""

from django.db.models import QuerySet

from perdure import Agent, Context, ToolError, tool
from perdure.django import get_user
from shop.models import Order


def _orders(ctx: Context) -> QuerySet:
    return Order.objects.filter(customer_id=get_user(ctx).pk).order_by("pk")


@tool(idempotent=True)
def list_orders(ctx: Context) -> str:
    """List the customer's orders."""
    return "\n".join(map(str, _orders(ctx))) or "The customer has no orders."


@tool(approval=True)
def refund(ctx: Context, order: int) -> str:
    """Refund an order."""
    if not _orders(ctx).filter(pk=order, refunded=False).update(refunded=True):
        raise ToolError(f"Order {order} is not one of this customer's, or it was already refunded.")
    return f"Order {order} was refunded."


support = Agent(
    "support",
    instructions="You are a helpful assistant for a shop's customer. Tell them what the tools returned.",
    tools=[list_orders, refund],
    access="users",
)
