"""CRM up to a scan that tiles share: for some columns of each row, the key log Σ e^k and the value Σ e^k v / Σ e^k."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .crm import projections
from .runtime import tiles
from .runtime.launch import launch
from .steps.scan import NOTHING

_TILES = [{"BT": 128, "BN": 16, "num_warps": 4}]

supports = tiles.supported


@triton.jit(do_not_specialize=["lines", "W", "left", "right"])
def _row_tokens(
    K: tl.tensor, V: tl.tensor, Y: tl.tensor, lines: int, W: int, left: int, right: int, C: tl.constexpr,
    BT: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    """A program has BN channels of one row of the map."""
    line, channels = (tl.program_id(0) // (C // BN)).to(tl.int64), tl.program_id(0) % (C // BN) * BN + tl.arange(0, BN)
    top, total, weighted = tl.full([BN], NOTHING, tl.float32), tl.zeros([BN], tl.float32), tl.zeros([BN], tl.float32)
    for start in range(left, right, BT):
        x = start + tl.arange(0, BT)[:, None]
        at, live = (line * W + x) * C + channels[None, :], x < right
        k, v = tl.load(K + at, live, float("-inf")).to(tl.float32), tl.load(V + at, live, 0.0).to(tl.float32)
        before, top = top, tl.maximum(top, tl.max(k, 0))
        fade, weights = tl.exp(before - top), tl.exp(k - top[None, :])
        total, weighted = fade * total + tl.sum(weights, 0), fade * weighted + tl.sum(weights * v, 0)
    tl.store(Y + line * C + channels, top + tl.log(total))
    tl.store(Y + (lines + line) * C + channels, weighted / total)


def forward(
    inputs: Sequence[Tensor], keep: bool, one_hot: str, dtype: torch.dtype, left: int, right: int
) -> list[Tensor]:
    _, _, (k, v) = projections(inputs, slice(0, 2), one_hot, dtype)
    B, H, W, C = k.shape
    y, sizes = k.new_empty((2, B, H, C), dtype=torch.float32), (B * H, W, max(left, 0), min(right, W))
    launch(_row_tokens, k, _TILES, lambda tile: B * H * C // tile["BN"], k, v, y, *sizes, C=C)
    return [y]
