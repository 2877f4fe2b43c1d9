"""Holding CUDA streams back: to queue work whole, and to show work that is left on another stream."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import socket
import struct
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .errors import Fault, Refused

# PyTorch hands out this many streams of each priority, in turn.
POOL_SIZE = 32
# An idle card clears one number far sooner than this.
PROBE_SECONDS = 0.005
SPARE_STREAMS = 3
cuda: Any = torch.cuda


def call_driver(function: str, *arguments: Any) -> None:
    if status := getattr(ctypes.CDLL("libcuda.so.1"), function)(*arguments):
        raise RuntimeError(f"the CUDA driver answered {status} to {function}")


@functools.cache
def runtime() -> ctypes.CDLL:
    """The one that extensions call. PyTorch loads it among the global symbols, where the virtual GPU's come first."""
    library = ctypes.CDLL(None)
    library.cudaGetErrorString.restype = ctypes.c_char_p
    return library


def require_launches() -> None:
    """A launch that is refused raises nothing. It only leaves its output unwritten."""
    if status := runtime().cudaGetLastError():
        cause = runtime().cudaGetErrorString(status).decode()
        raise Fault("Launch", f"a kernel's launch was refused, and nothing checked for it: {cause}")


def upload(graph: Any, stream: Any) -> None:
    """Otherwise the graph's first launch would do it, and be timed with it."""
    call_driver("cuGraphUpload", ctypes.c_void_p(graph.raw_cuda_graph_exec()), ctypes.c_void_p(stream.cuda_stream))


@contextlib.contextmanager
def hold(stream: Any, limit_seconds: float) -> Iterator[None]:
    """Nothing on the stream starts until the block ends, or the limit passes. Then it waits for the device.

    The stream waits in `fgetc` on a socket with a timeout. A Python callback would need the interpreter's lock, which
    an extension that waits for the device may hold."""
    libc = ctypes.CDLL(None)
    libc.fdopen.restype = ctypes.c_void_p
    gate, release = socket.socketpair()
    gate.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", *divmod(int(limit_seconds * 1e6), 10**6)))
    file = ctypes.c_void_p(libc.fdopen(gate.detach(), b"r"))
    try:
        call_driver("cuLaunchHostFunc", ctypes.c_void_p(stream.cuda_stream), libc.fgetc, file)
        yield
    finally:
        release.close()
        cuda.synchronize()
        libc.fclose(file)


@contextlib.contextmanager
def inputs_late(memories: list[torch.Tensor], limit_seconds: float) -> Iterator[None]:
    """The memories hold zeros until the block has ended, and the current stream has restored them. So work that does
    not wait for that stream reads zeros."""
    saved = [memory.clone() for memory in memories]
    for memory in memories:
        memory.zero_()
    cuda.synchronize()
    with hold(cuda.current_stream(), limit_seconds):
        for memory, values in zip(memories, saved, strict=True):
            memory.copy_(values)
        yield
        time.sleep(PROBE_SECONDS)


def priorities() -> range:
    least, greatest = cuda.Stream.priority_range()
    return range(greatest, least + 1)


@functools.cache
def pooled_streams() -> list[Any]:
    return [cuda.Stream(priority=priority) for priority in priorities() for _ in range(POOL_SIZE)]


def mark_pool() -> Callable[[], None]:
    """Returns what rewinds PyTorch's pool to this point, so that a repeated call is handed the same streams."""
    marks = {priority: cuda.Stream(priority=priority) for priority in priorities()}

    def rewind() -> None:
        for priority, mark in marks.items():
            while cuda.Stream(priority=priority) != mark:
                pass

    return rewind


@contextlib.contextmanager
def hold_all(streams: list[Any], limit_seconds: float) -> Iterator[None]:
    with hold(streams[0], limit_seconds):
        released = streams[0].record_event()
        for stream in streams:
            stream.wait_event(released)
        yield


def advances(probe: torch.Tensor) -> bool:
    """Whether work on the current stream runs at once."""
    probe.zero_()
    done = cuda.current_stream().record_event()
    deadline = time.monotonic() + PROBE_SECONDS
    while time.monotonic() < deadline and not done.query():
        pass
    return bool(done.query())


def run_beside(streams: list[Any], work: Callable[[], None], limit_seconds: float) -> list[Any]:
    """Runs `work` with each of the streams held at least once. Returns those that hold the current stream back too."""
    probe = torch.zeros(1, device="cuda")
    groups, blocking = [streams], []
    while groups:
        group = groups.pop()
        with hold_all(group, limit_seconds):
            if advances(probe):
                work()
                cuda.current_stream().synchronize()
            elif len(group) > 1:
                groups += [group[: len(group) // 2], group[len(group) // 2 :]]
            else:
                blocking += group
    return blocking


def run_with_others_held(work: Callable[[], None], limit_seconds: float) -> None:
    """Work that joins another stream waits out the limit. Work that does not is seen to finish before that has run.

    A card has 8 hardware queues for all streams, and a held stream may stop every other in its queue. If the current
    stream were stopped, everything would run after the limit, in order, and look right. So streams are held in groups
    that are seen to let it pass, and `work` runs once for each group."""
    rewind = mark_pool()

    def repeat() -> None:
        rewind()
        work()

    others = [stream for stream in pooled_streams() if stream != cuda.current_stream()]
    blocking = run_beside(others, repeat, limit_seconds)
    # These share the current stream's queue, so the work moves to a stream in another.
    for spare in [stream for stream in others if stream not in blocking][:SPARE_STREAMS]:
        if blocking:
            with cuda.stream(spare):
                # A stream's first call makes handles and workspaces, which may wait for the device.
                repeat()
                cuda.synchronize()
                blocking = run_beside(blocking, repeat, limit_seconds)
    if blocking:
        raise Refused(
            "its use of streams is not judged: on this GPU, holding another stream back stops the current one too. "
            "Set CUDA_DEVICE_MAX_CONNECTIONS to 8 or more, and use a GPU that is otherwise idle"
        )
