"""What the layer and the cell share: their parameters, and the checks of their sizes."""

from __future__ import annotations

import numbers
from collections.abc import Iterable

import torch
from torch import Tensor, nn

Device = torch.device | str | int | None
GATES = 3


def require_type(name: str, value: object, expected: type) -> None:
    if not isinstance(value, expected):
        raise TypeError(f"{name} should be of type {expected.__name__}, got: {type(value).__name__}")


def require_size(name: str, value: int) -> None:
    require_type(name, value, int)
    if value <= 0:
        raise ValueError(f"{name} must be greater than zero")


def require_probability(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise ValueError(f"{name} should be a number in range [0, 1], got {value!r}")


def new_weights(features: int, state: int, device: Device, dtype: torch.dtype | None) -> nn.Parameter:
    return nn.Parameter(torch.empty(GATES * state, state + features, device=device, dtype=dtype))


def new_bias(state: int, device: Device, dtype: torch.dtype | None) -> nn.Parameter:
    return nn.Parameter(torch.empty(1, GATES * state, device=device, dtype=dtype))


def zero_bias(weights: Tensor) -> Tensor:
    """The kernels always add one."""
    return weights.new_zeros(1, weights.size(0))


def initialize(parameters: Iterable[nn.Parameter], state: int) -> None:
    for parameter in parameters:
        nn.init.uniform_(parameter, -(state**-0.5), state**-0.5)
