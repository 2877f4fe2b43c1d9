"""Kernels that Triton, Inductor and TorchScript's fuser write, against PyTorch's answers; and faults among tensors."""

from __future__ import annotations

import unittest

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional
from torch.testing import assert_close


@triton.jit
def softmax(source: tl.tensor, target: tl.tensor, width: tl.int32, BLOCK: tl.constexpr) -> None:
    columns = tl.arange(0, BLOCK)
    places = tl.program_id(0) * width + columns
    row = tl.load(source + places, columns < width, -float("inf"))
    powers = tl.exp(row - tl.max(row))
    tl.store(target + places, powers / tl.sum(powers), columns < width)


@triton.jit
def layer_norm(source: tl.tensor, scale: tl.tensor, target: tl.tensor, width: tl.int32, BLOCK: tl.constexpr) -> None:
    columns = tl.arange(0, BLOCK)
    places, inside = tl.program_id(0) * width + columns, columns < width
    row = tl.load(source + places, inside, 0.0)
    centred = tl.where(inside, row - tl.sum(row) / width, 0.0)
    normalised = centred * tl.rsqrt(tl.sum(centred * centred) / width + 1e-5)
    tl.store(target + places, normalised * tl.load(scale + columns, inside), inside)


@triton.jit
def product(left: tl.tensor, right: tl.tensor, target: tl.tensor, size: tl.int32, TILE: tl.constexpr) -> None:
    offsets = tl.arange(0, TILE)
    rows, columns = tl.program_id(0) * TILE + offsets[:, None], tl.program_id(1) * TILE + offsets[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for depth in range(0, size, TILE):
        left_tile = tl.load(left + rows * size + depth + offsets[None, :])
        total = tl.dot(left_tile, tl.load(right + (depth + offsets[:, None]) * size + columns), total)
    tl.store(target + rows * size + columns, total)


@triton.jit
def increment(values: tl.tensor, COUNT: tl.constexpr) -> None:
    places = values + tl.arange(0, COUNT)
    tl.store(places, tl.load(places) + 1)


def lltm(given: Tensor, weights: Tensor, bias: Tensor, old_h: Tensor, old_cell: Tensor) -> tuple[Tensor, Tensor]:
    gates = functional.linear(torch.cat([old_h, given], 1), weights, bias).chunk(3, 1)
    cell = old_cell + functional.elu(gates[2]) * torch.sigmoid(gates[0])
    return torch.tanh(cell) * torch.sigmoid(gates[1]), cell


class Triton(unittest.TestCase):
    def test_softmax(self) -> None:
        source = torch.randn(5, 300, device="cuda")
        softmax[(5,)](source, target := torch.empty_like(source), 300, 512)
        assert_close(target, source.softmax(1))

    def test_layer_norm(self) -> None:
        source, scale = torch.randn(5, 300, device="cuda"), torch.randn(300, device="cuda")
        layer_norm[(5,)](source, scale, target := torch.empty_like(source), 300, 512)
        assert_close(target, functional.layer_norm(source, (300,), scale))

    def test_bf16_product(self) -> None:
        left, right = torch.randn(2, 128, 128, device="cuda").bfloat16()
        kernel = product[(4, 4)](left, right, target := torch.empty(128, 128, device="cuda"), 128, 32)
        for instruction in ("mma.sync", "ldmatrix", "cp.async"):
            self.assertIn(instruction, kernel.asm["ptx"])
        assert_close(target, left.float() @ right.float(), atol=1e-4, rtol=1e-5)

    def test_spare_threads_do_not_race(self) -> None:
        increment[(1,)](values := torch.zeros(8, device="cuda"), 8)
        self.assertEqual(values.tolist(), [1] * 8)


class Compilers(unittest.TestCase):
    def test_inductor_compiles_the_plain_lltm(self) -> None:
        shapes = [(4, 6), (24, 14), (24,), (4, 8), (4, 8)]
        inputs = [torch.randn(shape, device="cuda", requires_grad=True) for shape in shapes]
        results = []
        for function in (torch.compile(lltm, fullgraph=True), lltm):
            new_h, cell = function(*inputs)
            results.append([new_h, cell, *torch.autograd.grad((new_h * cell).sum(), inputs)])
        assert_close(results[0], results[1], atol=1e-4, rtol=1e-4)

    def test_inductor_replays_its_graphs(self) -> None:
        compiled = torch.compile(lambda matrix: (matrix @ matrix).relu(), mode="reduce-overhead")
        for matrix in torch.randn(4, 4, 4, device="cuda"):
            result = compiled(matrix)
            # The result lies in the graph's private pool, where a kernel must be able to read it.
            increment[(1,)](result, 16)
            assert_close(result, (matrix @ matrix).relu() + 1)

    def test_torchscript_fuses(self) -> None:
        def gated(gate: Tensor, value: Tensor) -> Tensor:
            return torch.sigmoid(gate) * torch.tanh(value) + gate

        scripted, (gate, value) = torch.jit.script(gated), torch.randn(2, 7, 9, device="cuda")
        for _ in range(3):
            assert_close(scripted(gate, value), gated(gate, value))
        self.assertIn("TensorExprGroup", str(torch.jit.last_executed_optimized_graph()))


class Faults(unittest.TestCase):
    """Each needs a process of its own, and hides its fault from the exit code."""

    def assert_faults(self, values: Tensor) -> None:
        increment[(1,)](values, 8)
        with self.assertRaisesRegex(RuntimeError, "CUDA error"):
            torch.cuda.synchronize()

    def test_overrun_within_the_allocators_block(self) -> None:
        self.assert_faults(torch.zeros(7, device="cuda"))

    def test_recycled_memory_is_uninitialised(self) -> None:
        address = torch.zeros(8, device="cuda").data_ptr()
        values = torch.empty(8, device="cuda")
        self.assertEqual(values.data_ptr(), address)
        increment[(1,)](values, 8)
        values.cpu()

    def test_race_between_programs(self) -> None:
        increment[(2,)](torch.zeros(8, device="cuda"), 8)
        torch.cuda.synchronize()

    def test_use_after_free(self) -> None:
        values = torch.zeros(8, device="cuda")
        storage = torch._C._construct_storage_from_data_pointer(values.data_ptr(), values.device, values.nbytes)
        stale = torch.empty(0, device="cuda").set_(storage)
        del values
        self.assert_faults(stale)


if __name__ == "__main__":
    torch.manual_seed(0)
    unittest.main()
