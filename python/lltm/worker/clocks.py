"""The clocks of src/timing, read inside this process so that talking to it is not timed."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from .errors import Refused, Unavailable
from .streams import cuda, hold, upload
from .subject import Bound, Subject, Tensors, forget_stream

HOLD_SECONDS = 1.0
GRAPH_HOLD_SECONDS = 0.02
FLUSHED_CACHES = 2
REHEARSALS = 2
# Seconds for one pass of each phase. None for a reading that is not what its clock promises.
Run = list[float | None]


class Passes:
    """The work that is timed. It is what lltm-bench's own implementations do."""

    def __init__(self, subject: Subject, bound: Bound, incoming: Tensors, wanted: list[str], is_direct: bool) -> None:
        for name, leaf in bound.leaves.items():
            leaf.requires_grad_(name in wanted).grad = None
        self.bound, self.forward, self.is_direct = bound, bound.forward, is_direct
        self.leaves = [bound.leaves[name] for name in wanted]
        self.wanted, self.has_backward = wanted, bool(wanted)
        self.incoming_of: Callable[[str], Any] = lambda output: incoming.get(subject.incoming_name(output))
        # What the last timed forward and backward returned.
        self.results: tuple[Any, Any] | None = None

    def take_results(self) -> tuple[Any, Any] | None:
        results, self.results = self.results, None
        return results

    def named(self, returned: Any, gradients: Any) -> Tensors:
        """`gradients` is what backward returned, which is nothing unless it is direct."""
        pairs = zip(self.wanted, gradients or [leaf.grad for leaf in self.leaves], strict=True)
        return self.outputs(returned) | {f"d_{name}": gradient for name, gradient in pairs if gradient is not None}

    def outputs(self, returned: Any) -> Tensors:
        return self.bound.name_outputs(returned)

    def prepare_backward(self, returned: Any) -> Callable[[], Any]:
        """All that is ours happens here, before the clock starts."""
        named = self.outputs(returned)
        used = [name for name in named if named[name].requires_grad and self.incoming_of(name) is not None]
        outputs, incoming = [named[name] for name in used], [self.incoming_of(name) for name in used]
        if self.is_direct:
            return functools.partial(torch.autograd.grad, outputs, self.leaves, incoming, allow_unused=True)
        return lambda: functools.reduce(operator.add, map(Tensor.sum, outputs)).backward()  # type: ignore[no-untyped-call]

    def clear(self) -> None:
        for leaf in self.leaves:
            leaf.grad = None

    def run_each(self, works: list[Callable[[], Any]]) -> list[Any]:
        results = []
        for work in works:
            self.clear()
            results.append(work())
        return results


def by_wall(passes: Passes, wait: Callable[[], object]) -> Run:
    passes.clear()
    wait()
    started = perf_counter()
    returned = passes.forward()
    wait()
    run: Run = [perf_counter() - started]
    gradients = None
    if passes.has_backward:
        backward = passes.prepare_backward(returned)
        started = perf_counter()
        gradients = backward()
        wait()
        run.append(perf_counter() - started)
    passes.results = returned, gradients
    return run


def as_one_phase(work: Callable[[], object]) -> Run:
    started = perf_counter()
    result = work()
    run: Run = [perf_counter() - started]
    del result
    return run


def between_events(work: Callable[[], Any], hold_seconds: float) -> tuple[Any, float, bool]:
    """The result, the device's seconds, and whether all the work was queued before any of it began."""
    start, end = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
    with hold(cuda.current_stream(), hold_seconds):
        start.record()
        result = work()
        end.record()
        was_held = not start.query()
    return result, start.elapsed_time(end) / 1e3, was_held


class EventClock:
    def __init__(self, passes: Passes, count: int, flushes: bool) -> None:
        self.passes, self.has_backward, self.count = passes, passes.has_backward, count
        cache_bytes = cuda.get_device_properties().L2_cache_size
        self.flush = torch.empty(FLUSHED_CACHES * cache_bytes, dtype=torch.uint8, device="cuda") if flushes else None
        # First calls load modules and allocate, which may wait for the device.
        for _ in range(REHEARSALS):
            for returned in [passes.forward() for _ in range(count)]:
                if self.has_backward:
                    passes.prepare_backward(returned)()

    def phase(self, works: list[Callable[[], Any]]) -> tuple[list[Any], float | None]:
        # A second pass behind one flush would find the cache warm.
        groups = [works] if self.flush is None else [[work] for work in works]
        results: list[Any] = []
        total, is_true = 0.0, True
        for group in groups:
            cuda.synchronize()
            if self.flush is not None:
                self.flush.zero_()
            found, seconds, was_held = between_events(functools.partial(self.passes.run_each, group), HOLD_SECONDS)
            results, total, is_true = results + found, total + seconds, is_true and was_held
        return results, total / len(works) if is_true else None

    def __call__(self) -> Run:
        returned, forward = self.phase([self.passes.forward] * self.count)
        if not self.has_backward:
            self.passes.results = returned[-1], None
            return [forward]
        gradients, backward = self.phase(list(map(self.passes.prepare_backward, returned)))
        self.passes.results = returned[-1], gradients[-1]
        return [forward, backward]


class GraphClock:
    """As in Rust, each phase of each run is captured afresh on a side stream, uploaded, and launched once."""

    def __init__(self, passes: Passes, count: int) -> None:
        if not hasattr(cuda.CUDAGraph, "raw_cuda_graph_exec"):
            raise Unavailable(f"PyTorch {torch.__version__} is too old for --clock graph-replay; use 2.11 or newer")
        self.passes, self.has_backward, self.count = passes, passes.has_backward, count
        self.stream, self.pool = cuda.Stream(), cuda.graph_pool_handle()
        self.graphs: list[Any] = []
        cuda.synchronize()
        for _ in range(REHEARSALS):
            self.both(count, lambda work: work())
        self.require_whole_capture()

    def require_whole_capture(self) -> None:
        self.passes.clear()
        eager = self.both(1, lambda work: work())
        cuda.synchronize()
        expected = [one.clone() for one in eager]
        self.passes.clear()
        results = self.capture_run(1)
        for result in results:
            result.data.zero_()
        self.launch()
        for found, wanted in zip(results, expected, strict=True):
            error = (found.double() - wanted.double()).abs().sum()
            if not error <= 0.01 * wanted.double().abs().sum() + 1e-4 * wanted.numel():
                raise Refused(
                    "a CUDA graph of it gives other answers, so some of its work is not on the current stream; "
                    "launch on that, or use another --clock"
                )

    def capture_run(self, count: int) -> list[Tensor]:
        # The pool lasts only while a graph uses it.
        self.passes.take_results()
        previous, self.graphs = self.graphs, []
        results = self.both(count, self.capture)
        del previous
        cuda.synchronize()
        return results

    def capture(self, work: Callable[[], Any]) -> Any:
        cuda.synchronize()
        graph = cuda.CUDAGraph()
        graph.capture_begin(self.pool)
        try:
            result = work()
        finally:
            graph.capture_end()
        upload(graph, self.stream)
        self.graphs.append(graph)
        return result

    def both(self, count: int, run: Callable[[Callable[[], Any]], Any]) -> list[Tensor]:
        """The last pass's outputs and gradients. `run` is given each phase."""
        with cuda.stream(self.stream):
            returned = run(lambda: [self.passes.forward() for _ in range(count)])
            results, gradients = list(self.passes.outputs(returned[-1]).values()), None
            if self.has_backward:
                backwards = list(map(self.passes.prepare_backward, returned))
                gradients = run(lambda: self.passes.run_each(backwards))[-1]
                gradients = gradients or [leaf.grad for leaf in self.passes.leaves]
                # The gradient of a sum can be one element, expanded, which cannot be overwritten.
                results += [one for one in gradients if one is not None and one.is_contiguous()]
        self.passes.results = returned[-1], gradients
        return [result.detach() for result in results]

    def launch(self) -> list[float]:
        return [between_events(graph.replay, GRAPH_HOLD_SECONDS)[1] for graph in self.graphs]

    def __call__(self) -> Run:
        self.capture_run(self.count)
        return [seconds / self.count for seconds in self.launch()]


def clock_of(kind: str, passes: Passes, count: int, device: torch.device) -> Callable[[], Run]:
    """`count` is the number of passes in a reading."""
    for leaf in passes.leaves:
        forget_stream(leaf)
    if kind == "wall":
        return functools.partial(by_wall, passes, cuda.synchronize if device.type == "cuda" else tuple)
    if kind == "graph-replay":
        return GraphClock(passes, count)
    return EventClock(passes, count, flushes=kind == "device-flushed")
