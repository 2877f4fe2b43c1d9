"""Makes PyTorch's builds of extensions safe from dead runs, and from a changed environment."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import signal
import sys
import time
from pathlib import Path
from typing import Any

from torch.utils import file_baton

POLL_SECONDS = 0.1
# What gcc, clang and nvcc read beside their arguments.
COMPILER_VARIABLES = (
    "CPATH",
    "C_INCLUDE_PATH",
    "CPLUS_INCLUDE_PATH",
    "COMPILER_PATH",
    "GCC_EXEC_PREFIX",
    "CCC_OVERRIDE_OPTIONS",
    "NVCC_PREPEND_FLAGS",
    "NVCC_APPEND_FLAGS",
    "NVCC_CCBIN",
    "INCLUDES",
    "CUDAFE_FLAGS",
    "PTXAS_FLAGS",
)


def remove_if_abandoned(lock: Path) -> bool:
    """A build keeps its lock open, and the kernel grants a write lease only on a file that nobody else has open."""
    with contextlib.suppress(OSError), open(lock, "rb") as file:
        # Otherwise another process that opens the file would end this one, by SIGIO.
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        # A build that is ending closes its lock just before it removes it.
        time.sleep(POLL_SECONDS)
        if os.fstat(file.fileno()).st_nlink:
            lock.unlink()
        return True
    return False


def rebuild_if_changed(folder: Path) -> None:
    """ninja knows a build's commands and files, but not its environment. Without its log, it builds everything."""
    stamp = folder / "lltm-bench-environment.json"
    present = json.dumps({name: os.environ[name] for name in COMPILER_VARIABLES if os.environ.get(name)})
    if present != (stamp.read_text() if stamp.exists() else "{}"):
        (folder / ".ninja_log").unlink(missing_ok=True)
        stamp.write_text(present)


def guard_builds() -> None:
    baton_class: Any = file_baton.FileBaton
    try_acquire = baton_class.try_acquire

    def acquire(baton: Any) -> bool:
        """PyTorch would wait, and then load whatever the other build has left, even if that was cut short."""
        lock, has_told = Path(baton.lock_file_path), False
        while not try_acquire(baton):
            if not remove_if_abandoned(lock) and not has_told:
                print(f"note: waiting for another build; if there is none, delete {lock}", file=sys.stderr, flush=True)
                has_told = True
            time.sleep(POLL_SECONDS)
        rebuild_if_changed(lock.parent)
        return True

    baton_class.try_acquire = acquire
