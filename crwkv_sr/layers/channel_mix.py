"""The second half of a block: mixing across channels."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..ops import fused, tiled
from .branch import Branch, Norm
from .shifts import Shift
from .start_values import Depth


class ChannelMix(Branch):
    """σ(W_r x_r) ⊙ W_v relu(W_k x_k)², with x_p = μ_p ⊙ x + (1 - μ_p) ⊙ shift(x).

    CRWKV's CMix and OmniRWKVSR's VRCM differ only in the shift.
    """

    def __init__(self, *, dim: int, hidden: int, shift: Shift | None, depth: Depth) -> None:
        super().__init__()
        self.fusable = shift is not None and hidden % tiled.LANES == 0
        self.shift = shift
        if shift is not None:
            self.mix = nn.Parameter(torch.stack([depth.mix(dim), depth.mix(dim)]))  # rows: k, r
        self.key = nn.Linear(dim, hidden, bias=False)
        self.value = nn.Linear(hidden, dim, bias=False)
        self.receptance = nn.Linear(dim, dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        xk, xr = (x, x) if self.shift is None else fused.mix(x, self.shift(x), self.mix)
        return fused.gate(self.receptance(xr), self.value(fused.squared_relu(self.key(xk))))

    def fused(self, x: Tensor, norm: Norm, scale: Tensor) -> Tensor:
        assert self.shift is not None
        weights = self.key.weight, self.value.weight, self.receptance.weight
        return tiled.channel_mix(x, norm.weight, norm.bias, scale, self.shift.kernel(), self.mix, *weights)


class MLP(Branch):
    """W_v GELU(W_k x), which OmniRWKVSR's ablation puts in VRCM's place."""

    def __init__(self, *, dim: int, hidden: int) -> None:
        super().__init__()
        self.key = nn.Linear(dim, hidden, bias=False)
        self.value = nn.Linear(hidden, dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.value(F.gelu(self.key(x)))
