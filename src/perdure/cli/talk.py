"""`run` and `chat`: the commands that start runs."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import click

from perdure import Agent, UsageError
from perdure.cli.apps import BUILT_IN, agent_option, door_options, model_option, opened, options
from perdure.cli.follow import UNFINISHED, follow
from perdure.cli.terminal import ask, note
from perdure.core.events import ENDED
from perdure.core.ids import new_id
from perdure.core.jsontext import loads_exactly

_options = options(
    agent_option,
    model_option,
    click.option("--conversation", "-c", metavar="ID", help="Start or continue this conversation."),
    click.option("--user", help="Who is talking. Memory and private documents need one."),
    click.option("--tenant", help="The tenant to run in."),
    door_options,
)


def _app_of(agent: str | None, app: str | None) -> str | None:
    """The library is named as an app would be, so that a later command cannot take another `writer` for this one."""
    if app or agent in (None, BUILT_IN.name):
        return app
    from perdure.library.app import library

    if agent not in library:
        raise UsageError(f"Say where {agent!r} is defined, with --app. The library has: {', '.join(library)}.")
    return "perdure.library.app"


@contextmanager
def _reading_utf8() -> Iterator[None]:
    """A pipe would otherwise be read in the system's encoding, which on Windows is another."""
    if not sys.stdin.isatty():
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)  # type: ignore[union-attr]
    try:
        yield
    except UnicodeDecodeError:
        raise UsageError("Standard input is not UTF-8 text. Convert it to UTF-8.") from None


@click.command()
@click.argument("words", metavar="PROMPT", nargs=-1)
@_options
def run(
    words: tuple[str, ...], app: str | None, agent: str | None, database: str | None, as_json: bool, **submit: Any
) -> None:
    """Give an agent one PROMPT, or a workflow its input. A - stands for standard input.

    Exits with 0 if the run completed, 1 if it failed, 3 if it was left waiting, and 4 if it was cancelled.
    """
    if not app and len(words) > 1 and words[0].endswith(".py") and os.path.isfile(words[0]):
        note(f"{words[0]} is taken as a word of the prompt. To run an agent from it, say --app {words[0]}.")
    with _reading_utf8():
        prompt = " ".join(sys.stdin.read().rstrip() if word == "-" else word for word in words)
    with opened(database, _app_of(agent, app), as_json) as door:
        program = door.choose(agent)
        input: Any = prompt or None
        if isinstance(program, Agent):
            if not prompt.strip():
                raise click.UsageError("Give a PROMPT, or - to read it from standard input.")
        elif prompt.lstrip().startswith(("{", "[")):
            with suppress(ValueError):
                input = loads_exactly(prompt) if getattr(program, "takes_decimals", False) else json.loads(prompt)
        submit["model"] = door.prepare_model(program.name, submit["model"])
        sys.exit(follow(door, door.runtime.submit_sync(program, input, on_busy="reject", **submit), owned=True))


@click.command()
@_options
def chat(app: str | None, agent: str | None, database: str | None, as_json: bool, **submit: Any) -> None:
    """Hold a conversation, a line for each message. Ctrl-C cancels a reply; Ctrl-D or /exit leaves."""
    with suppress(ImportError):
        import readline  # noqa: F401 - importing it gives `input` editing and history

    with _reading_utf8(), opened(database, _app_of(agent, app), as_json) as door:
        runtime, program, code = door.runtime, door.choose(agent), 0
        submit["model"] = door.prepare_model(program.name, submit["model"])
        conversation = submit["conversation"] = submit["conversation"] or new_id("conv")
        whose = {name: submit[name] for name in ("user", "tenant")}
        note(f"Talking to {program.name}. Ctrl-C cancels a reply; Ctrl-D or /exit leaves.")
        for info in reversed(runtime.sync(runtime.runs(conversation=conversation, **whose))):
            ours = (info.user or None, info.tenant or None) == (whose["user"], whose["tenant"])
            if ours and info.status not in ENDED:  # the next turn would queue behind it
                unfinished = door.get(info.id)
                runtime.adopt(unfinished)
                code = follow(door, unfinished, owned=True)
        while code != UNFINISHED:
            try:
                if (message := ask("> ")) in ("/exit", "/quit"):
                    break
            except (EOFError, KeyboardInterrupt):
                break
            if message:
                code = follow(door, runtime.submit_sync(program, message, on_busy="reject", **submit), owned=True)
        which = [word for name, value in {"agent": agent, **whose}.items() if value for word in (f"--{name}", value)]
        note(f"To continue: {door.command('chat', '--conversation', conversation, *which)}")
        sys.exit(code if code == UNFINISHED or not sys.stdin.isatty() else 0)
