"""lltm.LLTM and LLTMCell under torch.jit.script and torch.onnx.export."""

import io
import itertools
import tempfile
import unittest
from pathlib import Path

import onnxruntime
import torch
from op_support import main
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

# isort: split
import lltm

OPTIONS = (
    {},
    {"num_layers": 2, "bidirectional": True, "batch_first": True},
    {"bias": False, "num_layers": 2, "dropout": 0.5},
)


class Tagger(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.rnn = lltm.LLTM(3, 4, **options)

    def forward(self, input, lengths):
        packed = pack_padded_sequence(input, lengths, batch_first=self.rnn.batch_first, enforce_sorted=False)
        from_packed, state = self.rnn(packed)
        return pad_packed_sequence(from_packed)[0], self.rnn(input, state)


def reloaded(scripted):
    file = io.BytesIO()
    torch.jit.save(scripted, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


@unittest.skipUnless(hasattr(torch.jit, "script"), "this PyTorch has no TorchScript")
class Script(unittest.TestCase):
    def test_a_layer_takes_padded_and_packed_batches_and_trains_after_loading(self):
        arguments = torch.randn(5, 5, 3), torch.tensor([2, 5, 1, 3, 3])
        for options in OPTIONS:
            model = Tagger(**options).eval()
            scripted = reloaded(torch.jit.script(model))
            self.assertEqual(list(scripted.state_dict()), list(model.state_dict()))
            for _ in range(3):
                assert_close(scripted(*arguments), model(*arguments))
                for one in (model, scripted):
                    one.zero_grad()
                    sum(map(torch.sum, tree_leaves(one(*arguments)))).backward()
                    torch.optim.SGD(one.parameters(), 0.01).step()

    def test_a_layer_alone_and_its_errors(self):
        model, input = lltm.LLTM(3, 4), torch.randn(5, 3)
        scripted = torch.jit.script(model)
        assert_close(scripted(input), model(input))
        assert_close(reloaded(scripted).forward_padded(input), model(input))
        with self.assertRaisesRegex(torch.jit.Error, "Expected 3, got 2"):
            scripted(input[:, :2])

    def test_a_cell(self):
        for bias, shape in itertools.product((True, False), ((2, 3), (3,))):
            model, input = lltm.LLTMCell(3, 4, bias), torch.randn(shape)
            scripted = reloaded(torch.jit.script(model))
            assert_close(scripted(input, scripted(input)), model(input, model(input)))


class Onnx(unittest.TestCase):
    def assert_runs(self, model, example, other, free_axes):
        """`free_axes` has those of each tensor in the arguments."""
        names = [f"input_{index}" for index in range(len(free_axes))]
        axes = {name: {axis: f"{name}_{axis}" for axis in own} for name, own in zip(names, free_axes)}
        first, *state = [dict.fromkeys(own, torch.export.Dim.DYNAMIC) for own in free_axes]
        shapes = (first, tuple(state)) if state else (first,)
        for options in ({"dynamic_shapes": shapes, "verbose": False}, {"dynamo": False, "dynamic_axes": axes}):
            with self.subTest(model=model, options=list(options)), tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "model.onnx")
                torch.onnx.export(model.eval(), example, path, input_names=names, **options)
                given = {name: tensor.numpy() for name, tensor in zip(names, tree_leaves(other))}
                found = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, given)
                assert_close(list(map(torch.from_numpy, found)), tree_leaves(model(*other)), rtol=1e-4, atol=1e-5)

    def test_a_layer_runs_at_another_length_and_batch_size(self):
        # Over 70 steps, about one draw of weights in a thousand amplifies f32's rounding past the tolerance.
        torch.manual_seed(0)
        for options in OPTIONS:
            self.assert_runs(lltm.LLTM(3, 4, **options), (torch.randn(5, 2, 3),), (torch.randn(70, 9, 3),), [(0, 1)])

    def test_a_layer_with_a_given_state(self):
        def arguments(steps, batch):
            return torch.randn(steps, batch, 3), (torch.randn(2, batch, 4), torch.randn(2, batch, 4))

        self.assert_runs(lltm.LLTM(3, 4, 2), arguments(5, 3), arguments(1, 1), [(0, 1), (1,), (1,)])

    def test_a_cell(self):
        self.assert_runs(lltm.LLTMCell(3, 4), (torch.randn(2, 3),), (torch.randn(7, 3),), [(0,)])

    def test_a_packed_batch_is_refused(self):
        with self.assertRaisesRegex(RuntimeError, "packed batch cannot be exported"):
            torch.onnx.export(Tagger(), (torch.randn(5, 2, 3), torch.tensor([2, 5])), io.BytesIO(), dynamo=False)


if __name__ == "__main__":
    main()
