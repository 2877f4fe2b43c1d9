"""What the tests of torch.ops.lltm share. LLTM_LIBRARY names the library to load."""

import os
import sys
import unittest

import torch
import torch.nn.functional as F

LIBRARY = os.environ.get("LLTM_LIBRARY", "target/release/liblltm.so")
DEVICE = os.environ.get("LLTM_TEST_DEVICE", "cpu")
NAMES = ("input", "weights", "bias", "old_h", "old_cell")
STEP_AND_SEQUENCE = (None, 4)

torch.set_float32_matmul_precision("highest")
torch.ops.load_library(LIBRARY)
cell = torch.ops.lltm.cell
# `import lltm` then takes the checkout's package, and the library that is already loaded.
sys.path.insert(0, "python")


def eager(input, weights, bias, old_h, old_cell):
    if input.dim() == 3:
        outputs = []
        for step in input:
            old_h, old_cell = eager(step, weights, bias, old_h, old_cell)
            outputs.append(old_h)
        return torch.stack(outputs), old_cell
    i, o, z = (torch.cat([old_h, input], 1) @ weights.T + bias).chunk(3, 1)
    new_cell = old_cell + F.elu(z) * i.sigmoid()
    return new_cell.tanh() * o.sigmoid(), new_cell


def eager_packed(input, weights, bias, old_h, old_cell, batch_sizes):
    """Each sequence alone."""
    starts = batch_sizes.cumsum(0) - batch_sizes
    rows = [(starts[batch_sizes > row] + row).to(input.device) for row in range(len(old_h))]
    alone = [eager(input[own, None], weights, bias, h[None], c[None]) for own, h, c in zip(rows, old_h, old_cell)]
    new_h = torch.cat([new_h[:, 0] for new_h, _ in alone])[torch.cat(rows).argsort()]
    return new_h, torch.cat([new_cell for _, new_cell in alone])


def packed_inputs(batch_sizes, features=7, state=5, **options):
    """The five tensors, and `batch_sizes`."""
    input = inputs(sum(batch_sizes), features, state, **options)[0]
    return [input, *inputs(batch_sizes[0], features, state, **options)[1:], torch.tensor(batch_sizes)]


def inputs(batch=3, features=7, state=5, steps=None, dtype=torch.float64, grad=(True,) * 5, flat_bias=False):
    generator = torch.Generator().manual_seed(42)
    rows = (batch,) if steps is None else (steps, batch)
    bias = (3 * state,) if flat_bias else (1, 3 * state)
    sizes = [(*rows, features), (3 * state, state + features), bias, (batch, state), (batch, state)]
    scales = [1, state**-0.5, state**-0.5, 1, 1]
    values = [scale * torch.randn(size, generator=generator) for size, scale in zip(sizes, scales)]
    return [value.to(DEVICE, dtype).requires_grad_(wanted) for value, wanted in zip(values, grad)]


def answers(function, tensors, used=(0, 1)):
    """Both outputs, then the gradients that follow from random ones for the used outputs."""
    outputs = function(*tensors)
    generator = torch.Generator().manual_seed(7)
    incoming = [torch.randn(output.shape, generator=generator).to(output) for output in outputs]
    leaves = [tensor for tensor in tensors if tensor.requires_grad]
    gradients = torch.autograd.grad([outputs[i] for i in used], leaves, [incoming[i] for i in used])
    return [*outputs, *gradients]


def assert_agrees(function, tensors, used=(0, 1), epsilons=200):
    """Compares with eager PyTorch in f64, relative to each tensor's largest value."""
    found = answers(function, tensors, used)
    wide = [tensor.detach().double().requires_grad_(tensor.requires_grad) for tensor in tensors[:5]] + tensors[5:]
    dtype = tensors[0].dtype
    for ours, theirs in zip(found, answers(eager_packed if tensors[5:] else eager, wide, used), strict=True):
        scale = theirs.abs().max().item() if theirs.numel() else 0
        torch.testing.assert_close(ours, theirs.to(dtype), rtol=0, atol=epsilons * torch.finfo(dtype).eps * scale)


def main():
    print(f"testing {LIBRARY} on {DEVICE} with PyTorch {torch.__version__}", file=sys.stderr)
    torch.manual_seed(0)
    unittest.main(verbosity=2)
