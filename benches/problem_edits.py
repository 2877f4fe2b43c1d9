"""Edits of any reference. problems.py appends this file to one, which defines `Model`."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

Original: Any = globals()["Model"]


class SmallestTenth(Original):  # type: ignore[misc]
    """The smallest tenth of the outputs that are not zero are 1% too large. The gradients are right."""

    def forward(self, *arguments: Any) -> Any:
        output = super().forward(*arguments)
        sizes = output.detach().abs()
        nonzero = sizes[sizes > 0].sort().values
        if not len(nonzero):
            return output
        if not output.is_floating_point():
            return output + (sizes == nonzero[0])
        return output + 0.01 * output.detach() * (sizes <= nonzero[len(nonzero) // 10])


class NoLastColumn(Original):  # type: ignore[misc]
    def forward(self, *arguments: Any) -> Any:
        output = super().forward(*arguments)
        last = (..., -1) if output.dim() else ()
        dropped = torch.zeros_like(output)
        dropped[last] = output.detach()[last]
        return output - dropped


class SteepGradient(Original):  # type: ignore[misc]
    """The first argument's gradient is too large. The outputs are right."""

    excess = 0.001

    def forward(self, first: Tensor, *others: Any) -> Any:
        return super().forward(first + self.excess * (first - first.detach()), *others)


class SteepGradientInBf16(SteepGradient):
    excess = 0.03


class OtherOrder(TorchFunctionMode):
    """Sums the terms of products, convolutions and reductions backwards."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "linear":
            args = (args[0].flip(-1), args[1].flip(-1), *args[2:])
        elif name in ("matmul", "mm", "bmm"):
            args = (args[0].flip(-1), args[1].flip(-min(2, args[1].dim())))
        elif name in ("conv1d", "conv2d", "conv3d") and args[0].shape[1] == args[1].shape[1]:
            args = (args[0].flip(1), args[1].flip(1), *args[2:])
        elif name.startswith("conv_transpose") and args[6:7] == (1,):
            args = (args[0].flip(1), args[1].flip(0), *args[2:])
        elif name in ("sum", "mean", "logsumexp", "norm") and kwargs.get("dim") is not None:
            args = (args[0].flip(kwargs["dim"]), *args[1:])
        elif name in ("softmax", "log_softmax") and kwargs.get("dim") is not None:
            return function(args[0].flip(kwargs["dim"]), *args[1:], **kwargs).flip(kwargs["dim"])
        return function(*args, **kwargs)


class Reordered(Original):  # type: ignore[misc]
    def forward(self, *arguments: Any) -> Any:
        with OtherOrder():
            return super().forward(*arguments)
