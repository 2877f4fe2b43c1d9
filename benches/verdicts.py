"""How often each method gives a verdict on identical work, and how often it finds a real slowdown.

--versus gets the plain PyTorch cell, and a copy whose forward takes 5% longer. The two methods of `compare` get `cpp`,
and a longer sequence that is relabelled with the shorter length. Each of their runs is compared with the one before.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

PROGRAM = os.environ.get("LLTM_BENCH", "target/release/lltm-bench")
SLOWDOWNS = {"versus": 0.05, "processes": 0.25, "files": 0.5}
STEPS = 32
MODULE = """
import runpy, time
class LLTM(runpy.run_path("examples/lltm/python/lltm.py")["LLTM"]):
    def __call__(self, input, state):
        began = time.perf_counter()
        outputs = super().__call__(input, state)
        end = began + (time.perf_counter() - began) * {factor}
        while time.perf_counter() < end:
            pass
        return outputs
"""
# By phase.
Verdicts = dict[str, str]


def run(*arguments: str | Path) -> Verdicts:
    finished = subprocess.run([PROGRAM, *arguments], capture_output=True, text=True, check=False)
    if finished.returncode != 0 and "regression" not in finished.stderr:
        sys.exit(finished.stderr)
    rows = [[cell.strip() for cell in line.split("|")] for line in finished.stdout.splitlines() if line[:2] == "| "]
    return {row[rows[0].index("phase")]: row[rows[0].index("verdict")] for row in rows[1:]}


def in_turns(folder: Path, trial: int, slowdown: float, flags: list[str]) -> Verdicts:
    first, second = folder / "first.py", folder / "second.py"
    first.write_text(MODULE.format(factor=1.0))
    second.write_text(MODULE.format(factor=1.0 + slowdown))
    saved = folder / f"versus-{slowdown}-{trial}.json"
    return run("all", "--module", first, "--versus", second, "--markdown", "--json", saved, *flags)


def measure(path: Path, slowdown: float, flags: list[str]) -> Path:
    run("cpp", "--steps", str(round(STEPS * (1 + slowdown))), "--json", path, *flags)
    results = json.loads(path.read_text())
    results["records"][0]["steps"] = STEPS
    path.write_text(json.dumps(results))
    return path


def trials(method: str, folder: Path, options: argparse.Namespace) -> Iterator[tuple[float, Verdicts]]:
    flags = options.flags + (["--processes", "5"] if method == "processes" else [])
    old = None if method == "versus" else measure(folder / f"{method}-start.json", 0, flags)
    for trial in range(max(options.identical, options.slower)):
        wanted = {SLOWDOWNS[method]: trial < options.slower, 0.0: trial < options.identical or old is not None}
        for slowdown in (slowdown for slowdown, is_wanted in wanted.items() if is_wanted):
            if old is None:
                yield slowdown, in_turns(folder, trial, slowdown, flags)
                continue
            new = measure(folder / f"{method}-{slowdown}-{trial}.json", slowdown, flags)
            yield slowdown, run("compare", "--markdown", old, new)
            old = old if slowdown else new


def report(method: str, folder: Path, options: argparse.Namespace) -> None:
    counts: Counter[str] = Counter()
    longest, began = 0.0, time.monotonic()
    for slowdown, verdicts in trials(method, folder, options):
        longest, began = max(longest, time.monotonic() - began), time.monotonic()
        found = set(verdicts.values())
        if slowdown:
            is_found = verdicts["forward"] == "slower" if method == "versus" else "slower" in found
            counts.update(slower=1, found=is_found, reversed="faster" in found)
        else:
            counts.update(identical=1, false=bool(found & {"faster", "slower"}))
    print(
        f"{method}: {counts['false']} of {counts['identical']} identical pairs have a phase faster or slower; "
        f"{counts['found']} of {counts['slower']} slowdowns of {SLOWDOWNS[method]:.0%} are found, and "
        f"{counts['reversed']} called faster; the longest trial took {longest:.1f} s",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--method", choices=SLOWDOWNS, action="append", help="by default, all three")
    parser.add_argument("--busy", type=int, default=0, help="busy loops to run meanwhile")
    parser.add_argument("--identical", type=int, default=20, help="pairs of identical work")
    parser.add_argument("--slower", type=int, default=20, help="pairs with a real slowdown")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the result files here")
    parser.add_argument("flags", nargs="*", help="for lltm-bench, after --")
    options = parser.parse_args()
    with ExitStack() as stack:
        folder = options.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.mkdir(parents=True, exist_ok=True)
        for _ in range(options.busy):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill)
        for method in options.method or SLOWDOWNS:
            report(method, folder, options)


if __name__ == "__main__":
    main()
