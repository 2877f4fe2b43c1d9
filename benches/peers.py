"""PyTorch's side of `cargo bench --bench peers`: answers one line of JSON with another.

The protocol is that of lltm-bench: forward is one call with all five inputs requiring gradients,
backward is `(new_h.sum() + new_cell.sum()).backward()`, and parameter gradients are cleared untimed.
"""

import ctypes
import json
import os
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Cell = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def step(input: Tensor, weights: Tensor, bias: Tensor, old_h: Tensor, old_cell: Tensor) -> tuple[Tensor, Tensor]:
    gates = functional.linear(torch.cat([old_h, input], 1), weights, bias).chunk(3, 1)
    new_cell = old_cell + functional.elu(gates[2]) * torch.sigmoid(gates[0])
    return torch.tanh(new_cell) * torch.sigmoid(gates[1]), new_cell


def over_time(cell: Cell) -> Cell:
    def sequence(input: Tensor, weights: Tensor, bias: Tensor, h: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        outputs = []
        for one in input.unbind(0):
            h, state = cell(one, weights, bias, h, state)
            outputs.append(h)
        return torch.stack(outputs), state

    return sequence


def graphed(cell: Cell, inputs: list[Tensor]) -> Any:
    """A call copies each argument that is not at the address it had in the capture, so these share their memory."""
    return torch.cuda.make_graphed_callables(cell, tuple(tensor.detach().requires_grad_() for tensor in inputs))


def empty_kernel() -> Callable[[], None]:
    """Launches one warp that does nothing, straight through the driver. The GPU must already be in use."""
    ptx = b".version 6.3\n.target sm_50\n.address_size 64\n.visible .entry empty()\n{\n  ret;\n}\n"
    driver, module, function = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()

    def require(status: int) -> None:
        if status != 0:
            raise RuntimeError(f"the CUDA driver answered {status} for the empty kernel")

    require(driver.cuModuleLoadData(ctypes.byref(module), ptx))
    require(driver.cuModuleGetFunction(ctypes.byref(function), module, b"empty"))
    return lambda: require(driver.cuLaunchKernel(function, 1, 1, 1, 32, 1, 1, 0, None, None, None))


class Contest:
    """The peers at one shape."""

    def __init__(self, request: dict[str, Any]) -> None:
        torch.set_num_threads(request["threads"])
        torch.manual_seed(42)
        torch.compiler.reset()
        self.on_gpu: bool = request["gpu"]
        batch, features, state, steps = request["shape"]
        options: dict[str, Any] = {
            "dtype": torch.float64 if request["dtype"] == "f64" else torch.float32,
            "device": "cuda" if self.on_gpu else "cpu",
        }
        tensors = [
            torch.randn(*([steps] if steps else []), batch, features, **options),
            (2 * torch.rand(3 * state, state + features, **options) - 1) / state**0.5,
            (2 * torch.rand(1, 3 * state, **options) - 1) / state**0.5,
            torch.randn(batch, state, **options),
            torch.randn(batch, state, **options),
        ]
        self.inputs = [tensor.requires_grad_() for tensor in tensors]
        self.cells: dict[str, Any] = {}
        self.skipped: dict[str, str] = {}
        self.launch_empty = empty_kernel() if self.on_gpu else lambda: None

        whole: Callable[[Any], Any] = over_time if steps else lambda cell: cell
        makers: dict[str, Callable[[], Any]] = {
            "eager": lambda: whole(step),
            "TorchScript": lambda: torch.jit.script(whole(step)),
            # The step is compiled and the loop is not, since unrolling it takes many minutes.
            "torch.compile": lambda: whole(torch.compile(step, dynamic=False, fullgraph=True)),
            "op": lambda: load_op(request["library"]),
        }
        if self.on_gpu:
            makers["CUDA graphs"] = lambda: graphed(whole(step), self.inputs)
        expected = self.answers(whole(step))
        for name, make in makers.items():
            try:
                cell = make()
                for found, wanted in zip(self.answers(cell), expected, strict=True):
                    torch.testing.assert_close(found, wanted, rtol=0, atol=1e-3 * float(wanted.abs().max()))
                self.cells[name] = cell
            except Exception as error:  # noqa: BLE001 (a peer that fails is reported, and the rest are timed)
                self.skipped[name] = str(error).strip().splitlines()[0]

    def answers(self, cell: Any) -> list[Tensor]:
        new_h, new_cell = cell(*self.inputs)
        gradients = torch.autograd.grad(new_h.sum() + new_cell.sum(), self.inputs)
        return [tensor.detach().clone() for tensor in (new_h, new_cell, *gradients)]

    def clock(self) -> float:
        if self.on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    def run(self, name: str) -> tuple[float, float]:
        if name == "empty launch":
            started = self.clock()
            self.launch_empty()
            return self.clock() - started, 0.0
        cell = self.cells[name]
        self.inputs[1].grad = self.inputs[2].grad = None
        started = self.clock()
        new_h, new_cell = cell(*self.inputs)
        middle = self.clock()
        (new_h.sum() + new_cell.sum()).backward()
        return middle - started, self.clock() - middle

    def runs(self, name: str, seconds: float) -> list[tuple[float, float]]:
        """At least one run."""
        until = time.perf_counter() + seconds
        samples = [self.run(name)]
        while time.perf_counter() < until:
            samples.append(self.run(name))
        return samples


def load_op(library: str) -> Any:
    torch.ops.load_library(library)  # type: ignore[no-untyped-call]
    return torch.ops.lltm.cell


def main() -> None:
    warnings.simplefilter("ignore")
    torch.set_float32_matmul_precision("highest")
    # Compilers print to stdout, so the answers get a descriptor of their own.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for request in map(json.loads, sys.stdin):
        answer: object
        if "shape" in request:
            contest = Contest(request)
            answer = [[*contest.cells, *(["empty launch"] if contest.on_gpu else [])], contest.skipped]
        else:
            contest.runs(request["name"], request["warm_up"])
            answer = contest.runs(request["name"], request["seconds"])
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
