"""The tiles of the half-blocks' kernels. A tile is BT tokens; a step through a hidden layer takes BH channels."""

import math
from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

from torch import Tensor

from . import card
from .launch import Config

# Registers hold a norm's whole rows, a shift's kernel and a head's state.
WIDEST, LARGEST_KERNEL, LARGEST_HEAD = 1024, 7, 64
_SUMMING_PROGRAMS = 1024  # that share the rows of a map where each sums gradients over its rows


class _Matrix(NamedTuple):
    BT: int
    num_warps: int
    BH: int = 0
    num_stages: int = 3


# For each kernel, by the widest row that they serve; the first is the default. Wider rows outgrow the registers.
# The comments give the widths at which a default was the quickest on an H200.
_HALF_PRECISION = {
    "project": {128: [_Matrix(64, 4), _Matrix(128, 8)]},  # 96
    "gated output": {192: [_Matrix(64, 4)]},  # 96
    "channel mix": {
        48: [_Matrix(128, 4, 32), _Matrix(64, 4, 64)],  # 48
        96: [_Matrix(64, 4, 64)],  # 96
        192: [_Matrix(128, 8, 32)],  # 192
    },
    "project backward": {96: [_Matrix(64, 4)]},  # 96
    "gated output backward": {128: [_Matrix(64, 4)]},
    "channel mix backward": {128: [_Matrix(64, 4, 32)]},
}
# Three TF32 products take twice the operands and a second sum.
_FLOAT32 = {kind: {48 if kind == "project backward" else 64: [_Matrix(64, 4, 16, 2)]} for kind in _HALF_PRECISION}


def _shared_elements(kind: str, C: int, tile: _Matrix) -> int:
    """At most: the weights of all stages in flight, and the rows on their way to the matrix units."""
    rows, stages = tile.BT * C, tile.num_stages
    return {
        "project": stages * C * C + rows,
        "project backward": stages * (2 * C * C + rows),
        "channel mix": max(2 * stages * tile.BH * C, 2 * rows),
        "channel mix backward": 3 * stages * tile.BH * C + 2 * rows,
    }.get(kind, 2 * rows)


def supported(sizes: Mapping[str, int]) -> bool:
    """Whether the half-blocks take these sizes. Rows of whole 16s can be read as aligned vectors."""
    widths = all(size > 0 and size % 16 == 0 for axis, size in sizes.items() if axis in "CD")
    return widths and sizes["C"] <= WIDEST and sizes.get("K", 1) <= LARGEST_KERNEL and sizes.get("N", 1) <= LARGEST_HEAD


def padded(size: int, least: int = 16) -> int:
    """Up to a power of two."""
    return max(1 << max(size - 1, 0).bit_length(), least)


def blocks(size: int, block: int) -> int:
    """`triton.cdiv`, at a tenth of its cost in Python."""
    return -(-size // block)


def tokens(x: Tensor) -> int:
    return x.numel() // x.shape[-1]


def matrix_tiles(kind: str, x: Tensor, hidden: int = 0) -> list[Config]:
    """Those that fit the card, for maps like x. With none, the products are left to torch."""
    if not card.has_matrix_units(x):
        return []
    return _matrix_tiles(kind, x.shape[-1], hidden, x.itemsize, card.shared_memory(x))


@cache
def _matrix_tiles(kind: str, C: int, D: int, itemsize: int, shared: int) -> list[Config]:
    if C > 128 and C.bit_count() > 2:  # three such pieces take 108 KB on their way out, whatever the stages
        return []
    by_width = (_FLOAT32 if itemsize == 4 else _HALF_PRECISION)[kind]
    configs: list[Config] = []
    for tile in next((listed for widest, listed in by_width.items() if widest >= C), []):
        step = math.gcd(tile.BH, D) if D else 0  # which leaves no ragged end
        for stages in range(tile.num_stages, 0, -1):
            if _shared_elements(kind, C, fitted := tile._replace(BH=step, num_stages=stages)) * itemsize <= shared:
                configs.append({name: value for name, value in fitted._asdict().items() if value})
                break
    return configs


@cache
def row_tile(channels: int, summing: bool = False) -> Config:
    """For kernels that take whole rows. One that is `summing` gradients has a sum for each element, so takes fewer."""
    return {"BT": max((1024 if summing else 2048) // padded(channels), 1), "BN": padded(channels), "num_warps": 4}


@cache
def piece_tile(channels: int) -> Config:
    """For kernels that take a row in pieces, and multiply no matrices."""
    return {"BT": (32 * card.LANES) // padded(channels), "num_warps": 4}


@cache
def flat_tile(channels: int) -> Config:
    """For kernels that take any block of a map."""
    columns = math.gcd(channels, 256)
    return {"BT": 16 * card.LANES // columns, "BN": columns, "num_warps": 4}


def summing_programs(x: Tensor) -> int:
    return min(blocks(tokens(x), row_tile(x.shape[-1], True)["BT"]), _SUMMING_PROGRAMS)
