"""`eval` and `replay`: the commands that test an app."""

import json
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import click

from perdure import UsageError, models
from perdure.cli.apps import agent_option, door_options, model_option, module_of, opened, pick_model
from perdure.cli.terminal import brief, count, money, note, printed, progress_bar, say, table, write_json
from perdure.core.jsontext import digest
from perdure.observe import evals, replays
from perdure.observe.cases import load_cases
from perdure.observe.checks import criteria
from perdure.observe.reports import Report, interval

_TEST = '''"""Replays the model replies of {run} against today's code, offline."""

import sys
from importlib import import_module
from pathlib import Path

from perdure.observe import replay

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE / {root}))


def test_{name}():
    app = import_module({module})
    replayed = replay(app, HERE / "{name}.json", live={live}, ignore={ignore})
    assert replayed.same, str(replayed)
'''


@click.command("eval")
@click.argument("file", metavar="CASES", type=click.Path(dir_okay=False, path_type=Path))
@agent_option
@model_option
@click.option("--judge", metavar="PROVIDER:NAME", help="The model that grades. The default is PERDURE_MODEL.")
@click.option("--match", type=click.Choice(["exact", "contains", "judge"]), default="exact", help="For `expected`.")
@click.option("--repeats", type=click.IntRange(1, 10_000), default=1, help="Runs of each case.")
@click.option("--threshold", type=click.FloatRange(0, 1), default=1, help="The share of them that must pass.")
@click.option("--baseline", metavar="BASE", help="`last`, an eval's id, or a file that --json wrote.")
@click.option("--junit", type=click.Path(dir_okay=False, path_type=Path), help="Write JUnit XML to this file.")
@click.option("--concurrency", type=click.IntRange(1, 1_000), default=8, show_default=True)
@click.option("--timeout", type=click.FloatRange(0, min_open=True), default=600, help="Seconds for each run.")
@click.option("--fresh", is_flag=True, help="Start over, rather than resume an eval that was interrupted.")
@door_options
def eval(file: Path, app: str | None, agent: str | None, database: str | None, as_json: bool, **options: Any) -> None:
    """Run an agent on the CASES of a YAML, JSONL, CSV or Python file, and check what it does.

    Exits with 1 if a case fails or the baseline did better. After a crash, the same command resumes.
    """
    # Emptied now, so that a wrong path costs no runs, and an old report cannot pass for this one.
    if junit := options.pop("junit"):
        junit.parent.mkdir(parents=True, exist_ok=True)
        junit.write_bytes(b"")
    if not app and file.suffix == ".py":
        app = str(file)
    elif not app:
        note("No --app is given, so the cases go to a model with no instructions and no tools.", "yellow")
    with opened(database, app) as door:
        cases = load_cases(file)
        if agent:
            cases = [case.model_copy(update={"agent": door.choose(agent).name}) for case in cases]
        default = None if all(case.agent for case in cases) else door.choose(None).name
        if any(criteria(case.model_copy(update={"match": case.match or options["match"]})) for case in cases):
            # Before --model becomes the default, so that comparing models does not change the judge too.
            options["judge"] = pick_model(options["judge"] or models.detect(), lambda said: note(f"Judge · {said}"))
        for name in dict.fromkeys(case.agent or default or "" for case in cases):
            door.prepare_model(name, options["model"])
        version = None if options.pop("fresh") else _version(file)
        with progress_bar() as advance:

            def show(progress: evals.Progress) -> None:
                advance(progress.done, progress.total)
                if trial := progress.trial:
                    mark, style = ("✓", "green") if trial.passed else ("✗", "red")
                    note(f"[{progress.done}/{progress.total}] {mark} {brief(progress.case, 80)}", style)
                elif progress.done:
                    note(f"Resuming: {progress.done} of {count(progress.total, 'run')} are done. --fresh starts over.")

            options |= {"name": file.stem, "runtime": door.runtime, "resume": version, "on_progress": show}
            report = door.sync(evals.evaluate(default, cases, **options))
    if options["baseline"] and not report.baseline:
        note(f"No eval named {file.stem!r} has finished before, so there is no baseline.", "yellow")
    if junit:
        junit.write_bytes(report.to_junit())
    write_json(report.to_json()) if as_json else _print(report)
    sys.exit(0 if report.passed else 1)


def _version(cases: Path) -> str:
    """Changes with the project's code, so that results from before an edit are never mixed with later ones."""
    here = os.getcwd() + os.sep
    loaded = {getattr(module, "__dict__", {}).get("__file__") or "" for module in list(sys.modules.values())}
    own = [Path(name) for name in loaded if name.startswith(here) and "site-packages" not in name]
    own += [Path(name) for name in loaded if name and os.path.dirname(name) == sys.path[0]]  # an app that is elsewhere
    sources = [path.read_bytes().hex() for path in sorted({cases, *own}) if path.is_file()]
    return digest([os.environ.get("PERDURE_MODEL"), *sources])


def _percent(share: float | None) -> str:
    """Only all is 100%, and only none is 0%."""
    return ">99%" if share and 0.99 < share < 1 else "<1%" if share and share < 0.01 else f"{share:.0%}"


def _between(low: float, high: float) -> str:
    return f"{_percent(low)} to {_percent(high)}"


def _print(report: Report) -> None:
    summary, failed = report.summary(), [case for case in report.cases if not case.passed]
    if report.plan.repeats > 1:
        rates = [(case.name, case.passes, len(case.trials)) for case in report.cases]
        table(
            ("case", "passed", "95% interval"), [(name, f"{k}/{n}", _between(*interval(k, n))) for name, k, n in rates]
        )
    for case in failed:
        say(f"\n✗ {case.name}", "bold red")
        for problem in case.problems:
            say(f"    {brief(problem, 1_000)}")
        if run := next((trial.run for trial in case.trials if not trial.passed), None):
            say(f"    {run}", "dim")
    rate = f"pass rate {_percent(report.pass_rate)} (95% interval {_between(*report.interval)})"
    cost = money(summary["cost"]) + (f" and {money(summary['judge_cost'])} to judge" * (summary["judge_cost"] != 0))
    passed = f"{summary['passed_cases']:,} of {count(len(report.cases), 'case')} passed"
    say(f"\n{passed} · {rate} · {cost} · {report.id}", "bold red" if failed else "bold green")
    if compared := report.baseline:
        verdict = "A regression" if compared.regression else "No regression"
        change = f"{compared.change * 100:+.1f} points from {compared.pass_rate:.0%}, p = {compared.p_value:.3f}"
        say(f"{verdict} from {compared.id}: {change}", "bold red" if compared.regression else "")
        for word, names in ("Now fails", compared.regressed), ("Now passes", compared.improved):
            for name in names:
                say(f"  {word}: {brief(name)}")


@click.command()
@click.argument("source", metavar="RUN")
@click.option("--to", type=click.Path(file_okay=False, path_type=Path), default="tests/replays", show_default=True)
@click.option("--name", help="Of the test, in place of the run's id.")
@click.option("--overwrite", is_flag=True, help="Replace a test and a recording of that name, edits and all.")
@click.option("--live", multiple=True, metavar="NAME", help="Really run this tool or step, and compare its result.")
@click.option("--ignore", multiple=True, type=click.Choice(replays.IGNORABLE), help="A kind of difference.")
@door_options
def replay(
    source: str, app: str | None, to: Path, name: str | None, database: str | None, as_json: bool, **options: Any
) -> None:
    """Save RUN as an offline test, replay it against today's code, and show where they part.

    RUN is an id, `last`, or a recording's file, which is only replayed. Exits with 1 if they part.
    """
    if not app:
        raise click.UsageError("Say which code to replay it against, with --app.")
    if name and not (name.isidentifier() and name.isascii()):
        raise click.UsageError("--name becomes part of a function's name, so use letters, digits and underscores.")
    module, recording, overwrite = module_of(app), None, options.pop("overwrite")
    if not source.endswith(".json"):
        with opened(database, app, executes=False) as door:
            recording = door.sync(replays.record(door.runtime, door.get(source).id))
    with redirect_stdout(printed):
        replayed = replays.replay(module, recording or source, **options)
    if recording:
        test = _write_test(module, recording, replayed.run, to, name, options, overwrite)
        note(f"Wrote {test} and its recording, which holds all that was said up to its end. Run it with pytest.", "")
    if as_json:
        write_json({"run": replayed.run, "same": replayed.same, "differences": list(map(str, replayed.differences))})
    else:
        say(str(replayed), "green" if replayed.same else "")
    sys.exit(0 if replayed.same else 1)


def _write_test(
    module: Any, recording: Any, run: str, to: Path, name: str | None, options: dict[str, Any], overwrite: bool
) -> Path:
    name = name or run
    if not name.isidentifier():  # an imported run may have any id
        raise UsageError("This run's id cannot name a test. Give one with --name.")
    dotted, path = module.__name__.removeprefix("_app_"), Path(module.__file__)
    root = path.parents[dotted.count(".") + (path.stem == "__init__")]
    values = {"root": os.path.relpath(root, to), "module": dotted, **options}
    test = _TEST.format(
        run=ascii(run)[1:-1].replace('"', ""), name=name, **{k: json.dumps(v) for k, v in values.items()}
    )
    file = to / f"test_{name}.py"
    texts = {file: test, to / f"{name}.json": json.dumps(recording, indent=1, ensure_ascii=False)}
    for path, text in texts.items():  # both are looked at before either is written
        if not overwrite and path.exists() and path.read_text("utf-8", "replace") != text:
            raise UsageError(
                f"{path} is there already, and differs. Give another --name, or --overwrite to replace it."
            )
    to.mkdir(parents=True, exist_ok=True)
    for path, text in texts.items():
        path.write_text(text, "utf-8")
    return file
