"""Carries out the orders of src/worker/python/orders.rs."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any

import torch

from . import call, clocks, sample
from .cell import Cell
from .errors import Refused, Unavailable
from .exchange import Exchange, Place
from .files import UserFile
from .model import Model
from .reference import Reference, seed_everything
from .subject import Subject, Tensors

LEAST_HOLD_SECONDS = 0.05
MOST_HOLD_SECONDS = 5.0


def device_of(gpu: int | None) -> torch.device:
    if gpu is None:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise Unavailable(f"this Python's PyTorch ({torch.__version__}) sees no GPU; choose another with --python")
    torch.cuda.set_device(gpu)
    return torch.device("cuda", gpu)


class Session:
    def __init__(self, order: dict[str, Any], files: dict[str, UserFile], note_progress: Callable[[], None]) -> None:
        self.order, self.files, self.note_progress = order, files, note_progress
        self.exchange = Exchange(order["exchange"])
        self.device = torch.device("cpu")
        self.last_call_seconds = 0.0
        self.clocks: dict[tuple[str, int], Callable[[], clocks.Run]] = {}
        torch.set_num_threads(order["threads"])
        products = torch.backends.cuda.matmul
        torch.backends.cudnn.allow_tf32 = products.allow_tf32 = order["tf32"]
        products.allow_fp16_reduced_precision_reduction = products.allow_bf16_reduced_precision_reduction = False
        seed_everything(order["seed"])

    def load(self) -> dict[str, Any]:
        """Runs the files, and allocates none of the op's tensors."""
        order, elements, sizes = self.order, 0.0, []
        if "reference" in self.files:
            self.files["reference"].run()
            self.reference = Reference(self.files["reference"], order["reference"]["name"])
            sizes = list(self.files["reference"].sizes().items())
        if "module" in self.files:
            self.files["module"].run()
            self.target = self.files["module"].get(order["module"]["name"], ". Choose one with --module FILE.py:NAME")
        else:
            self.target, elements = self.reference.model_class, self.reference.estimate_elements()
        names = {role: file.names for role, file in self.files.items()}
        return {"sizes": sizes, "elements": elements, "names": names}

    def construct(self) -> None:
        path = list(self.files.values())[-1].path
        self.subject: Subject
        if "reference" in self.files:
            self.subject = Model(self.target, path, self.reference, self.order["seed"])
        else:
            self.subject = Cell(self.target, path, self.order["takes_sequences"])

    def draw(self, seed: int) -> dict[str, Any]:
        if not isinstance(self.subject, Model):
            raise Refused("only a reference has inputs of its own")
        return sample.draw(self.subject, self.exchange, seed)

    def receive(self, places: list[Place]) -> Tensors:
        return {place["name"]: self.exchange.receive(place, self.device).requires_grad_(False) for place in places}

    def call(self, tensors: dict[str, Any], holds_streams: bool, seed: int, hands_back: bool) -> list[Place]:
        self.device = device_of(tensors["gpu"])
        inputs, incoming = self.receive(tensors["inputs"]), self.receive(tensors["incoming"])
        bound = self.subject.bind(inputs, self.device)
        seed_everything(seed)
        hold_seconds = (
            min(LEAST_HOLD_SECONDS + 2 * self.last_call_seconds, MOST_HOLD_SECONDS) if holds_streams else None
        )
        began = time.monotonic()
        found = call.answers(self.subject, bound, incoming, tensors["wanted"], hold_seconds)
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        self.last_call_seconds = time.monotonic() - began
        for place in tensors["inputs"] + tensors["incoming"] if hands_back else []:
            self.exchange.hand_back(place)
        # A module may keep its bias as a row or as a vector.
        shapes = {f"d_{name}": tensor.shape for name, tensor in inputs.items()}
        return [self.exchange.send(name, one.reshape(shapes.get(name, one.shape))) for name, one in found.items()]

    def prepare(self, tensors: dict[str, Any], is_direct: bool, has_backward: bool) -> None:
        self.device = device_of(tensors["gpu"])
        self.clocks = {}
        inputs, incoming = self.receive(tensors["inputs"]), self.receive(tensors["incoming"])
        bound = self.subject.bind(inputs, self.device)
        # The peer benchmark's JAX has no separate passes, and keeps its inputs in arrays of its own.
        if as_one_program := getattr(self.target, "as_one_program", None):
            self.clocks["wall", 1] = functools.partial(clocks.as_one_phase, as_one_program(**inputs))
        self.passes = clocks.Passes(self.subject, bound, incoming, tensors["wanted"], is_direct)
        self.has_backward = has_backward

    def run(self, clock: str, passes: int, runs: int) -> list[clocks.Run]:
        if (clock, passes) not in self.clocks:
            self.clocks = {(clock, passes): clocks.clock_of(clock, self.passes, self.has_backward, passes, self.device)}
        read, readings = self.clocks[clock, passes], []
        for _ in range(runs):
            readings.append(read())
            self.note_progress()
        return readings

    def device_fault(self) -> bool:
        """After a kernel's fault, every call in the context fails."""
        try:
            if self.device.type == "cuda":
                torch.cuda.synchronize()
        except RuntimeError:
            return True
        return False
