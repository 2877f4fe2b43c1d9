"""Keeps Python from ending while one of autograd's threads still frees tensors.

Such a thread takes the interpreter's lock after `backward` has returned, and PyTorch aborts if Python has begun to end by
then. On a card the thread is soon done. Here it has just had a core for long, so it is often made to wait for one.
"""

import atexit
import re
import time
from pathlib import Path

MOST_SECONDS = 5


def _is_autograd_at_work(thread: Path) -> bool:
    # The read gives up the interpreter's lock, so a thread that waited for it counts as running.
    try:
        return re.match(rb"\d+ \(pt_autograd\w*\) [RD]", (thread / "stat").read_bytes()) is not None
    except OSError:
        return False


@atexit.register
def _wait_for_autograd() -> None:
    deadline = time.monotonic() + MOST_SECONDS
    while any(map(_is_autograd_at_work, Path("/proc/self/task").glob("*"))) and time.monotonic() < deadline:
        time.sleep(0.001)
