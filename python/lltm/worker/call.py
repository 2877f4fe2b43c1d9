"""One forward and backward whose results are judged."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .errors import Fault
from .streams import run_with_others_held
from .subject import Bound, Subject, Tensors, forget_stream

M_PERTURB = -6
# glibc fills new blocks with the complement of the low byte, and 0xff bytes are a NaN.
FILL_WITH_NAN = 0x100


@contextlib.contextmanager
def poisoned_allocations() -> Iterator[None]:
    """On the CPU, an element that is never written then cannot hold an earlier call's answer."""
    libc = ctypes.CDLL(None)
    libc.mallopt(M_PERTURB, FILL_WITH_NAN)
    try:
        yield
    finally:
        libc.mallopt(M_PERTURB, 0)


def gradients_of(subject: Subject, bound: Bound, outputs: Tensors, incoming: Tensors, wanted: list[str]) -> Tensors:
    used = {name: incoming[subject.incoming_name(name)] for name in outputs if subject.incoming_name(name) in incoming}
    if not wanted or not used:
        return {}
    if not any(output.requires_grad for output in outputs.values()):
        raise Fault("NoBackward", "no output requires a gradient")
    # An output of another shape is reported by the comparison.
    used = {name: one for name, one in used.items() if outputs[name].requires_grad and outputs[name].shape == one.shape}
    if not used:
        return {}
    leaves = [bound.leaves[name] for name in wanted]
    # This is torch.autograd.grad(allow_unused=True), whose check of the shapes takes a second to import SymPy.
    run_backward: Any = torch.autograd.Variable._execution_engine.run_backward
    roots, keeps_graph, creates_graph = tuple(outputs[name] for name in used), False, False
    found = run_backward(roots, tuple(used.values()), keeps_graph, creates_graph, tuple(leaves), True, False)
    return {f"d_{name}": gradient for name, gradient in zip(wanted, found, strict=True) if gradient is not None}


def lacks_backward(outputs: Tensors) -> bool:
    """Whether an autograd Function behind an output was written with no `backward`."""
    classes = [getattr(output.grad_fn, "_forward_cls", None) for output in outputs.values()]
    base = torch.autograd.Function
    return any(one and one.backward is base.backward and one.vjp is base.vjp for one in classes)


def one_call(
    subject: Subject, bound: Bound, incoming: Tensors, wanted: list[str], look: Callable[[Tensors], None]
) -> Tensors:
    """`look` gets the results of each pass as soon as that has returned."""
    for name, leaf in bound.leaves.items():
        leaf.requires_grad_(name in wanted)
    for name in wanted:
        forget_stream(bound.leaves[name])
    with poisoned_allocations(), torch.set_grad_enabled(bool(wanted)):
        outputs = bound.name_outputs(bound.forward())
        look(outputs)
        if wanted and lacks_backward(outputs):
            raise Fault("NoBackward", "its autograd Function defines none")
        gradients = gradients_of(subject, bound, outputs, incoming, wanted)
        look(gradients)
    return outputs | gradients


def answers(
    subject: Subject, bound: Bound, incoming: Tensors, wanted: list[str], hold_seconds: float | None
) -> Tensors:
    """With `hold_seconds`, the results must be ready on the current stream while the others are held back."""
    if not hold_seconds:
        return one_call(subject, bound, incoming, wanted, lambda _: None) | bound.buffers()
    calls: list[tuple[Tensors, Tensors]] = []

    def copies(tensors: Tensors) -> Tensors:
        return {name: tensor.detach().clone() for name, tensor in tensors.items()}

    def call() -> None:
        early: Tensors = {}
        found = one_call(subject, bound, incoming, wanted, lambda results: early.update(copies(results)))
        calls.append((early, found | copies(bound.buffers())))

    run_with_others_held(call, hold_seconds)
    for early, found in calls:
        for name, copy in early.items():
            if not copy.cpu().allclose(found[name].detach().cpu(), 0, 0, equal_nan=True):
                raise Fault(
                    "Stream",
                    f"work is left on another stream: `{name}` was not ready on the current one when the call returned",
                )
    _, first = calls[0]
    return first
