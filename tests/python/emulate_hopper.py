"""The products that Triton and Inductor write for sm_90, against PyTorch's answers."""

import unittest

import torch
import triton
import triton.language as tl
from torch.nn import functional
from torch.testing import assert_close
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def product(left, right, target, size, TILE: tl.constexpr, TOTAL: tl.constexpr):
    offsets = tl.arange(0, TILE)
    rows, columns = tl.program_id(0) * TILE + offsets[:, None], tl.program_id(1) * TILE + offsets[None, :]
    total = tl.zeros((TILE, TILE), TOTAL)
    for depth in range(0, size, TILE):
        left_tile = tl.load(left + rows * size + depth + offsets[None, :])
        right_tile = tl.load(right + columns * size + depth + offsets[:, None])
        total = tl.dot(left_tile, right_tile, total, out_dtype=TOTAL)
    tl.store(target + rows * size + columns, total)


@triton.jit
def described_product(left, right, target, depth_size, TILE: tl.constexpr):
    row, column = tl.program_id(0) * TILE, tl.program_id(1) * TILE
    total = tl.zeros((TILE, TILE), tl.float32)
    for depth in range(0, depth_size, TILE):
        total = tl.dot(left.load([row, depth]), right.load([depth, column]), total)
    target.store([row, column], total)


@triton.jit
def self_described_product(left, right, target, rows, columns, depth, TILE: tl.constexpr):
    described_product(
        tl.make_tensor_descriptor(left, [rows, depth], [depth, 1], [TILE, TILE]),
        tl.make_tensor_descriptor(right, [depth, columns], [columns, 1], [TILE, TILE]),
        tl.make_tensor_descriptor(target, [rows, columns], [columns, 1], [TILE, TILE]),
        depth,
        TILE,
    )


@triton.jit
def causal_attention(queries, keys, values, target, length, WIDTH: tl.constexpr, TILE: tl.constexpr):
    head = tl.program_id(1) * length * WIDTH
    rows, across = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.arange(0, WIDTH)
    query = tl.load(queries + head + rows[:, None] * WIDTH + across[None, :])
    largest, weight = tl.full((TILE,), -float("inf"), tl.float32), tl.zeros((TILE,), tl.float32)
    total = tl.zeros((TILE, WIDTH), tl.float32)
    for first in range(0, (tl.program_id(0) + 1) * TILE, TILE):
        columns = first + tl.arange(0, TILE)
        places = head + columns[:, None] * WIDTH + across[None, :]
        scores = tl.dot(query, tl.load(keys + places).T) / WIDTH**0.5
        scores = tl.where(rows[:, None] >= columns[None, :], scores, -float("inf"))
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        powers, decay = tl.exp(scores - new_largest[:, None]), tl.exp(largest - new_largest)
        total = tl.dot(powers.to(tl.float16), tl.load(values + places), total * decay[:, None])
        largest, weight = new_largest, weight * decay + tl.sum(powers, 1)
    tl.store(target + head + rows[:, None] * WIDTH + across[None, :], total / weight[:, None])


def small_integers(*shape):
    """Their products are exact in every type."""
    return torch.randint(-2, 3, shape).float()


class Products(unittest.TestCase):
    def test_each_type(self):
        left, right = small_integers(2, 128, 128)
        sums = {torch.float32: tl.float32, torch.float16: tl.float16, torch.int32: tl.int32}
        floats = [torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]
        pairs = [(factor, torch.float32) for factor in floats] + [(torch.float16,) * 2, (torch.int8, torch.int32)]
        for factor, total in pairs:
            with self.subTest(factor=factor, total=total):
                target = torch.empty(128, 128, dtype=total, device="cuda")
                kernel = product[(2, 2)](left.to(factor).cuda(), right.to(factor).cuda(), target, 128, 64, sums[total])
                self.assertIn("wgmma", kernel.asm["ptx"])
                self.assertTrue(torch.equal(target.cpu().float(), left @ right.T))

    def ragged_operands(self):
        left, right = small_integers(100, 200), small_integers(200, 72)
        return [left.half().cuda(), right.half().cuda(), torch.empty(100, 72, device="cuda")], left @ right

    def test_descriptors_from_the_host(self):
        operands, expected = self.ragged_operands()
        kernel = described_product[(2, 2)](
            *(TensorDescriptor.from_tensor(each, [64, 64]) for each in operands), 200, 64
        )
        self.assertIn("cp.async.bulk.tensor", kernel.asm["ptx"])
        self.assertTrue(torch.equal(operands[2].cpu(), expected))

    def test_descriptors_that_the_kernel_makes(self):
        triton.set_allocator(lambda size, _alignment, _stream: torch.empty(size, dtype=torch.int8, device="cuda"))
        operands, expected = self.ragged_operands()
        kernel = self_described_product[(2, 2)](*operands, 100, 72, 200, 64)
        self.assertIn("tensormap.replace", kernel.asm["ptx"])
        self.assertTrue(torch.equal(operands[2].cpu(), expected))

    def test_attention(self):
        inputs = torch.randn(3, 2, 192, 64, device="cuda").half()
        causal_attention[(3, 2)](*inputs, target := torch.empty(2, 192, 64, device="cuda"), 192, 64, 64)
        expected = functional.scaled_dot_product_attention(*inputs.float(), is_causal=True)
        assert_close(target, expected, atol=2e-3, rtol=2e-3)


class Inductor(unittest.TestCase):
    def test_max_autotune(self):
        def layer(given, weights):
            return (given @ weights).relu()

        given, weights = small_integers(2, 64, 64).half().cuda()
        compiled = torch.compile(layer, mode="max-autotune")
        self.assertTrue(torch.equal(compiled(given, weights), layer(given, weights)))


if __name__ == "__main__":
    torch.manual_seed(0)
    unittest.main()
