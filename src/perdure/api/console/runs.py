"""Finding runs, and reading one as a timeline."""

import asyncio
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlencode

from pydantic import AwareDatetime, BaseModel, Field
from pydantic_core import from_json

from perdure.agent.prompts import prompt_of
from perdure.api import queries, timeline
from perdure.api.calls import Call
from perdure.api.console import listing
from perdure.api.console.indexing import TABLES, facts, words
from perdure.api.console.operations import request_json
from perdure.api.console.page import console_route
from perdure.api.console.spreadsheets import csv_response
from perdure.api.http import Response
from perdure.api.routing import Name, Seq, Whose, page
from perdure.api.runs import describe, summary
from perdure.core.content import without_content
from perdure.core.errors import NotFound, UsageError
from perdure.core.events import Event, Status, calls_of
from perdure.core.jsontext import as_text
from perdure.engine.run import RunInfo
from perdure.store import owned, reads, requests, rows
from perdure.store.rows import RunRow
from perdure.store.transaction import Transaction, marks

_PREVIEW_CHARS, _EXPORTED_CHARS = 160, 32_000
_STARTS = frozenset({"tool.started", "step.started", "child.started", "approval.requested", "question.asked"})


class Search(Whose):
    q: str = Field("", max_length=200, description="Words that the run must all have")
    agent: Name | None = Field(None, description="With this, child runs are listed too.")
    status: Status | None = None
    conversation: Name | None = None
    since: AwareDatetime | None = None
    until: AwareDatetime | None = None
    cursor: int = Field(2**63 - 1, ge=0, lt=2**63, description="The last `next`")
    limit: int = Field(50, ge=1, le=200)


class Export(Search):
    limit: int = Field(1_000, ge=1, le=1_000)


def _beginnings(tx: Transaction, runs: Sequence[RunRow], chars: int) -> dict[tuple[str, int], Event]:
    """The first and last event of each run, cut short, since they may hold files."""
    found = tx.rows(
        f"""SELECT e.run, e.seq, e.type, e.time, substr(e.data, 1, {chars})
            FROM perdure_runs r JOIN perdure_events e ON e.run = r.id AND e.seq IN (1, r.seq)
            WHERE r.id IN {marks(runs)}""",
        [run.id for run in runs],
    )
    return {
        (run, seq): Event(run, seq, type, time, from_json(data, allow_partial="trailing-strings"))
        for run, seq, type, time, data in found
    }


async def _search(call: Call, query: Search, chars: int) -> dict[str, Any]:
    given = {"program": query.agent, "status": query.status, "conversation": query.conversation, "user_id": query.user}
    given["tenant"] = call.reach(tenant=query.tenant).tenant
    equal: dict[str, Any] = {} if query.agent else {"depth": 0}
    equal |= {name: value for name, value in given.items() if value}
    sought, private = words(query.q), call.runtime.metadata_only
    if private and query.q.strip():  # an index from before the mode was set would tell which runs have a word
        raise UsageError("This server shows metadata only, so runs cannot be searched by their words.")
    least = listing.first_number(query.since.timestamp()) if query.since else 0
    below = min(query.cursor, listing.first_number(query.until.timestamp())) if query.until else query.cursor

    def read(tx: Transaction) -> dict[str, Any]:
        found = listing.find(tx, facts(**equal) | sought, least, below, query.limit)
        stored = {run.id: run for run in rows.select(tx, f"id IN {marks(found)}", [id for _, id in found])}
        # The index only proposes: it may lag, and two facts may share a checksum.
        runs = [run for _, id in found if (run := stored.get(id)) and all(getattr(run, n) == equal[n] for n in equal)]
        events, items = _beginnings(tx, [] if private else runs, 8 * chars + 500), []
        for run in runs:
            texts = {"input": events.get((run.id, 1)), "output": events.get((run.id, run.seq)) if run.ended else None}
            said = {name: event and _gist(event)[:chars] for name, event in texts.items()}
            items.append(summary(call, run, RunInfo.read(tx, run)) | said)
        return page(items, str(found[-1][0]) if len(found) == query.limit else None)

    behind = await call.api.indexer.catch_up()
    if query.q.strip() and not sought:
        return page([], None) | {"behind": behind}
    return await call.runtime.storage().read(TABLES, read) | {"behind": behind}


def _gist(event: Event) -> str:
    body = event.data["error"].get("message", "") if "error" in event.data else timeline.body(event)
    if isinstance(body, list) and any(isinstance(part, dict) and part.get("type") == "media" for part in body):
        return " ".join(part if isinstance(part, str) else "[file]" for part in body)
    return as_text(body)


@console_route("/runs")
async def search_runs(call: Call, query: Search) -> Any:
    """Find runs by their facts and words, newest first. With `behind`, older ones are still being indexed."""
    return await _search(call, query, _PREVIEW_CHARS)


@console_route("/runs.csv", returns="text/csv")
async def export_runs(call: Call, query: Export) -> Response:
    """The same runs as CSV. If there are more, the `Link` header names a part to append."""
    found = await _search(call, query, _EXPORTED_CHARS)
    header = "id agent status error_code tenant user conversation created_at ended_at".split()  # noqa: SIM905
    header += "input_tokens", "output_tokens", "cost", "input", "output"
    table = [map((item | item["usage"]).get, header) for item in found["items"]]
    response = csv_response("runs", None if "cursor" in call.request.query else header, table)
    if found["next"]:
        following = urlencode({**call.request.query, "cursor": found["next"]})
        response.headers["link"] = f'<{call.request.mount}/console/runs.csv?{following}>; rel="next"'
    return response


def _steps(events: Sequence[Event]) -> list[dict[str, Any]]:
    """A row for each event, in which the end of a call, step, child or request joins its start."""
    steps: list[dict[str, Any]] = []
    unfinished: dict[tuple[str, Any], dict[str, Any]] = {}
    for event, said, outcome, bad, child in timeline.entries(events, {}):
        data, kind = event.data, event.type.partition(".")[0]
        key, gist = (kind, data.get("call_id") or data.get("id") or data.get("key")), _gist(event)[:_PREVIEW_CHARS]
        if event.type not in _STARTS and (step := unfinished.pop(key, None)):
            step |= {"end": event.seq, "seconds": event.timestamp - step["at"], "result": gist, "by": data.get("by")}
        else:
            seconds = data.get("seconds") if kind == "model" else None
            step = {"seq": event.seq, "type": event.type, "at": event.timestamp - (seconds or 0), "text": gist}
            step |= {"name": data.get("name") or data.get("program") or data.get("model"), "seconds": seconds}
            step["calls"] = [call["name"] for call in calls_of(event)] if "message" in data else None
            steps.append(step)
            if event.type in _STARTS:
                unfinished[key] = step
            elif kind not in ("model", "tool", "step"):
                step["facts"] = said
        step |= {"outcome": outcome, "bad": bad, "child": child}
        if kind != "run" and (usage := data.get("usage")):
            step["usage"] = {name: usage[name] for name in ("input_tokens", "output_tokens", "cost")}
    for step in unfinished.values():
        step["open"] = True
    return [{name: value for name, value in step.items() if value} for step in steps]


def _without_bytes(value: Any) -> Any:
    if isinstance(value, dict):
        if value.get("type") == "media" and isinstance(data := value.get("data"), str):
            return {**value, "data": f"({len(data) * 3 // 4:,} bytes)"}
        return {key: _without_bytes(item) for key, item in value.items()}
    return list(map(_without_bytes, value)) if isinstance(value, list) else value


class Seen(BaseModel):
    seen: Seq = Field(0, description="The run's last `seq`. While that is still so, the answer is 204.")


@console_route("/runs/{id}")
async def read_timeline(call: Call, id: str, query: Seen) -> Any:
    """A run, with a short row for each of its steps."""
    if (await call.row(id)).seq == query.seen:
        return Response(204)
    run, private = await describe(call, id), call.runtime.metadata_only

    def read(tx: Transaction) -> tuple[RunRow, list[Event], list[Event], list[dict[str, Any]]]:
        journal, ratings = rows.journal(tx, id, 0, run["seq"]), queries.ratings(tx, id, comments=not private)
        return rows.get(tx, run["root"]), journal, requests.pending(tx, id), ratings

    root, events, pending, ratings = await call.runtime.read(read)
    if private:
        events = list(map(without_content, events))
        run |= {"output": None, "error": run["error"] and events[-1].data["error"]}
    queued = {name: events[0].data.get(name) for name in ("input", "metadata", "model", "fork_of", "retry_of")}
    return _without_bytes(run | queued) | {
        "pending": [await request_json(call, request, root.program, root.user_id) for request in pending],
        "private": private or "withheld" in events[0].data,
        "converses": call.converses(run["agent"]),
        "inherited": events[0].data.get("inherited", 0),
        "ratings": [rating for rating in ratings if rating["score"]],
        "steps": await asyncio.to_thread(_steps, events),
    }


class Place(BaseModel):
    seq: Seq


@console_route("/runs/{id}/event")
async def read_event(call: Call, id: str, query: Place) -> Any:
    """One event whole. That of a model call comes with the `prompt` that the model was sent."""

    def read(tx: Transaction) -> tuple[Event, list[Event] | None]:
        run = owned.run(tx, call.reach(), id)
        if not 1 <= query.seq <= run.seq:
            raise NotFound(f"Run {id} has events 1 to {run.seq}.")
        (event,) = rows.journal(tx, id, query.seq - 1, 1)
        event = without_content(event) if call.runtime.metadata_only else event
        if "withheld" in event.data or not (event.type.startswith("model.") and "model" in event.data):
            return event, None
        earlier = reads.history(tx, run.tenant, run.user_id, run.conversation or "", run.turn) if run.turn else []
        return event, earlier + rows.journal(tx, id, 0, query.seq - 1)

    event, before = await call.runtime.read(read)
    prompt = await asyncio.to_thread(prompt_of, event, before) if before else None
    return _without_bytes(event.to_json() | {"prompt": prompt})
