"""A reference in KernelBench's form: `Model`, `get_inputs()` and `get_init_inputs()`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import random
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .devices import Redirection
from .errors import Refused
from .files import UserFile
from .subject import Tensors
from .weights import constants_scattered


@dataclass(frozen=True)
class Slot:
    """Stands for a tensor among the arguments."""

    name: str


def seed_everything(seed: int) -> None:
    torch.manual_seed(seed)
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)


def map_leaves(value: Any, name: str, change: Callable[[str, Any], Any]) -> Any:
    if isinstance(value, dict):
        return {key: map_leaves(value[key], f"{name}.{key}", change) for key in sorted(value, key=str)}
    if isinstance(value, list | tuple):
        items = [map_leaves(item, f"{name}.{index}", change) for index, item in enumerate(value)]
        return items if isinstance(value, list) else getattr(value, "_make", tuple)(items)
    return change(name, value)


def leaves_of(value: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(value, "", lambda _, leaf: found.append(leaf))
    return found


def on_cpu(file: UserFile) -> contextlib.AbstractContextManager[Any]:
    """The true answers are computed on the CPU, also for a reference that names a GPU."""
    return Redirection("cpu") if b"cuda" in file.source else contextlib.nullcontext()


class Reference:
    def __init__(self, file: UserFile, name: str, is_inference: bool = False) -> None:
        self.path, self.is_inference = file.path, is_inference
        self.on_cpu = functools.partial(on_cpu, file)
        self.model_class = file.get(name, ". Choose one with --reference FILE.py:NAME")
        self.get_inputs = file.get("get_inputs")
        self.get_init_inputs = getattr(file.module, "get_init_inputs", list)

    def construct(self, model_class: Any, seed: int, device: str = "cpu") -> nn.Module:
        """`device` is where it is going to run."""
        seed_everything(seed)
        with (
            self.on_cpu() if device == "cpu" else contextlib.nullcontext(),
            constants_scattered() if self.is_inference else contextlib.nullcontext(),
        ):
            model = model_class(*self.get_init_inputs())
        if not isinstance(model, nn.Module):
            raise Refused(f"`{model_class.__name__}` gives a {type(model).__name__}; expected a torch.nn.Module")
        return model

    def draw_arguments(self, model: nn.Module, seed: int) -> tuple[list[Any], Tensors]:
        """The arguments with a `Slot` for each tensor, and the tensors, named as `forward` names them."""
        seed_everything(seed)
        with self.on_cpu():
            arguments = self.get_inputs()
        if not isinstance(arguments, list | tuple):
            raise Refused(f"{self.path}: get_inputs() returned a {type(arguments).__name__}; expected a list")
        parameters = inspect.signature(model.forward).parameters.values()
        names = [one.name for one in parameters if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]
        names += [f"argument_{index}" for index in range(len(names), len(arguments))]
        taken, tensors = model.state_dict().keys(), {}

        def set_aside(name: str, leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            name = f"{name}_argument" if name in taken else name
            tensors[name] = leaf
            return Slot(name)

        return [map_leaves(one, name, set_aside) for one, name in zip(arguments, names, strict=False)], tensors
