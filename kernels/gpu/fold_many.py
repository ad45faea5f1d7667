"""The six terms of each of M Omni-Quad shifts as one 7x7 kernel, which in torch takes some thirty launches a shift."""

from collections.abc import Mapping, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .runtime.launch import launch
from .runtime.tiles import blocks

_SIDES = tl.constexpr((3, 1, 3, 5, 7, 3))  # of the terms: the identity, the four learned kernels and QShift
_TILES = [{"BC": 32, "num_warps": 8}]


@triton.jit
def _taps(shift: int, first: int, C: int, TERM: tl.constexpr, BC: tl.constexpr) -> tl.tuple:
    """Where the 7x7 taps of BC channels lie in a term that is centred on them, which do, and where in the result."""
    SIDE: tl.constexpr = _SIDES[TERM]
    channel, tap = first + tl.arange(0, BC)[:, None], tl.arange(0, 64)[None, :]
    y, x = tap // 7 - (7 - SIDE) // 2, tap % 7 - (7 - SIDE) // 2
    kernel = shift * C * (2 if TERM % 5 == 0 else 1) + (C if TERM == 5 else 0) + channel  # the fixed two lie together
    live = (channel < C) & (y >= 0) & (y < SIDE) & (x >= 0) & (x < SIDE)
    return (kernel * SIDE + y) * SIDE + x, live, (shift * 49 + tap) * C + channel


@triton.jit(do_not_specialize=["C"])
def _fold(terms: tl.tuple, WEIGHTS: tl.tensor, Y: tl.tensor, C: int, BC: tl.constexpr) -> None:
    shift, first = tl.program_id(0) // tl.cdiv(C, BC), tl.program_id(0) % tl.cdiv(C, BC) * BC
    total = tl.zeros([BC, 64], tl.float32)
    for i in tl.static_range(6):
        at, live, _ = _taps(shift, first, C, i, BC)
        total += tl.load(WEIGHTS + 6 * shift + i).to(tl.float32) * tl.load(terms[i % 5] + at, live, 0.0).to(tl.float32)
    _, live, out = _taps(shift, first, C, 4, BC)
    tl.store(Y + out, total, live)


@triton.jit(do_not_specialize=["C"])
def _fold_backward(
    terms: tl.tuple, WEIGHTS: tl.tensor, G: tl.tensor, gradients: tl.tuple, G_WEIGHTS: tl.tensor, C: int,
    BC: tl.constexpr,
) -> None:  # fmt: skip
    """A program has one term of one shift."""
    for i in tl.static_range(6):
        if tl.program_id(0) % 6 == i:
            total = tl.zeros([BC, 64], tl.float32)
            for first in range(0, C, BC):
                at, live, out = _taps(tl.program_id(0) // 6, first, C, i, BC)
                g = tl.load(G + out, live, 0.0).to(tl.float32)
                tl.store(gradients[i % 5] + at, tl.load(WEIGHTS + tl.program_id(0)).to(tl.float32) * g, live)
                total += tl.load(terms[i % 5] + at, live, 0.0).to(tl.float32) * g
            tl.store(G_WEIGHTS + tl.program_id(0), tl.sum(total))


def supports(sizes: Mapping[str, int]) -> bool:
    return True


def forward(inputs: Sequence[Tensor], keep: bool) -> list[Tensor]:
    (*terms, weights), (M, C, _, _) = inputs, inputs[4].shape
    y = terms[4].new_empty((M, 7, 7, C))
    launch(_fold, y, _TILES, lambda tile: M * blocks(C, tile["BC"]), tuple(terms), weights, y, C)
    return [y]


def kept(inputs: Sequence[Tensor]) -> list[Tensor]:
    return []


def backward(inputs: Sequence[Tensor], kept: Sequence[Tensor], gy: Tensor, needed: Sequence[bool]) -> list[Tensor]:
    (*terms, weights), sizes = inputs, [x.numel() for x in inputs]
    joined = gy.new_empty(sum(sizes), dtype=torch.float32)
    *g_terms, g_weights = joined.split_with_sizes(sizes)
    arguments = tuple(terms), weights, gy, tuple(g_terms), g_weights, gy.shape[3]
    launch(_fold_backward, gy, _TILES, lambda _: weights.numel(), *arguments)
    return [joined]
