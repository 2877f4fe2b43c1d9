"""One step, as `torch.nn.LSTMCell`."""

from typing import Any

import torch
from torch import Tensor, nn

from ._op import cell
from ._parameters import Device, initialize, new_bias, new_weights, require_size, zero_bias


class LLTMCell(nn.Module):
    """Takes `input` as [B, F] or [F], and `(h, c)` as [B, S] or [S], which default to zeros. Returns the next `(h, c)`.

    Its parameters are `weights` and `bias`, as in PyTorch's extension tutorial.
    """

    bias: Tensor | None

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        require_size("input_size", input_size)
        require_size("hidden_size", hidden_size)
        self.input_size = input_size
        self.hidden_size = hidden_size
        self.weights = new_weights(input_size, hidden_size, device, dtype)
        self.register_parameter("bias", new_bias(hidden_size, device, dtype) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        initialize(self.parameters(), self.hidden_size)

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.hidden_size}" + (", bias=False" if self.bias is None else "")

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any, **named: Any) -> None:
        # The tutorial's page has a bias of [3S], and its repository one of [1, 3S]. PyTorch passes a copy of the dict.
        bias = state_dict.get(prefix + "bias")
        if isinstance(bias, Tensor) and bias.dim() == 1:
            state_dict[prefix + "bias"] = bias.unsqueeze(0)
        super()._load_from_state_dict(state_dict, prefix, *rest, **named)

    def forward(self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        if input.dim() not in (1, 2):
            raise ValueError(f"LLTMCell: Expected input to be 1D or 2D, got {input.dim()}D instead")
        if input.size(-1) != self.input_size:
            raise RuntimeError(f"input has inconsistent input_size: got {input.size(-1)} expected {self.input_size}")
        if hx is None:
            zeros = input.new_zeros(list(input.shape[:-1]) + [self.hidden_size])
            hx = (zeros, zeros)
        for index, state in enumerate(hx):
            if state.dim() not in (1, 2):
                raise ValueError(f"LLTMCell: Expected hx[{index}] to be 1D or 2D, got {state.dim()}D instead")
        weights, bias, (old_h, old_cell) = self.weights, self.bias, hx
        bias_or_zeros = zero_bias(weights) if bias is None else bias
        if input.dim() == 2:
            return cell(input, weights, bias_or_zeros, old_h, old_cell)
        new_h, new_cell = cell(input[None], weights, bias_or_zeros, old_h[None], old_cell[None])
        return new_h.squeeze(0), new_cell.squeeze(0)
