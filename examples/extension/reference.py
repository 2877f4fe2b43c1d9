"""SwiGLU in plain PyTorch, in KernelBench's form. swiglu.py has its `ModelNew`."""

import torch
from torch import nn

batch_size = 16
width = 300


class Model(nn.Module):
    def forward(self, gate: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        return nn.functional.silu(gate) * value


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(batch_size, width), torch.randn(batch_size, width)]


def get_init_inputs() -> list[object]:
    return []
