"""Running any image-to-image network on overlapping tiles, and the x8 self-ensemble.

A `Forward` maps [B, C, H, W] to [B, C', sH, sW] for a whole number s. Call these under `torch.no_grad()`.
"""

from collections.abc import Iterator
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from .graph import has_crm
from .grid import GRID, OVERLAP, TILE, check_tiling, spans
from .sizes import Tiling, choose, room
from .tiler import Tiler
from .turns import Forward, self_ensemble

__all__ = ["GRID", "OVERLAP", "TILE", "Forward", "check_tiling", "self_ensemble", "spans", "tiled", "tiled_strips"]


def tiled_strips(
    forward: Forward, x: Tensor, *, tile: int = TILE, overlap: int = OVERLAP, batch: int = 1
) -> Iterator[Tensor]:
    """The result of `tiled` as strips of rows from the top down, holding only one row of tiles at a time."""
    if not has_crm(forward):
        return Tiler(forward, Tiling(tile, overlap, batch)).strips(x)
    net = cast(nn.Module, forward)
    weight = next(net.parameters())
    tiling = choose(net, x.shape[-2], x.shape[-1], tile, overlap, room(weight.device))._replace(batch=batch)
    return Tiler(net, tiling, partial(Tensor.to, device=weight.device, dtype=weight.dtype, copy=True), x.dtype).strips(
        x
    )


def tiled(forward: Forward, x: Tensor, *, tile: int = TILE, overlap: int = OVERLAP, batch: int = 1) -> Tensor:
    """`forward(x)`, computed on tiles of at most `tile` x `tile` input pixels that cross-fade over `overlap`.

    Up to `batch` tiles of one size share a call. A module that is or holds a CRWKV judges the picture whole.
    """
    return torch.cat(list(tiled_strips(forward, x, tile=tile, overlap=overlap, batch=batch)), -2)
