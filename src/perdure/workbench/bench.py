"""What a person does with tasks. All that it knows is in the database and in git, so it can close at any time."""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import aclosing, suppress
from typing import Any, Self

from perdure import Agent, Limits, NotFound, Program, Run, RunFailed, Runtime, UsageError, invoke
from perdure.toolsets import Shell
from perdure.workbench import adopting, pipeline
from perdure.workbench.agents import Plan, guide
from perdure.workbench.board import Task
from perdure.workbench.gates import Gates
from perdure.workbench.git import Repository
from perdure.workbench.outcomes import failure
from perdure.workbench.pipeline import Order
from perdure.workbench.site import Site, enrol

MOST_WRITERS = 8
_GOAL_CHARS = 20_000
_LISTED = 50


def check_goal(goal: str) -> str:
    if not 0 < len(goal := goal.strip()) <= _GOAL_CHARS:
        raise UsageError(f"A goal has 1 to {_GOAL_CHARS:,} characters. Put long material in a file, and name that.")
    return goal


class Bench:
    """A checkout and its tasks. While it is open it executes them, and no other checkout's.

    Args:
        database: A URL. The default is a SQLite file in the checkout's git folder.
        keep: Whether new tasks leave their worktrees behind.
        sandbox: With False, gates run with all of this user's rights.
    """

    def __init__(
        self,
        repository: Repository,
        *,
        database: str | None = None,
        keep: bool = False,
        sandbox: bool = True,
        programs: Iterable[Program] = (),
        executes: bool = True,
    ) -> None:
        if sandbox and executes and not Shell(repository.root).sandboxed:
            raise UsageError(
                "Gates run code that a model wrote, and there is no sandbox here. Install bubblewrap and allow user "
                "namespaces, or pass --no-sandbox to run that code with all your rights."
            )
        self.repository, self.site, self.keep = repository, Site(repository, sandbox=sandbox), keep
        self.queue = f"code.{repository.runner}"
        self.runtime = Runtime(
            [pipeline.task, pipeline.plan, pipeline.adopt, guide, *programs],
            database=database or f"sqlite:///{repository.state / 'runs.db'}",
            concurrency=32 * executes,
            deps=lambda ctx: self.site,
            limits=Limits(outage_seconds=300, shutdown_seconds=1),
            queues=[self.queue],  # children inherit it, which keeps a family beside its worktree
        )
        self.tasks: dict[int, Task] = {}
        """The newest, by number."""
        self.on_change: Callable[[Task], object] = lambda task: None
        self._followers: dict[int, asyncio.Task[None]] = {}

    async def __aenter__(self) -> Self:
        await self.runtime.__aenter__()
        self.storage = self.runtime.storage(tenant=self.repository.runner)
        self.entries = self.storage.entries("code", scope="tenant")
        await self.sweep()
        await invoke(self.repository.forget_old_patches)
        return self

    async def __aexit__(self, *_: object) -> None:
        for follower in self._followers.values():
            follower.cancel()
        await asyncio.gather(*self._followers.values(), return_exceptions=True)
        try:
            await self.runtime.hand_over()
            await self.sweep()
        finally:
            await self.runtime.__aexit__()

    async def sweep(self) -> None:
        """Remove the worktrees of runs that have ended, however they did."""
        for path in await invoke(self.repository.unkept_worktrees):
            with suppress(FileNotFoundError):  # another process has just removed it
                try:
                    over = bool((await (await self.runtime.get(path.name)).info()).ended_at)
                except NotFound:  # it was erased, or is at work in another database
                    over = path.stat().st_mtime < time.time() - 86_400
                if over:
                    await invoke(self.repository.remove_worktree, path.name)

    # Watching

    async def refresh(self) -> None:
        """Learn of the tasks that any process has started or adopted."""
        for number, run in list(enumerate(await self.entries.get("tasks", []), 1))[-_LISTED:]:
            self._track(number, run)
        adopted = await self.storage.entries("code.adopted", scope="tenant").items()
        for task in self.tasks.values():
            if task.run in adopted and not task.adopted:
                task.adopted = True
                self.on_change(task)

    def _track(self, number: int, run: str) -> Task:
        if number not in self.tasks:
            self.tasks[number] = Task(number, run)
            self._followers[number] = asyncio.create_task(self._follow(self.tasks[number]))
        return self.tasks[number]

    async def _follow(self, task: Task) -> None:
        with suppress(NotFound):  # it was pruned
            async with aclosing((await self.runtime.get(task.run)).events(children=True)) as events:
                async for event in events:
                    task.add(event)
                    self.on_change(task)
        if (self.repository.worktrees / task.run).exists():
            await self.sweep()

    async def finished(self, task: Task) -> Task:
        await asyncio.shield(self._followers[task.number])
        return task

    # Acting

    async def submit(self, program: Program | Agent[Any], input: object, **options: Any) -> Run:
        return await self.runtime.submit(program, input, tenant=self.repository.runner, queue=self.queue, **options)

    async def plan(self, goal: str, model: str) -> Plan:
        run = await self.submit(pipeline.plan, {"goal": check_goal(goal), "model": model})
        chosen: Plan = (await run.result()).output
        return chosen

    async def start(
        self, goal: str, model: str, writers: int = 1, *, plan: Plan | None = None, evidence: str = ""
    ) -> list[Task]:
        """Set writers to work on the checkout as it is now, uncommitted work included."""
        goal, gates = check_goal(goal), await invoke(Gates.of, self.repository)
        base = await invoke(self.repository.snapshot)
        order = Order(goal=goal, model=model, base=base, gates=gates, plan=plan, evidence=evidence, keep=self.keep)
        tasks = []
        for writer in range(writers):
            run = await self.submit(pipeline.task, order.model_copy(update={"writer": writer}))
            tasks.append(self._track(await enrol(self.storage, run.id), run.id))
        return tasks

    async def retry(self, task: Task, model: str) -> Task:
        """A new task with the same goal, on today's files. It is told how the last one failed."""
        if not (task.ending and task.order):
            raise UsageError(f"Task {task.number} is still at work. Wait for it, or cancel it.")
        problem = failure(task.gates) or "; ".join(task.patch.objections if task.patch else ())
        evidence = f"An earlier try, whose edits are gone, ended thus. {problem}" if problem else task.order.evidence
        return (await self.start(task.order.goal, model, plan=task.order.plan, evidence=evidence))[0]

    async def cancel(self, task: Task) -> None:
        await (await self.runtime.get(task.run)).cancel()

    async def diff(self, task: Task) -> str:
        """The patch, or while the task works, as much of it as has been through the gates."""
        name = f"refs/perdure/{task.run}"
        if not await invoke(self.repository.git, "for-each-ref", name):
            raise UsageError(f"Task {task.number} has no patch{' yet' * (not task.ending)}.")
        return str(await invoke(self.repository.diff, f"{name}^", name))

    async def adopt(self, task: Task, *, force: bool = False) -> list[str]:
        """Put a task's patch into the checkout's files, and return those that changed."""
        patch, number = task.patch, task.number
        if not (patch and patch.files and await self.diff(task)):
            raise UsageError(f"Task {number} has no finished patch. Its state is: {task.state}.")
        if patch.verdict not in ("passed", "no worse") and not force:
            why = failure(patch.gates) or "; ".join(patch.objections) or "no gate applies to it"
            raise UsageError(f"Task {number} did not pass: {why}\nTo adopt it all the same: /adopt {number} force")
        run = await self.submit(pipeline.adopt, {"run": task.run, "commit": patch.commit})
        try:
            files: list[str] = (await run.result()).output
        except RunFailed as error:
            reason = str(error).removeprefix("Step 'apply' failed: ")
            advice = f"\nTo write it again on today's files: /retry {number}" * (adopting.OUTDATED in reason)
            raise UsageError(reason + advice, code=error.code) from None
        task.adopted = True
        self.on_change(task)
        return files

    async def ask(self, question: str, model: str, conversation: str) -> str:
        run = await self.submit(guide, question, model=model, conversation=conversation)
        answer: str = (await run.result()).output
        return answer
