"""Where each sequence's steps are in a batch's tensor, for reversing them and taking the last."""

from typing import NamedTuple

import torch
from torch import Tensor


class Packing(NamedTuple):
    """For the `data` of a `PackedSequence`: longest sequence first, step after step, with no padding.

    A batch that has none is [T, B, N], with every sequence T steps long.
    """

    batch_sizes: Tensor
    last_rows: Tensor
    # Empty unless there is a reverse direction.
    mirrored_rows: Tensor


def packing_of(data: Tensor, batch_sizes: Tensor, batch: int, bidirectional: bool) -> Packing:
    starts = batch_sizes.cumsum(0) - batch_sizes
    sequences = torch.arange(batch, device="cpu")
    # The number of steps that have more rows than the sequence's index, less one.
    last_times = torch.searchsorted(-batch_sizes, -sequences) - 1
    mirrored_rows = sequences[:0]
    if bidirectional:
        time_of_row = torch.repeat_interleave(batch_sizes, output_size=data.size(0))
        sequence_of_row = torch.arange(data.size(0), device="cpu") - starts[time_of_row]
        mirrored_time = last_times[sequence_of_row] - time_of_row
        mirrored_rows = (starts[mirrored_time] + sequence_of_row).to(data.device)
    return Packing(batch_sizes, (starts[last_times] + sequences).to(data.device), mirrored_rows)


def reverse(steps: Tensor, packing: Packing | None) -> Tensor:
    """Each sequence within its own length, which leaves `batch_sizes` as it is."""
    return steps.flip(0) if packing is None else steps.index_select(0, packing.mirrored_rows)


def last(steps: Tensor, packing: Packing | None) -> Tensor:
    return steps[-1] if packing is None else steps.index_select(0, packing.last_rows)
