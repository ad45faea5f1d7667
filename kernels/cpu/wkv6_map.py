"""WKV6 on maps [B, H, W, C], along the rows or down the columns."""

from collections.abc import Sequence

from torch import Tensor

from . import wkv6


def _by_heads(maps: Sequence[Tensor], u: Tensor) -> list[Tensor]:
    B, H, W, _ = maps[0].shape
    return [x.view(B, H * W, *u.shape) for x in maps]


def forward(r: Tensor, k: Tensor, v: Tensor, w: Tensor, u: Tensor, bidirectional: bool, columns: bool) -> list[Tensor]:
    r4, k4, v4, w4 = _by_heads((r, k, v, w), u)
    return [wkv6.forward(r4, k4, v4, w4, u, bidirectional, r.shape[2] if columns else 1).view_as(r)]


def backward(
    inputs: Sequence[Tensor], gradients: Sequence[Tensor], needed: Sequence[bool], bidirectional: bool, columns: bool
) -> list[Tensor]:
    *maps, u = inputs
    r, k, v, w, gy = _by_heads((*maps, *gradients), u)
    *g_maps, gu = wkv6.backward(r, k, v, w, u, gy, bidirectional, maps[0].shape[2] if columns else 1)
    return [*(g.view_as(maps[0]) for g in g_maps), gu]
