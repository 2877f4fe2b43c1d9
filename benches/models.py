"""Times `lltm-bench models` beside torchvision's networks in PyTorch, and prints a Markdown table.

    scripts/cargo build --release
    scripts/python benches/models.py -b 1 -r 5 --rounds 4

Both sides get a fresh process for each measurement, the same warm-up and the same four phases.
They take turns, and the order flips each round. Exits 1 if a ratio is over the limit.
"""

from __future__ import annotations

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

MODELS = "convnext_tiny,densenet121,efficientnet_b0,efficientnet_v2_s,mobilenet_v3_small,resnet18,wide_resnet50_2"
PHASES = ("forward", "backward", "train", "inference")
WARM_UP_SECONDS = 0.25
LIMIT = 1.05

# The samples of each phase in seconds, and under "memory" the process's peak resident bytes.
Samples = dict[str, list[float]]


def measure_in_pytorch(name: str, batch: int, runs: int) -> Samples:
    """What src/models/workload.rs and src/timing do, in this process."""
    import torch
    import torchvision  # type: ignore[import-untyped]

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
    for _ in range(runs):
        run()
    peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return {**samples, "memory": [1024.0 * int(peak)]}


def theirs(name: str, args: argparse.Namespace) -> Samples:
    command = [sys.executable, __file__, "--pytorch", "--model", name, "-b", str(args.batch), "-r", str(args.runs)]
    samples: Samples = json.loads(subprocess.check_output(command))
    return samples


def ours(name: str, args: argparse.Namespace) -> Samples:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "result.json"
        command = [args.program, "models", "--model", name, "-b", str(args.batch), "-r", str(args.runs)]
        finished = subprocess.run([*command, "--json", path], capture_output=True, text=True, check=False)
        if finished.returncode != 0:
            sys.exit(finished.stderr)
        saved = json.loads(path.read_text())
    (record,) = saved["records"] if isinstance(saved, dict) else saved
    return {phase["name"]: phase["samples"] for phase in record["phases"]} | {"memory": [record["peak_memory_bytes"]]}


def compare(name: str, args: argparse.Namespace) -> bool:
    """Prints the model's row, and says whether it is within the limit."""
    sides = [ours, theirs]
    pooled: dict[object, Samples] = {side: {} for side in sides}
    for _ in range(args.rounds):
        for side in sides:
            for key, values in side(name, args).items():
                pooled[side].setdefault(key, []).extend(values)
        sides.reverse()
    if args.samples:
        with open(args.samples, "a") as file:
            row = {"model": name, "batch": args.batch, "ours": pooled[ours], "pytorch": pooled[theirs]}
            print(json.dumps(row), file=file)
    cells, ratios = [], []
    for key in (*PHASES, "memory"):
        scale = 2**-20 if key == "memory" else 1e3
        our, their = (scale * statistics.median(pooled[side][key]) for side in (ours, theirs))
        digits = 1 if their < 100 else 0
        cells.append(f"{our:.{digits}f} / {their:.{digits}f} ({our / their:.2f})")
        ratios.append(our / their)
    print(f"| `{name}` | {args.batch} | {' | '.join(cells)} |", flush=True)
    return max(ratios) <= LIMIT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODELS, help="a comma list")
    parser.add_argument("-b", "--batch", type=int, default=1)
    parser.add_argument("-r", "--runs", type=int, default=5, help="timed runs in each process")
    parser.add_argument("--rounds", type=int, default=4, help="processes for each side")
    parser.add_argument("--samples", help="append every sample to this file, as lines of JSON")
    parser.add_argument("--program", default=str(Path(__file__).parent.parent / "target/release/lltm-bench"))
    parser.add_argument("--pytorch", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.pytorch:
        print(json.dumps(measure_in_pytorch(args.model, args.batch, args.runs)))
        return
    print("Medians: lltm-bench / PyTorch (ratio)\n")
    print(f"| model | batch | {' | '.join(f'{phase}, ms' for phase in PHASES)} | peak memory, MiB |")
    print("|---" * (len(PHASES) + 3) + "|", flush=True)
    over = [name for name in args.model.split(",") if not compare(name, args)]
    if over:
        sys.exit(f"over {LIMIT} times PyTorch: {', '.join(over)}")


if __name__ == "__main__":
    main()
