"""Draws a reference's inputs, and finds which of them have gradients."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from .errors import Refused
from .exchange import Exchange
from .model import Model, float_buffers
from .subject import Bound, Tensors


def differentiate(bound: Bound, names: list[str]) -> tuple[Tensors, list[str]]:
    """The outputs, and those of `names` that get a gradient."""
    for name, leaf in bound.leaves.items():
        leaf.requires_grad_(name in names)
    outputs = bound.name_outputs(bound.forward())
    sums = [output.sum() for output in outputs.values() if output.requires_grad]
    if not sums or not names:
        return outputs, []
    gradients = torch.autograd.grad(sums, [bound.leaves[name] for name in names], allow_unused=True)
    return outputs, [name for name, gradient in zip(names, gradients, strict=True) if gradient is not None]


def has_derivative(bound: Bound, name: str) -> bool:
    try:
        return bool(differentiate(bound, [name])[1])
    except RuntimeError:
        return False


def draw(subject: Model, exchange: Exchange, seed: int) -> dict[str, Any]:
    reference = subject.reference
    torch.set_default_dtype(torch.float32)
    model = reference.construct(reference.model_class, seed)
    _, arguments = reference.draw_arguments(model, seed)
    parameters = dict(model.named_parameters())
    roles: dict[str, Mapping[str, torch.Tensor]] = {
        "Argument": arguments,
        "Parameter": parameters,
        "Buffer": float_buffers(model),
    }
    inputs = {name: tensor.detach().cpu() for tensors in roles.values() for name, tensor in tensors.items()}
    places = {name: exchange.send(name, tensor) for name, tensor in inputs.items()}

    floats = [name for name, tensor in arguments.items() if tensor.is_floating_point()]
    candidates = [name for name in floats if arguments[name].requires_grad] or floats
    candidates += [name for name, tensor in parameters.items() if tensor.requires_grad]
    bound = subject.bind({name: tensor.clone() for name, tensor in inputs.items()}, torch.device("cpu"))
    differentiate(bound, [])
    if changed := [name for name in arguments if not bound.leaves[name].allclose(inputs[name], 0, 0, equal_nan=True)]:
        raise Refused(f"{reference.path}: the reference changes `{changed[0]}` in place; let it work on a clone")
    try:
        outputs, differentiable = differentiate(bound, candidates)
    except RuntimeError:
        # PyTorch has no derivative for some arguments, such as a loss's class weights.
        outputs, differentiable = differentiate(bound, [name for name in candidates if has_derivative(bound, name)])
    if not outputs:
        raise Refused(f"{reference.path}: the reference returns no tensor")
    return {
        "inputs": [
            {"place": places[name], "role": role, "is_differentiable": name in differentiable}
            for role, tensors in roles.items()
            for name in tensors
        ],
        "outputs": [
            {"place": exchange.send(name, output), "is_differentiable": output.requires_grad}
            for name, output in outputs.items()
        ],
    }
