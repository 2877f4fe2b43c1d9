"""A training step of a two-layer `lltm.LLTM` against `torch.nn.LSTM`, and of a packed batch against the same one padded.

All take turns, and each ratio is the median over rounds of that round's ratio. It needs the package installed.
"""

import argparse
import sys
from collections.abc import Callable
from statistics import median, quantiles
from time import perf_counter

import lltm
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

SHAPES = ((16, 32, 128), (64, 256, 512))
STEPS, LAYERS = 64, 2
TURN_SECONDS = 0.15
# Real batches differ in their lengths, so no one size of tensor can be kept warm.
BATCHES = 8
Step = Callable[[int], None]


def training_step(model: nn.Module, batches: list[Tensor] | list[PackedSequence]) -> Step:
    def step(index: int) -> None:
        model.zero_grad()
        output, _ = model(batches[index % len(batches)])
        (output.data if isinstance(output, PackedSequence) else output).square().mean().backward()

    return step


def require_right(model: lltm.LLTM, batch: Tensor | PackedSequence) -> None:
    """Against the op's plain operations in f64, which `torch.func` selects. They share no code with the kernels."""

    def loss(parameters: dict[str, Tensor], input: Tensor | PackedSequence) -> Tensor:
        output, _ = torch.func.functional_call(model, parameters, (input,))
        return torch.mean((output.data if isinstance(output, PackedSequence) else output).square())

    parameters: dict[str, Tensor] = dict(model.named_parameters())
    found = torch.autograd.grad(loss(parameters, batch), list(parameters.values()))
    wide = {name: parameter.detach().double() for name, parameter in parameters.items()}
    expected = torch.func.grad(lambda given: loss(given, batch.to(dtype=torch.float64)))(wide)
    for ours, theirs in zip(found, expected.values(), strict=True):
        torch.testing.assert_close(ours.double(), theirs, rtol=0, atol=1e-3 * theirs.abs().max().item())


def entrants(batch: int, features: int, state: int, bidirectional: bool, device: str) -> dict[str, Step]:
    ours = lltm.LLTM(features, state, LAYERS, bidirectional=bidirectional, device=device)
    lstm = nn.LSTM(features, state, LAYERS, bidirectional=bidirectional, device=device)
    padded = [torch.randn(STEPS, batch, features, device=device) for _ in range(BATCHES)]

    def packed(shortest: int) -> list[PackedSequence]:
        lengths = torch.randint(shortest, STEPS + 1, (BATCHES, batch))
        lengths[:, 0] = STEPS
        return [pack_padded_sequence(input, own, enforce_sorted=False) for input, own in zip(padded, lengths)]

    inputs: dict[str, list[Tensor] | list[PackedSequence]] = {
        "padded": padded,
        "half": packed(STEPS // 2),
        "full": packed(STEPS - 2),
    }
    for batches in inputs.values():
        require_right(ours, batches[0])
    return {"lstm": training_step(lstm, padded), **{name: training_step(ours, own) for name, own in inputs.items()}}


def take_turn(step: Step, device: str, first: int) -> float:
    """The median of one turn, whose first step is a warm-up."""
    times: list[float] = []
    while len(times) < 3 or sum(times[1:]) < TURN_SECONDS:
        started = perf_counter()
        step(first + len(times))
        if device != "cpu":
            torch.cuda.synchronize(device)
        times.append(perf_counter() - started)
    return median(times[1:])


def ratio(rounds: list[dict[str, float]], over: str, under: str) -> str:
    low, middle, high = quantiles([times[over] / times[under] for times in rounds], n=4)
    return f"{middle:.2f}× ({low:.2f} to {high:.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=15, choices=range(2, 1000), metavar="2..999")
    arguments = parser.parse_args()
    if arguments.device != "cpu" and "emulated" in torch.cuda.get_device_name(arguments.device):
        sys.exit("this GPU is emulated, so its times would mean nothing")
    torch.manual_seed(0)
    print(f"| B×F×S | directions | LLTM, ms | LSTM / LLTM | packed / padded, {STEPS // 2} to {STEPS} steps", end=" ")
    print(f"| {STEPS - 2} to {STEPS} steps |\n|---|--:|--:|--:|--:|--:|")
    for shape in SHAPES:
        for bidirectional in (False, True):
            steps = list(entrants(*shape, bidirectional, arguments.device).items())
            rounds = []
            for index in range(arguments.rounds):
                order = steps[index % len(steps) :] + steps[: index % len(steps)]
                rounds.append({name: take_turn(step, arguments.device, index) for name, step in order})
            ours = 1e3 * median(times["padded"] for times in rounds)
            ratios = " | ".join(ratio(rounds, name, "padded") for name in ("lstm", "half", "full"))
            print(f"| {'×'.join(map(str, shape))} | {1 + bidirectional} | {ours:.1f} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
