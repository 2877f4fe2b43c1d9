"""torch.ops.lltm.cell in eager mode."""

import ctypes
import itertools
import shutil
import tempfile
import unittest
from concurrent.futures import ThreadPoolExecutor

import torch
from op_support import (
    DEVICE,
    LIBRARY,
    NAMES,
    STEP_AND_SEQUENCE,
    answers,
    assert_agrees,
    cell,
    eager,
    eager_packed,
    inputs,
    main,
    packed_inputs,
)
from torch.testing import assert_close

# Large enough that a GPU leaves the products to libtorch.
LARGE = {"batch": 300, "features": 500, "state": 400}


def pause_stream(microseconds: int) -> None:
    """Queues libc's usleep on the current stream. Unlike torch.cuda._sleep, it needs no kernel of libtorch's."""
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    usleep = ctypes.CDLL(None).usleep
    assert ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc(stream, usleep, ctypes.c_void_p(microseconds)) == 0


class Answers(unittest.TestCase):
    def test_agrees_with_eager(self):
        shapes = [(1, 1, 1), (16, 32, 128), (5, 0, 129), (0, 3, 4)]
        for shape, steps, dtype in itertools.product(shapes, (None, 1, 4), (torch.float32, torch.float64)):
            with self.subTest(shape=shape, steps=steps, dtype=dtype):
                assert_agrees(cell, inputs(*shape, steps, dtype, flat_bias=steps == 1))

    def test_gradcheck(self):
        for steps in STEP_AND_SEQUENCE:
            self.assertTrue(torch.autograd.gradcheck(cell, inputs(steps=steps)))

    def test_any_subset_of_gradients_and_outputs(self):
        subsets = [subset for subset in itertools.product((False, True), repeat=5) if any(subset)]
        for grad, steps, used in itertools.product(subsets, STEP_AND_SEQUENCE, ((0,), (1,), (0, 1))):
            with self.subTest(grad=grad, steps=steps, used=used):
                assert_agrees(cell, inputs(steps=steps, grad=grad), used)

    def test_strided_inputs_and_summed_outputs(self):
        for steps in STEP_AND_SEQUENCE:
            tensors = [tensor.detach().mT.contiguous().mT.requires_grad_() for tensor in inputs(steps=steps)]
            ours, theirs = (torch.autograd.grad(sum(map(torch.sum, f(*tensors))), tensors) for f in (cell, eager))
            assert_close(ours, theirs)

    def test_without_gradients(self):
        for mode, steps in itertools.product((torch.no_grad, torch.inference_mode), STEP_AND_SEQUENCE):
            tensors = inputs(steps=steps)
            with mode():
                for given in (tensors, [tensor.clone() for tensor in tensors]):
                    outputs = cell(*given)
                    assert_close(outputs, eager(*tensors))
                    self.assertFalse(any(output.requires_grad for output in outputs))

    def test_sixteen_bit_tensors(self):
        for dtype, steps in itertools.product((torch.float16, torch.bfloat16), STEP_AND_SEQUENCE):
            tensors = inputs(dtype=dtype, steps=steps)
            assert_agrees(cell, tensors, epsilons=2)
            torch.library.opcheck(cell.default, tensors, test_utils=("test_schema", "test_faketensor"))
            detached = [tensor.detach() for tensor in tensors]
            torch.library.opcheck(torch.ops.lltm.cell_forward.default, detached, test_utils="test_faketensor")

    def test_autocast_gives_16_bits_except_to_a_step_with_an_f32_state_on_the_cpu(self):
        for steps, dtype in itertools.product(STEP_AND_SEQUENCE, (torch.float32, torch.float64)):
            tensors = inputs(dtype=dtype, steps=steps)
            is_cast = dtype == torch.float32 and (steps or DEVICE != "cpu")
            expected = answers(lambda *given: cell(*(one.bfloat16() if is_cast else one for one in given)), tensors)  # noqa: B023
            with torch.autocast(DEVICE, torch.bfloat16):
                assert_close(answers(cell, tensors), expected)

    def test_from_several_threads(self):
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda batch: assert_agrees(cell, inputs(batch, 32, 64, 3)), range(1, 13)))

    def test_meta_tensors_get_shapes(self):
        for steps in STEP_AND_SEQUENCE:
            tensors = inputs(steps=steps)
            found = answers(cell, [tensor.to("meta") for tensor in tensors])
            self.assertEqual([each.shape for each in found], [each.shape for each in answers(eager, tensors)])

    def test_on_a_side_stream(self):
        if DEVICE == "cpu":
            self.skipTest("needs a GPU")
        with torch.cuda.stream(torch.cuda.Stream()):
            tensors = inputs(16, 32, 128, 4)
            # A launch on any other stream would read the input before it is written.
            late = torch.zeros_like(tensors[0])
            pause_stream(microseconds=100_000)
            late.copy_(tensors[0])
            assert_close(cell(late, *tensors[1:]), eager(*tensors))


class Packed(unittest.TestCase):
    def test_each_row_stops_at_its_own_length(self):
        patterns = [[1], [4], [3, 3, 3], [5, 1, 1, 1], [19, 17, 9, 8, 1]]
        for batch_sizes, sizes, dtype in itertools.product(patterns, ((7, 5), (0, 33)), (torch.float32, torch.float64)):
            with self.subTest(batch_sizes=batch_sizes, sizes=sizes, dtype=dtype):
                assert_agrees(cell, packed_inputs(batch_sizes, *sizes, dtype=dtype))

    def test_states_that_take_each_kind_of_sequence_kernel(self):
        # On an H100: one block, a cluster or cooperative blocks, cooperative blocks, and step by step.
        dtypes = {torch.float32: 200, torch.bfloat16: 2}
        for state, (dtype, epsilons) in itertools.product((100, 131, 264), dtypes.items()):
            with self.subTest(state=state, dtype=dtype):
                assert_agrees(cell, packed_inputs([19, 17, 9, 8, 1], 8, state, dtype=dtype), epsilons=epsilons)
        assert_agrees(cell, packed_inputs([3, 2, 1, 1], 1, 1200))

    def test_each_gradient_and_output_alone(self):
        for index, used in itertools.product(range(5), ((0,), (1,))):
            assert_agrees(cell, packed_inputs([4, 2, 1], grad=[index == other for other in range(5)]), used)

    def test_summed_outputs(self):
        *tensors, batch_sizes = packed_inputs([4, 2, 1])
        sums = (sum(map(torch.sum, f(*tensors, batch_sizes))) for f in (cell, eager_packed))
        assert_close(*(torch.autograd.grad(total, tensors) for total in sums))

    def test_sixteen_bit_tensors(self):
        for dtype in (torch.float16, torch.bfloat16):
            assert_agrees(cell, packed_inputs([4, 2, 1], dtype=dtype), epsilons=2)


class Errors(unittest.TestCase):
    def refuses(self, message, tensors):
        for mode in (torch.enable_grad, torch.inference_mode):
            with mode(), self.assertRaisesRegex(RuntimeError, message):
                cell(*tensors)

    def test_each_bad_tensor_is_named(self):
        for device, (index, name) in itertools.product((DEVICE, "meta"), enumerate(NAMES)):
            good = [tensor.to(device) for tensor in inputs()]
            faults = [good[index][None, None], good[index].sum(), good[index].long()]
            faults += [good[index].float(), good[index].half()] if index else []
            for fault in faults:
                with self.subTest(device=device, name=name, shape=fault.shape, dtype=fault.dtype):
                    self.refuses(f"`{name}` .*; expected", [*good[:index], fault, *good[index + 1 :]])

    def test_sizes_that_do_not_fit_together(self):
        for device in (DEVICE, "meta"):
            input, weights, bias, old_h, old_cell = (tensor.to(device) for tensor in inputs())
            self.refuses(r"`old_cell` has shape \[5, 3\]", [input, weights, bias, old_h, old_cell.T])
            self.refuses(r"`weights` .*expected \[15, 11\]", [input[:, 1:], weights, bias, old_h, old_cell])

    def test_other_kinds_of_tensor(self):
        input, *rest = inputs()
        self.refuses("is None", [None, *rest])
        self.refuses("is None", [input, *rest[:3], None])
        self.refuses(
            "Sparse", [torch.empty(input.shape, dtype=input.dtype, device=DEVICE, layout=torch.sparse_coo), *rest]
        )
        self.refuses("`old_cell` is .*on ", [input, *rest[:3], rest[3].to("meta" if DEVICE == "cpu" else "cpu")])

    def test_bad_batch_sizes(self):
        *tensors, good = packed_inputs([3, 2, 2])
        self.refuses("`batch_sizes` has 3 at step 2", [*tensors, torch.tensor([3, 1, 3])])
        self.refuses("`batch_sizes` has 0 at step 2", [*tensors, torch.tensor([4, 3, 0])])
        self.refuses(r"`input` .*expected \[6, F\]", [*tensors, torch.tensor([3, 2, 1])])
        self.refuses("`old_h` has shape", [*tensors, torch.tensor([4, 2, 1])])
        self.refuses("`input` has shape", [*tensors, torch.tensor([2**62] * 8)])
        for fault in (good.int(), good[None], good[:0]):
            self.refuses("`batch_sizes` is .*expected Int64", [*tensors, fault])

    def test_weights_changed_before_backward(self):
        tensors = inputs()
        new_h, _ = cell(*tensors)
        tensors[1].detach().add_(1)
        with self.assertRaisesRegex(RuntimeError, "modified by an inplace operation"):
            new_h.sum().backward()

    def test_backward_checks_what_forward_gave(self):
        tensors = inputs(steps=4, grad=(False,) * 5)
        new_h, new_cell, saved = torch.ops.lltm.cell_forward(*tensors)
        faults = {
            "`saved`": (saved[1:], new_h, new_h, new_cell),
            "saved tensor|dtype": (saved.float(), new_h, new_h, new_cell),
            "`new_h`": (saved, None, new_h, new_cell),
            "`grad_h`": (saved, new_h, new_cell, new_cell),
        }
        for message, fault in faults.items():
            with self.assertRaisesRegex(RuntimeError, message):
                torch.ops.lltm.cell_backward(*tensors[:4], *fault, [True] * 5)

    def test_a_second_copy_of_the_library_is_harmless(self):
        with tempfile.TemporaryDirectory() as folder:
            torch.ops.load_library(shutil.copy(LIBRARY, folder))
        assert_agrees(cell, inputs())


if __name__ == "__main__":
    main()
