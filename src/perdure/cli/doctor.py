"""`doctor` and `migrate`: is this setup sound? Neither calls a model, and neither prints a secret."""

import os
import platform
import re
import sqlite3
import sys
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Literal, NamedTuple

import click

from perdure import Agent, PerdureError, UsageError, models
from perdure.cli.apps import database_of, door_options, load, model_option, module_of, opened
from perdure.cli.terminal import count, say, write_json
from perdure.core.errors import missing_extra
from perdure.core.failures import describe, mask_secrets
from perdure.discovery import tables_of, top_level
from perdure.store import tables
from perdure.store.claims import OWN_QUEUE
from perdure.store.database import sqlite_file
from perdure.store.schema import FORMAT

_MARKS = {"ok": ("✓", "green"), "warning": ("!", "yellow"), "problem": ("✗", "red")}
_IDLE = """SELECT program, queue, count(*), max(root) FROM perdure_runs
           WHERE ended_at IS NULL AND (status = 'queued' OR (status = 'running' AND lease_until <= ?))
           GROUP BY program, queue ORDER BY program, queue"""
"""The runs that wait for a worker, with those whose process has died."""


class Finding(NamedTuple):
    status: Literal["ok", "warning", "problem"]
    detail: str


@click.command()
@door_options
def migrate(app: str | None, database: str | None, as_json: bool) -> None:
    """Create the database, or bring it up to date, with the tables of the batteries and of the app."""
    if app and not top_level(module_of(app), tables.Tables):
        load(app)  # refuses a file that defines nothing
    url = mask_secrets(database := database_of(app, database))
    with opened(database, None, as_json) as door:
        for wanted in tables_of([module_of(app)] if app else []):
            try:
                door.sync(door.runtime.write(tables.migrate, wanted))
            except PerdureError:
                raise
            except Exception as error:  # the boundary around an app's SQL and functions
                problem = f"A migration of the tables {wanted.name!r} failed and was rolled back"
                raise UsageError(f"{problem}. Mend it, and run this again. {describe(error)['message']}") from None
        door.report({"database": url, "format": FORMAT}, f"{url} is up to date (format {FORMAT}).")


@click.command()
@model_option
@door_options
def doctor(app: str | None, model: str | None, database: str | None, as_json: bool) -> None:
    """Check this setup, and say how to fix it. Exits with 1 if there is a problem."""
    checks: dict[str, Callable[[], Iterator[Finding]]] = {
        "python": _python,
        "database": lambda: _database(app, database),
        "model": lambda: _models(app, model),
        "extras": _extras,
    }
    findings = []
    for name, check in checks.items():
        try:
            for finding in check():
                findings.append((name, finding))
        except (PerdureError, sqlite3.Error) as error:
            if all(finding.detail != str(error) for _, finding in findings):  # a broken app fails several checks
                findings.append((name, Finding("problem", str(error))))
    if as_json:
        write_json([{"check": name, "status": f.status, "detail": mask_secrets(f.detail)} for name, f in findings])
    else:
        for name, (status, detail) in findings:
            say(f"{_MARKS[status][0]} {name:<9} {mask_secrets(detail)}", _MARKS[status][1])
    sys.exit(int(any(finding.status == "problem" for _, finding in findings)))


def _python() -> Iterator[Finding]:
    versions = f"Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}"
    with opened("memory:", None):  # refuses a SQLite that is too old
        yield Finding("ok", f"Perdure {metadata.version('perdure')}, {versions}")


def _database(app: str | None, database: str | None) -> Iterator[Finding]:
    url = database_of(app, database)
    if (path := sqlite_file(url)) and not os.path.exists(path):
        folder = next(parent for parent in path.parents if os.path.exists(parent))
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise UsageError(f"{url} cannot be created in {folder}. Set PERDURE_DATABASE_URL to another path.")
        yield Finding("ok", f"{url} does not exist yet. The first run creates it.")
        return
    if url == "memory:":
        yield Finding("warning", "memory: loses every run with its process. Use a URL such as sqlite:///agents.db.")
        return
    with opened(database, app) as door:
        runtime = door.runtime
        yield Finding("ok", f"{url}, format {FORMAT}, {count(len(runtime.sync(runtime.workers())), 'live worker')}")
        updates = runtime.live_updates()
        yield Finding("warning" if updates.startswith("polling") else "ok", f"Live updates: {updates}.")
        for program, queue, number, newest in runtime.sync(runtime.read(lambda tx: tx.rows(_IDLE, (tx.now,)))):
            if queue == OWN_QUEUE:
                problem = f"An interrupted eval left {count(number, 'run')} of {program!r}, which no worker takes."
                fix = door.command("runs", "cancel", newest)
                yield Finding("warning", f"{problem} Run it again, or cancel each, as in: {fix}")
            elif not door.served(program, queue):
                fix = door.command("runs", "watch", newest, needs_app=program not in runtime.programs)
                problem = f"No live worker takes {count(number, 'queued run')} of {program!r} (queue {queue!r})."
                yield Finding("warning", f"{problem} Start one, or execute the newest here: {fix}")


def _models(app: str | None, override: str | None) -> Iterator[Finding]:
    agents = [found for found in load(app).found.values() if isinstance(found, Agent)] if app else []
    for wanted in dict.fromkeys([override] if override or not agents else [agent.model for agent in agents]):
        named = wanted or models.detect()
        model = models.resolve(named)
        service = getattr(model, "service", None)
        if model.name.startswith("local:") and not _installed("local"):
            yield Finding("problem", f"{missing_extra(model.name, 'local')}. Or set a provider's key.")
        elif named == "local:":
            yield Finding("warning", f"{model.name} is tiny. For real work, set a provider's key or PERDURE_MODEL.")
        elif not (isinstance(named, str) and service):
            yield Finding("ok", model.name)
        elif variable := next(filter(os.environ.get, service.key_variables), None):
            yield Finding("ok", f"{model.name} at {service.url()}, with a key in {variable} (not tried)")
        elif service.url() != service.base_url or service.url().startswith("http://"):
            yield Finding("ok", f"{model.name} at {service.url()}, with no key (not tried)")
        else:
            yield Finding("problem", f"{model.name} has no key. Set {service.key_variables[0]}, here or in .env.")


def _extras() -> Iterator[Finding]:
    extras = {extra: _installed(extra) for extra in metadata.metadata("perdure").get_all("Provides-Extra") or ()}
    yield Finding("ok", f"Installed: {', '.join(filter(extras.get, extras)) or 'none'}.")
    if missing := [extra for extra in extras if not extras[extra]]:
        yield Finding("ok", f"Optional, with pip install 'perdure[NAME]': {', '.join(missing)}.")


def _installed(extra: str) -> bool:
    wanted = [line for line in metadata.requires("perdure") or () if re.search(rf"""extra == ['"]{extra}['"]""", line)]
    return all(any(metadata.distributions(name=re.split(r"[^\w.-]", line)[0])) for line in wanted)
