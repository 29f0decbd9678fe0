"""`runs`: one command for each operation on stored runs.

A command that lets a run move also executes it, if it has the run's program.
"""

import json
import re
import sys
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from datetime import UTC, datetime
from functools import wraps
from typing import IO, Any, get_args

import click

from perdure import Conflict, NotFound, Pending, Run, UsageError
from perdure.cli.apps import Decorator, Door, door_options, model_option, opened, reached
from perdure.cli.follow import follow, footer, info_json, option_for, request_text, standstill, summary
from perdure.cli.terminal import ask, can_ask, count, local_time, money, note, say, table, write_json
from perdure.cli.view import View
from perdure.core.events import ENDED, Status
from perdure.core.ids import check_name
from perdure.core.jsontext import loads_exactly
from perdure.store import erasure
from perdure.store.database import database_url, sqlite_file

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3_600, "d": 86_400, "w": 604_800}
run_argument = click.argument("run")
yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
_NOT_OVER_HTTP = "The HTTP API has no `runs {}`. Run it where the database is, without --url."


@click.group()
def runs() -> None:
    """Inspect, decide, steer, move and erase runs. RUN is a run's id, or `last` for the newest."""


def _command(*, executes: bool = False, remote: bool = True) -> Decorator:
    """Make a command of a function that takes the open door. For an argument named `run`, it gets that run."""

    def decorate(function: Callable[..., None]) -> Any:
        name = function.__name__.rstrip("_")

        @wraps(function)
        def command(url: str | None, database: str | None, app: str | None, as_json: bool, **given: Any) -> None:
            if url and not remote:
                raise UsageError(_NOT_OVER_HTTP.format(name))
            if url and database:
                raise click.UsageError("Give --url or --database, but not both.")
            with reached(url, as_json) if url else opened(database, app, as_json, executes=executes) as door:
                function(door, **given | ({"run": door.get(given["run"])} if "run" in given else {}))

        about = "A server, in place of a database. Set PERDURE_API_KEY."
        return click.option("--url", metavar="URL", help=about, hidden=not remote)(
            door_options(runs.command(name)(command))
        )

    return decorate


def _execute(door: Door, run: Run) -> bool:
    """Adopt a run if this command has its program."""
    if run.program not in door.runtime.programs or door.sync(run.status()) in ENDED:
        return False
    door.prepare_model(run.program, door.sync(run.journal())[0].data.get("model"))
    door.runtime.adopt(run)
    return True


def _carry_on(door: Door, run: Run, done: str) -> None:
    run = door.get(run.root)
    note(done, "")
    if _execute(door, run):
        sys.exit(follow(door, run))
    _report(door, run)


def _report(door: Door, run: Run) -> None:
    if advice := standstill(door, [run]):
        note(advice, "yellow")
    if door.as_json:
        write_json(summary(door, run))


def _request(door: Door, run: Run, kind: str, id: str | None) -> Pending:
    """The open request with this id, or else the only one."""
    found = [p for p in door.sync(run.pending()) if p.kind == kind and id in (None, p.id)]
    if not found:
        which = f" {id!r}" if id else ""
        raise UsageError(f"Run {run.id} has no open {kind}{which}. See: {door.command('runs', 'show', run.id)}")
    if len(found) > 1:
        choices = "; ".join(f"{pending.id} for {request_text(pending)}" for pending in found)
        raise UsageError(f"Several are open, so put one's id after the run's: {choices}")
    return found[0]


def _unended(door: Door, run: Run) -> Run:
    if (status := door.sync(run.status())) in ENDED:
        way = "`runs fork`" if status == "completed" else "`runs retry` or `runs fork`"
        raise Conflict(f"Run {run.id} is already {status}. To go on from it, use {way}.")
    return run


@_command()
@click.option("--status", type=click.Choice(get_args(Status)))
@click.option("--agent", "program", metavar="NAME", help="Only this agent's or workflow's.")
@click.option("--user")
@click.option("--tenant")
@click.option("--conversation", metavar="ID")
@click.option("--before", metavar="RUN", help="Only those older than this run.")
@click.option("--limit", type=click.IntRange(1, 100_000), default=20, show_default=True)
def list_(door: Door, **filters: Any) -> None:
    """List runs, newest first."""
    found = door.sync(door.source.runs(**filters))
    if door.as_json:
        write_json([info_json(info) for info in found])
    elif not found:
        file = None if door.client else sqlite_file(database_url(door.runtime.database))
        note(f"No runs in {file}." if file else "No runs.")  # its path may be mistyped, or relative to another folder
    else:
        rows = [
            (i.id, i.program, i.status, local_time(i.created_at)[5:-3], f"{sum(i.usage[:2]):,}", _cost(i.usage.cost))
            for i in found
        ]
        table(("run", "program", "status", "submitted", "tokens", "cost"), rows)


def _cost(cost: float | None) -> str:
    return "?" if cost is None else money(cost)


@_command()
@run_argument
@click.option("--events", is_flag=True, help="List the journal's events, with the numbers that `fork --at` takes.")
def show(door: Door, run: Run, events: bool) -> None:
    """Show all that a run has done, and what it waits for."""
    sync, view = door.sync, View(run.id, record=True)
    if door.as_json:
        write_json(summary(door, run) | {"events": [event.to_json() for event in sync(run.journal())]})
        return

    def replay(member: Run) -> None:
        for event in sync(member.journal()):
            if events:
                say(f"{event.seq:>4}  {local_time(event.time)}  {event.type}  {json.dumps(event.data)}")
                continue
            view.show(event)
            if event.type == "child.started":
                with suppress(NotFound):  # a fork's inherited child may have been erased
                    replay(door.get(event.data["run"]))

    info = sync(run.info())
    owner = "".join(f" · {k} {v}" for k in ("user", "tenant", "conversation", "parent") if (v := getattr(info, k)))
    say(f"{info.program} · {info.status} · submitted {local_time(info.created_at)}{owner}\n", "bold")
    replay(run)
    say(footer(info), "dim")
    _report(door, run)


@_command(executes=True)
@run_argument
def watch(door: Door, run: Run) -> None:
    """Follow a run, and execute it if nobody else does."""
    held = door.sync(run.status()) == "running"
    if _execute(door, run) and held:
        note("Another process holds this run. If that has died, this one takes over when its lease runs out.")
    sys.exit(follow(door, run, lines=True))


@_command(executes=True)
@run_argument
@click.argument("call", required=False)
@click.option("--arguments", metavar="JSON", help="Run the call with these arguments instead.")
@click.option("--reason")
def approve(door: Door, run: Run, call: str | None, arguments: str | None, reason: str | None) -> None:
    """Let a tool call run. CALL is needed if several wait."""
    pending = _request(door, run, "approval", call)
    edited = _json(arguments, "--arguments", loads_exactly) if arguments else None
    door.sync(run.approve(pending.id, arguments=edited, reason=reason, by=door.operator))
    _carry_on(door, run, f"Approved {pending.name}.")


@_command(executes=True)
@run_argument
@click.argument("call", required=False)
@click.option("--reason", help="What the model is told.")
def deny(door: Door, run: Run, call: str | None, reason: str | None) -> None:
    """Refuse a tool call. CALL is needed if several wait."""
    pending = _request(door, run, "approval", call)
    door.sync(run.deny(pending.id, reason, by=door.operator))
    _carry_on(door, run, f"Denied {pending.name}.")


@_command(executes=True)
@run_argument
@click.argument("words", metavar="[QUESTION] ANSWER", nargs=-1, required=True)
def answer(door: Door, run: Run, words: tuple[str, ...]) -> None:
    """Answer a question. Its id is needed if several wait."""
    named = words[0].startswith("ask_")
    if not words[named:]:
        raise click.UsageError("Put the answer after the question's id.")
    pending = _request(door, run, "question", words[0] if named else None)
    door.sync(run.answer(pending.id, option_for(pending, " ".join(words[named:])), by=door.operator))
    _carry_on(door, run, "Answered.")


@_command()
@run_argument
def cancel(door: Door, run: Run) -> None:
    """Stop a run and its children for good."""
    door.sync(_unended(door, run).cancel())
    note(f"Cancelled {run.id}.", "")
    _report(door, run)


@_command()
@run_argument
def pause(door: Door, run: Run) -> None:
    """Hold a run once its calls in flight have finished."""
    door.sync(_unended(door, run).pause())
    note(f"Paused {run.id}.", "")
    _report(door, run)


@_command(executes=True)
@run_argument
def resume(door: Door, run: Run) -> None:
    """Go on with a run that was paused or left unfinished."""
    door.sync(_unended(door, run).resume())
    _carry_on(door, run, f"Resumed {run.id}.")


def _succeed(door: Door, run: Run, make: Callable[[], Any], model: str | None) -> None:
    known = run.program in door.runtime.programs
    if known:  # first, because the runtime starts its own retries and forks at once
        door.prepare_model(run.program, model or door.sync(run.journal())[0].data.get("model"))
    new = door.get(door.sync(make()).id)
    note(f"The new run is {new.id}.", "")
    if known:
        sys.exit(follow(door, new, owned=True))
    _report(door, new)


@_command(executes=True)
@click.argument("run_id", metavar="[RUN]", required=False)
@click.option("--code", metavar="CODE", help="In place of RUN: all that failed with this code. Workers execute them.")
@click.option("--since", metavar="AGE", help="With --code: only those that failed within, say, 90m or 2d.")
@click.option("--agent", "program", metavar="NAME", help="With --code: only this agent's or workflow's.")
@click.option("--tenant", help="With --code: only this tenant's.")
def retry(door: Door, run_id: str | None, code: str | None, since: str | None, **only: str | None) -> None:
    """Take over from a failed or cancelled run, or from many, repeating no finished work."""
    if run_id and not (code or since or any(only.values())):
        return _succeed(door, run := door.get(run_id), run.retry, None)
    if run_id or not code:
        raise click.UsageError("Give one RUN, or --code with any filters, but not both.")
    if door.client:
        raise UsageError(_NOT_OVER_HTTP.format("retry --code"))
    start = datetime.fromtimestamp(max(0, time.time() - _seconds(since, "--since")), UTC) if since else None
    door.sync(door.runtime.hand_over())  # or it would begin to execute its own retries
    added = [door.sync(run.info()) for run in door.sync(door.runtime.retry_failed(code, since=start, **only))]
    for program, queue in sorted({(info.program, info.queue) for info in added}):
        if not door.served(program, queue):
            note(f"No live worker takes {program!r} (queue {queue!r}). Start one: perdure worker APP", "yellow")
    return door.report(list(map(info_json, added)), f"Retried {count(len(added), 'run')}.")


@_command(executes=True)
@run_argument
@click.option("--at", type=click.IntRange(1), metavar="SEQ", help="The last event to share. See `show --events`.")
@click.option("--message", "-m", help="What to say next.")
@model_option
def fork(door: Door, run: Run, at: int | None, message: str | None, model: str | None) -> None:
    """Start a run that shares this one's past, then goes its own way."""
    _succeed(door, run, lambda: run.fork(at, message=message, model=model), model)


@_command(remote=False)
@click.argument("run_ids", metavar="RUN...", nargs=-1, required=True)
def export(door: Door, run_ids: tuple[str, ...]) -> None:
    """Write runs and their children to stdout, as JSON."""
    write_json(door.sync(door.runtime.export(*(door.get(run_id).id for run_id in run_ids))))


@_command(remote=False)
@click.argument("file", type=click.File("rb"))
def import_(door: Door, file: IO[bytes]) -> None:
    """Add the runs of an export. Unfinished ones arrive paused."""
    added = [door.sync(run.info()) for run in door.sync(door.runtime.import_runs(_json(file.read(), file.name)))]
    lines = f"Imported {count(len(added), 'run')}.", *(f"{info.id}  {info.status}" for info in added)
    door.report(list(map(info_json, added)), "\n".join(lines))


@_command(remote=False)
@click.option("--older-than", "age", required=True, metavar="AGE", help="Such as 90m, 12h or 30d.")
@yes_option
def prune(door: Door, age: str, yes: bool) -> None:
    """Erase runs that ended long ago, in whole conversations."""
    seconds = _seconds(age, "--older-than")
    _erase(door, f"every run that has been over for {age}", yes, lambda: door.runtime.prune(seconds))


@_command(remote=False)
@click.option("--user", help="All of this user's runs, or with --conversation its owner.")
@click.option("--conversation", metavar="ID")
@click.option("--tenant")
@yes_option
def erase(door: Door, yes: bool, **whose: str | None) -> None:
    """Erase a conversation, or all that belongs to a user."""
    if not (whose["user"] or whose["conversation"]):
        raise click.UsageError("Say what to erase, with --user or --conversation.")
    if whose["user"] and not whose["tenant"]:
        tenants = door.sync(door.runtime.read(erasure.tenants_of, check_name("user", whose["user"])))
        if others := ", ".join(repr(tenant) for tenant in tenants[:10] if tenant):
            elsewhere = f"There is a user {whose['user']!r} in the tenant {others}. To erase that one, add --tenant."
            if "" not in tenants:
                raise UsageError(f"Nothing was erased. {elsewhere}")
            note(elsewhere, "yellow")
    owner = ", ".join(f"{key} {value!r}" for key, value in whose.items() if value)
    _erase(door, f"every run of {owner}", yes, lambda: door.runtime.erase(**whose))


def _seconds(age: str, option: str) -> float:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([smhdw])", age)):
        raise click.UsageError(f"{option} takes a number and a unit (s, m, h, d or w), as in 30d, not {age!r}.")
    return float(match[1]) * _UNIT_SECONDS[match[2]]


def _erase(door: Door, what: str, yes: bool, erase: Callable[[], Coroutine[Any, Any, int]]) -> None:
    if not yes:
        note(f"This erases {what}, and cannot be undone.", "yellow")
        with suppress(EOFError):
            yes = not door.as_json and can_ask() and ask("Erase? [y/N] ").lower() in ("y", "yes")
    if not yes:
        raise UsageError("Nothing was erased. To go ahead, pass --yes.")
    number = door.sync(erase())
    door.report({"erased": number}, f"Erased {count(number, 'run')}.")


def _json(text: str | bytes, source: str, read: Callable[[str | bytes], Any] = json.loads) -> Any:
    try:
        return read(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{source} is not JSON: {error}.") from None
