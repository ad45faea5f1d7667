"""How much a network takes at once: a fixed amount on a CPU, and on a GPU what the card's size allows."""

import math
from typing import NamedTuple

import torch
from torch import nn

from crwkv_sr.archs import CRWKV, OmniRWKVSR
from crwkv_sr.layers import CRM

from .graph import has_crm
from .grid import GRID, OVERLAP, TILE, check_tiling, spans

WHOLE_TILES = 8  # a CRWKV takes a picture of this many tiles' area in one piece: by default, 1920 x 1080
KEPT_PIXELS = 28_000_000  # on a CPU, a larger map than the narrowest of such a picture is not kept between passes
_CPU_PIXELS = 2**16  # up to which tiles share a call on a CPU; any more, and a smaller tile would save no memory
_CARD_PIXELS = 2**22  # the same on a GPU, which is busy by then
_MOST_BYTES = 32 * 10**9  # keeps every map under 2³¹ values, the limit of some of torch's kernels
_UNKNOWN_BYTES = 16384  # for a pixel, in a network that is not ours


class Tiling(NamedTuple):
    """How one network takes pictures of one size."""

    tile: int = TILE  # or 0 for none
    overlap: int = OVERLAP
    batch: int = 1  # the tiles of a row that may share a call
    pictures: int = 1  # and the pictures
    kept: float = 0  # the values of the largest map that pooled tiles keep between passes

    def tiles(self, height: int, width: int) -> int:
        return math.prod(len(spans(side, self.tile, self.overlap)) for side in (height, width))


def card_memory(device: torch.device) -> int | None:
    """In bytes, or None for any device but a GPU. What is free does not count: a result must not depend on it."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None


def room(device: torch.device, share: float = 1) -> float | None:
    """The bytes of a card that a network's maps may take. `share` is less than 1 once it has run out of memory."""
    memory = card_memory(device)
    return None if memory is None else share * min(memory / 2, _MOST_BYTES)


def bytes_per_pixel(net: nn.Module) -> int:
    """An estimate of what a network holds at once on a GPU: twice what `denoise` takes in bfloat16."""
    for module in net.modules():
        if isinstance(module, CRWKV):
            return 80 * _width(module)
        if isinstance(module, OmniRWKVSR):
            return 96 * _width(module) + 16 * module.out_channels * module.upscale**2
    return _UNKNOWN_BYTES


def _width(net: nn.Module) -> int:
    return max((len(weight) for weight in net.get_submodule("stem").parameters() if weight.dim()), default=64)


def pixels_to_a_call(net: nn.Module, room: float) -> int:
    """Up to how many pixels share a call on a GPU, and are worth replaying."""
    return min(int(room / bytes_per_pixel(net)) // 2, _CARD_PIXELS)


def default_overlap(tile: int) -> int:
    return min(OVERLAP, max(tile, 0) // 4)


def choose(
    net: nn.Module, height: int, width: int, tile: int | None, overlap: int | None, room: float | None
) -> Tiling:
    """A `tile` that is given holds on any device. `room` is that of the network's card, if it is on one."""
    area = max(height * width, 1)
    if tile is None and not getattr(net, "tileable", True):
        tile = 0
    if tile is None and room is not None:  # tiles leave half of the room to the maps that they keep
        fitting = int(room / bytes_per_pixel(net))
        tile, is_whole = max(math.isqrt(fitting // 2), 2 * (overlap or 0), 64) // GRID * GRID, area <= fitting
    else:
        tile = TILE if tile is None else tile
        is_whole = tile == 0 or max(height, width) <= tile or (area <= WHOLE_TILES * tile**2 and has_crm(net))
    overlap = default_overlap(tile) if overlap is None else overlap
    check_tiling(tile, overlap)
    together = max(_CPU_PIXELS, min(tile or TILE, TILE) ** 2) if room is None else pixels_to_a_call(net, room)
    if is_whole:
        return Tiling(0, overlap, pictures=max(1, together // area))
    batch = max(1, together // tile**2)
    if room is not None:  # the maps that are kept at one time, in float16, come to less than 2.5 times the largest
        return Tiling(tile, overlap, batch, kept=room / 2 / 5)
    narrowest = min((len(module.decay) for module in net.modules() if isinstance(module, CRM)), default=0)
    return Tiling(tile, overlap, batch, kept=KEPT_PIXELS * narrowest)
