"""Holding CUDA streams back: to queue work whole, and to show work that is left on another stream."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import socket
import struct
from collections.abc import Iterator
from typing import Any

import torch

# PyTorch hands out this many streams of each priority, in turn.
POOL_SIZE = 32
cuda: Any = torch.cuda


@contextlib.contextmanager
def hold(stream: Any, limit_seconds: float) -> Iterator[None]:
    """Nothing on the stream starts until the block ends, or the limit passes. Then it waits for the device.

    The stream waits in `fgetc` on a socket with a timeout. A Python callback would need the interpreter's lock, which
    an extension that waits for the device may hold."""
    libc, driver = ctypes.CDLL(None), ctypes.CDLL("libcuda.so.1")
    libc.fdopen.restype = ctypes.c_void_p
    gate, release = socket.socketpair()
    gate.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", *divmod(int(limit_seconds * 1e6), 10**6)))
    file = ctypes.c_void_p(libc.fdopen(gate.detach(), b"r"))
    try:
        if status := driver.cuLaunchHostFunc(ctypes.c_void_p(stream.cuda_stream), libc.fgetc, file):
            raise RuntimeError(f"the CUDA driver answered {status} when a stream was to be held")
        yield
    finally:
        release.close()
        cuda.synchronize()
        libc.fclose(file)


@functools.cache
def pooled_streams() -> list[Any]:
    least, greatest = cuda.Stream.priority_range()
    return [cuda.Stream(priority=priority) for priority in range(greatest, least + 1) for _ in range(POOL_SIZE)]


@contextlib.contextmanager
def other_streams_held(limit_seconds: float) -> Iterator[None]:
    """Code that joins them waits out the limit. Code that does not is seen to finish before they have run."""
    first, *others = pooled_streams()
    with hold(first, limit_seconds):
        released = first.record_event()
        for stream in others:
            stream.wait_event(released)
        yield
        cuda.current_stream().synchronize()
