"""Draws a reference's inputs, and finds which of them have gradients."""

from __future__ import annotations

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .errors import Refused
from .exchange import Exchange
from .model import Model, float_buffers
from .reference import seed_everything
from .subject import Bound, Tensors

CPU = torch.device("cpu")
# Two runs that differ by more than this have not only summed in another order.
REPEATABILITY = 1e-4
SELECTIONS = ("sort", "argsort", "msort", "topk", "kthvalue", "median", "nanmedian", "mode", "cummax", "cummin")


class Selections(TorchFunctionMode):
    """Notes a call for which PyTorch does not say which of two equal values comes first."""

    were_made = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.were_made |= getattr(function, "__name__", "") in SELECTIONS and not (kwargs or {}).get("stable")
        return function(*args, **(kwargs or {}))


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


def is_random(subject: Model, inputs: Tensors, is_eval: bool) -> bool:
    def outputs(seed: int) -> list[torch.Tensor]:
        bound = subject.bind({name: tensor.clone() for name, tensor in inputs.items()}, CPU, is_eval)
        seed_everything(seed)
        return list(differentiate(bound, [])[0].values())

    pairs = zip(outputs(0), outputs(1), strict=False)
    return not all(one.shape == other.shape and one.allclose(other, REPEATABILITY, 0, True) for one, other in pairs)


def drawn(subject: Model, seed: int) -> dict[str, Tensors]:
    """By role. For inference, the weights are those that every module is built with."""
    reference = subject.reference
    torch.set_default_dtype(torch.float32)
    model = reference.construct(reference.model_class, subject.seed if reference.is_inference else seed)
    _, arguments = reference.draw_arguments(model, seed)
    return {"Argument": arguments, "Parameter": dict(model.named_parameters()), "Buffer": float_buffers(model)}


def values_of(roles: dict[str, Tensors]) -> Tensors:
    return {name: tensor.detach().cpu() for tensors in roles.values() for name, tensor in tensors.items()}


def describe(subject: Model, seed: int) -> dict[str, Any]:
    """The roles of the inputs, what has a gradient, and whether the reference is random."""
    reference, roles = subject.reference, drawn(subject, seed)
    inputs, arguments = values_of(roles), roles["Argument"]
    bound = subject.bind({name: tensor.clone() for name, tensor in inputs.items()}, CPU, reference.is_inference)
    with Selections() as selections:
        outputs, _ = differentiate(bound, [])
    if changed := [name for name in arguments if not bound.leaves[name].allclose(inputs[name], 0, 0, equal_nan=True)]:
        raise Refused(f"{reference.path}: the reference changes `{changed[0]}` in place; let it work on a clone")
    if not outputs:
        raise Refused(f"{reference.path}: the reference returns no tensor")
    updated = [name for name, buffer in bound.buffers().items() if not buffer.equal(inputs[name])]

    floats = [name for name, tensor in arguments.items() if tensor.is_floating_point()]
    candidates = [name for name in floats if arguments[name].requires_grad] or floats
    candidates += [name for name, tensor in roles["Parameter"].items() if tensor.requires_grad]
    try:
        outputs, differentiable = differentiate(bound, [] if reference.is_inference else candidates)
    except RuntimeError:
        # PyTorch has no derivative for some arguments, such as a loss's class weights.
        outputs, differentiable = differentiate(bound, [name for name in candidates if has_derivative(bound, name)])
    randomness = "Never"
    if is_random(subject, inputs, reference.is_inference):
        randomness = "Always" if is_random(subject, inputs, is_eval=True) else "InTraining"
    return {
        "inputs": [
            {"name": name, "role": "State" if name in updated else role, "is_differentiable": name in differentiable}
            for role, tensors in roles.items()
            for name in tensors
        ],
        "outputs": list(outputs),
        "differentiable_outputs": [name for name, output in outputs.items() if output.requires_grad],
        "breaks_ties_freely": selections.were_made,
        "randomness": randomness,
    }


def draw(subject: Model, exchange: Exchange, seed: int, is_eval: bool) -> dict[str, Any]:
    """The inputs, and the outputs for their shapes."""
    inputs = values_of(drawn(subject, seed))
    places = [exchange.send(name, tensor) for name, tensor in inputs.items()]
    outputs, _ = differentiate(subject.bind(inputs, CPU, is_eval), [])
    return {"inputs": places, "outputs": [exchange.send(name, output) for name, output in outputs.items()]}
