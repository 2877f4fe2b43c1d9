"""The peers of benches/peers.py must not be timed with copies: a graph's of its inputs, or cuDNN's of its weights."""

import sys
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

sys.path.insert(0, "benches")
from peers import graphed, graphs, lstm, lstm_of, step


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


torch.manual_seed(0)
sizes = [(2, 3), (12, 7), (1, 12), (2, 4), (2, 4)]
inputs = [torch.randn(size, device="cuda", requires_grad=True) for size in sizes]
torch.testing.assert_close(graphed(*inputs), step(*inputs))
assert copies(graphed, inputs) == 0
(cell,) = graphs.values()
assert copies(cell, [tensor.clone() for tensor in inputs]) == len(inputs), "copies would not have been seen"

for dtype in (torch.float32, torch.float16, torch.bfloat16):
    # On a card, this raises if the weights are copied.
    lstm(*[tensor.to(dtype) for tensor in inputs])
    # The virtual GPU has no cuDNN.
    with torch.backends.cudnn.flags(enabled=True), mock.patch("torch._cudnn_rnn_flatten_weight") as flatten:
        lstm_of(5, 6, dtype)
    assert flatten.called, dtype
