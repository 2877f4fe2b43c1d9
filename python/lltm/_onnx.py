"""The cell for `torch.onnx.export`, in standard operators alone.

A sequence becomes one ONNX LSTM, with Elu for its candidate and its forget gate held open, so its length stays free.
"""

from typing import Any

import torch
from torch import Tensor

ACTIVATIONS = ["Sigmoid", "Elu", "Tanh"]
# Its sigmoid is 1 in every dtype.
OPEN_GATE = 100.0


def exported_cell(
    input: Tensor, weights: Tensor, bias: Tensor, old_h: Tensor, old_cell: Tensor, batch_sizes: Tensor | None
) -> tuple[Tensor, Tensor]:
    if batch_sizes is not None:
        raise RuntimeError("a packed batch cannot be exported to ONNX; export the layer with a padded one")
    if input.dim() == 2:
        i, o, z = torch.nn.functional.linear(torch.cat([old_h, input], 1), weights, bias.flatten()).chunk(3, 1)
        new_cell = old_cell + torch.nn.functional.elu(z) * i.sigmoid()
        return new_cell.tanh() * o.sigmoid(), new_cell

    state = int(weights.size(0)) // 3
    matrix = with_forget_gate(weights, state, 0.0)[None]
    vector = with_forget_gate(bias.flatten(), state, OPEN_GATE)
    # ONNX has a second bias, and an axis for directions.
    biases = torch.cat([vector, torch.zeros_like(vector)])[None]
    operands = (input, matrix[..., state:], matrix[..., :state], biases, old_h[None], old_cell[None])
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        new_h, _, new_cell = TracedLstm.apply(*operands, state)  # type: ignore[no-untyped-call]
    else:
        new_h, _, new_cell = torch.onnx.ops.symbolic_multi_out(
            "LSTM",
            (*operands[:4], None, *operands[4:]),
            {"hidden_size": state, "activations": ACTIVATIONS, "activation_alpha": [1.0]},
            dtypes=[input.dtype] * 3,
            shapes=output_shapes(input, state),
        )
    return new_h.squeeze(1), new_cell.squeeze(0)


def with_forget_gate(gates: Tensor, state: int, value: float) -> Tensor:
    """ONNX has them in the order input, output, forget and candidate."""
    return torch.cat([gates[: 2 * state], torch.full_like(gates[:state], value), gates[2 * state :]])


def output_shapes(input: Tensor, state: int) -> list[list[int]]:
    steps, batch, _ = input.shape
    return [[steps, 1, batch, state], [1, batch, state], [1, batch, state]]


class TracedLstm(torch.autograd.Function):
    """For `dynamo=False`, which takes only shapes from `forward`."""

    @staticmethod
    def forward(_context: Any, input: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        return tuple(input.new_zeros(shape) for shape in output_shapes(input, rest[-1]))

    @staticmethod
    def symbolic(graph: Any, *arguments: Any) -> Any:
        *operands, old_h, old_cell, state = arguments
        no_lengths = graph.op("prim::Constant")
        no_lengths.setType(torch.OptionalType.ofTensor())
        attributes = {"hidden_size_i": state, "activations_s": ACTIVATIONS, "activation_alpha_f": [1.0]}
        return graph.op("LSTM", *operands, no_lengths, old_h, old_cell, outputs=3, **attributes)
