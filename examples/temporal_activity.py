"""A Temporal workflow with a Perdure run as one of its activities.

    pip install temporalio
    temporal server start-dev
    PERDURE_MODEL=openai:gpt-4o-mini python examples/temporal_activity.py
    perdure runs list                  # in another terminal, then: perdure runs approve RUN

Temporal decides when and where the run executes, and Perdure's journal keeps a retried activity from repeating any
work. While the run waits for a person or a timer, the activity fails and is retried, which holds no worker and adds
nothing to Temporal's history. So the run goes on up to `maximum_interval` late.
"""

import asyncio
import os
import uuid
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, ApplicationErrorCategory
from temporalio.worker import Worker

import perdure


@perdure.tool(approval=True)
def refund(order: int) -> str:
    """Refund an order."""
    print(f"Refunding order {order}.")
    return "refunded"


support = perdure.Agent("support", instructions="Help the customer.", tools=[refund])


@perdure.workflow
async def ticket(ctx: perdure.Context, request: str) -> str:
    await ctx.sleep(1)
    return await ctx.call(support, request)


runtime = perdure.Runtime([ticket], concurrency=0)  # it executes only what an activity tells it to


@activity.defn
async def submit(request: str) -> str:
    key = f"{activity.info().workflow_run_id}/{activity.info().activity_id}"  # a retry gets the same run
    return (await runtime.submit(ticket, request, idempotency_key=key)).id


@activity.defn
async def drive(run_id: str) -> str:
    advancing = asyncio.create_task(runtime.advance(run_id, family=True))
    while not advancing.done():
        activity.heartbeat()
        await asyncio.wait([advancing], timeout=5)
    if advancing.result() in ("queued", "running", "waiting", "paused"):
        raise ApplicationError(f"The run is {advancing.result()}.", category=ApplicationErrorCategory.BENIGN)
    return (await (await runtime.get(run_id)).result()).output


@activity.defn
async def cancel(run_id: str) -> None:
    await (await runtime.get(run_id)).cancel()


@workflow.defn(sandboxed=False)  # the sandbox would import this whole file again for each execution
class Ticket:
    @workflow.run
    async def run(self, request: str) -> str:
        minute = timedelta(minutes=1)
        run_id = await workflow.execute_activity(submit, request, start_to_close_timeout=minute)
        retries = RetryPolicy(
            backoff_coefficient=1.2,
            maximum_interval=minute,
            non_retryable_error_types=["RunFailed", "RunCancelled", "NotFound"],
        )
        try:
            return await workflow.execute_activity(
                drive, run_id, start_to_close_timeout=timedelta(days=1), heartbeat_timeout=minute, retry_policy=retries
            )
        except ActivityError:  # as when this workflow is cancelled; to a run that has ended it does nothing
            await workflow.execute_activity(cancel, run_id, start_to_close_timeout=minute)
            raise


async def main() -> None:
    client = await Client.connect(os.environ.get("TEMPORAL_ADDRESS", "localhost:7233"))
    async with runtime, Worker(client, task_queue="tickets", workflows=[Ticket], activities=[submit, drive, cancel]):
        id = f"ticket-{uuid.uuid4()}"
        print(await client.execute_workflow(Ticket.run, "Please refund order 7.", id=id, task_queue="tickets"))


if __name__ == "__main__":
    asyncio.run(main())
