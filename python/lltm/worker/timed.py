"""Timed runs on inputs that change, some of whose results go back to be judged. See the harness's check/audit.rs."""

from __future__ import annotations

from collections.abc import Callable
from random import SystemRandom
from typing import Any

import torch

from . import clocks
from .call import LEAST_FACTOR, copies, first_difference, require_plain
from .subject import Tensors

# As in check/audit.rs.
SHORT_RUN_SECONDS = 0.005


def is_in_no_order(values: torch.Tensor) -> bool:
    """Sorted numbers may be offsets, which must stay sorted."""
    if values.numel() < 2 or values.is_complex():
        return False
    return bool((values.double().diff(dim=values.shape.index(max(values.shape))) < 0).any())


class TimedRuns:
    def __init__(
        self, passes: clocks.Passes, inputs: Tensors, sets: list[Tensors], scaled: list[str], device: torch.device
    ) -> None:
        self.passes, self.inputs, self.sets, self.scaled, self.device = passes, inputs, sets, scaled, device
        self.readers: dict[tuple[str, int], Callable[[], clocks.Run]] = {}
        # With nothing to scale, a remembered answer would fit every run.
        own_buffers = passes.bound.buffers()
        arguments = {} if scaled else {name: values for name, values in sets[0].items() if name not in own_buffers}
        self.shuffled = [name for name, values in arguments.items() if is_in_no_order(values)]
        self.generator = torch.Generator().manual_seed(SystemRandom().getrandbits(63))
        # The set that the inputs hold, untouched.
        self.loaded: int | None = None
        # For each set, the last results that went back.
        self.sent: dict[int, Tensors] = {}

    @torch.no_grad()
    def load(self, number: int) -> None:
        buffers = self.passes.bound.buffers()
        for name, values in self.sets[number].items():
            if name in buffers:
                buffers[name].copy_(values)
            elif self.loaded != number:
                self.inputs[name].copy_(values)
        self.loaded = number

    def scale(self, factor: float) -> None:
        if self.loaded:
            self.load(0)
        with torch.no_grad():
            for name in self.scaled:
                torch.mul(self.sets[0][name], factor, out=self.inputs[name])
            for name in self.shuffled:
                values = self.sets[0][name]
                axis = values.shape.index(max(values.shape))
                order = torch.randperm(values.shape[axis], generator=self.generator)
                self.inputs[name].copy_(values.index_select(axis, order.to(values.device)))
        self.loaded = None

    def run(self, clock: str, count: int, feed: dict[str, Any], keep: Callable[[int, Tensors], None]) -> clocks.Run:
        """`count` is the number of passes in a reading. `keep` gets new results of a known set."""
        if (clock, count) not in self.readers:
            self.readers = {(clock, count): clocks.clock_of(clock, self.passes, count, self.device)}
        read = self.readers[clock, count]
        if known := feed.get("Known"):
            self.load(known["set"])
        else:
            self.scale(feed["Scaled"])
        run = read()
        results = self.passes.take_results()
        if not known or results is None:
            return run
        named = require_plain(self.passes.named(*results))
        sent = self.sent.get(known["set"])
        if sent is None or first_difference(sent, named):
            self.sent[known["set"]] = copies(named)
            keep(known["set"], self.sent[known["set"]])
        del results, named
        if known["rewarms"] and clock == "wall" and sum(filter(None, run)) < SHORT_RUN_SECONDS:
            self.scale(SystemRandom().uniform(LEAST_FACTOR, 1))
            read()
            self.passes.take_results()
        return run
