"""How often `compare` cries wolf, and how often it catches a real slowdown.

Each round starts three processes, in a rotating order: the same command twice, and once with a sequence that is a
quarter longer. That one's file is relabelled with the shorter length, so `compare` sees the same work done more slowly.

    python3 benches/compare.py [--rounds 20] [--keep FOLDER] [-- ARGUMENTS OF lltm-bench]
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

PROGRAM = os.environ.get("LLTM_BENCH", "target/release/lltm-bench")
STEPS = {"old": 16, "same": 16, "slow": 20}
PHASES = ("forward", "backward")
MOST_FALSE_ALARMS = 1 / 20
LEAST_CAUGHT = 18 / 20


def measure(arguments: list[str], steps: int, path: Path) -> None:
    command = [PROGRAM, *arguments, "--steps", str(steps), "--json", str(path)]
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    if finished.returncode != 0:
        sys.exit(finished.stderr)
    results = json.loads(path.read_text())
    results["records"][0]["steps"] = STEPS["old"]
    path.write_text(json.dumps(results))


def is_regression(old: Path, new: Path) -> bool:
    finished = subprocess.run([PROGRAM, "compare", old, new], capture_output=True, text=True, check=False)
    if finished.returncode not in (0, 1):
        sys.exit(finished.stderr)
    return finished.returncode == 1


def median_seconds(path: Path, phase: str) -> float:
    phases = json.loads(path.read_text())["records"][0]["phases"]
    return float(statistics.median(next(found["samples"] for found in phases if found["name"] == phase)))


def run(arguments: list[str], rounds: int, folder: Path) -> bool:
    names = list(STEPS)
    files = [{name: folder / f"{index:02}-{name}.json" for name in names} for index in range(rounds)]
    for index, paths in enumerate(files):
        for name in names[index % 3 :] + names[: index % 3]:
            measure(arguments, STEPS[name], paths[name])
    for phase in PHASES:
        for name in ("same", "slow"):
            ratios = [median_seconds(paths[name], phase) / median_seconds(paths["old"], phase) for paths in files]
            print(
                f"{phase:8} {name} over old: median {statistics.median(ratios):.2f}, "
                f"from {min(ratios):.2f} to {max(ratios):.2f}"
            )
    false_alarms = sum(is_regression(paths["old"], paths["same"]) for paths in files)
    caught = sum(is_regression(paths["old"], paths["slow"]) for paths in files)
    most, least = math.floor(MOST_FALSE_ALARMS * rounds), math.ceil(LEAST_CAUGHT * rounds)
    print(f"identical runs called a regression: {false_alarms} of {rounds} (target: at most {most})")
    print(f"slowdowns caught: {caught} of {rounds} (target: at least {least})")
    return false_alarms <= most and caught >= least


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the result files here")
    parser.add_argument("arguments", nargs="*", default=["cpp"], help="what to time (default: cpp)")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        return 0 if run(options.arguments, options.rounds, folder) else 1


if __name__ == "__main__":
    sys.exit(main())
