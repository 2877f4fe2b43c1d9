"""Times `lltm-bench models` beside torchvision's networks in PyTorch, and prints a Markdown table.

    scripts/cargo build --release
    scripts/python benches/models.py -b 1 -r 12

Each side gets a fresh process for each model, the same warm-up and the same four phases. A machine's
speed drifts by more than the limit, so the two processes take turns, one run each, and a ratio is
the median over these pairs of runs. Exits 1 if a ratio is over the limit.
"""

from __future__ import annotations

import argparse
import json
import re
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

MODELS = "convnext_tiny,densenet121,efficientnet_b0,efficientnet_v2_s,mobilenet_v3_small,resnet18,wide_resnet50_2"
PHASES = ("forward", "backward", "train", "inference")
WARM_UP_SECONDS = 0.25
LIMIT = 1.05

# Lets the OpenMP workers of the side that has just run stop spinning.
SETTLE_SECONDS = 0.03

# The samples of each phase in seconds, and under "memory" the process's peak resident bytes.
Samples = dict[str, list[float]]


def serve_pytorch(name: str, batch: int, runs: int) -> None:
    """What a paced job of `lltm-bench models` does and says, in PyTorch."""
    import torch
    import torchvision  # type: ignore[import-untyped]

    line = socket.socket(fileno=0).makefile("rw")
    line.readline()
    torch.manual_seed(42)
    model = torchvision.models.get_model(name)
    images = torch.randn(batch, 3, 224, 224)
    parameters = list(model.parameters())
    samples: Samples = {phase: [] for phase in PHASES}

    def timed(phase: str, work: Callable[[], Any]) -> Any:
        started = time.perf_counter()
        result = work()
        samples[phase].append(time.perf_counter() - started)
        return result

    def run() -> None:
        model.train()
        output = timed("forward", lambda: model(images))
        timed("backward", lambda: torch.autograd.grad(output, parameters, torch.ones_like(output)))
        output = None
        timed("train", lambda: torch.autograd.grad((model(images) - 1).sum(), parameters))
        model.eval()
        with torch.no_grad():
            timed("inference", lambda: model(images))

    began = time.perf_counter()
    while time.perf_counter() - began < WARM_UP_SECONDS:
        run()
    for taken in samples.values():
        taken.clear()
    for done in range(1, runs + 1):
        run()
        print(json.dumps({"Progress": {"runs_done": done, "runs_planned": runs}}), file=line, flush=True)
        line.readline()
    peak = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    phases = [{"name": phase, "samples": taken} for phase, taken in samples.items()]
    print(json.dumps({"Done": {"phases": phases, "peak_memory_bytes": peak}}), file=line, flush=True)


class Side:
    """A worker, as src/worker/protocol.rs describes it. It warms up and makes its first run at once, and each later
    run when told to."""

    def __init__(self, command: list[str]) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(command, stdin=theirs.fileno())
        self.line = ours.makefile("rw")
        self.samples: Samples = {}
        self.take_turn()

    def take_turn(self) -> None:
        time.sleep(SETTLE_SECONDS)
        print(json.dumps("Go"), file=self.line, flush=True)
        message: dict[str, Any] = next((reply for reply in map(json.loads, self.line) if reply != "Alive"), {})
        if done := message.get("Done"):
            self.samples = {phase["name"]: phase["samples"] for phase in done["phases"]}
            self.samples["memory"] = [done["peak_memory_bytes"]]
            self.process.wait()
        elif "Progress" not in message:
            sys.exit(f"{self.process.args!r} failed: {message}")


def compare(name: str, args: argparse.Namespace) -> bool:
    """Prints the model's row, and says whether it is within the limit."""
    shared = ["--model", name, "-b", str(args.batch), "-r", str(args.runs)]
    theirs = Side([sys.executable, __file__, "--pytorch", *shared])
    ours = Side([args.program, "models", "--job=0", "--paced", *shared])
    while running := [side for side in (theirs, ours) if not side.samples]:
        for side in running:
            side.take_turn()
    if args.samples:
        with open(args.samples, "a") as file:
            row = {"model": name, "batch": args.batch, "ours": ours.samples, "pytorch": theirs.samples}
            print(json.dumps(row), file=file)
    cells, ratios = [], []
    for key in (*PHASES, "memory"):
        scale = 2**-20 if key == "memory" else 1e3
        our, their = (scale * statistics.median(side.samples[key]) for side in (ours, theirs))
        digits = 1 if their < 100 else 0
        ratios.append(statistics.median(a / b for a, b in zip(ours.samples[key], theirs.samples[key], strict=True)))
        cells.append(f"{our:.{digits}f} / {their:.{digits}f} ({ratios[-1]:.2f})")
    print(f"| `{name}` | {args.batch} | {' | '.join(cells)} |", flush=True)
    return max(ratios) <= LIMIT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODELS, help="a comma list")
    parser.add_argument("-b", "--batch", type=int, default=1)
    parser.add_argument("-r", "--runs", type=int, default=12, help="pairs of timed runs, up to 100")
    parser.add_argument("--samples", help="append every sample to this file, as lines of JSON")
    parser.add_argument("--program", default=str(Path(__file__).parent.parent / "target/release/lltm-bench"))
    parser.add_argument("--pytorch", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not 1 <= args.runs <= 100:
        parser.error("--runs must be 1 to 100: lltm-bench reports, and so pauses, at most 100 times")
    if args.pytorch:
        serve_pytorch(args.model, args.batch, args.runs)
        return
    print("Medians: lltm-bench / PyTorch (ratio)\n")
    print(f"| model | batch | {' | '.join(f'{phase}, ms' for phase in PHASES)} | peak memory, MiB |")
    print("|---" * (len(PHASES) + 3) + "|", flush=True)
    over = [name for name in args.model.split(",") if not compare(name, args)]
    if over:
        sys.exit(f"over {LIMIT} times PyTorch: {', '.join(over)}")


if __name__ == "__main__":
    main()
