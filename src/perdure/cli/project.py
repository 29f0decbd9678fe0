"""`init` and `tools`: make an app, and see it as a model does."""

import shlex
from pathlib import Path
from typing import Any

import click

from perdure import Agent, Tool, UsageError
from perdure.cli.apps import Found, app_option, json_option, load
from perdure.cli.terminal import note, say, table, write_json

# Templates are not named *.py or .*, so that no tool takes them for this package's own files.
_FILES = {"agents.py": "agents.txt", "test_agents.py": "test.txt", ".env": "env.txt", ".gitignore": "gitignore.txt"}


@click.command()
@click.argument("folder", metavar="[DIR]", default=".", type=click.Path(file_okay=False, path_type=Path))
def init(folder: Path) -> None:
    """Write a small project with an agent and a test. No file is ever overwritten."""
    if taken := [str(folder / name) for name in _FILES if name.endswith(".py") and (folder / name).exists()]:
        raise UsageError(f"{taken[0]} exists, so nothing was written. Name another folder: perdure init DIR")
    folder.mkdir(parents=True, exist_ok=True)
    for name, template in _FILES.items():
        try:
            with (folder / name).open("xb") as file:
                file.write((Path(__file__).with_name("template") / template).read_bytes())
            say(f"Wrote {folder / name}")
        except FileExistsError:
            say(f"Kept your {folder / name}")
    enter = f"  cd {shlex.quote(str(folder))}\n" if folder != Path() else ""
    note(f'\nNext:\n{enter}  perdure run --app agents.py "Refund order 4417."\n  pip install pytest && pytest', "")


@click.command()
@app_option
@json_option
def tools(app: str | None, as_json: bool) -> None:
    """List an app's agents and workflows, and each agent's tools. --json has their schemas."""
    if not app:
        raise UsageError("The built-in agent has no tools. Name an app with --app, or make one: perdure init")
    programs = [_program(found) for found in load(app).found.values()]
    if as_json:
        write_json(programs)
        return
    for program in programs:
        say(f"{program['name']} ({program['kind']})  {program['description']}".rstrip(), "bold")
        if program["tools"]:
            table(("  tool", "arguments", "notes", "description"), map(_row, program["tools"]))
        if program["dynamic_tools"]:
            say("  It finds more tools while it runs.", "dim")
        say()


def _program(found: Found) -> dict[str, Any]:
    agent = found if isinstance(found, Agent) else None
    return {
        "name": found.name,
        "kind": "agent" if agent else "workflow",
        "description": agent.description if agent else (found.__doc__ or "").strip().partition("\n")[0],
        "tools": [_tool(agent, tool) for tool in agent.toolbox.tools] if agent else [],
        "dynamic_tools": bool(agent and agent.sources),
    }


def _tool(agent: Agent[Any], tool: Tool) -> dict[str, Any]:
    flags = {
        "approval": bool(tool.approval or agent.approval),
        "idempotent": tool.idempotent,
        "sequential": tool.sequential,
        "child": bool(tool.program),
    }
    return {"name": tool.name, "description": tool.spec.description, "parameters": tool.spec.parameters, **flags}


def _row(tool: dict[str, Any]) -> list[str]:
    schema = tool["parameters"]
    arguments = [name + "?" * (name not in schema.get("required", ())) for name in schema.get("properties", ())]
    notes = [name for name, value in tool.items() if value is True]
    return [f"  {tool['name']}", ", ".join(arguments), ", ".join(notes), tool["description"].partition("\n")[0]]
