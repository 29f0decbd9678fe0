"""Run Perdure beside other agent frameworks, against one mock provider over HTTP.

The first run installs them all in benchmarks/.venv. Figures are the client's CPU time unless their row says
otherwise, and each is the best of the processes and transports tried. Compare them only within one run.
"""

import argparse
import json
import os
import platform
import subprocess
import sys
import time
import venv
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path
from statistics import median, quantiles
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
ENVIRONMENT = HERE / ".venv"
PYTHON = ENVIRONMENT / "bin" / "python"
PEERS = ["pydantic-ai", "openai-agents", "langgraph", "agno"]
FRAMEWORKS = ["floor", "perdure", *PEERS]
TRANSPORTS = ["default", "aiohttp"]


class Row(NamedTuple):
    workload: str
    label: str
    against: str = ""  # "agno" or "best": the peer that the target refers to
    target: float = 0  # how many times less Perdure should take


ROWS = [
    Row("A", "5 streamed rounds, 10 tools, ms", "agno", 5),
    Row("B", "500 tokens in a burst, µs a token", "agno", 5),
    Row("paced", "500 tokens 1 ms apart, µs a token"),
    Row("C", "50 rounds with 2 kB results, ms", "agno", 6),
    Row("D", "200 runs at once, ms a run", "agno", 5),
    Row("D", "peak memory, MB", "agno", 1.5),
    Row("E", "process start to first answer, wall ms", "agno", 2),
    Row("F", "building an agent, µs"),
    Row("G", "building an agent and one answer, ms", "agno", 2),
    Row("durable", "50 at once, only Perdure on SQLite, ms a run", "agno", 2),
    Row("sync-tools", "A with a sync tool, ms", "best", 1),
    Row("parallel", "A with 8 calls a round, ms", "best", 1),
    Row("run-sync", "5 rounds from sync code, ms", "best", 1),
    Row("openai", "A on OpenAI Responses, ms", "best", 4),
    Row("anthropic", "A on Anthropic Messages, ms", "best", 4),
    Row("google", "A on Gemini, ms", "best", 4),
    Row("hooks", "A with ten pass-through hooks, % more"),
]
WORKLOADS = list(dict.fromkeys(row.workload for row in ROWS))
HOOKS_TARGET_PERCENT = 10
OWN_PROCESS = {"D", "E"}  # memory and start-up count everything that came before
ONLY = {
    "openai": ["perdure", *PEERS],
    "anthropic": ["perdure", "pydantic-ai", "langgraph", "agno"],
    "google": ["perdure", "pydantic-ai", "langgraph", "agno"],
    "hooks": ["perdure"],
}
QUICK = {"frameworks": ["perdure", "agno"], "workloads": [*"ABCDEG", "durable"], "repeat": 1}


def install():
    """Build the one environment that every framework runs in, unless it is up to date."""
    requirements, stamp = HERE / "requirements.txt", ENVIRONMENT / "installed.txt"
    project = (HERE.parent / "pyproject.toml").read_text().partition("[project.optional-dependencies]")[0]
    wanted = f"{HERE}\n{requirements.read_text()}{project}"
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Installing the frameworks in {ENVIRONMENT}", file=sys.stderr)
    venv.create(ENVIRONMENT, with_pip=True, symlinks=True)
    if subprocess.call([PYTHON, "-m", "pip", "install", "--quiet", "-r", requirements, "-e", HERE.parent]):
        sys.exit(f"pip could not install the frameworks. Mend what it reports, or delete {ENVIRONMENT}.")
    stamp.write_text(wanted)


def enter_environment():
    """Start this script again under that environment's Python, for one that needs its packages itself."""
    if Path(sys.prefix) != ENVIRONMENT:
        install()
        os.execv(PYTHON, [PYTHON, *sys.argv])


@contextmanager
def provider():
    """Start the mock, and give an environment in which every SDK finds it, and no real key or proxy."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([PYTHON, HERE / "mock_provider.py"], text=True, **pipes) as mock:
        address = mock.stdout.readline().strip() or sys.exit("The mock provider did not start.")
        yield {
            **{name: os.environ[name] for name in ("HOME", "LANG", "LD_LIBRARY_PATH", "PATH") if name in os.environ},
            **dict.fromkeys(["OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GOOGLE_API_KEY"], "not-a-key"),
            "OPENAI_BASE_URL": f"{address}/v1",
            "ANTHROPIC_BASE_URL": address,
            "GOOGLE_GEMINI_BASE_URL": address,
            "NO_PROXY": "*",
        }


def processes(options):
    """Each process to start. Frameworks take turns, so that a busy minute does not fall on one of them."""
    shared = [name for name in options.workloads if name not in OWN_PROCESS]
    alone = [[name] for name in options.workloads if name in OWN_PROCESS]
    # One cold start is a single sample, and the first may have to compile or read from disk.
    for group in [shared, *alone, *[["E"]] * 2 * ("E" in options.workloads)] * options.repeat:
        for framework in options.frameworks:
            if names := [name for name in group if framework in ONLY.get(name, FRAMEWORKS)]:
                for transport in options.transports if framework in PEERS else ["default"]:
                    yield framework, transport, names


def measure(environment, seconds, framework, transport, names):
    """Run one process, and return each workload's `figures` or `error`."""
    command = [PYTHON, HERE / "workloads.py", framework.replace("-", "_"), transport, str(seconds), *names]
    environment = environment | {"BENCHMARK_STARTED": str(time.time())}
    try:
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    except subprocess.TimeoutExpired:
        return {name: {"error": "no result in 600 s"} for name in names}
    outcomes = [json.loads(line) for line in done.stdout.splitlines() if line.startswith('{"workload"')]
    crash = {"error": done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"}
    return dict.fromkeys(names, crash) | {outcome["workload"]: outcome for outcome in outcomes}


def verdict(row, figures):
    """The cells that compare Perdure with its peers."""
    ours = figures.get("perdure")
    if ours is None:
        return ["", "", ""]
    if row.workload == "hooks":
        return [
            "",
            "",
            f"under {HOOKS_TARGET_PERCENT}%: {'met' if ours < HOOKS_TARGET_PERCENT else 'MISSED'}",
        ]
    peers = {name: figures[name] / ours for name in PEERS if name in figures}
    ratios = {"best": min(peers.values(), default=None), "agno": peers.get("agno")}
    target = ""
    if ratio := ratios.get(row.against):
        target = f"{row.target}x {row.against}: {'met' if ratio >= row.target else 'MISSED'}"
    return [*(f"{ratio:.2f}x" if ratio else "" for ratio in ratios.values()), target]


def report(options, samples):
    table = [["workload", *options.frameworks, "vs best", "vs agno", "target"]]
    for row in ROWS:
        # Noise only adds to a cost, but moves a difference of two costs either way.
        summary = median if row.workload == "hooks" else min
        if figures := {name: summary(values) for name, values in samples[row].items()}:
            cells = [number(figures[name]) if name in figures else "-" for name in options.frameworks]
            table.append([f"{row.workload}: {row.label}", *cells, *verdict(row, figures)])
    print_table(table)
    python = subprocess.check_output([PYTHON, "--version"], text=True).strip()
    print(f"\n{python}, {platform.system()} {platform.machine()}, {os.cpu_count()} cores.")
    print("Less is better. A ratio is a peer's figure over Perdure's; 'best' is the best peer in that row.")


def paired(turns, over, under):
    """The median ratio of two figures that were taken one after the other, and its quartiles.

    A shared machine's speed drifts by more than the margins at stake, and this way the drift falls on both.
    """
    low, middle, high = quantiles([turn[over] / turn[under] for turn in turns] * 2, method="inclusive")
    return f"{middle:.2f}x ({low:.2f} to {high:.2f})"


def print_table(table):
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    table.insert(1, ["-" * width for width in widths])
    for label, *cells in table:
        print("|", " | ".join([label.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]), "|")


def number(value):
    return f"{value:.3g}" if value < 100 else f"{value:.0f}"


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("-f", "--frameworks", nargs="+", choices=FRAMEWORKS, metavar="NAME", help=" ".join(FRAMEWORKS))
    add("-w", "--workloads", nargs="+", choices=WORKLOADS, metavar="NAME", help=" ".join(WORKLOADS))
    add("-t", "--transports", nargs="+", choices=TRANSPORTS, help="the peers' HTTP clients (default: both)")
    add("-r", "--repeat", type=int, help="processes for each figure and transport (default: 3)")
    add("-s", "--seconds", type=float, default=0.5, help="least time to sample a workload (default: 0.5)")
    add("-q", "--quick", action="store_true", help="Perdure and Agno on the main workloads, once")
    parser.set_defaults(frameworks=FRAMEWORKS, workloads=WORKLOADS, transports=TRANSPORTS, repeat=3)
    if parser.parse_args().quick:
        parser.set_defaults(**QUICK)
    return parser.parse_args()


def main():
    options = parse()
    install()
    samples, failures, plan = defaultdict(lambda: defaultdict(list)), {}, list(processes(options))
    with provider() as environment:
        for count, (framework, transport, names) in enumerate(plan, 1):
            print(f"[{count}/{len(plan)}] {framework} ({transport}): {' '.join(names)}", file=sys.stderr)
            for name, outcome in measure(environment, options.seconds, framework, transport, names).items():
                if "error" in outcome:
                    failures[f"{framework} ({transport}) failed {name}"] = outcome["error"]
                    continue
                rows = [row for row in ROWS if row.workload == name]
                for row, figure in zip(rows, outcome["figures"], strict=True):
                    samples[row][framework].append(figure)
    report(options, samples)
    for what, error in failures.items():
        print(f"{what}: {error[:300]}")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
