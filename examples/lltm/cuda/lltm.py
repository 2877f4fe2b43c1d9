"""The LLTM cell as a CUDA extension, which is built on first import."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils.cpp_extension import load

HERE = Path(__file__).resolve().parent
extension = load("lltm_cuda", [str(HERE / "lltm_cuda.cpp"), str(HERE / "lltm_cuda_kernel.cu")])


class LLTMFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, input: Tensor, weights: Tensor, bias: Tensor, old_h: Tensor, old_cell: Tensor
    ) -> tuple[Tensor, Tensor]:
        new_h, new_cell, joined, gates = extension.forward(input, weights, bias, old_h, old_cell)
        context.save_for_backward(weights, new_cell, joined, gates)
        return new_h, new_cell

    @staticmethod
    @once_differentiable
    def backward(context: Any, grad_h: Tensor, grad_cell: Tensor) -> tuple[Tensor, ...]:
        # Autograd may pass any strides: the gradient of a sum is one value, expanded.
        return tuple(extension.backward(grad_h.contiguous(), grad_cell.contiguous(), *context.saved_tensors))


class LLTM(nn.Module):
    def __init__(self, features: int, state_size: int) -> None:
        super().__init__()
        bound = state_size**-0.5
        self.weights = nn.Parameter(torch.empty(3 * state_size, state_size + features).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(1, 3 * state_size).uniform_(-bound, bound))

    def forward(self, input: Tensor, state: tuple[Tensor, Tensor]) -> Any:
        return LLTMFunction.apply(input, self.weights, self.bias, *state)  # type: ignore[no-untyped-call]
