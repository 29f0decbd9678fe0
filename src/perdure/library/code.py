"""Tools for work on a project. Whether tests pass, and which files changed, is read from the journal."""

import ast
from collections import Counter
from graphlib import CycleError, TopologicalSorter
from itertools import islice
from typing import Any

from perdure import Context, Tool, ToolCall, ToolError
from perdure.library.facts import Attest, Done, Insist
from perdure.toolsets import Files, Shell

_WRITES = ("write_file", "edit_file", "edit_lines", "move_file", "delete_file")
_MOST_MODULES = 2_000


def changed(answer: dict[str, Any], calls: list[Done]) -> dict[str, Any]:
    paths = {call.arguments.get(key) for call in calls if call.name in _WRITES for key in ("path", "to")}
    return {"changed": sorted(filter(None, paths))}


class Tests:
    """`run_tests`. Its agent cannot answer before it has tried it, nor after a change that it did not test."""

    def __init__(self, shell: Shell, command: str) -> None:
        self._shell, self._command, like = shell, command, shell.tools[0]
        about = f"Run tests in the project's folder, and get their output and exit code. All of them: {command}"
        options: Any = {"description": about, "approval": like.approval, "timeout": like.timeout, "sequential": True}
        self.tools = [Tool(self.run_tests, hooks=[Attest(_tested), Insist(self._missing)], **options)]

    async def run_tests(self, ctx: Context, command: str) -> dict[str, Any]:
        ended = await self._shell.run(command, ctx=ctx)
        return {"exit_code": ended.exit_code, "output": f"{ended.output}{ended.stopped or ''}"}

    def _missing(self, ctx: Context, calls: list[ToolCall]) -> ToolCall | None:
        calls = [call for call in calls if call.name in ("run_tests", *_WRITES)]
        if calls and calls[-1].name == "run_tests":
            return None
        earlier = [call.arguments for call in calls if call.name == "run_tests" and "command" in call.arguments]
        return ToolCall("run_tests", earlier[-1] if earlier else {"command": self._command})


def _tested(answer: dict[str, Any], calls: list[Done]) -> dict[str, Any]:
    """Only runs since the last change say how things are. A fix is a change between a command's failing and passing."""
    runs, failed, current = [], set[str](), dict[str, bool]()
    for call in calls:
        if call.name in _WRITES:
            failed |= {command for command, passed in current.items() if not passed}
            current.clear()
        elif call.name == "run_tests" and isinstance(call.result, dict):
            command, code = call.arguments["command"], call.result["exit_code"]
            runs.append({"command": command, "exit_code": code})
            current[command] = code == 0
    passing = bool(current) and all(current.values())
    return {"test_runs": runs, "passing": passing, "fixed": passing and not failed.isdisjoint(current)}


class Imports:
    """`import_graph`. It parses the code, and runs none."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self.tools = [Tool(self.import_graph, idempotent=True, approval=files.tools[0].approval)]

    def import_graph(self, ctx: Context, path: str = ".") -> dict[str, Any]:
        """Which Python files of a folder import which, the most imported of them, and a cycle if there is one."""
        paths = sorted(islice(self._files.paths("*.py", path, ctx=ctx), _MOST_MODULES + 1))
        if len(paths) > _MOST_MODULES:
            raise ToolError(f"{path} has over {_MOST_MODULES:,} Python files. Give a folder inside it.")
        packages = {file.rpartition("/")[0] for file in paths if file.endswith("/__init__.py")}
        modules = dict[str, str]()
        for file in paths:
            parts = file.removesuffix(".py").removesuffix("/__init__").split("/")
            # It may be imported from any folder above it that is not itself a package.
            tops = [n for n in range(len(parts)) if "/".join(parts[:n]) not in packages]
            modules |= {".".join(parts[n:]): file for n in tops}
        graph, unparsed = {}, []
        for file in paths:
            try:
                tree = ast.parse(self._files.data(file, ctx=ctx))
            except (SyntaxError, ValueError, RecursionError, MemoryError, ToolError):
                unparsed.append(file)
                continue
            found = (next(filter(None, map(modules.get, names)), None) for names in _imported(tree, file))
            graph[file] = sorted({other for other in found if other and other != file})
        cycle = []
        try:
            TopologicalSorter(graph).prepare()
        except CycleError as error:
            cycle = error.args[1][::-1]
        most = Counter(other for others in graph.values() for other in others).most_common(10)
        return {"cycle": cycle, "most_imported": dict(most), "unparsed": unparsed, "imports": graph}


def _imported(tree: ast.AST, file: str) -> list[list[str]]:
    """For each thing that is imported, the modules that it may be, the likeliest first."""
    found = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found += [[alias.name] for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = [*(file.split("/")[: -node.level] if node.level else ()), *filter(None, [node.module])]
            found += [[".".join([*base, alias.name]), ".".join(base)] for alias in node.names]
    return found
