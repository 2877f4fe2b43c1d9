"""One large step of the op, with nothing else on the GPU but copies."""

import torch
from op_support import cell, inputs

tensors = inputs(64, 256, 512, dtype=torch.float32)
incoming = [torch.ones(64, 512).to(tensors[0].device) for _ in range(2)]
torch.autograd.grad(cell(*tensors), tensors, incoming)
