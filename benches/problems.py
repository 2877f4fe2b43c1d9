"""Checks each reference in a folder against itself, and prints how many pass, and why the rest do not.

A reference is a file with `Model` and `get_inputs()`. With --edits, each that passes is also checked against copies
of itself with a small fault, which should fail, and against one that sums in another order, which should pass.
"""

import argparse
import itertools
import json
import random
import resource
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median

EDITS = Path(__file__).with_name("problem_edits.py")
FAULTS = {
    "SmallestTenth": [],
    "NoLastColumn": [],
    "SteepGradient": [],
    "SteepGradientInBf16": ["--dtype=bf16"],
}
VERDICTS = {0: "ok", 1: "failed", 2: "not judged", 3: "unavailable"}


@dataclass
class Checked:
    problem: str
    module: str
    verdict: str
    reason: str
    wall_seconds: float
    cpu_seconds: float


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def check(arguments: argparse.Namespace, problem: Path, module: Path, name: str, flags: list[str]) -> Checked:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "check.json")
        command = [arguments.program, "check", f"--reference={problem}", f"--module={module}:{name}", "--threads=1"]
        command += ["--one-failure", f"--json={report}", f"--save-failure={folder}/inputs.safetensors", *flags]
        began, used = time.monotonic(), cpu_seconds()
        try:
            code = subprocess.run(command, capture_output=True, timeout=arguments.time_limit, check=False).returncode
        except subprocess.TimeoutExpired:
            verdict, reason = "stopped", f"it took over {arguments.time_limit} s"
        else:
            found = json.loads(report.read_text(encoding="utf-8")) if report.exists() else {"findings": []}
            reasons = [finding["message"] for finding in found["findings"]] or [found.get("reason") or ""]
            verdict, reason = VERDICTS.get(code, f"exit {code}"), reasons[0].partition("\n")[0]
        checked = Checked(str(problem), name, verdict, reason, time.monotonic() - began, cpu_seconds() - used)
    print(json.dumps(asdict(checked)), flush=True)
    return checked


def check_edits(arguments: argparse.Namespace, problem: Path, unused_seeds: Iterator[int]) -> list[Checked]:
    with tempfile.TemporaryDirectory() as folder:
        module = Path(folder, "edited.py")
        module.write_text(f"{problem.read_text('utf-8')}\n\n{EDITS.read_text('utf-8')}", encoding="utf-8")
        faulty = [check(arguments, problem, module, name, flags) for name, flags in FAULTS.items()]
        seeds = [f"--seed={seed}" for seed in itertools.islice(unused_seeds, arguments.seeds)]
        return faulty + [check(arguments, problem, module, "Reordered", [seed]) for seed in seeds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path, help="references, or folders of them")
    parser.add_argument("--program", default="target/release/lltm-bench")
    parser.add_argument("--edits", action="store_true")
    parser.add_argument("--seeds", type=int, default=20, help="new ones for each reference, for the other order")
    parser.add_argument("--time-limit", type=float, help="seconds for one check")
    arguments = parser.parse_args()
    problems = sorted(file for path in arguments.paths for file in (path.rglob("*.py") if path.is_dir() else [path]))
    # A run that is cut short is then a fair sample.
    random.Random(0).shuffle(problems)
    results = []
    unused_seeds = itertools.count()
    for problem in problems:
        results.append(check(arguments, problem, problem, "Model", []))
        if arguments.edits and results[-1].verdict == "ok":
            results += check_edits(arguments, problem, unused_seeds)
    for module in dict.fromkeys(result.module for result in results):
        own = [result for result in results if result.module == module]
        counts = ", ".join(f"{count} {verdict}" for verdict, count in Counter(one.verdict for one in own).items())
        wall, cpu = median(one.wall_seconds for one in own), median(one.cpu_seconds for one in own)
        print(f"{module}: {counts}; the median check took {wall:.1f} s, and {cpu:.1f} s of CPU")


if __name__ == "__main__":
    main()
