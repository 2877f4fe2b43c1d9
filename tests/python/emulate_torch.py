"""libtorch's own operations on the virtual GPU, with two devices. They must behave as on a card."""

from __future__ import annotations

import copy
import unittest
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset


class Operations(unittest.TestCase):
    def assert_like_cpu(self, module: nn.Module, given: Tensor) -> None:
        results = []
        for device in ("cpu", "cuda"):
            moved, placed = copy.deepcopy(module).to(device), given.to(device).detach().requires_grad_()
            output = moved(placed)
            output = output[0] if isinstance(output, tuple) else output
            self.assertEqual(output.device.type, device)
            output.square().sum().backward()
            results.append([output, placed.grad, *(parameter.grad for parameter in moved.parameters())])
        assert_close(results[1], results[0], check_device=False)

    def test_layers_and_their_gradients(self) -> None:
        torch.backends.cudnn.enabled = True
        image, sequence = torch.randn(2, 4, 6, 6).double(), torch.randn(5, 2, 8).double()
        convolutions = nn.Sequential(nn.Conv2d(4, 4, 3, groups=4), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2))
        self.assert_like_cpu(convolutions.double(), image)
        for layer in (nn.LSTM(8, 3), nn.GRU(8, 3), nn.RMSNorm(8), nn.TransformerEncoderLayer(8, 2, 16, dropout=0)):
            with self.subTest(layer=type(layer).__name__):
                self.assert_like_cpu(layer.double(), sequence)

    def test_views_out_arguments_and_indices(self) -> None:
        values, out = torch.arange(12.0, device="cuda").view(3, 4), torch.empty(0, device="cuda")
        values[:, 1].mul_(-1)
        self.assertIs(torch.sum(values, 0, out=out), out)
        self.assertEqual(out.tolist(), [12, -15, 18, 21])
        self.assertEqual(values[values < 0].tolist(), [-1, -5, -9])
        self.assertEqual(values[torch.tensor([2]), 0].item(), 8)
        with self.assertRaisesRegex(RuntimeError, "memory location"):
            out[1:].add_(out[:-1])

    def test_autocast(self) -> None:
        left = torch.randn(4, 8, device="cuda", requires_grad=True)
        with torch.autocast("cuda", torch.float16):
            product = left @ left.T
            chances = product.softmax(1)
        self.assertEqual((product.dtype, chances.dtype), (torch.float16, torch.float32))
        assert_close(chances, product.float().softmax(1))
        self.assertEqual(torch.autograd.grad(chances[0, 1], left)[0].shape, left.shape)

    def assert_like_doubles(self, function: Callable[..., Tensor], *given: Tensor) -> None:
        """In bf16, the result and the gradients are within a few roundings of the largest."""
        results = []
        upstream = torch.randn(function(*(tensor.cuda() for tensor in given)).shape).bfloat16()
        for dtype in (torch.bfloat16, torch.float64):
            inputs = [tensor.bfloat16().to("cuda", dtype).requires_grad_() for tensor in given]
            output = function(*inputs)
            results.append([output, *torch.autograd.grad(output, inputs, upstream.to(output))])
        for narrow, wide in zip(*results, strict=True):
            self.assertEqual(narrow.dtype, torch.bfloat16)
            self.assertLess((narrow - wide).abs().max().item(), 0.012 * wide.abs().max().item())

    def test_long_sums_of_16_bit_numbers_are_kept_in_32(self) -> None:
        torch.manual_seed(0)
        rows, labels = torch.randn(4096, 8), torch.randint(0, 4, (4096,), device="cuda")
        self.assert_like_doubles(lambda x, w, b: functional.layer_norm(x, (8,), w, b), rows, rows[0], rows[1])
        self.assert_like_doubles(lambda table: functional.embedding(labels, table), rows[:4])
        self.assert_like_doubles(lambda x: functional.cross_entropy(x, labels), rows)

    def test_products_with_a_wider_result(self) -> None:
        left = torch.randn(2, 8, 8, device="cuda").bfloat16()
        wide = left.float()
        assert_close(torch.mm(left[0], left[1], out_dtype=torch.float32), wide[0] @ wide[1])
        assert_close(torch.bmm(left, left, out_dtype=torch.float32), wide @ wide)

    def test_fused_attention_when_it_is_forced(self) -> None:
        inputs = [torch.randn(2, 2, 16, 8, device="cuda").half().requires_grad_() for _ in range(3)]
        results = []
        for backend in (SDPBackend.MATH, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION):
            with sdpa_kernel(backend):
                output = functional.scaled_dot_product_attention(*inputs, is_causal=True)
            results.append([output, *torch.autograd.grad(output.square().sum(), inputs)])
        assert_close(results[1:], [results[0]] * 2, atol=0.02, rtol=0.01)

    def test_devices_do_not_mix(self) -> None:
        first = torch.ones(3, device="cuda:0")
        for other in (torch.ones(3), torch.ones(3, device="cuda:1")):
            with self.assertRaisesRegex(RuntimeError, "same device"):
                first + other
        second = first.to("cuda:1") * torch.tensor(2.0)
        self.assertEqual((second.device.index, second.tolist()), (1, [2, 2, 2]))
        self.assertIn("emulated", torch.cuda.get_device_name(1))

    def test_random_numbers_follow_the_cuda_seed_alone(self) -> None:
        def draw(seed: int) -> Tensor:
            torch.cuda.manual_seed(seed)
            return functional.dropout(torch.randn(64, device="cuda"))

        before = torch.get_rng_state()
        self.assertTrue(torch.equal(draw(1), draw(1)))
        self.assertFalse(torch.equal(draw(1), draw(2)))
        self.assertFalse(torch.equal(torch.rand(8, device="cuda"), torch.rand(8, device="cuda")))
        self.assertTrue(torch.equal(before, torch.get_rng_state()))

    def test_streams_events_and_pinned_memory(self) -> None:
        start, end, side = torch.cuda.Event(True), torch.cuda.Event(True), torch.cuda.Stream()
        with torch.cuda.stream(side):
            start.record()
            doubled = torch.ones(64).pin_memory().to("cuda", non_blocking=True) * 2
            end.record()
        torch.cuda.current_stream().wait_event(end)
        self.assertEqual(doubled.sum().item(), 128)
        self.assertGreater(start.elapsed_time(end), 0)


class Learning(unittest.TestCase):
    def test_a_small_network_learns(self) -> None:
        torch.manual_seed(0)
        points = torch.randn(64, 2, device="cuda")
        labels = (points[:, 0] * points[:, 1] > 0).long()
        network = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2)).cuda()
        optimiser = torch.optim.Adam(network.parameters(), lr=0.03)
        losses = []
        for _ in range(60):
            optimiser.zero_grad()
            loss = functional.cross_entropy(network(points), labels)
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
        self.assertLess(losses[-1], losses[0] / 4)

    def test_a_loader_prefetches_pinned_batches_on_a_side_stream(self) -> None:
        torch.cuda.init()
        data = TensorDataset(torch.randn(96, 300))
        network, side = nn.Linear(300, 2).cuda(), torch.cuda.Stream()
        total = torch.zeros((), device="cuda")
        for (batch,) in DataLoader(data, batch_size=4, num_workers=1, pin_memory=True):
            with torch.cuda.stream(side):
                placed = batch.to("cuda", non_blocking=True)
            torch.cuda.current_stream().wait_stream(side)
            placed.record_stream(torch.cuda.current_stream())
            network(placed).sum().backward()
            total += placed.sum()
        assert_close(total.cpu(), data.tensors[0].sum(), atol=1e-3, rtol=1e-4)

    def test_the_backward_pass_follows_the_forward_passs_streams(self) -> None:
        weights, side = torch.randn(8, 8, device="cuda", requires_grad=True), torch.cuda.Stream()
        for _ in range(3):
            hidden = weights.tanh()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                branch = hidden.square()
            torch.cuda.current_stream().wait_stream(side)
            (gradient,) = torch.autograd.grad((branch + hidden).sum(), weights)
        assert_close(gradient, (2 * hidden + 1) * (1 - hidden.square()))


def captured(work: Callable[[], Tensor]) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, work()


class Graphs(unittest.TestCase):
    def test_work_runs_at_each_replay_and_not_before(self) -> None:
        counter, rows = torch.zeros(3, device="cuda"), torch.tensor([2, 0], device="cuda")
        graph, result = captured(lambda: (counter.add_(1) * torch.arange(3, device="cuda"))[rows])
        self.assertEqual(counter.tolist(), [0, 0, 0])
        graph.replay()
        rows[1] = 1
        graph.replay()
        self.assertEqual(result.tolist(), [4, 2])

    def test_each_replay_draws_new_numbers(self) -> None:
        graph, result = captured(lambda: torch.rand(8, device="cuda"))
        graph.replay()
        first = result.clone()
        graph.replay()
        self.assertFalse(torch.equal(first, result))

    def test_graphed_callables(self) -> None:
        plain = nn.Sequential(nn.Linear(4, 5), nn.Tanh()).cuda()
        sample = torch.zeros(2, 4, device="cuda", requires_grad=True)
        graphed = torch.cuda.make_graphed_callables(copy.deepcopy(plain), (sample,))
        given = torch.randn(2, 4, device="cuda", requires_grad=True)
        assert_close(*(torch.autograd.grad(module(given).sum(), given) for module in (graphed, plain)))


class SpoiledCapture(unittest.TestCase):
    """Last by name, since libtorch does not recover from one."""

    def test_a_size_that_depends_on_data_cannot_be_captured(self) -> None:
        values = torch.ones(3, device="cuda")
        with self.assertRaisesRegex(RuntimeError, "captur"):
            captured(values.nonzero)


if __name__ == "__main__":
    torch.manual_seed(0)
    unittest.main()
