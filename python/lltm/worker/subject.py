"""The user's code in the one form that calls and clocks need."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

Tensors = dict[str, Tensor]


@dataclass
class Bound:
    """An implementation with its inputs in place."""

    forward: Callable[[], Any]
    # Names what `forward` returned.
    name_outputs: Callable[[Any], Tensors]
    # By input, the tensor that gets its gradient.
    leaves: Tensors
    # What a call may update, such as running statistics.
    buffers: Callable[[], Tensors] = field(default=dict)


class Subject(Protocol):
    """A reference makes one of any module. An op that is built in supplies its own, as `Adapter`."""

    def bind(self, inputs: Tensors, device: torch.device, is_eval: bool) -> Bound: ...

    def incoming_name(self, output: str) -> str: ...


def forget_stream(leaf: Tensor) -> None:
    """A leaf's `AccumulateGrad` node keeps the stream of the call that made it, for as long as anything refers to that
    call's graph. A capture on another stream then fails. PyTorch makes a new node when the leaf's dtype changes."""
    values = leaf.data
    leaf.data = values.new_empty(0, dtype=torch.float32 if values.dtype == torch.float64 else torch.float64)
    leaf.data = values


def adopt(parameter: Tensor, values: Tensor) -> Tensor:
    """Makes a module's parameter use this very memory."""
    parameter.data = values.detach()
    parameter.grad = None
    return parameter
