"""Writes TorchScript modules into the folder given."""

import os
import sys

import numpy as np
import torch
from torch import nn


class TwoHeads(nn.Module):
    """Prints, returns a nested result, and leaves one parameter unused."""

    def __init__(self):
        super().__init__()
        self.body = nn.Conv2d(2, 4, 3)
        self.unused = nn.Linear(1, 1)

    def forward(self, x):
        y = self.body(x)
        print("training", self.training, "gradients", y.requires_grad, "channel stride", self.body.weight.stride(1))
        return {"heads": (y, y.argmax(1))}


class Greedy(nn.Module):
    def forward(self, x):
        return x + torch.ones([1 << 58]).sum()


class Detached(nn.Module):
    def forward(self, x):
        return x.detach()


class Pointwise(nn.Module):
    """On a GPU, the JIT fuses all but the product into one kernel."""

    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(5, 4)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.linear(x)
        return torch.sigmoid(y) * torch.tanh(y) + y


class Tokens(nn.Module):
    """Its arguments are not in the order of their names."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(10, 4)

    def forward(self, tokens, mask):
        return self.embedding(tokens) * mask.unsqueeze(-1)


os.chdir(sys.argv[1])
torch.manual_seed(0)
torch.jit.script(TwoHeads()).save("heads.pt")
torch.jit.script(Greedy()).save("greedy.pt")
torch.jit.script(Detached()).save("detached.pt")
torch.jit.script(Pointwise()).save("pointwise.pt")
torch.jit.trace(nn.Linear(5, 3), torch.zeros(1, 5)).save("linear.pt")
torch.jit.freeze(torch.jit.script(nn.Linear(5, 3).eval())).save("frozen.pt")
torch.save(nn.Linear(5, 3).state_dict(), "state.pt")
tokens, mask = torch.randint(10, (3, 6)), torch.rand(3, 6) < 0.5
torch.jit.script(Tokens()).save("tokens.pt")
torch.export.save(torch.export.export(Tokens(), (tokens, mask)), "tokens.pt2")
np.savez("named.npz", mask=mask, tokens=tokens)
np.savez("positional.npz", tokens, mask)
np.savez("misnamed.npz", ids=tokens, mask=mask)
