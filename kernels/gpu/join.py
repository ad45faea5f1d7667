"""Where CRWKV's decoder meets its encoder: pixel_shuffle(x) by 2, with the skipped map after it along the channels."""

from collections.abc import Mapping, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .steps.tile import SIZES, over_rows, stored, whole_rows, within, write


@triton.jit(do_not_specialize=SIZES)
def _join(
    X: tl.tensor, SKIP: tl.tensor, Y: tl.tensor, W: int, BACK: tl.constexpr, T: int, C: tl.constexpr, BT: tl.constexpr,
    BN: tl.constexpr,
) -> None:  # fmt: skip
    """From X and SKIP to Y, or BACK. The tokens and W are those of SKIP, whose images all have an even height."""
    at = whole_rows(tl.program_id(0), T, C, BT, BN)
    across = (at.first % W).to(tl.int32) + at.rows
    line, x = at.first // W + across // W, across % W
    shuffled = X + (line // 2 * (W // 2) + x // 2) * (4 * C) + (line % 2 * 2 + x % 2) + 4 * at.columns[None, :]
    joined = within(at, 2 * C)
    if BACK:
        tl.store(shuffled, stored(Y, joined), at.live)
        write(SKIP, at, stored(Y + C, joined))
    else:
        write(Y, joined, tl.load(shuffled, at.live, 0.0))
        write(Y + C, joined, stored(SKIP, at))


def supports(sizes: Mapping[str, int]) -> bool:
    return True


def forward(inputs: Sequence[Tensor], keep: bool) -> list[Tensor]:
    x, skip = inputs
    B, H, W, C = skip.shape
    if H % 2 or W % 2 or x.shape != (B, H // 2, W // 2, 4 * C):
        raise ValueError(f"a map of shape {list(x.shape)} is not shuffled into one of {list(skip.shape)}")
    over_rows(_join, skip, x, skip, y := skip.new_empty((B, H, W, 2 * C)), W, False)
    return [y]


def kept(inputs: Sequence[Tensor]) -> list[Tensor]:
    return []


def backward(inputs: Sequence[Tensor], kept: Sequence[Tensor], gy: Tensor, needed: Sequence[bool]) -> list[Tensor]:
    gx, g_skip = map(torch.empty_like, inputs)
    over_rows(_join, g_skip, gx, g_skip, gy, gy.shape[2], True)
    return [gx, g_skip, gy.new_empty(0, dtype=torch.float32)]
