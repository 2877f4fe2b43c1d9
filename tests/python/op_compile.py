"""torch.ops.lltm.cell under PyTorch's tracers."""

import unittest

import torch
from op_support import DEVICE, STEP_AND_SEQUENCE, assert_agrees, cell, eager, inputs, main, packed_inputs
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close


def call(*tensors):
    return cell(*tensors)


class Tracing(unittest.TestCase):
    def setUp(self):
        torch.compiler.reset()

    def test_opcheck(self):
        for steps in STEP_AND_SEQUENCE:
            torch.library.opcheck(cell.default, inputs(steps=steps))

    @unittest.skipUnless(DEVICE == "cpu", "PyTorch's tracers take a custom op's tensors on one device only")
    def test_opcheck_of_a_packed_batch(self):
        torch.library.opcheck(cell.default, packed_inputs([4, 2, 1]))

    def test_compiled_autograd(self):
        packed = [packed_inputs([4, 2, 1])] if DEVICE == "cpu" else []
        for tensors in (inputs(), inputs(steps=4, grad=(False, True, True, False, True)), *packed):
            leaves = [tensor for tensor in tensors if tensor.requires_grad]
            expected = torch.autograd.grad(cell(*tensors)[0].square().sum(), leaves)
            counter = CompileCounterWithBackend("aot_eager")
            loss = cell(*tensors)[0].square().sum()
            with torch._dynamo.compiled_autograd._enable(torch.compile(backend=counter, fullgraph=True)):
                loss.backward()
            assert_close(tuple(leaf.grad for leaf in leaves), expected)
            self.assertGreater(counter.frame_count, 0)

    def test_opcheck_of_each_pass(self):
        tensors = inputs(steps=4, grad=(False,) * 5, flat_bias=True)
        new_h, new_cell, saved = torch.ops.lltm.cell_forward(*tensors)
        torch.library.opcheck(torch.ops.lltm.cell_forward.default, tensors)
        kept = (*tensors[:4], saved, new_h, None, new_cell, [False, True, True, False, True])
        torch.library.opcheck(torch.ops.lltm.cell_backward.default, kept)

    def test_compiles_as_one_graph(self):
        compiled = torch.compile(call, fullgraph=True, dynamic=False)
        assert_agrees(compiled, inputs(dtype=torch.float32))
        assert_agrees(compiled, inputs(steps=4, grad=(False, True, True, False, False)))
        tensors = inputs()
        with torch.inference_mode():
            assert_close(compiled(*tensors), eager(*tensors))

    def test_one_graph_serves_every_batch_and_length(self):
        counter = CompileCounterWithBackend("aot_eager")
        compiled = torch.compile(call, backend=counter, fullgraph=True, dynamic=True)
        for batch, steps in ((3, 4), (6, 2), (17, 9)):
            assert_agrees(compiled, inputs(batch, steps=steps))
        self.assertEqual(counter.frame_count, 1)

    def test_a_bad_shape_is_an_error(self):
        input, *rest = inputs()
        with self.assertRaisesRegex(RuntimeError, "`weights` has shape"):
            torch.compile(call, backend="aot_eager", fullgraph=True)(input.detach()[:, 1:], *rest)


if __name__ == "__main__":
    main()
