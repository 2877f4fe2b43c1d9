"""What `--module` adds: the plain PyTorch cell timed by lltm-bench, against the same loop timed here.

The machine's speed drifts within seconds, so lltm-bench and its worker are stopped for each turn of the loop here.
"""

import argparse
import json
import os
import runpy
import signal
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from statistics import median
from time import perf_counter, sleep
from typing import Any

import torch

MODULE = "examples/lltm/python/lltm.py"
BATCH, FEATURES, STATE = 16, 32, 128
RUNS = 10_000
THEIR_TURN_SECONDS = 0.5
# Longer than OpenMP's threads spin after their work.
PAUSE_SECONDS = 0.03
WARM_UP_RUNS, RUNS_PER_TURN = 100, 100
PHASES = ("forward", "backward")
Samples = dict[str, list[float]]


def take_turn(cell: Any, samples: Samples) -> None:
    input, old_h, old_cell = (torch.randn(BATCH, width, requires_grad=True) for width in (FEATURES, STATE, STATE))
    for run in range(WARM_UP_RUNS + RUNS_PER_TURN):
        cell.zero_grad()
        started = perf_counter()
        new_h, new_cell = cell(input, (old_h, old_cell))
        between = perf_counter()
        (new_h.sum() + new_cell.sum()).backward()
        ended = perf_counter()
        if run >= WARM_UP_RUNS:
            samples["forward"].append(between - started)
            samples["backward"].append(ended - between)


def signal_with_worker(process: int, number: int) -> None:
    with suppress(ProcessLookupError, FileNotFoundError):
        os.kill(process, number)
        for child in Path(f"/proc/{process}/task/{process}/children").read_text().split():
            signal_with_worker(int(child), number)


def contest(program: str, path: Path) -> tuple[Samples, Samples]:
    """Through --module, and here."""
    cell = runpy.run_path(MODULE)["LLTM"](FEATURES, STATE)
    here: Samples = {phase: [] for phase in PHASES}
    flags = [f"--module={MODULE}", f"--runs={RUNS}", f"--json={path}", f"--threads={torch.get_num_threads()}"]
    with subprocess.Popen([program, "py", *flags], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as bench:
        while bench.poll() is None:
            signal_with_worker(bench.pid, signal.SIGSTOP)
            take_turn(cell, here)
            sleep(PAUSE_SECONDS)
            signal_with_worker(bench.pid, signal.SIGCONT)
            sleep(THEIR_TURN_SECONDS)
    (record,) = json.loads(path.read_text(encoding="utf-8"))["records"]
    return {phase["name"]: phase["samples"] for phase in record["phases"]}, here


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default="target/release/lltm-bench")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        rounds = [contest(arguments.program, Path(folder, f"{index}.json")) for index in range(arguments.rounds)]
    for phase in PHASES:
        ratios = [median(through[phase]) / median(here[phase]) for through, here in rounds]
        own = 1e6 * median(median(here[phase]) for _, here in rounds)
        print(f"{phase}: {median(ratios):.2f} of {own:.0f} us (rounds from {min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
