"""How close a search under a budget comes to a full one.

Runs `tune cpp --budget` and a full `tune cpp` over the same shapes, and then times both winners and the default in
fresh `lltm-bench cpp --direct` processes, in turns. The three stages can be run apart, with the same --folder.
"""

import argparse
import json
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


def search(options: argparse.Namespace, stage: str) -> None:
    log = options.folder / f"{stage}.jsonl"
    log.unlink(missing_ok=True)
    limit = ["--budget", str(options.budget)] if stage == "budget" else ["--candidates", "200000"]
    shapes = ["-b", options.batch_size, "-f", options.features, "-s", options.state_size]
    began = time.monotonic()
    printed = run(options, "tune", "cpp", *shapes, *limit, "--no-store", "--log", str(log))
    (options.folder / f"{stage}.txt").write_text(printed)
    counts = re.findall(r"^(\d+) of (\d+) candidates", printed, re.MULTILINE)
    tried = ", ".join(f"{done}/{size}" for done, size in counts)
    print(f"{stage} search: {time.monotonic() - began:.0f} s; tried {tried}")


def winners(options: argparse.Namespace, stage: str) -> dict[str, str]:
    return dict(re.findall(r"^Winner at (\S+): (\S+)$", (options.folder / f"{stage}.txt").read_text(), re.MULTILINE))


def medians(options: argparse.Namespace, shape: str, settings: str, runs: int) -> dict[str, float]:
    batch, features, state = shape.split("x")
    results = options.folder / "timing.json"
    config = "" if settings == "default" else settings
    flags = ["-b", batch, "-f", features, "-s", state, "-r", str(runs), "--direct", f"--config={config}"]
    run(options, "cpp", *flags, "--json", str(results))
    phases = json.loads(results.read_text())["records"][0]["phases"]
    return {phase["name"]: statistics.median(phase["samples"]) for phase in phases}


def confirm(options: argparse.Namespace) -> bool:
    """Prints a Markdown table, and returns whether every ratio is allowed."""
    short, full = winners(options, "budget"), winners(options, "full")
    if not full or short.keys() != full.keys():
        sys.exit(f"the searches chose winners for {list(short)} and for {list(full)}")
    print("| shape | pass | default, us | budget, us | full, us | budget / full | range over rounds |")
    print("|---|---|--:|--:|--:|--:|---|")
    worst = 0.0
    for shape in full:
        entrants = ["default", short[shape], full[shape]]
        runs = max(20, int(0.2 / sum(medians(options, shape, "default", 20).values())))
        rounds = []
        for turn in range(options.rounds):
            order = [(turn + place) % len(entrants) for place in range(len(entrants))]
            rounds.append({place: medians(options, shape, entrants[place], runs) for place in order})
        for name in PASSES:
            times = [1e6 * statistics.median(found[place][name] for found in rounds) for place in range(len(entrants))]
            ratios = [found[1][name] / found[2][name] for found in rounds]
            worst = max(worst, statistics.median(ratios))
            cells = [shape, name, *(f"{value:.1f}" for value in times), f"{statistics.median(ratios):.3f}"]
            print(f"| {' | '.join(cells)} | {min(ratios):.2f} to {max(ratios):.2f} |", flush=True)
    for shape in full:
        print(f"{shape}: budget chose {short[shape]}; full chose {full[shape]}")
    return worst <= ALLOWED_RATIO


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default="target/release/lltm-bench")
    parser.add_argument("-b", "--batch-size", default="1,16,64")
    parser.add_argument("-f", "--features", default="32")
    parser.add_argument("-s", "--state-size", default="128")
    parser.add_argument("--budget", type=float, default=60, help="seconds for all shapes together")
    parser.add_argument("--rounds", type=int, default=9, help="processes for each winner in the confirmation")
    parser.add_argument("--stage", choices=STAGES, help="run only this one")
    parser.add_argument("--folder", type=Path, help="keep logs and rankings here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        options.folder = options.folder or Path(temporary)
        options.folder.mkdir(parents=True, exist_ok=True)
        for stage in [options.stage] if options.stage else STAGES:
            if stage != "confirm":
                search(options, stage)
            elif not confirm(options):
                sys.exit(f"the budget's winner is more than {ALLOWED_RATIO - 1:.0%} slower somewhere")


if __name__ == "__main__":
    main()
