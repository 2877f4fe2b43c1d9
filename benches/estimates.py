"""Holds the estimates of `--card` against times that were recorded on a real card.

    estimates.py run --card NAME --recorded FILE.csv --time COLUMN --unit us --save OUT.json -- COMMAND...
    estimates.py report OUT.json... [--plot FILE.svg]

`run` estimates one command for each row. In the command and in --build, {COLUMN} stands for the row's value. Only the
kernels that the command launches count, so it should launch what was timed, once.
"""

from __future__ import annotations

import argparse
import csv
import html
import itertools
import json
import math
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path

UNITS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
FIRST_CHOICES = 5
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")


@dataclass
class Row:
    recorded: float
    estimated: float
    limiter: str
    # For each counter, ours over the card's.
    counter_ratios: dict[str, float]


def filled(template: str, values: dict[str, str], quote: bool = False) -> str:
    def value(found: re.Match[str]) -> str:
        if found[1] not in values:
            return found[0]
        return shlex.quote(values[found[1]]) if quote else values[found[1]]

    return re.sub(r"\{([^{}]+)\}", value, template)


def number(values: dict[str, str], column: str) -> float:
    try:
        return float(values[column])
    except KeyError:
        sys.exit(f"there is no column {column!r}; the file has {', '.join(values)}")
    except (TypeError, ValueError):
        sys.exit(f"column {column!r} holds {values[column]!r}, which is not a number")


def estimate(args: argparse.Namespace, values: dict[str, str]) -> Row:
    recorded = number(values, args.time) * UNITS[args.unit]
    if not 0 < recorded < math.inf:
        sys.exit(f"column {args.time!r} holds {values[args.time]!r}, which is not a time")
    with tempfile.TemporaryDirectory() as folder:
        values = {**values, "scratch": folder}
        profile = Path(folder, "profile.json")
        emulate = [*shlex.split(args.emulator), "--card", args.card]
        builds = [[*emulate, "--", "sh", "-c", filled(args.build, values, quote=True)]] if args.build else []
        command = [filled(word, values) for word in args.command]
        for words in [*builds, [*emulate, "--sample", "--profile", str(profile), "--", *command]]:
            ended = subprocess.run(words, capture_output=True, text=True, check=False)
            if ended.returncode != 0:
                sys.exit(f"{shlex.join(words)} exited with {ended.returncode}:\n{ended.stderr}")
        kernels = json.loads(profile.read_text())["kernels"]
    if not kernels:
        sys.exit(f"{shlex.join(command)} launched no kernel")
    ratios = {}
    for counter, columns in (pair.split("=", 1) for pair in args.counter):
        if theirs := sum(number(values, column) for column in columns.split("+")):
            ratios[counter] = sum(kernel[counter] for kernel in kernels) / theirs
    longest = max(kernels, key=lambda kernel: kernel["estimated_seconds"])
    return Row(recorded, sum(kernel["estimated_seconds"] for kernel in kernels), longest["limiter"], ratios)


def ranks(values: Sequence[float]) -> list[float]:
    """Ties share the mean of their places."""
    return [sum(other < value for other in values) + (values.count(value) - 1) / 2 for value in values]


def median_error(ratios: Sequence[float]) -> float:
    return statistics.median(abs(ratio - 1) for ratio in ratios)


def figures(rows: list[Row]) -> dict[str, str]:
    ratios = [row.estimated / row.recorded for row in rows]
    error = median_error(ratios)
    chosen = sorted(rows, key=lambda row: row.estimated)[:FIRST_CHOICES]
    # These are the pairs of which `profile --versus` would call one faster.
    called = [(a, b) for a, b in itertools.permutations(rows, 2) if b.estimated > a.estimated * (1 + error)]
    found = {"rows": str(len(rows)), "median error": f"{error:.1%}", "median ratio": f"{statistics.median(ratios):.2f}"}
    try:
        correlation = statistics.correlation(
            ranks([row.estimated for row in rows]), ranks([row.recorded for row in rows])
        )
        found["rank correlation"] = f"{correlation:.3f}"
    except statistics.StatisticsError:
        found["rank correlation"] = "undefined"
    loss = min(row.recorded for row in chosen) / min(row.recorded for row in rows) - 1
    found[f"best of {FIRST_CHOICES} over best"] = f"+{loss:.1%}"
    found["verdicts right"] = (
        f"{sum(a.recorded < b.recorded for a, b in called) / len(called):.1%}" if called else "none"
    )
    for counter in sorted({counter for row in rows for counter in row.counter_ratios}):
        own = [row.counter_ratios[counter] for row in rows if counter in row.counter_ratios]
        found[f"{counter} error"] = f"{median_error(own):.1%}"
    return found


def print_table(sets: dict[str, list[Row]]) -> None:
    table = {name: figures(rows) for name, rows in sets.items()}
    columns = list(dict.fromkeys(column for found in table.values() for column in found))
    print("| | " + " | ".join(columns) + " |\n|---|" + "--:|" * len(columns))
    for name, found in table.items():
        print(f"| {name} | " + " | ".join(found.get(column, "") for column in columns) + " |")


def plot(sets: dict[str, list[Row]]) -> str:
    left, top, side = 70, 10, 440
    times = [time for rows in sets.values() for row in rows for time in (row.recorded, row.estimated)]
    low, high = math.log10(min(times)) - 0.1, math.log10(max(times)) + 0.1

    def x(seconds: float) -> float:
        return round(left + side * (math.log10(seconds) - low) / (high - low), 1)

    def y(seconds: float) -> float:
        return round(top + side + left - x(seconds), 1)

    parts = ['<rect width="100%" height="100%" fill="white"/>']
    for power, multiple in itertools.product(range(math.floor(low), math.ceil(high)), (1, 3)):
        if low <= math.log10(tick := multiple * 10.0**power) <= high:
            label = f"{tick * 1e3:g}"
            parts.append(f'<path d="M{x(tick)} {top}v{side}M{left} {y(tick)}h{side}" stroke="#eee"/>')
            parts.append(f'<text x="{x(tick)}" y="{top + side + 18}" text-anchor="middle">{label}</text>')
            parts.append(f'<text x="{left - 8}" y="{y(tick) + 4}" text-anchor="end">{label}</text>')
    parts.append(f'<path d="M{left} {top + side}l{side} -{side}" stroke="#888"/>')
    parts.append(f'<text x="{left + side / 2}" y="{top + side + 40}" text-anchor="middle">recorded, ms</text>')
    parts.append(
        f'<text transform="translate(18 {top + side / 2}) rotate(-90)" text-anchor="middle">estimated, ms</text>'
    )
    for index, ((name, rows), colour) in enumerate(zip(sets.items(), itertools.cycle(COLOURS))):
        dots = "".join(f'<circle cx="{x(row.recorded)}" cy="{y(row.estimated)}" r="2.5"/>' for row in rows)
        legend = f'<text x="{left + side + 14}" y="{top + 20 + 20 * index}">● {html.escape(name)}</text>'
        parts.append(f'<g fill="{colour}"><g fill-opacity="0.7">{dots}</g>{legend}</g>')
    head = '<svg xmlns="http://www.w3.org/2000/svg" width="740" height="500" font-family="sans-serif" font-size="13">'
    return "\n".join([head, *parts, "</svg>\n"])


def run(args: argparse.Namespace) -> None:
    with open(args.recorded, encoding="utf-8-sig", newline="") as file:
        recorded = list(itertools.islice(csv.DictReader(file, skipinitialspace=True), args.rows))
    if not recorded:
        sys.exit(f"{args.recorded} has no rows")
    with ThreadPoolExecutor(args.jobs) as pool:
        rows = list(pool.map(lambda values: estimate(args, values), recorded))
    if args.save:
        args.save.write_text(json.dumps([asdict(row) for row in rows]))
    print_table({args.recorded.stem: rows})


def report(args: argparse.Namespace) -> None:
    sets = {path.stem: [Row(**row) for row in json.loads(path.read_text())] for path in args.saved}
    print_table(sets)
    if args.plot:
        args.plot.write_text(plot(sets))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    actions = parser.add_subparsers(required=True)
    running = actions.add_parser("run", help="estimate each row of a file, and print the figures")
    running.add_argument("--card", required=True)
    running.add_argument("--recorded", type=Path, required=True, metavar="FILE.csv")
    running.add_argument("--time", required=True, metavar="COLUMN")
    running.add_argument("--unit", choices=UNITS, required=True)
    running.add_argument("--rows", type=int, help="only the first so many")
    running.add_argument("--build", metavar="SHELL", help="run before each command; {scratch} is a folder for the row")
    running.add_argument("--counter", action="append", default=[], metavar="COUNTER=COLUMN[+COLUMN]")
    running.add_argument("--emulator", default="target/release/lltm-emulate", metavar="COMMAND")
    running.add_argument("--jobs", type=int, default=1)
    running.add_argument("--save", type=Path, metavar="OUT.json")
    running.add_argument("command", nargs="+")
    running.set_defaults(action=run)
    reporting = actions.add_parser("report", help="print the figures of saved runs")
    reporting.add_argument("saved", type=Path, nargs="+")
    reporting.add_argument("--plot", type=Path, metavar="FILE.svg")
    reporting.set_defaults(action=report)
    args = parser.parse_args()
    try:
        args.action(args)
    except (OSError, UnicodeError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
