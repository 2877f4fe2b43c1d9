"""Changes one token of a kernel file at a time, and expects `check` to object.

A mutant that passes must be explained in mutate-survivors.txt. One that does not compile is
invalid. Exits 1 if a survivor has no explanation, or an explained one is now rejected.
"""

import argparse
import hashlib
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

SURVIVORS = Path(__file__).with_name("mutate-survivors.txt")
# The contract's barrier, if anything calls it, and all that follows the contract.
MUTATED = re.compile(r"void lltm_grid_sync.*?\n}(?=.*lltm_grid_sync\(a)|// The contract ends here.*", re.DOTALL)
# Any value of a parameter is meant to be right, and pragmas do not change what is computed.
LEFT_ALONE = ("#", "LLTM_CONTRACT", "LLTM_PARAM", "LLTM_REQUIRE")
# Spaces tell an operator from a pointer's star or a template's bracket.
TOKEN = re.compile(r"(?<= )[-+*/%<>=&|]{1,2}(?= |$)|\w+")
PAIRS = (
    "+ -|+= -=|< <=|> >=|min max|exp expm1|true false|state features|row column|lane slice"
    "|d_i d_o|d_h d_cell|input_gate output_gate|new_h new_cell|grad_h grad_cell|old_h input"
    "|d_old_h d_input|d_weights d_bias|gates depth|width count|offset weight_column"
    "|blockIdx threadIdx|wants_weights wants_bias|wants_old_h wants_input"
)
REPLACEMENTS = {
    "*": "+",
    "/": "%",
    "%": "/",
    "==": "!=",
    "&&": "||",
    "||": "&&",
    "|": "&",
    "batch": "state",
    "tanh": "tanhf",
    "__syncthreads": "__syncwarp",
    "0xffffffff": "0x0000ffff",
    "lltm_grid_sync": "(void)",
    "acquire": "relaxed",
    "release": "relaxed",
    "gpu": "cta",
} | {old: new for a, b in map(str.split, PAIRS.split("|")) for old, new in ((a, b), (b, a))}


@dataclass(frozen=True)
class Mutant:
    # The changed line, with the change as «old→new». It outlives edits to other lines.
    name: str
    text: str


def mutants(source: str) -> Iterator[Mutant]:
    lines = source.split("\n")
    spans = [[source.count("\n", 0, end) for end in part.span()] for part in MUTATED.finditer(source)]
    seen: Counter[str] = Counter()
    for index in (index for first, last in spans for index in range(first + 1, last + 1)):
        code = lines[index].split("//")[0].rstrip()
        if code.lstrip().startswith(LEFT_ALONE):
            continue
        for token in TOKEN.finditer(code):
            old, head, tail = token[0], code[: token.start()], code[token.end() :]
            new = str(int(old) + 1) if old.isdigit() else REPLACEMENTS.get(old)
            if new is None:
                continue
            name = " ".join(f"{head}«{old}→{new}»{tail}".split())
            seen[name] += 1
            text = "\n".join([*lines[:index], head + new + tail, *lines[index + 1 :]])
            yield Mutant(name if seen[name] == 1 else f"{name} #{seen[name]}", text)


def explained() -> set[str]:
    """The survivors' names. Each stands on a line, above its indented reason."""
    text = SURVIVORS.read_text(encoding="utf-8")
    return set(re.findall(r"^([^#\s].*)\n +\S", text, re.MULTILINE))


def starter(program: str, rung: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "starter.cu")
        subprocess.run([program, "new-kernel", f"--from={rung}", path], capture_output=True, check=True)
        return path.read_text(encoding="utf-8")


def passes(program: str, flags: list[str], mutant: Mutant) -> bool | None:
    """None if it does not compile."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "mutant.cu")
        path.write_text(mutant.text, encoding="utf-8")
        environment = os.environ | {"LLTM_CACHE_DIR": folder}
        command = [program, "check", "--emulate", "--threads=1", "--one-failure", f"--kernel={path}", *flags]
        run = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if run.returncode == 0:
        return True
    if run.returncode == 1 and f"{path.name}: FAILED" in run.stdout:
        return False
    if run.returncode == 2 and path.name in run.stderr:
        return None
    sys.exit(f"check ended with {run.returncode} on {mutant.name}\n{run.stdout}{run.stderr}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default="target/release/lltm-bench")
    parser.add_argument("--from", dest="rung", default="tiled", help="the kernels, as new-kernel names them")
    parser.add_argument("--count", type=int, help="how many mutants to try [default: all]")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", default="", help="a regular expression for mutants' names")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("flags", nargs="*", help="for check, after --")
    arguments = parser.parse_args()

    original = Mutant("the original", starter(arguments.program, arguments.rung))
    possible = [one for one in mutants(original.text) if re.search(arguments.only, one.name)]
    # A shuffle would choose other mutants after any edit.
    possible.sort(key=lambda one: hashlib.sha256(f"{arguments.seed} {one.name}".encode()).digest())
    chosen, known = possible[: arguments.count], explained()
    tally: Counter[str] = Counter()
    with ThreadPoolExecutor(arguments.jobs) as pool:
        results = pool.map(partial(passes, arguments.program, arguments.flags), [original, *chosen])
        if not next(results):
            pool.shutdown(cancel_futures=True)
            sys.exit("the kernels fail the check before any change")
        for mutant, passed in zip(chosen, results, strict=True):
            if passed is None:
                verdict = "invalid"
            elif passed:
                verdict = "explained" if mutant.name in known else "SURVIVED"
            else:
                verdict = "STALE" if mutant.name in known else "rejected"
            tally[verdict] += 1
            print(f"{verdict:<10}{mutant.name}", flush=True)
    counts = ", ".join(f"{count} {verdict}" for verdict, count in tally.most_common())
    print(f"{len(chosen)} mutants of {len(possible)} possible: {counts}")
    return int(not tally or "SURVIVED" in tally or "STALE" in tally)


if __name__ == "__main__":
    sys.exit(main())
