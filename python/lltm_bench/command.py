"""Starts the `lltm-bench` program with this environment's libtorch, Python, nvcc and ninja."""

import importlib.util
import os
import runpy
import sys
import sysconfig
from pathlib import Path

from . import FOLDER, PROGRAM, require_built_for

EXIT_UNAVAILABLE = 3


def find_torch() -> Path:
    module = importlib.util.find_spec("torch")
    if not module or not module.origin:
        raise ImportError(f"PyTorch is not installed for {sys.executable}")
    folder = Path(module.origin).parent
    require_built_for(runpy.run_path(str(folder / "version.py"))["__version__"])
    return folder


def environment_for(torch: Path) -> dict[str, str]:
    found = {"LLTM_PYTHON": sys.executable}
    # The extra `nvcc` puts it here.
    if compilers := [nvcc for folder in sys.path for nvcc in Path(folder).glob("nvidia/cu*/bin/nvcc")]:
        found["NVCC"] = str(compilers[0].absolute())
    environment = {**found, **os.environ}
    # The extra `ninja` is among the scripts, and the environment need not be activated.
    environment["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
    # The program looks beside its own package. Children inherit this variable, so it is set only if that is not enough.
    libraries = (torch / "lib/libc10.so").resolve().parent
    if libraries != FOLDER.parent / "torch/lib":
        folders = [str(libraries), os.environ.get("LD_LIBRARY_PATH")]
        environment["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
    return environment


def main() -> None:
    try:
        os.execve(PROGRAM, [PROGRAM.name, *sys.argv[1:]], environment_for(find_torch()))
    except (ImportError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(EXIT_UNAVAILABLE)
