"""The peers of `cargo bench --bench peers`. Each is an LLTM as `--module` takes one, and handles sequences itself."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Cell = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]

# The benchmark replaces these two.
is_sequence = False
takes_sequences = True
library = "liblltm.so"


def step(input: Tensor, weights: Tensor, bias: Tensor, old_h: Tensor, old_cell: Tensor) -> tuple[Tensor, Tensor]:
    gates = functional.linear(torch.cat([old_h, input], 1), weights, bias).chunk(3, 1)
    new_cell = old_cell + functional.elu(gates[2]) * torch.sigmoid(gates[0])
    return torch.tanh(new_cell) * torch.sigmoid(gates[1]), new_cell


def whole(cell: Cell) -> Cell:
    def sequence(input: Tensor, weights: Tensor, bias: Tensor, h: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        outputs = []
        for one in input.unbind(0):
            h, state = cell(one, weights, bias, h, state)
            outputs.append(h)
        return torch.stack(outputs), state

    return sequence if is_sequence else cell


def on_first_call(make: Callable[[], Any]) -> Cell:
    """Each peer has a process of its own, which should not build the others."""
    made = functools.cache(make)
    return lambda *inputs: made()(*inputs)


def load_op() -> Any:
    torch.ops.load_library(library)  # type: ignore[no-untyped-call]
    return torch.ops.lltm.cell


eager = whole(step)
scripted = on_first_call(lambda: torch.jit.script(eager))
# The step is compiled and the loop is not, since unrolling it takes many minutes.
compiled = on_first_call(lambda: whole(torch.compile(step, dynamic=False, fullgraph=True)))
op = on_first_call(load_op)
graphs: dict[tuple[int, ...], Any] = {}


def graphed(*inputs: Tensor) -> Any:
    """A replay copies each argument that is not at the address it had in the capture, so each place gets a graph."""
    addresses = tuple(map(Tensor.data_ptr, inputs))
    if addresses not in graphs:
        graphs[addresses] = torch.cuda.make_graphed_callables(
            eager, tuple(one.detach().requires_grad_() for one in inputs)
        )
    return graphs[addresses](*inputs)


@functools.cache
def lstm_of(features: int, state: int, dtype: torch.dtype) -> torch.nn.LSTM:
    """With its weights in one buffer. Otherwise cuDNN would copy them into one at each call, and be timed with that."""
    # PyTorch runs cuDNN in bf16, but flattens weights only of the dtypes in this set.
    torch.backends.cudnn.CUDNN_TENSOR_DTYPES.add(torch.bfloat16)
    warnings.filterwarnings("error", "RNN module weights are not part of single contiguous chunk")
    layer = torch.nn.LSTM(features, state, device="cuda", dtype=dtype)
    layer.flatten_parameters()
    return layer


def lstm(input: Tensor, weights: Tensor, bias: Tensor, old_h: Tensor, old_cell: Tensor) -> tuple[Tensor, Tensor]:
    """A yardstick, and no LLTM: cuDNN's LSTM of the same sizes, which has four gates and weights of its own."""
    layer = lstm_of(input.shape[-1], old_h.shape[-1], input.dtype)
    layer.zero_grad()
    outputs, (_, new_cell) = layer(input if is_sequence else input[None], (old_h[None], old_cell[None]))
    return outputs if is_sequence else outputs[0], new_cell[0]
