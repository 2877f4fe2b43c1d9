"""Weights for inference, which must be final before a module's constructor can pack them."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.modules import module as hooks

# As in the harness's worker/python/sample.rs.
SCATTER = 0.25
BUFFERS_OF_NORMS = ("running_mean", "running_var", "weight", "bias")


def scatter(tensor: Tensor | None, kind: str) -> None:
    """The noise depends on nothing that differs between two ways of writing one model."""
    if tensor is None or nn.parameter.is_lazy(tensor) or not tensor.is_floating_point() or tensor.numel() < 2:
        return
    constant = tensor.detach().flatten()[0].item()
    if not (tensor == constant).all():
        return
    generator = torch.Generator().manual_seed(zlib.crc32(f"{kind} {tensor.numel()} {constant}".encode()))
    noise = SCATTER * (constant or 1.0) * (2 * torch.rand(tensor.numel(), generator=generator) - 1)
    tensor.data.copy_((constant + noise).view(tensor.shape))


@contextlib.contextmanager
def constants_scattered() -> Iterator[None]:
    """A norm starts as ones and zeros, and a kernel that ignored them would pass. So each is scattered as soon as it
    becomes part of a module."""

    def on_parameter(_owner: nn.Module, _name: str, parameter: Tensor | None) -> None:
        scatter(parameter, "parameter")

    def on_buffer(_owner: nn.Module, name: str, buffer: Tensor | None) -> None:
        if name in BUFFERS_OF_NORMS:
            scatter(buffer, name if name.startswith("running") else "parameter")

    def on_module(_owner: nn.Module, _name: str, child: nn.Module | None) -> None:
        for part in child.modules() if child is not None else []:
            for name, parameter in part.named_parameters(recurse=False):
                on_parameter(part, name, parameter)
            for name, buffer in part.named_buffers(recurse=False):
                on_buffer(part, name, buffer)

    with (
        hooks.register_module_parameter_registration_hook(on_parameter),
        hooks.register_module_buffer_registration_hook(on_buffer),
        hooks.register_module_module_registration_hook(on_module),
    ):
        yield
