"""Builds a small CUDA extension, and checks its values and gradients. It is an ordinary one, written for a GPU."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.cpp_extension import load

HERE = Path(__file__).resolve().parent
kernels = load("swiglu_kernels", [str(HERE / "swiglu.cpp"), str(HERE / "swiglu_kernels.cu")])


class SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, gate: torch.Tensor, value: torch.Tensor) -> Any:
        context.save_for_backward(gate, value)
        return kernels.forward(gate, value)

    @staticmethod
    def backward(context: Any, grad: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(kernels.backward(grad, *context.saved_tensors))


class ModelNew(nn.Module):
    """The extension in place of reference.py's `Model`."""

    def forward(self, gate: torch.Tensor, value: torch.Tensor) -> Any:
        return SwiGlu.apply(gate, value)  # type: ignore[no-untyped-call]


def main() -> None:
    torch.manual_seed(0)
    gate, value = torch.randn(2, 9, 300, device="cuda")
    torch.testing.assert_close(ModelNew()(gate, value), torch.nn.functional.silu(gate) * value)
    inputs = [torch.randn(3, 5, dtype=torch.float64, device="cuda", requires_grad=True) for _ in range(2)]
    print("gradcheck:", torch.autograd.gradcheck(SwiGlu.apply, inputs))


if __name__ == "__main__":
    main()
