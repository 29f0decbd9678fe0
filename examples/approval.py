"""An agent whose refunds wait for a person. Kill it at the question and start it again: the run is still there.

PERDURE_MODEL=openai:gpt-4o-mini python examples/approval.py
"""

import asyncio

from perdure import Agent, Runtime, tool


@tool(approval=True)
def refund(order: int) -> str:
    """Refund an order."""
    print(f"Refunding order {order}.")
    return "refunded"


support = Agent("support", instructions="Help the customer.", tools=[refund])


async def main() -> None:
    async with Runtime([support]) as runtime:
        # The same key gives the same run, however often this file is started.
        run = await runtime.submit(support, "Please refund order 7.", idempotency_key="refund-7")
        async for event in run.events():
            if event.type == "approval.requested":
                for call in await run.pending():
                    answer = await asyncio.to_thread(input, f"Allow {call.name} with {call.arguments}? [y/n] ")
                    await (run.approve(call.id) if answer == "y" else run.deny(call.id))
        print((await run.result()).output)


if __name__ == "__main__":
    asyncio.run(main())
