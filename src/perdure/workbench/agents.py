"""The four agents. Only the writer can change a file, and only in its own task's worktree."""

import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from perdure import Agent, Budget, Context, Denied, ToolRequest, invoke, tool
from perdure.toolsets import Files
from perdure.workbench.git import Git
from perdure.workbench.site import Site


class Plan(BaseModel):
    steps: list[str] = Field(min_length=1, max_length=8, description="What to do, in order.")
    keywords: list[str] = Field(max_length=12, description="Words to search the code for.")
    identifiers: list[str] = Field(max_length=8, description="Exact names to grep for.")
    design: bool = Field(description="Whether the change is hard enough to need a design first.")


class Allowance:
    """Holds an agent to the budget that its family was submitted with, if any."""

    def budgets(self, ctx: Context) -> list[Budget]:
        return [Budget(**terms)] if (terms := ctx.metadata.get("budget")) else []


def _root(ctx: Context[Site]) -> Path:
    repository, worktree = ctx.deps.repository, ctx.metadata.get("worktree")
    return repository.worktrees / str(worktree) if worktree else repository.root


class Carried:
    """Refuses a write that no patch would carry, while the writer can still choose another way."""

    async def around_tool(
        self, ctx: Context[Site], request: ToolRequest, proceed: Callable[[ToolRequest], Awaitable[Any]]
    ) -> Any:
        if argument := {"write_file": "path", "move_file": "to"}.get(request.name):
            worktree = ctx.deps.repository.worktree(ctx.metadata["worktree"])
            await invoke(_check_carried, worktree, request.arguments[argument])
        return await proceed(request)


def _check_carried(git: Git, name: str) -> None:
    if "\0" in name or git.root not in (path := Path(os.path.realpath(git.root / os.path.normpath(name)))).parents:
        return  # the tool itself refuses it
    for entry in git.paths("ls-files", "-t", "--stage"):
        kind, _, inner = entry.partition("\t")
        if kind.startswith(("H 160000", "S ")) and f"{path}/".startswith(f"{git.root}/{inner}/"):
            what = "outside the sparse checkout" if kind[0] == "S" else "a repository of its own"
            raise Denied(f"{inner} is {what}, so no patch can change it. Say what it needs instead.")
    if git("--no-literal-pathspecs", "check-ignore", str(path), ok=(0, 1)):
        raise Denied(f"Git ignores {name}, so no patch can hold it. Choose another path, or change .gitignore first.")


@tool(idempotent=True)
def search(ctx: Context[Site], query: str) -> str:
    """Find the passages of the repository that best match some words or names. It does not know of your edits."""
    return ctx.deps.search(_root(ctx), query, [], 12_000)


_READING: list[Any] = [Files(_root, permissions="read-only"), search]

planner = Agent(
    "code.planner",
    instructions="Plan a change to a code repository. Be brief and concrete.",
    output=Plan,
    hooks=[Allowance()],
    max_repairs=1,
)
designer = Agent(
    "code.designer",
    instructions="Design a change to this repository. Read what you need. Then say, in under 200 words, "
    "the cause or the approach, which files and functions to change, and how to test it.",
    tools=_READING,
    hooks=[Allowance()],
    max_rounds=12,
)
writer = Agent(
    "code.writer",
    instructions="Reach the goal by editing this repository with your tools. Keep to its style, and change no more "
    "than the goal needs. Unless a test already fails for this, add one. Never delete, skip or loosen a test to "
    "make it pass. Checks run when you finish, and you will be told if they fail. "
    "End with a commit message: one short line, a blank line, and why.",
    tools=[Files(_root, permissions="permissive"), search],
    hooks=[Allowance(), Carried()],
    max_rounds=40,
)
guide = Agent(
    "code.guide",
    instructions="Answer questions about this repository. Search and read before you answer, and name files and lines.",
    tools=_READING,
    max_rounds=20,
)
