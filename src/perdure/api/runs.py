"""The routes for runs, approvals and questions."""

from contextlib import aclosing
from datetime import datetime
from typing import Annotated, Any, Literal, NotRequired

from pydantic import BaseModel, Field
from typing_extensions import TypedDict

from perdure.api import queries
from perdure.api.calls import Call
from perdure.api.http import Problem, Response
from perdure.api.routing import Body, Name, Page, Paged, Seq, Whose, page, route
from perdure.core.events import Event, Status
from perdure.core.ids import check_name, new_id
from perdure.core.jsontext import digest, loads_exactly
from perdure.engine.run import Pending, Run, RunInfo
from perdure.store import owned, reads, requests, rows
from perdure.store.owned import Owner
from perdure.store.rows import RunRow
from perdure.store.submissions import OnBusy, run_of_key
from perdure.store.transaction import Transaction

Text = Annotated[str, Field(max_length=10_000, pattern=r"^[^\x00]*$")]
Files = Annotated[list[Name], Field(max_length=20, description="Ids from POST /files")]


class Accepted(TypedDict):
    id: str
    status: Status
    conversation: str | None


class PendingJson(TypedDict):
    kind: Literal["approval", "question"]
    id: str
    call_id: NotRequired[str]
    run: str
    needs: Literal["operator", "user"]
    expires_at: datetime
    name: NotRequired[str]
    arguments: NotRequired[dict[str, Any]]
    reason: NotRequired[str]
    question: NotRequired[Any]
    options: NotRequired[list[Any]]


class RunSummary(Accepted):
    agent: str
    user: str | None
    tenant: str | None
    parent: str | None
    queue: str
    priority: str
    created_at: datetime
    ended_at: datetime | None
    error_code: str | None
    usage: dict[str, float | None]


class RunJson(RunSummary):
    root: str
    seq: int
    output: Any
    error: dict[str, Any] | None
    pending: list[PendingJson]
    retried_by: str | None
    retry_due: bool
    withheld: bool


def summary(call: Call, row: RunRow, info: RunInfo) -> dict[str, Any]:
    named = {name: getattr(info, name) for name in RunSummary.__annotations__ if name != "agent"}
    return named | {"agent": info.program, "usage": call.view(row).usage(info.usage._asdict())}


def pending_json(request: Event) -> dict[str, Any]:
    pending = Pending.of(request)
    given = {name: getattr(pending, name) for name in PendingJson.__annotations__}
    given["call_id"] = pending.id if pending.kind == "approval" else None
    return {name: value for name, value in given.items() if value is not None}


async def describe(call: Call, run_id: str) -> dict[str, Any]:
    def read(tx: Transaction) -> tuple[RunRow, RunInfo, list[Event], tuple[RunRow | None, bool]]:
        row = owned.run(tx, call.reach(), run_id)
        events = rows.journal(tx, run_id, row.seq - 1) if row.ended else []
        events += requests.pending(tx, run_id) if row.dependants else []
        retry = reads.retry_of(tx, run_id) if row.status in ("failed", "cancelled") else (None, False)
        return row, RunInfo.read(tx, row), events, retry

    row, info, events, (retry, retry_due) = await call.runtime.read(read)
    view = call.view(row)
    ending = view.events([events.pop(0)])[0].data if row.ended else {}
    return summary(call, row, info) | {
        "root": row.root,
        "seq": row.seq,
        "output": ending.get("output"),
        "error": ending.get("error"),
        "pending": [pending_json(view.event(request)) for request in events],
        "retried_by": retry and retry.id,
        "retry_due": retry_due,
        "withheld": "withheld" in ending,
    }


def accepted(call: Call, run: Run) -> Response:
    """A caller that accepts a stream gets the run's events at once, and saves a round trip."""
    location = {"location": f"{call.request.mount}/runs/{run.id}"}
    if call.request.accepts("text/event-stream"):
        response = call.api.streams.response(call, call.frames(run))
        response.headers |= location
        return response
    return Response(202, {"id": run.id, "status": run.last_status, "conversation": run.conversation}, location)


def _check_stream(call: Call) -> None:
    """Refuse before the run starts, since a refusal would not tell the caller its id."""
    if call.request.accepts("text/event-stream"):
        call.api.streams.check(call.identity)


class NewRun(Body, Whose):
    agent: Name
    input: Any = None
    files: Files = Field([])
    conversation: Name | None = Field(None, description="An agent's run begins a new one if none is named.")
    metadata: dict[str, Any] | None = None
    on_busy: OnBusy = "queue"
    model: Name | None = None
    timeout: float | None = Field(None, gt=0, lt=1e9, description="Seconds until the run fails")


@route("POST", "/runs", status=202, returns=Accepted, streams=True)
async def create_run(call: Call, body: NewRun) -> Response:
    """Start a run. With an `Idempotency-Key` header, the same request gives the same run."""
    key, conversation = call.request.headers.get("idempotency-key"), body.conversation
    if conversation is None and call.converses(body.agent):
        conversation = f"conv_{digest(key)}" if key else new_id("conv")
    _check_stream(call)
    options = body.model_dump(include={"user", "tenant", "on_busy", "model", "timeout", "metadata"})
    options |= {"conversation": conversation, "idempotency_key": key}
    if getattr(call.runtime.programs.get(body.agent), "takes_decimals", False):
        body.input = loads_exactly(call.raw_body).get("input")
    run = await call.start(body.agent, body.input, body.files, **options)
    return accepted(call, run)


class RunFilter(Paged, Whose):
    agent: Name | None = None
    status: Status | None = None
    conversation: Name | None = None
    error_code: Name | None = None


@route("GET", "/runs", returns=Page[RunSummary])
async def list_runs(call: Call, query: RunFilter) -> Any:
    """List runs, newest first."""
    equal = query.model_dump(include={"status", "conversation", "error_code"}, exclude_none=True)
    equal |= call.reach(query.user, query.tenant).columns() | ({"program": query.agent} if query.agent else {})
    found = await call.runtime.read(
        lambda tx: [(row, RunInfo.read(tx, row)) for row in reads.runs(tx, equal, query.cursor, query.limit)]
    )
    return page([summary(call, *pair) for pair in found], found[-1][0].id if len(found) == query.limit else None)


class Waiting(BaseModel):
    wait: float = Field(0, ge=0, le=60, description="Seconds to wait for the run to end")


@route("GET", "/runs/{id}", returns=RunJson)
async def get_run(call: Call, id: str, query: Waiting) -> Any:
    """Read a run: its status, output, usage, error and what it waits for."""
    row, streams = await call.row(id), call.api.streams
    if query.wait and not row.ended:
        streams.check(call.identity)
        with streams.counted(call.identity):
            batches = call.runtime.handle(row).batches(row.seq)
            async with aclosing(batches), streams.lasting(query.wait, call.identity.expires_at):
                async for _ in batches:
                    pass
    return await describe(call, id)


class Position(BaseModel):
    after: Seq = Field(0, description="The last seq that was seen. A `Last-Event-ID` header overrides it.")
    children: bool = Field(False, description="Whether the stream has descendants' events too")


@route("GET", "/runs/{id}/events", returns=Page[dict[str, Any]], streams=True)
async def run_events(call: Call, id: str, query: Position) -> Any:
    """Follow a run's events. Past its end the answer is 204. With `Accept: application/json`, read a page."""
    row, after = await call.row(id), query.after
    if last := call.request.headers.get("last-event-id"):
        if not (last.isascii() and last.isdigit() and len(last) < 10):
            raise Problem(400, "bad_position", "Last-Event-ID must be the id of an event from this stream.")
        after = int(last)
    if call.request.accepts("application/json") and not call.request.accepts("text/event-stream"):
        found = await call.runtime.read(reads.page, id, after, None)
        events = [event.to_json() for event in call.view(row).events(found.events)]
        return page(events, None if found.ended else str(after + len(events)))
    if row.ended and after >= row.seq:
        return Response(204)
    if after > row.seq:
        raise Problem(400, "bad_position", f"The run has only {row.seq} events so far.")
    return call.api.streams.response(call, call.frames(call.runtime.handle(row), after, children=query.children))


@route("POST", "/runs/{id}/cancel", returns=RunJson)
async def cancel_run(call: Call, id: str) -> Any:
    """Stop a run and its descendants."""
    await (await call.run(id)).cancel()
    return await describe(call, id)


@route("POST", "/runs/{id}/pause", who="operator", returns=RunJson)
async def pause_run(call: Call, id: str) -> Any:
    """Hold a run and its descendants."""
    await (await call.run(id)).pause()
    return await describe(call, id)


@route("POST", "/runs/{id}/resume", who="operator", returns=RunJson)
async def resume_run(call: Call, id: str) -> Any:
    """Let a paused run go on."""
    await (await call.run(id)).resume()
    return await describe(call, id)


@route("POST", "/runs/{id}/retry", status=202, returns=Accepted, streams=True)
async def retry_run(call: Call, id: str) -> Response:
    """Start a run that takes over from a failed or cancelled one."""
    row = await call.steerable(id)
    _check_stream(call)
    earlier, _ = await call.runtime.read(reads.retry_of, id)  # a client that lost the answer pays nothing to ask again
    return accepted(call, call.runtime.handle(earlier) if earlier else await call.succeed(row, Run.retry))


class Fork(Body):
    at: Seq | None = None
    message: Any = None
    model: Name | None = None
    input: Any = Field(None, description="In place of the run's own, so that the fork starts over")
    files: Files = Field([], description="To go with `input`")


@route("POST", "/runs/{id}/fork", status=202, returns=Accepted, streams=True)
async def fork_run(call: Call, id: str, body: Fork) -> Response:
    """Start a run that shares this one's past up to the event `at`. It honours an `Idempotency-Key` header."""
    row = await call.steerable(id)
    call.check_model(body.model)
    message, input = await call.content(body.message), await call.content(body.input, body.files)
    _check_stream(call)
    key = call.request.headers.get("idempotency-key")

    async def fork(origin: Run) -> Run:
        origin.uploads = body.files
        return await origin.fork(body.at, message=message, model=body.model, input=input, idempotency_key=key)

    if key and await call.runtime.read(run_of_key, row.tenant, row.user_id, check_name("key", key), key):
        run = await fork(call.runtime.handle(row))  # it starts nothing, so no limit may refuse it
    else:
        run = await call.succeed(row, fork)
    return accepted(call, run)


class NewMessage(Body):
    message: Any
    files: Files = Field([])


@route("POST", "/runs/{id}/messages", status=204)
async def send_message(call: Call, id: str, body: NewMessage) -> None:
    """Give a run a message: an agent reads it before its next model call, and a workflow receives it."""
    row = await call.steerable(id)
    await call.admit("message")
    run = call.runtime.handle(row)
    run.uploads = body.files
    await run.send(await call.content(body.message, body.files))


class Decision(Body):
    approve: bool
    reason: Text | None = None
    arguments: dict[str, Any] | None = Field(None, description="For operators: in place of the call's own")


class Decided(TypedDict):
    id: str
    run: str


@route("POST", "/runs/{id}/approvals/{call_id}", returns=Decided)
async def decide_approval(call: Call, id: str, call_id: str, body: Decision) -> Any:
    """Approve or deny a call. The first decision wins: the same again does nothing, and another is a 409."""
    edit = {"arguments": body.arguments and loads_exactly(call.raw_body)["arguments"]} if body.approve else {}
    await call.decide(id, "approve" if body.approve else "deny", call_id, reason=body.reason, **edit)
    return {"id": call_id, "run": id}


class Answer(Body):
    answer: Any


@route("POST", "/runs/{id}/answers/{question_id}", returns=Decided)
async def answer_question(call: Call, id: str, question_id: str, body: Answer) -> Any:
    """Answer a question. The first answer wins."""
    await call.decide(id, "answer", question_id, answer=body.answer)
    return {"id": question_id, "run": id}


@route("GET", "/approvals", returns=Page[PendingJson])
async def list_approvals(call: Call, query: Paged) -> Any:
    """List the approvals and questions that the caller may decide. A page may be short, and still have a next."""
    reach = call.reach()
    if not call.identity.anonymous and any(call.audience(name).approvers for name in call.runtime.programs):
        reach = Owner(reach.tenant, None)
    identities = call.api.identities  # the cursor is sealed, since it may stand at somebody else's request
    after = query.cursor and identities.unseal("approvals", query.cursor)
    found = await call.runtime.read(queries.open_requests, reach, after, query.limit)
    mine = [
        pending_json(request) | {"run": root}
        for request, root, program, user in found
        if await call.may_decide(request, program, user)
    ]
    last = found[-1][0] if len(found) == query.limit else None
    return page(mine, identities.seal("approvals", f"{last.run}:{requests.id_of(last)}") if last else None)


class Feedback(Body):
    score: Literal[-1, 0, 1] = Field(description="Down, withdrawn or up")
    comment: Text | None = None


@route("POST", "/runs/{id}/feedback", status=204)
async def give_feedback(call: Call, id: str, body: Feedback) -> None:
    """Rate a run. It replaces the caller's earlier rating."""
    await call.runtime.write(queries.rate, (await call.row(id)).id, call.author, body.score, body.comment)


@route("GET", "/runs/{id}/feedback", returns=Page[dict[str, Any]])
async def read_feedback(call: Call, id: str) -> Any:
    """Read a run's ratings. An end user gets only their own."""
    found = await call.runtime.read(queries.ratings, (await call.row(id)).id, comments=not call.withholding)
    return page([rating for rating in found if call.identity.operator or rating["by"] == call.author], None)
