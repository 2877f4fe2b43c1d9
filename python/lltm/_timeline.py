"""Where each sequence's steps are in a batch's tensor, for reversing them and taking the last."""

from __future__ import annotations

import torch
from torch import Tensor


class Dense:
    """[T, B, N], with every sequence T steps long."""

    batch_sizes = None

    def reverse(self, steps: Tensor) -> Tensor:
        return steps.flip(0)

    def last(self, steps: Tensor) -> Tensor:
        return steps[-1]


class Packed:
    """The `data` of a `PackedSequence`: longest sequence first, step after step, with no padding."""

    def __init__(self, data: Tensor, batch_sizes: Tensor, batch: int, bidirectional: bool) -> None:
        self.batch_sizes = batch_sizes
        starts = batch_sizes.cumsum(0) - batch_sizes
        sequences = torch.arange(batch, device="cpu")
        # The number of steps that have more rows than the sequence's index, less one.
        last_times = torch.searchsorted(-batch_sizes, -sequences) - 1
        self.last_rows = (starts[last_times] + sequences).to(data.device)
        if bidirectional:
            time_of_row = torch.repeat_interleave(batch_sizes, output_size=data.size(0))
            sequence_of_row = torch.arange(data.size(0), device="cpu") - starts[time_of_row]
            mirrored_time = last_times[sequence_of_row] - time_of_row
            self.mirrored_rows = (starts[mirrored_time] + sequence_of_row).to(data.device)

    def reverse(self, steps: Tensor) -> Tensor:
        """Each sequence within its own length, which leaves `batch_sizes` as it is."""
        return steps.index_select(0, self.mirrored_rows)

    def last(self, steps: Tensor) -> Tensor:
        return steps.index_select(0, self.last_rows)
