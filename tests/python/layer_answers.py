"""lltm.LLTM and LLTMCell against a plain loop, and against torch.nn.LSTM's interface."""

import random
import re
import unittest
from pathlib import Path

import torch
from op_support import DEVICE, eager, inputs, main
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close

# isort: split
import lltm

MANUAL = Path("docs/guides/train.md")
CASES = 60


def random_tensor(*sizes):
    return torch.randn(sizes, dtype=torch.float64).to(DEVICE).requires_grad_()


def one_sequence(module, steps, h_0, c_0):
    """[T, F] through every layer and direction, one step at a time."""
    h_n, c_n = [], []
    for layer in range(module.num_layers):
        outputs = []
        for suffix in ("", "_reverse")[: 1 + module.bidirectional]:
            weights = module.get_parameter(f"weights_l{layer}{suffix}")
            bias = module.get_parameter(f"bias_l{layer}{suffix}") if module.bias else 0
            h, c, found = h_0[None, len(h_n)], c_0[None, len(h_n)], {}
            for time in sorted(range(len(steps)), reverse=bool(suffix)):
                h, c = eager(steps[None, time], weights, bias, h, c)
                found[time] = h
            outputs.append(torch.cat([found[time] for time in sorted(found)]))
            h_n.append(h)
            c_n.append(c)
        steps = torch.cat(outputs, 1)
    return steps, torch.cat(h_n), torch.cat(c_n)


def plain_loop(module, padded, lengths, h_0, c_0):
    rows = [one_sequence(module, padded[:length, row], h_0[:, row], c_0[:, row]) for row, length in enumerate(lengths)]
    outputs, h_n, c_n = zip(*rows)
    return nn.utils.rnn.pad_sequence(list(outputs)), torch.stack(h_n, 1), torch.stack(c_n, 1)


def through_module(module, form, padded, lengths, state):
    """Gives and takes [T, B, N], whatever form the module sees."""
    if form == "unbatched":
        output, final = module(padded[:, 0], state and tuple(part[:, 0] for part in state))
        return tuple(part.unsqueeze(1) for part in (output, *final))
    if form == "dense":
        axes = (0, int(module.batch_first))
        output, final = module(padded.transpose(*axes), state)
        return output.transpose(*axes), *final
    output, final = module(pack_padded_sequence(padded, lengths, enforce_sorted=form == "sorted"), state)
    return pad_packed_sequence(output)[0], *final


class Answers(unittest.TestCase):
    def test_agrees_with_a_plain_loop(self):
        for seed in range(CASES):
            choose = random.Random(seed)
            torch.manual_seed(seed)
            features, state, layers = choose.randint(1, 9), choose.choice((1, 3, 8, 17)), choose.randint(1, 3)
            flags = {name: choose.random() < 0.5 for name in ("bias", "batch_first", "bidirectional")}
            module = lltm.LLTM(features, state, layers, **flags, dtype=torch.float64).to(DEVICE)
            form = ("dense", "unbatched", "sorted", "unsorted")[seed % 4]
            lengths = [choose.randint(1, 5) for _ in range(1 if form == "unbatched" else choose.randint(1, 5))]
            lengths = {"dense": [lengths[0]] * len(lengths), "sorted": sorted(lengths)[::-1]}.get(form, lengths)
            padded = random_tensor(max(lengths), len(lengths), features)
            start = tuple(random_tensor(len(module.all_weights), len(lengths), state) for _ in range(2))
            given = start if choose.random() < 0.7 else None
            with self.subTest(seed=seed, module=module, form=form, lengths=lengths):
                found = through_module(module, form, padded, lengths, given)
                expected = plain_loop(module, padded, lengths, *(given or map(torch.zeros_like, start)))
                assert_close(found, expected)
                leaves, incoming = [padded, *module.parameters(), *(given or ())], [*map(torch.randn_like, expected)]
                assert_close(*(torch.autograd.grad(outputs, leaves, incoming) for outputs in (found, expected)))

    def test_gradcheck_and_gradgradcheck(self):
        module = lltm.LLTM(2, 2, 2, bidirectional=True, device=DEVICE, dtype=torch.float64)

        def run(padded, *state):
            return through_module(module, "unsorted", padded, [2, 3], state)

        tensors = (random_tensor(3, 2, 2), random_tensor(4, 2, 2), random_tensor(4, 2, 2))
        self.assertTrue(torch.autograd.gradcheck(run, tensors, fast_mode=True))
        self.assertTrue(torch.autograd.gradgradcheck(run, tensors, fast_mode=True))

    def test_its_state_feeds_back_in(self):
        module, input = lltm.LLTM(3, 4, 2, device=DEVICE, dtype=torch.float64), random_tensor(6, 2, 3)
        first, state = module(input[:2])
        second, state = module(input[2:], state)
        assert_close((torch.cat([first, second]), state), module(input))

    def test_dropout_acts_between_layers_in_training_only(self):
        module, input = lltm.LLTM(3, 4, 2, dropout=1.0, device=DEVICE, dtype=torch.float64), random_tensor(3, 2, 3)
        (output, (h_n, _)), (other, (other_h_n, _)) = module(input), module(2 * input)
        assert_close(output, other)
        self.assertFalse(torch.allclose(h_n[0], other_h_n[0]))
        zeros = torch.zeros_like(h_n)
        assert_close(module.eval()(input)[0], plain_loop(module, input, [3, 3], zeros, zeros)[0])

    def test_the_cell_loads_the_tutorials_state_dict(self):
        for flat_bias in (False, True):
            input, weights, bias, old_h, old_cell = tensors = inputs(flat_bias=flat_bias)
            module = lltm.LLTMCell(7, 5, device=DEVICE, dtype=torch.float64)
            module.load_state_dict({"weights": weights, "bias": bias})
            assert_close(module(input, (old_h, old_cell)), eager(*tensors))
            assert_close(module(input[1], (old_h[1], old_cell[1])), tuple(part[1] for part in eager(*tensors)))
            assert_close(module(input), eager(input, weights, bias, 0 * old_h, 0 * old_cell))

    @unittest.skipUnless(MANUAL.exists(), "needs the manual")
    def test_the_manuals_example(self):
        names = {}
        exec(MANUAL.read_text().split("```python\n")[1].split("```")[0], names)  # noqa: S102
        self.assertIsInstance(names["output"], PackedSequence)
        self.assertTrue(all(parameter.grad.any() for parameter in names["rnn"].parameters()))


class Interface(unittest.TestCase):
    def same_error(self, act, kinds=(nn.LSTM, lltm.LLTM), same_words=True):
        errors = []
        for kind in kinds:
            with self.assertRaises(Exception) as caught:
                act(kind)
            errors.append(caught.exception)
        self.assertIs(type(errors[1]), type(errors[0]), errors)
        if same_words:
            self.assertEqual(str(errors[1]), str(errors[0]).replace("LSTM", "LLTM"))

    def test_repr(self):
        for arguments in ((3, 4), (3, 4, 2, False, True, 0.5, True)):
            self.assertEqual(repr(lltm.LLTM(*arguments)), repr(nn.LSTM(*arguments)).replace("LSTM", "LLTM"))
        for arguments in ((3, 4), (3, 4, False)):
            self.assertEqual(repr(lltm.LLTMCell(*arguments)), repr(nn.LSTMCell(*arguments)).replace("LSTM", "LLTM"))

    def test_parameters(self):
        shapes = {name: tuple(value.shape) for name, value in lltm.LLTM(3, 4, 2, bidirectional=True).named_parameters()}
        for suffix in ("", "_reverse"):
            names = [f"{kind}_l{layer}{suffix}" for layer in (0, 1) for kind in ("weights", "bias")]
            self.assertEqual([shapes.pop(name) for name in names], [(12, 7), (1, 12), (12, 12), (1, 12)])
        self.assertEqual(shapes, {})

    def test_bad_arguments(self):
        for arguments in ((3, 0), (3, 4.0), (0, 4), (3, 4, 0), (3, 4, 1, 1), (3, 4, 1, True, "yes")):
            self.same_error(lambda kind, arguments=arguments: kind(*arguments))
        for dropout in (-0.1, 1.5, True):
            self.same_error(lambda kind, dropout=dropout: kind(3, 4, 2, dropout=dropout), same_words=False)
        with self.assertWarnsRegex(UserWarning, re.escape("num_layers=1")):
            lltm.LLTM(3, 4, dropout=0.5)

    def test_bad_tensors(self):
        zeros = torch.zeros
        calls = [
            (zeros(3),),
            (zeros(5, 2, 9),),
            (zeros(0, 2, 3),),
            (zeros(5, 2, 3), (zeros(2, 4), zeros(2, 4))),
            (zeros(5, 3), (zeros(1, 1, 4), zeros(1, 1, 4))),
            (zeros(5, 2, 3), (zeros(1, 3, 4), zeros(1, 2, 4))),
            (zeros(5, 2, 3), (zeros(1, 2, 4), zeros(2, 2, 4))),
        ]
        for call in calls:
            self.same_error(lambda kind, call=call: kind(3, 4)(*call))
        self.same_error(lambda kind: kind(3, 4)(zeros(5, 2, 3).double()), same_words=False)
        for call in ((zeros(1, 2, 3),), (zeros(2, 9),), (zeros(2, 3), (zeros(1, 2, 4), zeros(2, 4)))):
            self.same_error(lambda kind, call=call: kind(3, 4)(*call), (nn.LSTMCell, lltm.LLTMCell))


if __name__ == "__main__":
    main()
