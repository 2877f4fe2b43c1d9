"""The graph peer of benches/peers.py must time its replay, and no copies of its inputs."""

import sys
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

sys.path.insert(0, "benches")
from peers import graphed, graphs, step


class Operations(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.append(function.name())
        return function(*args, **(kwargs or {}))


def copies(cell: Any, tensors: list[torch.Tensor]) -> int:
    with Operations() as operations:
        cell(*tensors)
    return operations.names.count("aten::copy_")


sizes = [(2, 3), (12, 7), (1, 12), (2, 4), (2, 4)]
inputs = [torch.randn(size, device="cuda", requires_grad=True) for size in sizes]
torch.testing.assert_close(graphed(*inputs), step(*inputs))
assert copies(graphed, inputs) == 0
(cell,) = graphs.values()
assert copies(cell, [tensor.clone() for tensor in inputs]) == len(inputs), "copies would not have been seen"
