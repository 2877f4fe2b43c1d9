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
    # Their gradients are cleared between timed runs.
    parameters: list[Tensor]
    # What a call may update, such as running statistics.
    buffers: Callable[[], Tensors] = field(default=dict)


class Subject(Protocol):
    def bind(self, inputs: Tensors, device: torch.device) -> Bound: ...

    def incoming_name(self, output: str) -> str: ...


def adopt(parameter: Tensor, values: Tensor) -> Tensor:
    """Makes a module's parameter use this very memory."""
    parameter.data = values.detach()
    parameter.grad = None
    return parameter
