"""Times a file from `torch.export.save`, in the four phases of src/models/workload.rs."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from .clocks import Run
from .errors import Refused
from .exchange import Place
from .session import Session, device_of


def in_layout(tensor: Tensor, channels_last: bool) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last) if channels_last and tensor.dim() == 4 else tensor


class ExportedSession(Session):
    def load(self) -> dict[str, Any]:
        path = self.order["module"]["path"]
        with open(path, "rb") as file:
            try:
                self.program = torch.export.load(file)
            except Exception as error:
                raise Refused(f"{path}: cannot load it as a file from torch.export.save ({error})") from error
        if self.program.example_inputs is None:
            raise Refused(f"{path}: it was saved without its example inputs")
        self.arguments, self.structure = pytree.tree_flatten(self.program.example_inputs)
        return {"sizes": [], "names": {}}

    def examples(self) -> list[Place]:
        named = zip(self.program.graph_signature.user_inputs, self.arguments)
        return [self.exchange.send(str(name), value) for name, value in named if isinstance(value, Tensor)]

    def feed(self, inputs: list[Place], gpu: int | None, channels_last: bool) -> None:
        from torch.export.passes import move_to_device_pass

        self.device = device_of(gpu)
        self.model = move_to_device_pass(self.program, self.device).module()
        given = list(self.receive(inputs).values())
        places = [place for place, value in enumerate(self.arguments) if isinstance(value, Tensor)]
        if len(given) != len(places):
            raise Refused(f"the model takes {len(places)} tensors, and was given {len(given)}; see --inputs")
        for place, tensor in zip(places, given):
            example = self.arguments[place]
            dtype = example.dtype if example.is_floating_point() else tensor.dtype
            self.arguments[place] = in_layout(tensor.to(dtype, copy=True), channels_last)
        for parameter in self.model.parameters():
            parameter.data = in_layout(parameter.data, channels_last)
        floats = (self.arguments[place] for place in places if self.arguments[place].is_floating_point())
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self.leaves = trained or [tensor.requires_grad_() for tensor in floats]
        self.positional, self.named = pytree.tree_unflatten(self.arguments, self.structure)
        try:
            outputs = self.forward()
        except (AssertionError, RuntimeError) as error:
            shapes = " and ".join(str(list(tensor.shape)) for tensor in given)
            raise Refused(
                f"the model failed on {shapes}; only dynamic sizes may differ from its examples: {error}"
            ) from error
        if not outputs:
            raise Refused("no output of the module has a gradient, so backward cannot be timed")

    def forward(self) -> list[Tensor]:
        outputs = pytree.tree_leaves(self.model(*self.positional, **self.named))
        return [output for output in outputs if isinstance(output, Tensor) and output.requires_grad]

    def backward(self, outputs: list[Tensor]) -> object:
        return torch.autograd.grad(outputs, self.leaves, list(map(torch.ones_like, outputs)), allow_unused=True)

    def timed(self, work: Callable[[], Any], run: Run) -> Any:
        wait: Callable[[], object] = torch.cuda.synchronize if self.device.type == "cuda" else lambda: None
        wait()
        started = perf_counter()
        result = work()
        wait()
        run.append(perf_counter() - started)
        return result

    def step(self) -> Run:
        run: Run = []
        outputs = self.timed(self.forward, run)
        self.timed(lambda: self.backward(outputs), run)
        self.timed(lambda: self.backward([(output - 1).sum() for output in self.forward()]), run)
        with torch.no_grad():
            self.timed(self.forward, run)
        self.note_progress()
        return run

    def steps(self, runs: int) -> list[Run]:
        return [self.step() for _ in range(runs)]
