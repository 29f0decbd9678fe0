"""From a command's options to what they name: an app's programs, a model, and an open runtime."""

import getpass
import logging
import os
import shlex
import signal
import sys
from collections.abc import Callable, Coroutine, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from functools import cache, reduce
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import click

from perdure import Agent, Limits, Run, Runtime, Schedule, UsageError, Workflow, models
from perdure.cli.terminal import note, printed, say, write_json
from perdure.core.failures import describe, mask_secrets
from perdure.discovery import failed_at, top_level
from perdure.engine.content import withheld
from perdure.engine.program import as_program, register
from perdure.store.claims import OWN_QUEUE
from perdure.store.database import database_url

if TYPE_CHECKING:
    from perdure import Client
    from perdure.server import Server

T = TypeVar("T")
Found = Agent[Any] | Workflow
Decorator = Callable[[Any], Any]


def options(*decorators: Decorator) -> Decorator:
    """Several as one, in this order."""
    return lambda command: reduce(lambda inner, decorator: decorator(inner), reversed(decorators), command)


agent_option = click.option("--agent", metavar="NAME", help="One of the app's, or with no app, of the library's.")
app_option = click.option("--app", envvar="PERDURE_APP", metavar="APP", help="A file or module of agents.")
model_option = click.option("--model", metavar="PROVIDER:NAME", help="The model, in place of the agent's own.")
database_option = click.option("--database", metavar="URL", help="In place of PERDURE_DATABASE_URL or ./.perdure/.")
json_option = click.option("--json", "as_json", is_flag=True, help="Write JSON, and nothing else, to stdout.")
door_options = options(app_option, database_option, json_option)

# Its name is one that no app is likely to use, because every command takes runs of that name as its own.
BUILT_IN: Agent[str] = Agent("perdure", description="Answers when no app is given.")
LIMITS = Limits(outage_seconds=20)


class App(NamedTuple):
    found: dict[str, Found]
    """Its agents and workflows, by name."""
    runtime: Runtime | None
    """Its own, which has them all and is set to execute them here."""


@cache
def module_of(app: str) -> ModuleType:
    try:
        with redirect_stdout(printed):
            return _import(app)
    except Exception as error:  # the boundary around an app's code
        if isinstance(error, FileNotFoundError) and not Path(app).exists():
            raise UsageError(f"There is no file {app!r}. Check the path, or make a project: perdure init") from None
        if isinstance(error, ModuleNotFoundError) and f"{app}.".startswith(f"{error.name}."):
            raise UsageError(f"There is no file or module {app!r}. Name one, as in agents.py or shop.agents.") from None
        where = f" at {line.removeprefix(os.getcwd() + os.sep)}" if (line := failed_at(error)) else ""
        raise UsageError(f"{app} failed to load{where}: {describe(error)['message']}") from None


def _only(app: str, what: str, found: Iterable[T]) -> T | None:
    if len(distinct := set(found)) > 1:
        raise UsageError(f"{app} has {len(distinct)} {what} at its top level. Keep one there.")
    return next(iter(distinct), None)


def server_of(app: str) -> "Server | None":
    module = module_of(app)
    package = sys.modules.get("perdure.server")  # an app that has not imported it has none, and needs no extra
    return _only(app, "servers", top_level(module, package.Server) if package else ())


def own_runtime(app: str) -> Runtime | None:
    server, runtimes = server_of(app), top_level(module_of(app), Runtime)
    runtime: Runtime | None = _only(app, "runtimes", runtimes + ([server.runtime] if server else []))
    if runtime and runtime.is_open:
        raise UsageError(f"{app} opens its runtime when imported. Move that under `if __name__ == '__main__':`.")
    return runtime


@cache
def load(app: str, *, as_written: bool = False) -> App:
    """What is at the top level of a file or a module."""
    found, runtime = top_level(module_of(app), Agent | Workflow), own_runtime(app)
    if runtime and not as_written:  # the same object may be set up for a web process, which only submits
        runtime.dispatch, runtime.own_runs_only, runtime.concurrency = None, False, runtime.concurrency or 100
    programs = runtime.programs if runtime else {}
    if not (found or programs):
        raise UsageError(f"{app} has no top-level agent or workflow. Define one, as in: helper = Agent('helper')")
    listed = list(map(_as_written, programs.values()))
    register(programs, found)  # refuses two of one name
    found += [program for program in listed if isinstance(program, Agent | Workflow)]
    return App({program.name: program for program in found}, runtime)


def note_idle_schedules(app: str, runtime: Runtime) -> None:
    for schedule in top_level(module_of(app), Schedule):
        if schedule not in runtime.schedules:
            remedy = "Add to the app: runtime = Runtime(schedules=[...])"
            note(f"Schedule {schedule.name!r} is in no runtime, so it will not fire. {remedy}", "yellow")


def _as_written(program: Any) -> Any:
    """An agent, in place of the program that runs it."""
    return getattr(program, "_agent", program)


def database_of(app: str | None, database: str | None) -> str:
    """The URL that a command would open."""
    own = own_runtime(app) if app and not database else None
    return database_url(own.database if own else database)


def _import(app: str) -> ModuleType:
    sys.path.insert(0, os.getcwd())
    path = Path(app).absolute()
    if not app.endswith(".py"):
        return import_module(app.rstrip("/").replace("/", "."))
    name = path.stem
    while (path.parent / "__init__.py").is_file():  # inside a package, relative imports must work
        path = path.parent
        name = f"{path.name}.{name}"
    sys.path.insert(0, str(path.parent))
    if name in sys.modules:
        name = f"_app_{path.stem}"
    spec = spec_from_file_location(name, Path(app).absolute())
    assert spec and spec.loader
    module = sys.modules[name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def pick_model(wanted: str | models.Model | None, tell: Callable[[str], object] = note) -> str:
    """Settle on a model, say which, and fetch it if it is local."""
    model = models.resolve(wanted := wanted or models.detect())
    tell(f"Model: {model.name}")
    if wanted == "local:":
        tell("It is tiny, and often wrong. For real work, set a provider's key or PERDURE_MODEL.")
    if prepare := getattr(model, "prepare", None):
        prepare()  # here, where its progress bars have the terminal to themselves
    return model.name


def prepare_models(runtime: Runtime, tell: Callable[[str], object] = note) -> None:
    """Before the first run, which should not wait for a download."""
    os.environ["PERDURE_MODEL"] = models.detect()
    wanted = [agent.model for agent in map(_as_written, runtime.programs.values()) if isinstance(agent, Agent)]
    for model in dict.fromkeys(model for model in wanted if model is None or isinstance(model, str)):
        pick_model(model, tell)


@dataclass(frozen=True)
class Door:
    """An open runtime that executes only the runs that this command starts or adopts."""

    runtime: Runtime
    found: dict[str, Found]
    app: str | None
    database: str | None
    as_json: bool = False
    client: "Client | None" = None
    """A server that has the runs. The runtime is then closed and has no program, so nothing executes here."""

    @property
    def source(self) -> "Runtime | Client":
        return self.client or self.runtime

    def sync(self, call: Coroutine[Any, Any, T]) -> T:
        return self.source.sync(call)

    def report(self, value: Any, text: str) -> None:
        """The command's result, in the form that was asked for."""
        write_json(value) if self.as_json else say(text)

    @property
    def operator(self) -> str | None:
        """Who is recorded as deciding. A server goes by the key."""
        with suppress(OSError, KeyError):  # a container's user may have no name
            return None if self.client else getpass.getuser()
        return None

    def get(self, run_id: str) -> Run:
        if run_id == "last":
            if not (newest := self.sync(self.source.runs(limit=1))):
                raise UsageError("This database has no runs. Start one with: perdure run PROMPT")
            run_id = newest[0].id
        run = self.sync(self.source.get(run_id))
        return withheld(run) if not self.client and self.runtime.metadata_only else run

    def choose(self, name: str | None) -> Found:
        """The named program, or else the only one that no other starts."""
        if name and name not in self.found:
            self.sync(self.runtime.refresh())
            program: Any = self.runtime.programs.get(name)
            if program and name != BUILT_IN.name:  # it is stored as data, or came with one that is at the top level
                self.found[name] = program.latest() if hasattr(program, "latest") else _as_written(program)
        found = self.found or {BUILT_IN.name: BUILT_IN}
        started = {as_program(p).name for f in found.values() for p in getattr(as_program(f), "related", tuple)()}
        fitting = [key for key in found if key == name or (name is None and key not in started)]
        if len(fitting) != 1:
            if not self.app:
                raise UsageError(f"Say where {name!r} is defined, with --app.")
            raise UsageError(f"Choose one of {self.app}'s programs with --agent: {', '.join(found)}.")
        return found[fitting[0]]

    def prepare_model(self, name: str, override: str | None) -> str | None:
        """Get a program's model ready. Returns what its run must store to keep that model in any process."""
        program = self.found.get(name, BUILT_IN)
        os.environ["PERDURE_MODEL"] = override or models.detect()  # for children that name none
        if isinstance(program, Agent):
            picked = pick_model(override or program.model)
            return override or (None if program.model else picked)
        if override or any(isinstance(other, Agent) and not other.model for other in self.found.values()):
            pick_model(override)
        return override

    def command(self, *words: str, needs_app: bool = False) -> str:
        """A command line that reaches the same app and database as this one."""
        if self.client:
            return shlex.join(["perdure", *words, "--url", self.client.url])
        app = "APP" if needs_app else self.app
        flags = (["--app", app] if app else []) + (["--database", mask_secrets(self.database)] if self.database else [])
        return shlex.join(["perdure", *words, *flags])

    def stranded(self, run: Run) -> str | None:
        """Advice, if neither this command nor a live worker can execute a run."""
        known = run.program in self.runtime.programs
        if self.client or (known and self.runtime.concurrency) or self.served(run.program, self.sync(run.info()).queue):
            return None
        finish = self.command("runs", "watch", run.root, needs_app=not known)
        return f"No live worker has the program {run.program!r}. Execute it here with: {finish}"

    def served(self, program: str, queue: str) -> bool:
        workers = [] if queue == OWN_QUEUE else self.sync(self.runtime.workers())
        return any(program in worker.programs and queue in (worker.queues or [queue]) for worker in workers)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(mask_secrets(record.getMessage()), "red")


_NOTES = _Notes(logging.ERROR)
"""The engine's warnings repeat, with tracebacks, what the view says in a line and `runs show` in full."""


@contextmanager
def opened(database: str | None, app: str | None, as_json: bool = False, *, executes: bool = True) -> Iterator[Door]:
    """The runtime works on a thread of its own, so a prompt or a slow terminal never holds up a run."""
    found, own = load(app) if app else App({}, None)
    logging.getLogger("perdure").addHandler(_NOTES)
    runtime = own or Runtime(limits=LIMITS)
    register(runtime.programs, ({BUILT_IN.name: BUILT_IN} | found).values())
    runtime.database, runtime.queues, runtime.own_runs_only = database or runtime.database, None, True
    runtime.concurrency = runtime.concurrency if executes else 0
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # unwinding hands the runs over
    with redirect_stdout(printed), runtime:
        yield Door(runtime, found, app, database, as_json)


@contextmanager
def reached(url: str, as_json: bool) -> Iterator[Door]:
    """A server, in place of a database."""
    from perdure import Client

    if not (key := os.environ.get("PERDURE_API_KEY", "").strip()):
        raise UsageError("--url needs the server's key. Set PERDURE_API_KEY.")
    with Client(url, key, patience_seconds=LIMITS.outage_seconds) as client:
        yield Door(Runtime(), {}, None, None, as_json, client)
