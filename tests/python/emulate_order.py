"""PyTorch programs that lack a wait, or free what a graph uses. Usage: emulate_order.py [fixed]"""

from __future__ import annotations

import sys

import torch

FIXED = sys.argv[1:] == ["fixed"]


def side_stream_is_not_waited_for() -> None:
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        values = torch.ones(8, device="cuda")
    if FIXED:
        torch.cuda.current_stream().wait_stream(side)
    values.cos()


def pinned_memory_is_read_too_soon() -> None:
    host = torch.ones(8, device="cuda").to("cpu", non_blocking=True)
    if FIXED:
        torch.cuda.synchronize()
    host.tolist()


def tensor_is_freed_with_no_record_stream() -> None:
    values, side = torch.ones(1000, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        values.sin()
    if FIXED:
        values.record_stream(side)
    del values
    torch.full((1000,), 2.0, device="cuda")


def graph_outlives_its_input() -> None:
    values, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        values.exp()
    if not FIXED:
        values = torch.zeros(8, device="cuda")
    graph.replay()


def result_is_partly_written() -> None:
    values = torch.empty(64, device="cuda")
    values[: 64 if FIXED else 32] = 1
    values.cpu()


if __name__ == "__main__":
    for case in (
        tensor_is_freed_with_no_record_stream,
        side_stream_is_not_waited_for,
        pinned_memory_is_read_too_soon,
        graph_outlives_its_input,
        result_is_partly_written,
    ):
        case()
        torch.cuda.synchronize()
