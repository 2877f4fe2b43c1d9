"""Ends while autograd's thread for the GPU is at work."""

import contextlib
import hashlib
import threading

import torch

started = threading.Event()


def work(_):
    started.set()
    for _ in range(20):
        hashlib.pbkdf2_hmac("sha256", b"", b"", 20_000)
    print("autograd's thread finished", flush=True)


def fail(_):
    started.wait()
    raise ValueError


on_gpu, on_cpu = (torch.ones((), device=device, requires_grad=True) * 2 for device in ("cuda", "cpu"))
on_gpu.register_hook(work)
on_cpu.register_hook(fail)
# After an error, `backward` does not wait for the other threads.
with contextlib.suppress(ValueError):
    torch.autograd.backward([on_gpu, on_cpu])
