"""How close a search under a budget comes to a full one.

Runs `tune cpp --budget` and a full `tune cpp` over the same shapes, and then times their winners and the default in
fresh `lltm-bench cpp --direct` processes, in turns. The three stages can be run apart, with the same --folder.
"""

import argparse
import csv
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PASSES = ("forward", "backward")
STAGES = ("budget", "full", "confirm")
ALLOWED_RATIO = 1.05


def run(options: argparse.Namespace, *arguments: str) -> str:
    environment = {**os.environ, "LLTM_CACHE_DIR": str(options.folder / "cache")}
    return subprocess.run(
        [options.program, *arguments], env=environment, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def search(options: argparse.Namespace, name: str) -> None:
    """`name` is `full`, or a budget in seconds."""
    log = options.folder / f"{name}.jsonl"
    log.unlink(missing_ok=True)
    limit = ["--candidates", "200000"] if name == "full" else ["--budget", name]
    shapes = ["-b", options.batch_size, "-f", options.features, "-s", options.state_size]
    began = time.monotonic()
    printed = run(options, "tune", "cpp", *shapes, *limit, "--no-store", "--log", str(log))
    (options.folder / f"{name}.txt").write_text(printed)
    counts = re.findall(r"^(\d+) of (\d+) candidates", printed, re.MULTILINE)
    tried = ", ".join(f"{done}/{size}" for done, size in counts)
    print(f"search {name}: {time.monotonic() - began:.0f} s; tried {tried}")


def winners(options: argparse.Namespace, name: str) -> dict[str, str]:
    return dict(re.findall(r"^Winner at (\S+): (\S+)$", (options.folder / f"{name}.txt").read_text(), re.MULTILINE))


def medians(options: argparse.Namespace, shape: str, settings: str, runs: int) -> dict[str, float]:
    batch, features, state = shape.split("x")
    results = options.folder / "timing.csv"
    config = "" if settings == "default" else settings
    flags = ["-b", batch, "-f", features, "-s", state, "-r", str(runs), "--direct", f"--config={config}"]
    run(options, "cpp", *flags, "--csv", str(results))
    return {row["phase"]: float(row["median_s"]) for row in csv.DictReader(results.read_text().splitlines())}


def confirm(options: argparse.Namespace) -> bool:
    """Prints a Markdown table, and returns whether every ratio is allowed."""
    chosen = {name: winners(options, name) for name in ("full", *options.budget)}
    if not chosen["full"] or any(found.keys() != chosen["full"].keys() for found in chosen.values()):
        sys.exit(f"not every search chose a winner at every shape: {chosen}")
    columns = ["default, us", "full search, us", *(f"budget {budget} / full (range)" for budget in options.budget)]
    print(f"| shape | pass | {' | '.join(columns)} |\n|---|---|{'--:|' * len(columns)}")
    worst = 0.0
    for shape in chosen["full"]:
        entrants = [("default", "default"), *((name, found[shape]) for name, found in chosen.items())]
        runs = max(20, int(0.2 / sum(medians(options, shape, "default", 20).values())))
        rounds = []
        for _ in range(options.rounds):
            rounds.append({name: medians(options, shape, settings, runs) for name, settings in entrants})
            entrants = entrants[1:] + entrants[:1]
        for phase in PASSES:
            times = [statistics.median(found[name][phase] for found in rounds) for name in ("default", "full")]
            cells = [f"{1e6 * seconds:.1f}" for seconds in times]
            for budget in options.budget:
                ratios = [found[budget][phase] / found["full"][phase] for found in rounds]
                worst = max(worst, statistics.median(ratios))
                cells.append(f"{statistics.median(ratios):.3f} ({min(ratios):.2f} to {max(ratios):.2f})")
            print(f"| {shape} | {phase} | {' | '.join(cells)} |", flush=True)
    for name, found in chosen.items():
        print(f"search {name} chose {found}")
    return worst <= ALLOWED_RATIO


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default="target/release/lltm-bench")
    parser.add_argument("-b", "--batch-size", default="1,16,64")
    parser.add_argument("-f", "--features", default="32")
    parser.add_argument("-s", "--state-size", default="128")
    parser.add_argument("--budget", nargs="+", default=["60"], help="seconds for all shapes together")
    parser.add_argument("--rounds", type=int, default=25, help="processes for each winner in the confirmation")
    parser.add_argument("--stage", choices=STAGES, help="run only this one")
    parser.add_argument("--folder", type=Path, help="keep logs and rankings here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        options.folder = options.folder or Path(temporary)
        options.folder.mkdir(parents=True, exist_ok=True)
        for stage in [options.stage] if options.stage else STAGES:
            if stage != "confirm":
                for name in options.budget if stage == "budget" else ["full"]:
                    search(options, name)
            elif not confirm(options):
                sys.exit(f"a budget's winner is more than {ALLOWED_RATIO - 1:.0%} slower somewhere")


if __name__ == "__main__":
    main()
