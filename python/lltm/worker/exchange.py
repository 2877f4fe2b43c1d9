"""Tensors to and from the file that both processes share. The harness's exchange.rs is the other side."""

from __future__ import annotations

import ctypes
import os
from typing import Any

import torch
from torch import Tensor

from .errors import Refused

DTYPES = ("float64", "float32", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool")
Place = dict[str, Any]


def bytes_of(tensor: Tensor) -> memoryview:
    """Of a contiguous CPU tensor, which must outlive the view."""
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))


class Exchange:
    def __init__(self, path: str) -> None:
        self.file = open(path, "r+b")  # noqa: SIM115 (it lasts as long as the process)
        self.mirrors: dict[str, tuple[Any, Tensor, Tensor]] = {}

    def receive(self, place: Place, device: torch.device) -> Tensor:
        """A copy of the whole allocation, and in it the tensor. If only the values have changed since the last time,
        it is the same object, with the same address and version, so that a remembered answer shows."""
        name, layout = (
            place["name"],
            (device, *(place[key] for key in ("bytes", "dtype", "offset", "sizes", "strides"))),
        )
        if name not in self.mirrors or self.mirrors[name][0] != layout:
            memory = torch.empty(place["bytes"], dtype=torch.uint8, device=device)
            view = torch.empty(0, dtype=getattr(torch, place["dtype"]), device=device)
            view.set_(memory.untyped_storage(), place["offset"], place["sizes"], place["strides"])
            self.mirrors[name] = (layout, memory, view)
        _, memory, view = self.mirrors[name]
        on_host = memory if memory.is_cpu else torch.empty(place["bytes"], dtype=torch.uint8)
        self.file.seek(place["start"])
        self.file.readinto(bytes_of(on_host))
        if on_host is not memory:
            memory.copy_(on_host)
        return view

    def memory_of(self, place: Place) -> Tensor:
        return self.mirrors[place["name"]][1]

    def receive_copy(self, place: Place, device: torch.device) -> Tensor:
        """A dense tensor that is no mirror."""
        tensor = torch.empty(place["sizes"], dtype=getattr(torch, place["dtype"]))
        self.file.seek(place["start"])
        self.file.readinto(bytes_of(tensor))
        return tensor.to(device)

    def hand_back(self, place: Place) -> None:
        """The allocation as it is now, so that lltm-bench sees any write to it."""
        on_host = self.memory_of(place).cpu()
        self.file.seek(place["start"])
        self.file.write(bytes_of(on_host))
        self.file.flush()

    def send(self, name: str, tensor: Tensor) -> Place:
        dtype = str(tensor.dtype).removeprefix("torch.")
        if dtype not in DTYPES or tensor.layout != torch.strided:
            raise Refused(f"`{name}` is {dtype}, {tensor.layout}; only dense tensors of {', '.join(DTYPES)} are judged")
        dense = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
        start = self.file.seek(0, os.SEEK_END)
        self.file.write(bytes_of(dense))
        self.file.flush()
        layout = {"offset": 0, "sizes": dense.shape, "strides": dense.stride()}
        return {"name": name, "dtype": dtype, "start": start, "bytes": dense.nbytes} | layout
