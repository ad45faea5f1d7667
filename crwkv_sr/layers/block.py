"""The residual block, and blocks in a row."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .branch import Norm, add_branch, as_written, is_as_built
from .prepared import Half, prepared


@as_written
class Block(nn.Module):
    """z = x + γ1 ⊙ spatial(LN x), then y = z + γ2 ⊙ channel(LN z). Each half is any module that keeps [B, H, W, C]."""

    def __init__(self, *, dim: int, spatial: nn.Module, channel: nn.Module, residual_scale: float) -> None:
        super().__init__()
        self.norm1 = Norm(dim)
        self.spatial = spatial
        self.scale1 = nn.Parameter(torch.full((dim,), float(residual_scale)))
        self.norm2 = Norm(dim)
        self.channel = channel
        self.scale2 = nn.Parameter(torch.full((dim,), float(residual_scale)))

    @prepared
    def forward(self, x: Tensor) -> Tensor:
        x = add_branch(x, self.norm1, self.spatial, self.scale1)
        return add_branch(x, self.norm2, self.channel, self.scale2)

    def halves(self) -> list[Half]:
        return [(self.spatial, self.norm1, self.scale1), (self.channel, self.norm2, self.scale2)]


class Stage(nn.ModuleList):
    """Blocks in a row. With `gradient_checkpointing`, each runs again in backward and keeps no activations."""

    def __init__(self, blocks: Iterable[Block], *, gradient_checkpointing: bool = False) -> None:
        super().__init__(blocks)
        self.gradient_checkpointing = gradient_checkpointing

    @prepared
    def forward(self, x: Tensor) -> Tensor:
        recompute = self.gradient_checkpointing and torch.is_grad_enabled()
        for block in self:
            if recompute:  # our layers draw no random numbers, but another's dropout must draw the same ones again
                x = checkpoint(block, x, use_reentrant=False, preserve_rng_state=not is_as_built(block))
            else:
                x = block(x)
        return x
