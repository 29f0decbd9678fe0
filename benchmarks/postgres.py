"""Run Perdure beside DBOS and LangGraph on a throwaway PostgreSQL, then see how it scales."""

import argparse
import json
import subprocess
import sys

from run import HERE, PYTHON, enter_environment, number, print_table, provider

sys.path.append(str(HERE.parent))

FRAMEWORKS = ["perdure", "dbos", "langgraph"]
DURABLE = [
    ("runs a second, one at a time", max),
    ("runs a second, 50 at once", max),
    ("runs a second, 200 at once on a 200 ms model", max),
    ("client CPU ms a run, one at a time", min),
    ("client CPU ms a run, 50 at once", min),
    ("commits a run, one at a time", min),
    ("commits a run, 50 at once", min),
    ("kB stored for 5 rounds of 2 kB", min),
    ("kB stored for 50 rounds of 2 kB", min),
]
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


def figures(environment, script, *arguments):
    print(script, arguments[0] if script == "durable.py" else "", file=sys.stderr)
    output = subprocess.check_output([PYTHON, HERE / script, *arguments], env=environment, text=True)
    return json.loads(output.splitlines()[-1])


def compare(server, environment, options):
    samples = {name: [] for name in options.frameworks}
    for name in options.frameworks * options.repeat:  # they take turns
        database = server.create_database()
        samples[name].append(figures(environment, "durable.py", name, database, str(options.seconds)))
        server.drop_database(database)
    table = [["", *samples, "vs dbos"]]
    for index, (label, best) in enumerate(DURABLE):
        row = {name: best(sample[index] for sample in found) for name, found in samples.items()}
        ratio = row["perdure"] / row["dbos"] if {"perdure", "dbos"} <= row.keys() else None
        table.append(
            [label, *map(number, row.values()), f"{ratio if best is max else 1 / ratio:.2f}x" if ratio else ""]
        )
    print_table(table)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="compare, scale or both (default: both)")
    parser.add_argument("-f", "--frameworks", nargs="+", choices=FRAMEWORKS, default=FRAMEWORKS)
    parser.add_argument("-r", "--repeat", type=int, default=3, help="processes for each framework (default: 3)")
    parser.add_argument("-s", "--seconds", type=float, default=4, help="for each figure (default: 4)")
    options = parser.parse_args()
    enter_environment()
    from tests.services import Postgres

    with Postgres(fsync=True) as server, provider() as environment:
        if "compare" in options.parts or not options.parts:
            compare(server, environment, options)
        if "scale" in options.parts or not options.parts:
            found = figures(environment, "scale.py", *(server.create_database() for _ in range(3)))
            print_table([["", "perdure"], *([label, number(value)] for label, value in zip(SCALE, found, strict=True))])


if __name__ == "__main__":
    main()
