"""An app for `perdure serve` and `perdure worker`, and the one that the Dockerfile takes unless it is given yours.

PERDURE_MODEL=openai:gpt-4o-mini perdure serve examples/service.py
"""

from perdure import Agent, Context, tool
from perdure.server import Server


def order_status(ctx: Context, order: int) -> str:
    """Look up one of the customer's orders."""
    return f"Order {order} of {ctx.user or 'this customer'} was delivered."


@tool(approval=True)
def refund(order: int) -> str:
    """Refund an order."""
    return f"Refunded order {order}."


support = Agent("support", instructions="Help the customer.", tools=[order_status, refund], access="users")

# Needed only for settings that the environment does not carry.
server = Server([support], file_bytes=8 * 2**20)
