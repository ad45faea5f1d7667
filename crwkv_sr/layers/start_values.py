"""RWKV's start values, which vary with the channel and with a block's place in its stage."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Depth:
    """Block `index` of the `count` in a stage."""

    index: int = 0
    count: int = 1

    @property
    def rho(self) -> float:
        """0 in the first block, 1 in the last."""
        return self.index / max(self.count - 1, 1)

    def mix(self, dim: int, power: float = 1.0) -> Tensor:
        """(i/c)^(power·τ), where τ falls from 1 towards 0 with depth."""
        return (torch.arange(dim) / dim) ** (power * (1 - self.index / self.count))

    def decay(self, dim: int, low: float, high: float) -> Tensor:
        return low + (high - low) * torch.linspace(0, 1, dim) ** (0.7 + 1.3 * self.rho)


def zigzag(dim: int) -> Tensor:
    """0, 1, -1, 0, 1, -1, ..."""
    return (torch.arange(dim) + 1) % 3 - 1.0
