"""The connection to lltm-bench: lines of JSON over the socket that is stdin. src/worker/protocol.rs has the rules."""

from __future__ import annotations

import json
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

from .errors import is_users

HEARTBEAT_SECONDS = 0.25
MOST_BUILD_SECONDS = 1800
# Importing, compiling and autotuning are slow, and are no hang.
BUILDERS = (
    "<frozen importlib",
    "torch/utils/cpp_extension.py",
    "torch/_dynamo/convert_frame.py",
    "torch/_functorch/_aot_autograd/graph_compile.py",
    "torch/_inductor/compile_fx.py",
    "triton/compiler/",
    "triton/runtime/autotuner.py",
    "triton/runtime/build.py",
)


def is_building(innermost: FrameType) -> bool:
    for frame, _ in traceback.walk_stack(innermost):
        filename = frame.f_code.co_filename
        if any(builder in filename for builder in BUILDERS):
            return True
        if is_users(filename):
            return False
    return False


class Line:
    def __init__(self) -> None:
        self.socket = socket.socket(fileno=os.dup(0))
        # The user's code must not read our orders.
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        self.sending = threading.Lock()
        self.last_sent = time.monotonic()
        self.may_build = threading.Event()
        self.order_began = time.monotonic()
        threading.Thread(target=self.vouch_for_builds, daemon=True).start()

    def orders(self) -> Iterator[tuple[str, dict[str, Any]]]:
        for text in self.socket.makefile("rb"):
            ((kind, fields),) = json.loads(text).items()
            self.order_began = self.last_sent = time.monotonic()
            self.may_build.set()
            yield kind, fields

    def send(self, reply: Any) -> None:
        with self.sending:
            self.socket.sendall(json.dumps(reply).encode() + b"\n")
            self.last_sent = time.monotonic()

    def answer(self, reply: Any) -> None:
        self.may_build.clear()
        sys.stdout.flush()
        self.send(reply)

    def note_progress(self) -> None:
        if time.monotonic() - self.last_sent > HEARTBEAT_SECONDS:
            self.send("Alive")

    def vouch_for_builds(self) -> None:
        while self.may_build.wait():
            time.sleep(HEARTBEAT_SECONDS)
            frames = list(sys._current_frames().values())
            if time.monotonic() - self.order_began < MOST_BUILD_SECONDS and any(map(is_building, frames)):
                self.send("Alive")
