"""lltm.LLTM under the tools that a training script uses."""

import copy
import io
import pickle
import runpy
import sys
import tempfile
import unittest
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import torch
from op_support import DEVICE, main
from torch import distributed
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close

# isort: split
import lltm
import lltm_bench

EXAMPLE = Path("examples/char_lm.py")
PROCESSES = 2


def model_and_input(device=DEVICE):
    torch.manual_seed(0)
    return lltm.LLTM(3, 4, 2, bidirectional=True).to(device), torch.randn(5, 4, 3).to(device)


def gradients(model, input):
    model.zero_grad()
    output, (_, c_n) = model(input)
    (output.square().mean() + c_n.mean()).backward()
    return [parameter.grad for parameter in model.parameters()]


def train_one_share(rank, folder):
    distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=PROCESSES)
    model, input = model_and_input("cpu")
    expected = gradients(copy.deepcopy(model), input)
    shared = torch.nn.parallel.DistributedDataParallel(model)
    # The second step runs on rebuilt buckets.
    for _ in range(2):
        assert_close(gradients(shared, input.chunk(PROCESSES, 1)[rank]), expected)
    distributed.destroy_process_group()


class Training(unittest.TestCase):
    def test_copies_give_the_same_answers(self):
        model, input = model_and_input()
        loaded = lltm.LLTM(3, 4, 2, bidirectional=True, device="meta")
        loaded.load_state_dict(model.state_dict(), assign=True)
        for other in (loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert_close(other(input), model(input))
        self.assertNotIn(b"_layer", pickle.dumps(type(model)))

    def test_to_another_dtype_or_device(self):
        model, input = model_and_input()
        expected, _ = model(input)
        for target in (torch.float64, torch.bfloat16, torch.float16, "cpu"):
            found, _ = copy.deepcopy(model).to(target)(input.to(target))
            assert_close(found, expected.to(target), rtol=0, atol=0.02)

    def test_autocast_after_a_linear_layer(self):
        model, input = model_and_input()
        with torch.autocast(DEVICE, torch.bfloat16):
            narrow = torch.nn.Linear(3, 3, device=DEVICE)(input).detach()
            found, (_, state) = gradients(model, narrow), model(narrow)
            model(narrow, state)
        self.assertEqual(narrow.dtype, torch.bfloat16)
        expected = gradients(copy.deepcopy(model).bfloat16(), narrow)
        assert_close(found, expected, check_dtype=False, rtol=0.02, atol=0.02)

    def test_autocast_gives_the_dtypes_that_torch_nn_gives(self):
        _, input = model_and_input()
        for narrow in (torch.bfloat16, torch.float16):
            with torch.autocast(DEVICE, narrow):
                for dtype in (torch.float32, narrow):
                    ours, theirs = (
                        kind(3, 4, device=DEVICE)(input[0].to(dtype)) for kind in (lltm.LLTMCell, torch.nn.LSTMCell)
                    )
                    self.assertEqual([one.dtype for one in ours], [one.dtype for one in theirs])
                    packed = torch.nn.utils.rnn.pack_sequence([input[:3, 0].to(dtype), input[:2, 1].to(dtype)])
                    expected = torch.nn.LSTM(3, 4)(packed)[0].data.dtype if DEVICE == "cpu" else narrow
                    self.assertEqual(lltm.LLTM(3, 4, device=DEVICE)(packed)[0].data.dtype, expected)
                # On some CPUs torch.nn.LSTM fails here, so it cannot be asked.
                output, (h_n, c_n) = lltm.LLTM(3, 4, 2, device=DEVICE)(input)
                self.assertEqual({output.dtype, h_n.dtype, c_n.dtype}, {narrow})

    def test_compile(self):
        model, input = model_and_input()
        expected = gradients(model, input)
        assert_close(gradients(torch.compile(model, fullgraph=True, backend="aot_eager"), input), expected)
        packed = pack_padded_sequence(input, [2, 5, 1, 3], enforce_sorted=False)
        assert_close(torch.compile(model, backend="aot_eager")(packed)[1], model(packed)[1])

    @unittest.skipUnless(DEVICE == "cpu", "it takes long, and the op's own tests compile for a GPU")
    def test_compile_with_inductor(self):
        model, input = model_and_input()
        expected = gradients(model, input)
        assert_close(gradients(torch.compile(model, fullgraph=True), input), expected)

    def test_export_with_any_length_and_batch(self):
        model, input = model_and_input()
        free = {0: torch.export.Dim("steps"), 1: torch.export.Dim("batch")}
        file = io.BytesIO()
        torch.export.save(torch.export.export(model, (input,), dynamic_shapes=(free,)), file)
        file.seek(0)
        other = torch.randn(9, 2, 3).to(DEVICE)
        assert_close(torch.export.load(file).module()(other), model(other))

    @unittest.skipUnless(DEVICE == "cpu", "it runs on the CPU")
    def test_distributed_data_parallel(self):
        with tempfile.TemporaryDirectory() as folder, mock.patch.dict("os.environ", GLOO_SOCKET_IFNAME="lo"):
            torch.multiprocessing.spawn(train_one_share, (folder,), PROCESSES)

    @unittest.skipUnless(DEVICE == "cpu" and EXAMPLE.exists(), "needs the example, and runs on the CPU")
    def test_the_examples_loss_falls(self):
        # Several threads stall while other tests have the cores.
        self.addCleanup(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        arguments = [EXAMPLE.name, __file__, "--steps=200", "--device=cpu"]
        with mock.patch.object(sys, "argv", arguments), redirect_stdout(io.StringIO()) as printed:
            runpy.run_path(str(EXAMPLE), run_name="__main__")
        first, *_, last = (
            float(line.split()[-1]) for line in printed.getvalue().splitlines() if line.startswith("step")
        )
        self.assertLess(last, 0.6 * first)

    def test_another_pytorch_is_named(self):
        with tempfile.TemporaryDirectory() as folder, mock.patch.object(lltm_bench, "FOLDER", Path(folder)):
            Path(folder, "pytorch-version").write_text("2.11.1\n")
            for same in ("2.11.1", "2.11.1+cpu"):
                lltm_bench.require_built_for(same)
            for other in ("2.11.10", "2.13.0+cu130"):
                with self.assertRaisesRegex(ImportError, "built for PyTorch 2.11.1.*--no-build-isolation"):
                    lltm_bench.require_built_for(other)


if __name__ == "__main__":
    main()
