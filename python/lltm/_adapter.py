"""How lltm-bench's worker calls an LLTM as the extension tutorial writes it: a module, a function of the five
tensors, or an autograd Function. One that has `takes_sequences = True` in its file gets `[T, B, F]` whole."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .worker.errors import Fault, Refused
from .worker.files import UserFile
from .worker.subject import Bound, Tensors, adopt

INCOMING = {"new_h": "grad_h", "new_cell": "grad_cell"}


def over_time(step: Callable[[Tensor, Tensor, Tensor], Any], input: Tensor, h: Tensor, cell: Tensor) -> Any:
    outputs = []
    for one in input.unbind(0):
        h, cell = step(one, h, cell)
        outputs.append(h)
    return torch.stack(outputs), cell


class Adapter:
    def __init__(self, target: Any, file: UserFile) -> None:
        self.target, self.path = target, file.path
        self.takes_sequences = getattr(file.module, "takes_sequences", False)
        self.modules: dict[Any, nn.Module] = {}

    def incoming_name(self, output: str) -> str:
        return INCOMING[output]

    def bind(self, inputs: Tensors, device: torch.device, is_eval: bool) -> Bound:
        leaves = dict(inputs)
        input, old_h, old_cell = inputs["input"], inputs["old_h"], inputs["old_cell"]
        loops = input.dim() == 3 and not self.takes_sequences
        forward: Callable[[], Any]
        step: Callable[[Tensor, Tensor, Tensor], Any]
        if isinstance(self.target, type) and issubclass(self.target, nn.Module):
            module = self.module_for(input, old_h.shape[-1])
            if is_eval:
                module.eval()
            leaves |= {name: self.give(module, name, inputs[name]) for name in ("weights", "bias")}
            forward = partial(module, input, (old_h, old_cell))
            step = lambda one, h, cell: module(one, (h, cell))
        else:
            is_function_class = isinstance(self.target, type) and issubclass(self.target, torch.autograd.Function)
            function = self.target.apply if is_function_class else self.target
            forward = partial(function, input, inputs["weights"], inputs["bias"], old_h, old_cell)
            step = lambda one, h, cell: function(one, inputs["weights"], inputs["bias"], h, cell)
        if loops:
            forward = partial(over_time, step, input, old_h, old_cell)
        return Bound(forward, self.name_outputs, leaves)

    def module_for(self, input: Tensor, state_size: int) -> nn.Module:
        key = (input.shape[-1], state_size, input.dtype, input.device)
        if key not in self.modules:
            self.modules = {key: self.target(input.shape[-1], state_size).to(input.device, input.dtype)}
        return self.modules[key]

    def give(self, module: nn.Module, name: str, values: Tensor) -> Tensor:
        parameters = dict(module.named_parameters())
        if name not in parameters:
            raise Refused(
                f"{self.path}: the module has no parameter `{name}`; it has: {', '.join(parameters) or 'none'}. "
                "For an op that is not the LLTM, add --reference"
            )
        shape = parameters[name].shape
        if name == "bias" and shape.numel() == values.numel():
            values = values.view(shape)
        if shape != values.shape:
            raise Refused(f"{self.path}: `{name}` has shape {list(shape)}; expected {list(values.shape)}")
        return adopt(parameters[name], values)

    def name_outputs(self, returned: Any) -> Tensors:
        pair = returned if isinstance(returned, tuple | list) else [returned]
        if len(pair) != 2 or not all(isinstance(one, Tensor) for one in pair):
            found = ", ".join(type(one).__name__ for one in pair)
            raise Fault({"Answer": "new_h"}, f"{self.path} returned ({found}); expected the tensors (new_h, new_cell)")
        return dict(zip(INCOMING, pair, strict=True))
