"""Running an eval. Each trial is a durable run under an idempotency key, so a resumed eval repeats no finished work."""

import asyncio
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from perdure import (
    Agent,
    Conflict,
    Event,
    Limits,
    Model,
    NotFound,
    Program,
    Result,
    Run,
    Runtime,
    Usage,
    invoke,
    models,
)
from perdure.core.content import WITHHELD
from perdure.core.errors import PerdureError, StoreError, UsageError
from perdure.core.events import ENDINGS
from perdure.core.failures import describe
from perdure.core.ids import check_name, new_id
from perdure.core.jsontext import digest, loads, plain
from perdure.core.messages import content_to_json
from perdure.engine.program import HasProgram, as_program
from perdure.observe import checks, results
from perdure.observe.cases import Case, load_cases, read_text, to_case
from perdure.observe.reports import Before, Plan, Report, Trial
from perdure.store.claims import OWN_QUEUE

_EXCERPT_CHARS = 2_000
_ABANDONED_SECONDS = 30 * 86_400
"""No worker would ever end the runs of an eval that nobody resumes."""
Cases = str | os.PathLike[str] | Iterable[Case | Mapping[str, Any]]


@dataclass(frozen=True, slots=True)
class Progress:
    done: int
    total: int
    case: str = ""
    trial: Trial | None = None
    """None at the start, when `done` counts what an earlier attempt finished."""


async def evaluate(
    program: Program | HasProgram | str | None,
    cases: Cases,
    *,
    name: str | None = None,
    model: str | None = None,
    judge: str | Model | None = None,
    match: str = "exact",
    repeats: int = 1,
    threshold: float = 1,
    baseline: Report | str | os.PathLike[str] | None = None,
    concurrency: int = 8,
    timeout: float = 600,
    runtime: Runtime | None = None,
    resume: str | None = None,
    on_progress: Callable[[Progress], object] | None = None,
) -> Report:
    """Run an agent or a workflow on each case, and check what it does.

    Args:
        program: For the cases that name no `agent`.
        cases: Cases, or a file of them.
        model: A `provider:name` in place of the agent's own.
        judge: The model that grades `judge` criteria. The default is `PERDURE_MODEL`.
        match: How `expected` is compared, in cases that do not say.
        threshold: The share of its repeats that a case must pass.
        baseline: A report, a file of `Report.to_json()`, a stored eval's id, or "last".
        timeout: Seconds for each trial.
        runtime: An open one, which stores the results. Without it, everything stays in memory.
        resume: A version of the code. An unfinished eval with this version, these cases and agents configured
            alike is taken up again.
    """
    if min(repeats, concurrency) < 1 or not 0 <= threshold <= 1 or not timeout > 0:
        raise UsageError("`repeats` and `concurrency` must be 1 or more, `timeout` above 0 and `threshold` 0 to 1.")
    if isinstance(cases, str | os.PathLike):
        name, cases = name or Path(cases).stem, load_cases(cases)
    default = program if isinstance(program, str | None) else as_program(program).name
    async with AsyncExitStack() as stack:
        if not runtime:
            if isinstance(program, str | None):
                raise UsageError("Give the agent itself, or a `runtime` that has it.")
            runtime = Runtime([program], database="memory:", limits=Limits(outage_seconds=20), metadata_only=False)
            await stack.enter_async_context(runtime)
        suite = _prepared(cases, default, match, runtime)
        if any(map(checks.criteria, suite)):
            models.resolve(judge)  # a mistake in it raises before any run is paid for
        name = check_name("eval's name", name or default or "eval")
        baseline_id, before = await _baseline(runtime, baseline, name, suite)
        agents = list(dict.fromkeys(str(case.agent) for case in suite))
        plan = Plan(name, agents, model, len(suite), repeats, threshold, baseline_id, before)
        settings = [resume or new_id("fresh"), name, model, getattr(judge, "name", judge), repeats]
        settings.append({name: _configuration(each) for name, each in runtime.programs.items()})
        storage = runtime.storage()
        id, done = await storage.write(results.TABLES, results.begin, plan, digest([settings, *map(_identity, suite)]))
        trials = _Trials(runtime, id, model, checks.judge_agent(judge), timeout)
        await trials.run_all(suite, repeats, done, concurrency, on_progress or (lambda progress: None))
        return await storage.write(results.TABLES, results.finish, id)


def _prepared(cases: Iterable[Any], default: str | None, match: str, runtime: Runtime) -> list[Case]:
    """Each with its agent, its input as JSON, and a name of its own, by which a baseline knows it."""
    if match not in ("exact", "contains", "judge"):
        raise UsageError(f"`match` must be exact, contains or judge, not {match!r}.")
    suite, names = list[Case](), Counter[str]()
    for number, given in enumerate(cases, 1):
        case = to_case(given, f"Case {number}")
        agent, input = case.agent or default, plain(content_to_json(case.input), f"input of case {number}")
        if not (program := runtime.programs.get(agent or "")):
            raise UsageError(f"Case {number} needs one of the agents {', '.join(runtime.programs)}, not {agent!r}.")
        if isinstance(input, str) and input.startswith(("{", "[")) and not getattr(program, "converses", False):
            with suppress(ValueError):  # a cell holds a workflow's input as text
                input = loads(input)
        unnamed = f"case {digest(input)[:8]}" if runtime.metadata_only else " ".join(checks.excerpt(input, 80).split())
        names[name := case.name or unnamed] += 1
        while names[name] > 1:
            names[name := f"{name} ({names[name]})"] += 1
        changes = {"agent": agent, "input": input, "name": name, "match": case.match or match}
        suite.append(case.model_copy(update=changes))
    if not suite:
        raise UsageError("There are no cases to run.")
    return suite


def _identity(case: Case) -> Any:
    return plain(case.model_dump(exclude={"check"}), "case")


def _configuration(program: Any) -> Any:
    """What a model is told, as far as that is known before a run. It may come from any file, or from a database."""
    if not isinstance(agent := getattr(program, "_agent", program), Agent):
        return plain(getattr(program, "definition", None))  # of a stored agent
    instructions = agent.instructions if isinstance(agent.instructions, str) else None
    output, model = agent.output and agent.output.spec.schema, getattr(agent.model, "name", agent.model)
    members = [_configuration(member) for member in getattr(agent, "members", {}).values()]  # a swarm's are no programs
    settings = to_jsonable_python(agent.settings, fallback=lambda value: type(value).__name__)
    return [instructions, agent.toolbox.described, output, model, settings, members]


class _SavedCase(BaseModel):
    name: str
    passed: bool
    passes: int
    trials: list[Any]


class _Saved(BaseModel):
    id: str
    items: list[_SavedCase]


async def _baseline(
    runtime: Runtime, given: Report | str | os.PathLike[str] | None, name: str, suite: Sequence[Case]
) -> tuple[str | None, dict[str, Before]]:
    if given == "last":
        given = await runtime.storage().read(results.TABLES, results.last, name)
    if isinstance(given, str) and given.startswith("eval_") and "." not in given:
        given = await runtime.storage().read(results.TABLES, results.report, given)
    if given is None:
        return None, {}
    try:
        document = given.to_json() if isinstance(given, Report) else loads(await invoke(read_text, given))
        saved = _Saved.model_validate(document)
    except (OSError, ValueError) as error:
        why = error.strerror if isinstance(error, OSError) else "it is not an eval's JSON, or `>` has just emptied it"
        raise UsageError(f"The baseline {given} cannot be read: {why}. Make one with `perdure eval --json`.") from None
    before = {case.name: Before(case.passes, len(case.trials), case.passed) for case in saved.items if case.trials}
    if not (before := {str(case.name): before[case.name] for case in suite if case.name in before}):
        raise UsageError("The baseline has no case of the same name as any of these, so nothing could be compared.")
    return saved.id, before


@dataclass(frozen=True, slots=True)
class _Trials:
    runtime: Runtime
    id: str
    model: str | None
    judge: Agent[checks.Verdict]
    timeout: float

    async def run_all(
        self, suite: list[Case], repeats: int, done: set[tuple[int, int]], lanes: int, tell: Callable[[Progress], Any]
    ) -> None:
        total, storage = len(suite) * repeats, self.runtime.storage()
        left = iter([(n, repeat) for n in range(len(suite)) for repeat in range(repeats) if (n, repeat) not in done])
        tell(Progress(len(done), total))

        async def lane() -> None:
            for position, repeat in left:
                case = suite[position]
                trial, input = await self._run(case, position, repeat), checks.excerpt(case.input, _EXCERPT_CHARS)
                stored = (WITHHELD, results.withheld(trial)) if self.runtime.metadata_only else (input, trial)
                await storage.write(results.TABLES, results.add, self.id, position, str(case.name), *stored)
                done.add((position, repeat))
                tell(Progress(len(done), total, str(case.name), trial))

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(min(lanes, total)):
                    group.create_task(lane())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _run(self, case: Case, position: int, repeat: int) -> Trial:
        trial, stage = Trial(repeat, None, False, []), "The run"
        try:
            run = await self.runtime.submit(
                str(case.agent),
                case.input,
                model=self.model,
                history=case.history,
                metadata=case.metadata | {"eval": self.id},
                by="eval",  # by which memory knows a trial
                user=case.user,
                tenant=case.tenant,
                queue=OWN_QUEUE if self.runtime.concurrency and not self.runtime.dispatch else "evals",
                timeout=_ABANDONED_SECONDS,
                idempotency_key=f"{self.id}/{position}/{repeat}",
            )
            trial = replace(trial, run=run.id)
            events = await self._finish(run, case)
            family, cost = await self._family(events), events[-1].data["usage"]["cost"]
            types = Counter(event.type for event in family)
            if types["run.queued"] == sum(types[ending] for ending in ENDINGS):
                self.runtime.release(run)
            trial = replace(trial, seconds=checks.working_seconds(family), cost=cost)
            result, output = Result.of(self.runtime.programs[run.program], events), events[-1].data["output"]
            trial, stage = replace(trial, output=checks.excerpt(output, _EXCERPT_CHARS)), "A check"
            trial.checks.extend(checks.plain_checks(case, output, family, cost))
            if case.check:
                trial.checks.append(await checks.own_check(case, result))
            stage, spent = "The judge", Usage()
            for name, criterion in checks.criteria(case).items():
                check, usage = await checks.judged(self.judge, case, output, name, criterion)
                spent = spent.plus(usage)
                trial = replace(trial, judge_cost=spent.cost)
                trial.checks.append(check)
        except StoreError:  # no verdict on the agent, so the trial stays to be done
            raise
        except Exception as error:  # the boundary around a trial
            failure = describe(error)
            return replace(trial, error=f"{stage} failed ({failure['code']}): {failure['message']}")
        return replace(trial, passed=all(check.passed for check in trial.checks))

    async def _finish(self, run: Run, case: Case) -> list[Event]:
        """Stand in for any person that the run asks, and return its journal once it has ended."""
        events, answers = list[Event](), iter(case.answers)
        try:
            async with asyncio.timeout(self.timeout), aclosing(run.batches()) as batches:
                async for batch in batches:
                    for event in batch:
                        if event.seq:
                            events.append(event)
                            await _decide(run, event, case.approve, answers)
        except TimeoutError:
            await run.cancel()
            raise PerdureError(f"It had not ended after {self.timeout:g} s.", code="deadline") from None
        except UsageError:
            await run.cancel()
            raise
        return events

    async def _family(self, events: list[Event]) -> list[Event]:
        family = [event for event in events if "origin" not in event.data]
        for event in events:
            if event.type == "child.started":
                with suppress(NotFound):
                    family += await self._family(await (await self.runtime.get(event.data["run"])).journal())
        return family


async def _decide(run: Run, event: Event, approve: bool, answers: Iterable[Any]) -> None:
    try:
        if event.type == "approval.requested":
            await (run.approve if approve else run.deny)(event.data["call_id"], by="eval")
        elif event.type == "question.asked":
            for answer in answers:
                fitting = [option for option in event.data.get("options") or () if str(option) == answer]
                return await run.answer(event.data["id"], fitting[0] if fitting else answer, by="eval")
            raise UsageError(f"It asked {event.data['question']!r}. Add to the case's `answers`.")
    except Conflict as error:  # it was decided before a crash, or its run is over
        if error.code == "bad_answer":
            raise UsageError(str(error)) from None
