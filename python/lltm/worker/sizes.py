"""Other values for a reference's named sizes: smaller ones that a check can afford, and ragged ones."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .devices import Redirection
from .files import UserFile
from .reference import Reference, leaves_of

# A name, and the place in its tuple.
Axis = tuple[str, int]
Sizes = dict[Axis, int]

# A smaller number may be a kernel's width or a stride, which a module may rightly build in.
LEAST_SIZE = 8
LEAST_BATCH = 2
# A cut must save this share of the time. A network whose weights dominate keeps its other sizes.
LEAST_SAVING = 0.1
RECURRENCES = ("lstm", "gru", "rnn_tanh", "rnn_relu")


@dataclass
class Cost:
    """Of one forward, as far as it can be run without values."""

    # Elements of the inputs, the parameters and the outputs.
    stored: int = 0
    # Elements of all results, and of the largest.
    computed: int = 0
    largest: int = 0
    multiplications: int = 0
    operations: int = 0
    batch: int | None = None
    # The type of what the reference raised.
    error: type | None = None

    @property
    def elements(self) -> float:
        return float(self.stored + self.largest)

    def seconds(self, is_emulated: bool) -> float:
        """Roughly, for a whole check on one core. It chooses sizes, and is never shown."""
        on_host = 5e-6 * self.stored + 5e-7 * self.computed + 3e-8 * self.multiplications + 5e-3 * self.operations
        return on_host + is_emulated * (2e-5 * self.computed + 3e-6 * self.multiplications)


def multiplications(name: str, operands: list[Tensor], result: Tensor) -> int:
    if len(operands) < 2:
        return 0
    first, second = operands[:2]
    if name in RECURRENCES:
        return math.prod(first.shape[:-1]) * sum(weight.numel() for weight in operands[1:] if weight.dim() == 2)
    if name.startswith("conv_transpose"):
        return first.numel() * math.prod(second.shape[1:])
    if name.startswith("conv") or name == "linear":
        return result.numel() * math.prod(second.shape[1:])
    if name in ("matmul", "mm", "bmm", "addmm", "baddbmm"):
        return result.numel() * operands[-2].shape[-1]
    if name == "einsum":
        return math.isqrt(first.numel() * second.numel() * result.numel())
    return 2 * first.numel() * max(second.shape[:-1], default=1) if "attention" in name else 0


def by_one_step(recurrence: Any, args: Any) -> Any:
    """Each step takes milliseconds on the meta device, and the first shows every shape."""
    sequence, *others, is_batch_first = args
    time = int(is_batch_first)
    outputs, *states = recurrence(sequence.narrow(time, 0, 1), *others, is_batch_first)
    return outputs.new_empty(*sequence.shape[:2], outputs.shape[2]), *states


class Counting(TorchFunctionMode):
    def __init__(self, cost: Cost) -> None:
        super().__init__()
        self.cost = cost

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        is_recurrence = name in RECURRENCES and isinstance(args[-1], bool) and isinstance(args[3], bool)
        returned = by_one_step(function, args) if is_recurrence else function(*args, **(kwargs or {}))
        results = tensors_in(returned)
        products = multiplications(name, tensors_in(args), results[0]) if results else 0
        # A batched product ends in a view of its result.
        if results and (products or not results[0]._is_view()):
            self.cost.operations += 1
            self.cost.computed += sum(map(Tensor.numel, results))
            self.cost.largest = max(self.cost.largest, *map(Tensor.numel, results))
            self.cost.multiplications += products
        return returned


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves_of(value) if isinstance(leaf, Tensor)]


def without_values(reference: Reference) -> Any:
    """The model, with the meta device as the default."""
    try:
        return reference.model_class(*reference.get_init_inputs())
    except RuntimeError as error:
        # PyTorch has no type for a constructor's reading of a value.
        if "meta" not in str(error):
            raise
    with torch.device("cpu"):
        return reference.model_class(*reference.get_init_inputs()).to("meta")


def cost_of(reference: Reference) -> Cost:
    """Allocates no argument and no result."""
    cost = Cost()
    try:
        with torch.device("meta"), Redirection("meta"), torch.no_grad():
            arguments = reference.get_inputs()
            cost.stored += sum(map(Tensor.numel, tensors_in(arguments)))
            cost.batch = next((len(tensor) for tensor in tensors_in(arguments) if tensor.dim() > 1), None)
            model = without_values(reference)
            cost.stored += sum(map(Tensor.numel, tensors_in(model.state_dict())))
            with Counting(cost):
                outputs = model(*arguments)
            cost.stored += sum(map(Tensor.numel, tensors_in(outputs)))
    except Exception as error:  # noqa: BLE001 (the sizes do not fit, or the code needs values)
        cost.error = type(error)
    return cost


class Search:
    """Tries sizes on the reference's file. Those that are pinned, or that follow from others, are left alone."""

    def __init__(self, file: UserFile, name: str, pinned: set[str], note_progress: Callable[[], None]) -> None:
        self.file, self.name, self.note_progress = file, name, note_progress
        file.resize({})
        self.values = {name: getattr(file.module, name) for name in file.free_sizes() if name not in pinned}
        sizes = file.sizes()
        self.original: Sizes = {(name, place): size for name in self.values for place, size in enumerate(sizes[name])}

    def literals(self, sizes: Sizes) -> dict[str, str]:
        """As `--set` takes them, for the names that differ from the file's."""
        literals = {}
        for name, value in self.values.items():
            numbers = [size for (own, _), size in sizes.items() if own == name]
            changed = numbers[0] if isinstance(value, int) else (list if isinstance(value, list) else tuple)(numbers)
            if changed != value:
                literals[name] = repr(changed).replace(" ", "")
        return literals

    def reference_at(self, sizes: Sizes) -> Reference:
        self.note_progress()
        self.file.resize(self.literals(sizes))
        return Reference(self.file, self.name)


def alike(sizes: Sizes, axis: Axis) -> list[Axis]:
    """Sizes that are equal may have to stay so."""
    return [other for other in sizes if sizes[other] == sizes[axis]]


def shrink(search: Search, cost: Cost, excess: Callable[[Cost], float]) -> tuple[dict[str, str], Cost]:
    """Halves sizes until `excess` is at most 1, or no cut helps. All go together at first, which keeps their ratios."""
    sizes, usual_error = search.original, cost.error

    def cut(axes: list[Axis], least_excess: float = 0.0) -> bool:
        nonlocal sizes, cost
        smaller = sizes | {axis: sizes[axis] // 2 for axis in axes}
        try:
            found = cost_of(search.reference_at(smaller))
        except Exception:  # noqa: BLE001 (the file rejects these sizes)
            return False
        is_better = found.error is usual_error and least_excess <= excess(found) <= (1 - LEAST_SAVING) * excess(cost)
        if is_better:
            sizes, cost = smaller, found
        return is_better

    def large() -> list[Axis]:
        return sorted((axis for axis in sizes if sizes[axis] >= 2 * LEAST_SIZE), key=lambda axis: -sizes[axis])

    while excess(cost) > 1 and large() and cut(large(), least_excess=0.5):
        pass
    has_cut = True
    while has_cut:
        before = sizes
        for axis in large():
            is_due = excess(cost) > 1 and sizes[axis] == before[axis]
            equals = alike(sizes, axis)
            if is_due and not cut(equals) and len(equals) > 1:
                cut([axis])
        has_cut = sizes is not before
    if batch := next((axis for axis in sizes if sizes[axis] == cost.batch), None):
        while excess(cost) > 1 and sizes[batch] >= 2 * LEAST_BATCH and cut([batch]):
            pass
    return search.literals(sizes), cost


def ragged_values(size: int, taken: set[int]) -> list[int]:
    """Best first. An odd size fills no tile and no vector; the rest are for a size that must divide by another."""
    below = range(size - 1 - size % 2, size // 2, -2) if size > 4 else [size + 1 + size % 2]
    # Equal sizes hide a swap of two axes.
    odd = next((value for value in below if value not in taken), size + 1 + size % 2)
    return [odd, *(size * quarters // 4 for quarters in (3, 5, 6) if size * quarters % 4 == 0)]


def shapes_at(search: Search, sizes: Sizes) -> tuple[list[torch.Size], list[torch.Size]] | None:
    """Of the arguments and of the parameters; None if the reference does not run at these sizes."""
    try:
        reference = search.reference_at(sizes)
        model = reference.construct(reference.model_class, seed=0)
        with reference.on_cpu(), torch.no_grad():
            arguments = reference.get_inputs()
            model(*arguments)
    except Exception:  # noqa: BLE001 (the reference rejects these sizes)
        return None
    return [tensor.shape for tensor in tensors_in(arguments)], [tensor.shape for tensor in model.parameters()]


def ragged(search: Search) -> list[dict[str, str]]:
    """Changes that the reference accepts: first all together, and then each that also works alone."""
    sizes, steps = search.original, []
    shapes = shapes_at(search, sizes) if sizes else None
    for axis, size in search.original.items():
        if shapes is None or size < LEAST_BATCH or sizes[axis] != size:
            continue
        if size < LEAST_SIZE and not any(size in shape for shape in shapes[0]):
            continue
        groups = [[axis], alike(sizes, axis)] if len(alike(sizes, axis)) > 1 else [[axis]]
        values = ragged_values(size, set(sizes.values()))
        for change in (dict.fromkeys(group, value) for value in values for group in groups):
            if not (found := shapes_at(search, sizes | change)):
                continue
            if found[0] != shapes[0] or (found[1] != shapes[1] and size >= LEAST_SIZE):
                sizes, shapes = sizes | change, found
                steps.append(search.original | change)
            break
    choices = [sizes, *steps] if len(steps) > 1 else steps
    return [search.literals(choice) for choice in choices]
