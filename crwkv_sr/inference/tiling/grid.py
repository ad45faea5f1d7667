"""Where tiles lie, and how their results are joined."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from crwkv_sr.errors import InputError

TILE = 512
OVERLAP = 16
GRID = 8  # tiles start on this grid, so a U-Net's downsampling and JPEG's blocks fall as they do on the whole image


def check_tiling(tile: int, overlap: int) -> None:
    """Refuse settings with which tiles would not advance. A `tile` of 0 means the whole image."""
    if overlap < 0:
        raise InputError(f"the tile overlap cannot be negative, but is {overlap}")
    if tile != 0 and tile < overlap + GRID:
        raise InputError(
            f"the tile size must be 0 (no tiles) or at least the overlap of {overlap} + {GRID}, not {tile}"
        )


def spans(size: int, tile: int = TILE, overlap: int = OVERLAP) -> list[slice]:
    """Cover `size` pixels with the fewest spans of at most `tile`, of near-equal length, sharing `overlap` pixels."""
    check_tiling(tile, overlap)
    if tile == 0 or size <= tile:
        return [slice(0, size)]
    reach = size - overlap
    count = math.ceil(reach / ((tile - overlap) // GRID * GRID))
    starts = [math.ceil(i * reach / (count * GRID)) * GRID for i in range(count)]
    return [slice(start, end + overlap) for start, end in zip(starts, [*starts[1:], reach], strict=True)]


def length(span: slice) -> int:
    return span.stop - span.start


class CrossFade:
    """Blends the results at some `places` along `dim`, each into the one before it."""

    def __init__(self, places: Sequence[slice], dim: int) -> None:
        self._places = zip(places, [*(place.start for place in places[1:]), places[-1].stop], strict=True)
        self._dim, self._tail = dim, torch.empty(0, 0)

    def add(self, piece: Tensor) -> Tensor:
        """The part of the next piece that is final. Strips can be gigabytes, so it is blended in place."""
        (place, end), dim = next(self._places), self._dim
        if shared := self._tail.shape[dim]:
            # sin² is flat at both ends: a tile's outermost pixels, which lack context, count for next to nothing.
            steps = torch.arange(shared, dtype=torch.float32, device=piece.device) + 0.5
            ramp = torch.sin(steps / shared * math.pi / 2).square().to(piece)
            piece.narrow(dim, 0, shared).lerp_(self._tail, 1 - (ramp if dim == -1 else ramp[:, None]))
        scale = piece.shape[dim] // length(place)
        final, tail = piece.tensor_split([(end - place.start) * scale], dim)
        self._tail = tail.clone()
        return final
