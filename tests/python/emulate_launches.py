"""One large step of the op, with nothing else on the GPU but copies."""

import torch
from op_support import cell, inputs

tensors = inputs(64, 256, 512, dtype=torch.float32)
incoming = [torch.ones(64, 512).to(tensors[0].device) for _ in range(2)]
# Its own thread could still be freeing tensors as Python ends, which aborts.
with torch.autograd.set_multithreading_enabled(False):
    torch.autograd.grad(cell(*tensors), tensors, incoming)
