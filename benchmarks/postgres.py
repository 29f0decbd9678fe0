"""Run Perdure beside DBOS and LangGraph on a throwaway PostgreSQL, then see how it scales."""

import argparse
import json
import math
import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack
from statistics import median
from subprocess import PIPE

from run import HERE, PYTHON, enter_environment, number, paired, print_table, provider

sys.path.append(str(HERE.parent))

FRAMEWORKS = ["perdure", "dbos", "langgraph"]
LOADS = {"one at a time": (1, 0.5), "50 at once": (50, 2), "200 at once on a 200 ms model": (200, 4, 200)}
"""The arguments of `durable.throughput`: runs at once, the seconds of one turn, and the model's milliseconds."""
THROUGHPUT = "runs a second", "worker CPU ms a run", "commits a run"
STORED = {"5 rounds of 2 kB": (5, 40), "50 rounds of 2 kB": (50, 5)}
SCALE = [
    "submit to start on an idle worker in another process, median ms",
    "that worker's idle CPU, % of a core",
    "runs a second with no waiting runs",
    "runs a second with 100,000 waiting",
    "worker's memory with no waiting runs, MB",
    "worker's memory with 100,000 waiting, MB",
    "one claim with 1,000 stored runs, ms",
    "one claim with 1,000,000 stored runs, ms",
]


def compare(server, environment, options):
    def start(name):
        command = [PYTHON, HERE / "durable.py", name, server.create_database()]
        return stack.enter_context(subprocess.Popen(command, env=environment, stdin=PIPE, stdout=PIPE, text=True))

    def turn(*request):
        """Each figure of a measure, for each framework."""
        for name, process in processes.items():
            print(json.dumps(request), file=process.stdin, flush=True)
            answers[name] = json.loads(process.stdout.readline() or sys.exit(f"{name} failed."))
        return [dict(zip(answers, figures, strict=True)) for figures in zip(*answers.values(), strict=True)]

    rows, answers = defaultdict(list), {}
    for _ in range(options.repeat):
        with ExitStack() as stack:
            processes = {name: start(name) for name in options.frameworks}
            for load, arguments in LOADS.items():
                for _ in range(math.ceil(options.seconds / arguments[1])):
                    for what, figures in zip(THROUGHPUT, turn("throughput", *arguments), strict=True):
                        rows[what, load].append(figures)
            for size, arguments in STORED.items():
                rows["kB stored", size] += turn("stored_kilobytes", *arguments)
    table = [["", *options.frameworks, "vs dbos"]]
    for (what, load), turns in sorted(rows.items(), key=lambda row: row[0][0], reverse=True):
        pair = ("perdure", "dbos") if what == THROUGHPUT[0] else ("dbos", "perdure")
        ratio = paired(turns, *pair) if set(pair) <= set(options.frameworks) else ""
        table.append([f"{what}, {load}", *(number(median(t[name] for t in turns)) for name in turns[0]), ratio])
    print_table(table)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="compare, scale or both (default: both)")
    parser.add_argument("-f", "--frameworks", nargs="+", choices=FRAMEWORKS, default=FRAMEWORKS)
    parser.add_argument("-r", "--repeat", type=int, default=3, help="processes for each framework (default: 3)")
    parser.add_argument("-s", "--seconds", type=float, default=6, help="for each load, in turns (default: 6)")
    options = parser.parse_args()
    enter_environment()
    from tests.services import Postgres

    with Postgres(fsync=True) as server, provider() as environment:
        if "compare" in options.parts or not options.parts:
            compare(server, environment, options)
        if "scale" in options.parts or not options.parts:
            command = [PYTHON, HERE / "scale.py", *(server.create_database() for _ in range(3))]
            found = json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])
            print_table([["", "perdure"], *([label, number(value)] for label, value in zip(SCALE, found, strict=True))])


if __name__ == "__main__":
    main()
