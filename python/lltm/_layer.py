"""Layers and directions over whole sequences, as `torch.nn.LSTM`."""

import warnings
from collections.abc import Callable
from typing import overload

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch._jit_internal import is_scripting
from torch.nn.utils.rnn import PackedSequence

from ._op import cell
from ._parameters import (
    Device,
    initialize,
    new_bias,
    new_weights,
    require_probability,
    require_size,
    require_type,
    zero_bias,
)
from ._timeline import Packing, last, packing_of, reverse

State = tuple[Tensor, Tensor]
# In the order of `repr`.
DEFAULTS = {"num_layers": 1, "bias": True, "batch_first": False, "dropout": 0.0, "bidirectional": False}


class LLTM(nn.Module):
    """Has the arguments, shapes and errors of `torch.nn.LSTM`, and returns `output, (h_n, c_n)`.

    Layer k has `weights_l{k}`, which is [3S, S+F] for its F inputs, and `bias_l{k}`, which is [1, 3S]. The names of the
    reverse direction end in `_reverse`.

    `forward_padded`, `forward_packed` and all that they call keep to what `torch.jit.script` compiles.
    """

    __jit_unused_properties__ = ["all_weights", "_directions"]  # noqa: RUF012
    # A scripted caller gets the one that takes its arguments.
    __overloads__ = {"forward": ["forward_padded", "forward_packed"]}  # noqa: RUF012

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        require_probability("dropout", dropout)
        require_type("bias", bias, bool)
        require_type("batch_first", batch_first, bool)
        require_size("input_size", input_size)
        require_size("hidden_size", hidden_size)
        if num_layers <= 0:
            raise ValueError("num_layers must be greater than zero")
        self.input_size = input_size
        self.hidden_size = hidden_size
        self.num_layers = num_layers
        self.bias = bias
        self.batch_first = batch_first
        self.dropout = float(dropout)
        self.bidirectional = bidirectional
        if self.dropout > 0 and num_layers == 1:
            warnings.warn(
                f"dropout={dropout} applies between layers, so it has no effect with num_layers=1", stacklevel=2
            )
        for layer in range(num_layers):
            features = len(self._directions) * hidden_size if layer else input_size
            for direction in self._directions:
                setattr(self, f"weights_l{layer}{direction}", new_weights(features, hidden_size, device, dtype))
                if bias:
                    setattr(self, f"bias_l{layer}{direction}", new_bias(hidden_size, device, dtype))
        self.reset_parameters()

    @property
    def _directions(self) -> tuple[str, ...]:
        return ("", "_reverse") if self.bidirectional else ("",)

    @property
    def all_weights(self) -> list[list[Tensor]]:
        """For each layer and direction, in the order of `h_n`: its weights, and its bias if it has one."""
        kinds = ("weights", "bias") if self.bias else ("weights",)
        return [
            [getattr(self, f"{kind}_l{layer}{direction}") for kind in kinds]
            for layer in range(self.num_layers)
            for direction in self._directions
        ]

    def reset_parameters(self) -> None:
        initialize(self.parameters(), self.hidden_size)

    def flatten_parameters(self) -> None:
        """Code written for cuDNN's LSTM calls this. These kernels take the parameters wherever they are."""

    def extra_repr(self) -> str:
        changed = [f"{name}={getattr(self, name)}" for name, value in DEFAULTS.items() if getattr(self, name) != value]
        return ", ".join([str(self.input_size), str(self.hidden_size), *changed])

    def __prepare_scriptable__(self) -> "LLTM":
        # TorchScript cannot look a parameter up by a computed name.
        self._scripted_weights = self.all_weights
        return self

    @overload
    def forward(self, input: Tensor, hx: State | None = None) -> tuple[Tensor, State]: ...

    @overload
    def forward(self, input: PackedSequence, hx: State | None = None) -> tuple[PackedSequence, State]: ...

    @torch.jit.ignore  # type: ignore[untyped-decorator]
    def forward(self, input: Tensor | PackedSequence, hx: State | None = None) -> tuple[Tensor | PackedSequence, State]:
        if isinstance(input, PackedSequence):
            return outside_graphs(self.forward_packed, input, hx)
        return self.forward_padded(input, hx)

    @torch.jit.export
    def forward_padded(self, input: Tensor, hx: State | None = None) -> tuple[Tensor, State]:
        if input.dim() not in (2, 3):
            raise ValueError(f"LLTM: Expected input to be 2D or 3D, got {input.dim()}D instead")
        rank, is_batched = input.dim(), input.dim() == 3
        if hx is not None and (hx[0].dim() != rank or hx[1].dim() != rank):
            raise RuntimeError(
                f"For {'batched' if is_batched else 'unbatched'} {rank}-D input, hx and cx should also be {rank}-D "
                f"but got ({hx[0].dim()}-D, {hx[1].dim()}-D) tensors"
            )
        if not is_batched:
            batched = None if hx is None else (hx[0].unsqueeze(1), hx[1].unsqueeze(1))
            output, (h_n, c_n) = self._forward_dense(input.unsqueeze(1), batched)
            return output.squeeze(1), (h_n.squeeze(1), c_n.squeeze(1))
        if not self.batch_first:
            return self._forward_dense(input, hx)
        output, state = self._forward_dense(input.transpose(0, 1), hx)
        return output.transpose(0, 1), state

    def _forward_dense(self, input: Tensor, hx: State | None) -> tuple[Tensor, State]:
        self._check(input, hx, input.size(1))
        if input.size(0) == 0:
            raise RuntimeError("Expected sequence length to be larger than 0 in RNN")
        return self._run_layers(input, hx, input.size(1), None)

    @torch.jit.export
    def forward_packed(self, input: PackedSequence, hx: State | None = None) -> tuple[PackedSequence, State]:
        data, batch_sizes, sorted_indices, unsorted_indices = input
        if data.dim() != 2:
            raise RuntimeError(f"input must have 2 dimensions, got {data.dim()}")
        batch = int(batch_sizes[0])
        self._check(data, hx, batch)
        packing = packing_of(data, batch_sizes, batch, self.bidirectional)
        output, state = self._run_layers(data, None if hx is None else reordered(hx, sorted_indices), batch, packing)
        return PackedSequence(output, batch_sizes, sorted_indices, unsorted_indices), reordered(state, unsorted_indices)

    def _check(self, input: Tensor, hx: State | None, batch: int) -> None:
        if not is_scripting():
            dtype = self.weights_l0.dtype
            if input.dtype != dtype and not torch._C._is_any_autocast_enabled():
                raise ValueError(f"RNN input dtype ({input.dtype}) does not match weight dtype ({dtype})")
        if input.size(-1) != self.input_size:
            raise RuntimeError(
                f"input.size(-1) must be equal to input_size. Expected {self.input_size}, got {input.size(-1)}"
            )
        expected = (self.num_layers * (2 if self.bidirectional else 1), batch, self.hidden_size)
        if hx is not None:
            for index, state in enumerate([hx[0], hx[1]]):
                if list(state.shape) != list(expected):
                    raise RuntimeError(f"Expected hidden[{index}] size {expected}, got {list(state.shape)}")

    def _run_layers(self, steps: Tensor, hx: State | None, batch: int, packing: Packing | None) -> tuple[Tensor, State]:
        if is_scripting():
            parameters = self._scripted_weights
        else:
            parameters = self.all_weights
        if hx is None:
            old_h = [steps.new_zeros(batch, self.hidden_size)] * len(parameters)
            old_cell = old_h
        else:
            old_h, old_cell = list(hx[0].unbind()), list(hx[1].unbind())
        batch_sizes = None if packing is None else packing.batch_sizes
        h_n: list[Tensor] = []
        c_n: list[Tensor] = []
        # Each pass would otherwise make its own copy.
        steps = steps.contiguous()
        for layer in range(self.num_layers):
            is_dropped = layer > 0 and self.dropout > 0 and self.training
            input = nn.functional.dropout(steps, self.dropout) if is_dropped else steps
            for is_reversed in [False, True] if self.bidirectional else [False]:
                index = len(h_n)
                weights = parameters[index][0]
                bias = parameters[index][1] if self.bias else zero_bias(weights)
                own = reverse(input, packing) if is_reversed else input
                new_h, new_cell = cell(own, weights, bias, old_h[index], old_cell[index], batch_sizes)
                h_n.append(last(new_h, packing))
                c_n.append(new_cell)
                steps = torch.cat([steps, reverse(new_h, packing)], -1) if is_reversed else new_h
        return steps, (torch.stack(h_n), torch.stack(c_n))


def reordered(state: State, order: Tensor | None) -> State:
    return state if order is None else (state[0].index_select(1, order), state[1].index_select(1, order))


# Each set of lengths would need its own graph. Unlike torch.compiler.disable, this does not import the compiler.
@_disable_dynamo
def outside_graphs(
    forward: Callable[[PackedSequence, State | None], tuple[PackedSequence, State]],
    input: PackedSequence,
    hx: State | None,
) -> tuple[PackedSequence, State]:
    return forward(input, hx)
