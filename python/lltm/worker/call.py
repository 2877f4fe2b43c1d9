"""One forward and backward whose results are judged."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .errors import Fault
from .streams import cuda, inputs_late, run_with_others_held
from .subject import Bound, Subject, Tensors, forget_stream

# As in the harness's check/audit.rs.
LEAST_FACTOR = 0.9
M_PERTURB = -6
# glibc fills new blocks with the complement of the low byte, and 0xff bytes are a NaN.
FILL_WITH_NAN = 0x100
Context = Callable[[], contextlib.AbstractContextManager[Any]]


@contextlib.contextmanager
def poisoned_allocations() -> Iterator[None]:
    """On the CPU, an element that is never written then cannot hold an earlier call's answer."""
    libc = ctypes.CDLL(None)
    libc.mallopt(M_PERTURB, FILL_WITH_NAN)
    try:
        yield
    finally:
        libc.mallopt(M_PERTURB, 0)


def require_plain(results: Tensors) -> Tensors:
    """A subclass can put its work off until the result is read, which is after the clock has stopped."""
    for name, result in results.items():
        if type(result) not in (Tensor, torch.nn.Parameter):
            raise Fault(
                "Ownership", f"`{name}` is a {type(result).__qualname__}; expected a plain, finished torch.Tensor"
            )
    return results


def copies(tensors: Tensors) -> Tensors:
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}


def first_difference(tensors: Tensors, others: Tensors) -> str | None:
    """The first name in `tensors` whose values are not those in `others`."""
    for name, tensor in tensors.items():
        other = others.get(name)
        if other is None or (other.shape, other.dtype) != (tensor.shape, tensor.dtype):
            return name
        if not tensor.equal(other) and not tensor.cpu().allclose(other.cpu(), 0, 0, equal_nan=True):
            return name
    return None


def why_no_backward(outputs: Tensors) -> str | None:
    base = torch.autograd.Function
    classes = [getattr(output.grad_fn, "_forward_cls", None) for output in outputs.values()]
    if any(one and one.backward is base.backward and one.vjp is base.vjp for one in classes):
        return "its autograd Function defines none"
    return None if any(output.requires_grad for output in outputs.values()) else "no output requires a gradient"


@dataclass
class Results:
    tensors: Tensors = field(default_factory=dict)
    # Copies from the moment when their pass returned.
    at_return: Tensors = field(default_factory=dict)
    # The buffers afterwards.
    buffers: Tensors = field(default_factory=dict)
    no_backward: str | None = None

    def add(self, tensors: Tensors) -> None:
        self.tensors |= {name: tensor.detach() for name, tensor in require_plain(tensors).items()}
        self.at_return |= copies(tensors)

    def require_finished(self, cause: str) -> None:
        if name := first_difference(self.at_return, self.tensors):
            raise Fault("Stream", f"{cause}: `{name}` was not ready when the call returned")


@dataclass
class Call:
    subject: Subject
    bound: Bound
    incoming: Tensors
    wanted: list[str]
    is_interleaved: bool = False

    def mark_wanted(self) -> None:
        for name, leaf in self.bound.leaves.items():
            leaf.requires_grad_(name in self.wanted)
        for name in self.wanted:
            forget_stream(self.bound.leaves[name])

    def unjudged(self) -> str | None:
        """Returns why it has no backward, if gradients are wanted."""
        self.mark_wanted()
        with torch.set_grad_enabled(bool(self.wanted)):
            outputs = self.bound.name_outputs(self.bound.forward())
            no_backward = why_no_backward(outputs) if self.wanted else None
            if self.wanted and not no_backward:
                self.gradients(outputs)
        return no_backward

    def once(self, around_each_pass: Context = contextlib.nullcontext) -> Results:
        results = Results()
        self.mark_wanted()
        with poisoned_allocations(), torch.set_grad_enabled(bool(self.wanted)):
            with around_each_pass():
                outputs = self.bound.name_outputs(self.bound.forward())
                results.add(outputs)
            results.no_backward = why_no_backward(outputs) if self.wanted else None
            if self.wanted and not results.no_backward:
                if self.is_interleaved:
                    self.forward_on_other_values()
                with around_each_pass():
                    results.add(self.gradients(outputs))
        results.buffers = copies(self.bound.buffers())
        return results

    def forward_on_other_values(self) -> None:
        """What a forward has left for its backward must outlast this. The buffers are put back."""
        leaves = [leaf for leaf in self.bound.leaves.values() if not isinstance(leaf, torch.nn.Parameter)]
        own_values = [(leaf, leaf.data) for leaf in leaves if leaf.is_floating_point() and leaf.data.frac().any()]
        buffers = copies(self.bound.buffers())
        for leaf, values in own_values:
            leaf.data = values * LEAST_FACTOR
        self.bound.forward()
        for leaf, values in own_values:
            leaf.data = values
        for name, buffer in self.bound.buffers().items():
            buffer.data.copy_(buffers[name])

    def gradients(self, outputs: Tensors) -> Tensors:
        pairs = [(output, self.incoming.get(self.subject.incoming_name(name))) for name, output in outputs.items()]
        # An output of another shape is reported by the comparison.
        used = [
            (one, grad) for one, grad in pairs if grad is not None and one.requires_grad and one.shape == grad.shape
        ]
        if not used:
            return {}
        roots, incoming = zip(*used, strict=True)
        leaves = tuple(self.bound.leaves[name] for name in self.wanted)
        # This is torch.autograd.grad(allow_unused=True), whose check of the shapes takes a second to import SymPy.
        run_backward: Any = torch.autograd.Variable._execution_engine.run_backward
        keeps_graph = creates_graph = False
        found = run_backward(roots, incoming, keeps_graph, creates_graph, leaves, True, False)
        return {f"d_{name}": one for name, one in zip(self.wanted, found, strict=True) if one is not None}

    def with_others_held(self, hold_seconds: float) -> Results:
        """The results must be ready on the current stream while the others are held back."""
        calls: list[Results] = []
        run_with_others_held(lambda: calls.append(self.once()), hold_seconds)
        for results in calls:
            results.require_finished("work is left on another stream")
        return calls[0]

    def with_inputs_late(self, memories: list[Tensor], hold_seconds: float, on_side_stream: bool) -> Results:
        """`memories` hold the inputs and the incoming gradients."""
        cuda.synchronize()
        with cuda.stream(cuda.Stream() if on_side_stream else None):
            results = self.once(lambda: inputs_late(memories, hold_seconds))
            cuda.synchronize()
        results.require_finished("work is left on another stream")
        return results
