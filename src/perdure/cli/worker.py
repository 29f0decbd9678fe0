"""`worker`: processes that execute an app's runs until they are stopped."""

import os
import sys
from dataclasses import asdict
from typing import Any

import click

from perdure import Runtime, UsageError
from perdure.cli.apps import database_option, json_option, load, note_idle_schedules, opened, prepare_models
from perdure.cli.terminal import note, table, write_json
from perdure.core.ids import check_name
from perdure.store.database import database_url
from perdure.supervisor import Link, supervise


@click.command()
@click.argument("app", envvar="PERDURE_APP", required=False)
@click.option("--processes", type=click.IntRange(1, 1024), default=1, show_default=True, metavar="N")
@click.option("--concurrency", type=click.IntRange(1), metavar="N", help="Runs at once in each process.")
@click.option("--queue", "queues", multiple=True, metavar="NAME", help="Take only this queue's runs. Repeatable.")
@click.option("--list", "listing", is_flag=True, help="List the live workers on all machines, and start none.")
@database_option
@json_option
def worker(app: str | None, processes: int, listing: bool, database: str | None, as_json: bool, **work: Any) -> None:
    """Execute the runs of APP, a file or a module, until SIGINT or SIGTERM."""
    if listing:
        _list(database, app, as_json)
    elif as_json:
        raise click.UsageError("--json goes with --list.")
    elif not app:
        raise click.UsageError("Name the app whose runs to execute, as in: perdure worker agents.py")
    elif os.name != "posix":
        raise UsageError("`perdure worker` needs Linux or macOS. Elsewhere, await `runtime.work()` in a script.")
    elif link := Link.inherited():
        _work(link, app, database, **work)
    else:
        # -P keeps a file in the working directory from standing in for one of Perdure's own imports.
        sys.exit(supervise([sys.executable, "-P", "-u", "-m", "perdure", *sys.argv[1:]], processes, note))


def _work(link: Link, app: str, database: str | None, concurrency: int | None, queues: tuple[str, ...]) -> None:
    found, own = load(app)
    runtime = own or Runtime(found.values())
    runtime.database = database or runtime.database
    runtime.queues = [check_name("queue", queue) for queue in queues] or runtime.queues
    runtime.concurrency = concurrency or runtime.concurrency
    if database_url(runtime.database) == "memory:":
        raise UsageError("Nothing can submit to a worker whose database is in memory. Pass --database URL.")
    note_idle_schedules(app, runtime)
    prepare_models(runtime)
    link.work(runtime)


def _list(database: str | None, app: str | None, as_json: bool) -> None:
    with opened(database, app) as door:
        workers = door.sync(door.runtime.workers())
    if as_json:
        write_json([asdict(info) for info in workers])
    elif not workers:
        note("No live workers. Start one with: perdure worker APP")
    else:
        rows = [
            (w.id, w.host, str(w.pid), str(w.concurrency or "-"), ", ".join(w.queues or ["all"]), ", ".join(w.programs))
            for w in workers
        ]
        table(("worker", "host", "pid", "concurrency", "queues", "programs"), rows)
