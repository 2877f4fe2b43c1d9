"""Higher derivatives of torch.ops.lltm.cell, its transforms, and what PyTorch's tools count for it."""

import unittest
from functools import partial

import torch
from op_support import DEVICE, cell, eager, eager_packed, inputs, main, packed_inputs
from torch import func
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

# isort: split
import lltm

SMALL = {"features": 2, "state": 2}


def forms(**sizes):
    """Ours, the plain one and their five tensors: for a step, a sequence and a packed batch."""
    *packed, batch_sizes = packed_inputs([3, 2, 1], **sizes)
    yield cell, eager, inputs(**sizes)
    yield cell, eager, inputs(steps=3, flat_bias=True, **sizes)
    yield partial(cell, batch_sizes=batch_sizes), partial(eager_packed, batch_sizes=batch_sizes), packed


def loss_of(function):
    return lambda *tensors: sum(output.square().sum() for output in function(*tensors))


class Derivatives(unittest.TestCase):
    def agrees(self, derive, **sizes):
        for ours, plain, tensors in forms(**sizes):
            assert_close(derive(ours, tensors), derive(plain, tensors))

    def test_gradcheck_in_both_modes_and_batched(self):
        for ours, _, tensors in forms(**SMALL):
            self.assertTrue(torch.autograd.gradcheck(ours, tensors, check_forward_ad=True, check_batched_grad=True))

    def test_gradgradcheck(self):
        for ours, _, tensors in forms(**SMALL):
            self.assertTrue(torch.autograd.gradgradcheck(ours, tensors, check_fwd_over_rev=True, fast_mode=True))

    def test_a_gradient_penalty(self):
        def penalized(function, tensors):
            (slope,) = torch.autograd.grad(loss_of(function)(*tensors), tensors[0], create_graph=True)
            return torch.autograd.grad(slope.square().sum(), tensors)

        self.agrees(penalized)

    def test_func_grad_and_hessian(self):
        self.agrees(lambda function, tensors: func.grad(loss_of(function), tuple(range(5)))(*tensors))
        self.agrees(lambda function, tensors: func.hessian(loss_of(function), 3)(*tensors), **SMALL)

    def test_per_sample_gradients(self):
        def per_sample(function, tensors):
            samples = torch.stack([tensors[0], 2 * tensors[0]])
            return func.vmap(func.grad(loss_of(function), 1), (0, None, None, None, None))(samples, *tensors[1:])

        self.agrees(per_sample)

    def test_a_vectorized_jacobian(self):
        jacobian = partial(torch.autograd.functional.jacobian, vectorize=True)
        self.agrees(lambda function, tensors: jacobian(function, tuple(tensors)), **SMALL)

    def test_only_a_second_derivative_needs_old_cell_unchanged(self):
        tensors = inputs(grad=(True, False, False, False, False))
        expected = torch.autograd.grad(eager(*tensors)[0].sum(), tensors[0])
        total = cell(*tensors)[0].sum()
        tensors[4].zero_()
        assert_close(torch.autograd.grad(total, tensors[0], retain_graph=True), expected)
        with self.assertRaisesRegex(RuntimeError, "modified by an inplace operation"):
            torch.autograd.grad(total, tensors[0], create_graph=True)


class Counting(unittest.TestCase):
    def test_flops_are_those_of_the_plain_module(self):
        def flops(function, tensors):
            with FlopCounterMode(display=False) as counter:
                loss_of(function)(*tensors).backward()
            return counter.get_total_flops()

        for steps in (None, 4):
            self.assertEqual(flops(lltm.cell, inputs(steps=steps)), flops(eager, inputs(steps=steps)))

    @unittest.skipUnless(DEVICE == "cpu", "a GPU's tensors come from PyTorch's own allocator")
    def test_the_profiler_sees_its_memory(self):
        tensors = inputs(64, 32, 128, grad=(False,) * 5)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            outputs = cell(*tensors)
        (row,) = (row for row in profile.key_averages() if row.key == "lltm::cell")
        self.assertEqual(row.cpu_memory_usage, sum(output.nbytes for output in outputs))


if __name__ == "__main__":
    main()
