"""Makes PyTorch on the CPU act as a card would: it accepts the name `cuda`, and rounds where a card rounds."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

# Of each product that cuBLAS may do in TF32, the place of its first operand.
PRODUCTS = {"aten::mm": 0, "aten::bmm": 0, "aten::addmm": 1, "aten::baddbmm": 1, "aten::addbmm": 1}
SOFTMAXES = ("aten::_softmax", "aten::_safe_softmax")
# TF32 keeps 10 of f32's 23 bits of mantissa.
TF32_STEP = 1 << 13


def names_cuda(value: Any) -> bool:
    return isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda"


class Redirection(TorchFunctionMode):
    """Puts on another device what the code asks to have on `cuda`."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self.device = device
        self.was_needed = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is Tensor.cuda:
            function, args, kwargs = Tensor.to, (args[0], "cuda"), {}
        if function is Tensor.to and any(map(names_cuda, args)):
            args = [self.device if names_cuda(argument) else argument for argument in args]
            self.was_needed = True
        if names_cuda(kwargs.get("device")):
            kwargs = kwargs | {"device": self.device}
            self.was_needed = True
        return function(*args, **kwargs)


class Arithmetic(TorchDispatchMode):  # type: ignore[no-untyped-call]
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Skipping it would import it, which takes a second."""
        return False


class NarrowResults(Arithmetic):
    """Computes in f32 and stores in 16 bits, as CUDA kernels do. Some CPU kernels also sum in 16 bits.

    A softmax errs as in fused attention's backward, which computes it again from scores that it has rounded."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.dtype = dtype

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        returned = function(*args, **(kwargs or {}))
        results = list(returned) if isinstance(returned, tuple | list) else [returned]
        # A forward's further results are statistics, which stay in f32.
        for result in results if "backward" in function.name() else results[:1]:
            if isinstance(result, Tensor) and result.dtype == torch.float32 and not function.is_view:
                result.data.copy_(result.to(self.dtype))
        if function.name() in SOFTMAXES:
            scores = args[0].nan_to_num(neginf=0).abs()
            returned.data.mul_(torch.exp(-torch.finfo(torch.float32).eps * (1 + scores)))
        return returned


def in_tf32(operand: Any) -> Any:
    if not isinstance(operand, Tensor) or operand.dtype != torch.float32:
        return operand
    rounded = ((operand.view(torch.int32) + TF32_STEP // 2) & -TF32_STEP).view(torch.float32)
    return torch.where(operand.isfinite(), rounded, operand)


def allows_tf32() -> bool:
    products = torch.backends.cuda.matmul
    # Since PyTorch 2.9, `allow_tf32` raises once the newer setting has been used.
    return bool(products.fp32_precision == "tf32" if hasattr(products, "fp32_precision") else products.allow_tf32)


class Tf32Products(Arithmetic):  # type: ignore[no-untyped-call]
    """The virtual GPU gives PyTorch's products to the CPU, which ignores `allow_tf32`."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first = PRODUCTS.get(function.name().partition(".")[0])
        if first is not None and args[first].is_cuda and allows_tf32():
            args = [*args[:first], *map(in_tf32, args[first:])]
        return function(*args, **(kwargs or {}))
