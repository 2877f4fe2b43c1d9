"""Any op, as a module that takes the reference's arguments and parameters."""

from __future__ import annotations

import re
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .errors import Refused
from .reference import Reference, Slot, leaves_of, map_leaves
from .subject import Bound, Tensors, adopt


def float_buffers(model: nn.Module) -> Tensors:
    return {name: buffer for name, buffer in model.named_buffers() if buffer.is_floating_point()}


def shapes(tensors: Tensors) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}


def have_one_ending(name: str, other: str) -> bool:
    return name.split(".")[-1] == other.split(".")[-1]


def are_alike(name: str, other: str) -> bool:
    """As `gate.weight` and `mlp.gate_proj.weight` are."""
    words, other_words = (set(re.split("[._]", one)) for one in (name, other))
    return have_one_ending(name, other) and len(words & other_words) == min(len(words), len(other_words)) > 1


def match(wanted: dict[str, torch.Size], own: dict[str, torch.Size]) -> dict[str, str]:
    """For each of the reference's names, the module's: the first of that shape whose name is nearest."""
    pairs = {name: name for name in wanted if own.get(name) == wanted[name]}
    for fits in (are_alike, have_one_ending, lambda name, other: True):
        for name in [name for name in wanted if name not in pairs]:
            free = [other for other in own if other not in pairs.values() and own[other] == wanted[name]]
            if fitting := [other for other in free if fits(name, other)]:
                pairs[name] = fitting[0]
    return pairs


def name_outputs(returned: Any) -> Tensors:
    leaves = [leaf for leaf in leaves_of(returned) if isinstance(leaf, Tensor | int | float)]
    tensors = [leaf if isinstance(leaf, Tensor) else torch.tensor(leaf) for leaf in leaves]
    return {"output" if len(tensors) == 1 else f"output_{index}": tensor for index, tensor in enumerate(tensors)}


class Model:
    def __init__(self, model_class: Any, path: str, reference: Reference, seed: int, device: str) -> None:
        """`device` is where it is going to run."""
        self.model_class, self.path, self.reference, self.seed = model_class, path, reference, seed
        original = reference.construct(reference.model_class, seed)
        self.parameter_shapes = shapes(dict(original.named_parameters()))
        self.buffer_shapes = shapes(float_buffers(original))
        # Arguments that are no tensors keep the values that they have here.
        self.arguments, _ = reference.draw_arguments(original, seed)
        self.instances: dict[tuple[torch.device, torch.dtype | None, bool], nn.Module] = {}
        self.unused = original if model_class is reference.model_class else self.construct(device)
        self.pairs(self.unused)

    def incoming_name(self, output: str) -> str:
        return f"grad_{output}"

    def construct(self, device: str) -> nn.Module:
        # Random numbers depend on the dtype that they are drawn in.
        torch.set_default_dtype(torch.float32)
        return self.reference.construct(self.model_class, self.seed, device)

    def instance(self, device: torch.device, dtype: torch.dtype | None, is_eval: bool) -> nn.Module:
        """`dtype` converts the tensors that it keeps. Without `is_eval`, each part has the mode that it was built in."""

        def moved(tensor: Tensor) -> Tensor:
            return tensor.to(device, dtype if tensor.is_floating_point() else None)

        if (device, dtype, is_eval) not in self.instances:
            model = (self.construct(device.type) if self.instances else self.unused).to(device, dtype)
            for part in model.modules():
                vars(part).update({key: moved(one) for key, one in vars(part).items() if isinstance(one, Tensor)})
            if is_eval:
                model.eval()
            self.instances[device, dtype, is_eval] = model
        return self.instances[device, dtype, is_eval]

    def pairs(self, model: nn.Module) -> dict[str, str]:
        own = shapes(dict(model.named_parameters()))
        pairs = match(self.parameter_shapes, own)
        missing = [name for name in self.parameter_shapes if name not in pairs]
        # For inference it may keep a weight only in its packed form.
        if missing and not self.reference.is_inference:
            listed = ", ".join(f"{name} {list(shape)}" for name, shape in own.items()) or "none"
            raise Refused(
                f"{self.path}: no parameter can take the reference's `{missing[0]}` "
                f"{list(self.parameter_shapes[missing[0]])}; it has: {listed}"
            )
        return pairs

    def bind(self, inputs: Tensors, device: torch.device, is_eval: bool) -> Bound:
        dtypes = {tensor.dtype for tensor in inputs.values() if tensor.is_floating_point()}
        is_double = dtypes == {torch.float64}
        # What it has packed must follow its weights into 16 bits.
        follows = is_double or (self.reference.is_inference and len(dtypes) == 1 and torch.float32 not in dtypes)
        model = self.instance(device, dtypes.pop() if follows else None, is_eval)
        torch.set_default_dtype(torch.float64 if is_double else torch.float32)
        parameters = {name: adopt(model.get_parameter(own), inputs[name]) for name, own in self.pairs(model).items()}
        buffers = match(self.buffer_shapes, shapes(float_buffers(model)))
        for name, own in buffers.items():
            model.get_buffer(own).data = inputs[name].clone()
        arguments = map_leaves(
            self.arguments, "", lambda _, leaf: inputs[leaf.name] if isinstance(leaf, Slot) else leaf
        )
        return Bound(
            forward=partial(model, *arguments),
            name_outputs=name_outputs,
            leaves=inputs | parameters,
            buffers=lambda: {name: model.get_buffer(own) for name, own in buffers.items()},
        )
