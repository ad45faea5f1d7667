"""The second half of a block: mixing across channels."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..ops import fused
from .branch import Branch, as_written
from .elementwise import gate, mix
from .shifts import Shift
from .start_values import Depth


@as_written
class ChannelMix(Branch):
    """σ(W_r x_r) ⊙ W_v relu(W_k x_k)², with x_p = μ_p ⊙ x + (1 - μ_p) ⊙ shift(x).

    CRWKV's CMix and OmniRWKVSR's VRCM differ only in the shift.
    """

    operator = fused.channel_mix

    def __init__(self, *, dim: int, hidden: int, shift: Shift | None, depth: Depth) -> None:
        super().__init__()
        self.shift = shift
        if shift is not None:
            self.mix = nn.Parameter(torch.stack([depth.mix(dim), depth.mix(dim)]))  # rows: k, r
        self.key = nn.Linear(dim, hidden, bias=False)
        self.value = nn.Linear(hidden, dim, bias=False)
        self.receptance = nn.Linear(dim, dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        xk, xr = (x, x) if self.shift is None else mix(x, self.shift(x), self.mix)
        hidden = F.relu(self.key(xk))
        return gate(self.receptance(xr), self.value(hidden * hidden))

    def operands(self, scale: Tensor) -> tuple[Any, ...] | None:
        if self.shift is None:
            return None
        weights = self.key.weight, self.value.weight, self.receptance.weight
        return scale, self.shift, self.mix, *weights, self.shift.one_hot


@as_written
class MLP(Branch):
    """W_v GELU(W_k x), which OmniRWKVSR's ablation puts in VRCM's place."""

    def __init__(self, *, dim: int, hidden: int) -> None:
        super().__init__()
        self.key = nn.Linear(dim, hidden, bias=False)
        self.value = nn.Linear(hidden, dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.value(F.gelu(self.key(x)))
