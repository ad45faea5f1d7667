"""Running any image-to-image network on overlapping tiles, and the x8 self-ensemble.

A `Forward` maps [B, C, H, W] to [B, C', sH, sW] for a whole number s. The tiles depend on the image's size and the
settings alone, never on the memory that is free, so the result does not either. Call these under `torch.no_grad()`.
"""

import math
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from crwkv_sr.errors import InputError

Forward = Callable[[Tensor], Tensor]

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


def _cross_fade(pieces: Iterable[Tensor], places: list[slice], dim: int) -> Iterator[Tensor]:
    """Blend each piece into the one before it along `dim` (-1 or -2), and yield the parts that are then final."""
    tail = None
    ends = [place.start for place in places[1:]] + [places[-1].stop]
    for piece, place, end in zip(pieces, places, ends, strict=True):
        if tail is not None:
            shared = tail.shape[dim]
            head, rest = piece.tensor_split([shared], dim)
            # sin² is flat at both ends: a tile's outermost pixels, which lack context, count for next to nothing.
            ramp = torch.sin((torch.arange(shared) + 0.5) / shared * math.pi / 2).square().to(piece)
            piece = torch.cat([torch.lerp(tail, head, ramp if dim == -1 else ramp[:, None]), rest], dim)
        scale = piece.shape[dim] // (place.stop - place.start)
        final, tail = piece.tensor_split([(end - place.start) * scale], dim)
        yield final


def tiled_strips(forward: Forward, x: Tensor, *, tile: int = TILE, overlap: int = OVERLAP) -> Iterator[Tensor]:
    """The result of `tiled` as strips of rows from the top down, holding only one row of tiles at a time."""
    rows, columns = (spans(size, tile, overlap) for size in x.shape[-2:])

    def strip(row: slice) -> Tensor:
        tiles = (forward(x[..., row, column]) for column in columns)
        return torch.cat(list(_cross_fade(tiles, columns, -1)), -1)

    return _cross_fade(map(strip, rows), rows, -2)


def tiled(forward: Forward, x: Tensor, *, tile: int = TILE, overlap: int = OVERLAP) -> Tensor:
    """`forward(x)`, computed on tiles of at most `tile` x `tile` input pixels that cross-fade over `overlap`."""
    return torch.cat(list(tiled_strips(forward, x, tile=tile, overlap=overlap)), -2)


def self_ensemble(forward: Forward, x: Tensor) -> Tensor:
    """The mean of `forward` over the eight flips and rotations of `x`, each turned back."""

    def flipped(x: Tensor) -> Tensor:
        results = [forward(x.flip(dims)).flip(dims) for dims in ([], [-1], [-2], [-1, -2])]
        return torch.stack(results).mean(0)

    return (flipped(x) + flipped(x.mT.contiguous()).mT) / 2
