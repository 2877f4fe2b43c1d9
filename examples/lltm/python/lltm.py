"""The LLTM cell in plain PyTorch, differentiated by autograd."""

import torch
from torch import Tensor, nn


class LLTM(nn.Module):
    def __init__(self, features: int, state_size: int) -> None:
        super().__init__()
        bound = state_size**-0.5
        self.weights = nn.Parameter(torch.empty(3 * state_size, state_size + features).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(1, 3 * state_size).uniform_(-bound, bound))

    def forward(self, input: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        old_h, old_cell = state
        gates = nn.functional.linear(torch.cat([old_h, input], dim=1), self.weights, self.bias)
        i, o, z = gates.chunk(3, dim=1)
        new_cell = old_cell + nn.functional.elu(z) * i.sigmoid()
        return new_cell.tanh() * o.sigmoid(), new_cell
