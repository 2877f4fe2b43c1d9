"""Loads `torch.ops.lltm`, and tells `FlopCounterMode` what it costs."""

from __future__ import annotations

import math
from collections.abc import Sequence

import lltm_bench
import torch
from torch import Tensor
from torch._jit_internal import is_scripting
from torch.jit._trace import is_tracing
from torch.utils.flop_counter import flop_registry, register_flop_formula

from ._onnx import exported_cell

# The program may already have called torch.ops.load_library.
if not hasattr(torch.ops.lltm, "cell"):
    lltm_bench.require_built_for(torch.__version__)
    torch.ops.load_library(str(lltm_bench.LIBRARY))  # type: ignore[no-untyped-call]


def cell(
    input: Tensor, weights: Tensor, bias: Tensor, old_h: Tensor, old_cell: Tensor, batch_sizes: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Returns `new_h` of every step, and `new_cell` of each row's last step.

    `input` is [B, F] for one step, [T, B, F] for a sequence, or the `data` of a `PackedSequence` whose `batch_sizes`
    are given. `weights` is [3S, S+F], `bias` is [1, 3S] or [3S], and `old_h` and `old_cell` are [B, S].
    """
    # TorchScript skips a branch only where this is its whole condition.
    if not is_scripting():  # noqa: SIM102
        if is_exporting_to_onnx():
            return exported_cell(input, weights, bias, old_h, old_cell, batch_sizes)
    outputs: tuple[Tensor, Tensor] = torch.ops.lltm.cell(input, weights, bias, old_h, old_cell, batch_sizes)
    return outputs


def is_exporting_to_onnx() -> bool:
    # The first two spare other programs the import of torch.onnx.
    return (torch.compiler.is_exporting() or is_tracing()) and torch.onnx.is_in_onnx_export()  # type: ignore[no-untyped-call]


def forward_flops(input: Sequence[int], weights: Sequence[int], *_: object, **__: object) -> int:
    """From shapes. Like PyTorch's own formulas, it counts only the matrix products."""
    return 2 * math.prod(input[:-1]) * math.prod(weights)


def backward_flops(
    input: Sequence[int],
    weights: Sequence[int],
    bias: object,
    old_h: Sequence[int],
    saved: object,
    new_h: object,
    grad_h: object,
    grad_cell: object,
    wanted: Sequence[bool],
    *_: object,
    **__: object,
) -> int:
    wants_input, wants_weights, _bias, wants_old_h, _old_cell = wanted
    rows, features, (batch, state) = math.prod(input[:-1]), input[-1], old_h
    # Every step but the first passes a gradient back through the recurrent weights, whatever is wanted.
    recurrent_rows = rows if wants_old_h else rows - batch
    per_gate = recurrent_rows * state + wants_input * rows * features + wants_weights * rows * (state + features)
    return 2 * 3 * state * per_gate


# The registry outlives this module, if it is imported afresh.
if torch.ops.lltm.cell not in flop_registry:
    register_flop_formula([torch.ops.lltm.cell, torch.ops.lltm.cell_forward])(forward_flops)
    register_flop_formula(torch.ops.lltm.cell_backward)(backward_flops)
