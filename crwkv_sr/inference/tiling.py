"""Running any image-to-image network on overlapping tiles, and the x8 self-ensemble.

A `Forward` maps [B, C, H, W] to [B, C', sH, sW] for a whole number s. The tiles depend on the image's size and the
settings alone, never on the memory that is free, so the result does not either. Call these under `torch.no_grad()`.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from crwkv_sr.archs import CRWKV
from crwkv_sr.errors import InputError
from crwkv_sr.inference.context import far_sighted, in_context

Forward = Callable[[Tensor], Tensor]

TILE = 512
OVERLAP = 16
GRID = 8  # tiles start on this grid, so a U-Net's downsampling and JPEG's blocks fall as they do on the whole image
HELD = 8  # tiles; at the default size, a picture of 1920 x 1080 fits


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


def _cross_fade(pieces: Iterator[Tensor], places: list[slice], dim: int) -> Iterator[Tensor]:
    """Blend each piece into the one before it along `dim` (-1 or -2), and yield the parts that are then final.

    Strips (-2) can be gigabytes, so they are blended in place, and each is let go before the next is made.
    """
    tail = None
    ends = [place.start for place in places[1:]] + [places[-1].stop]
    for place, end in zip(places, ends, strict=True):
        piece = next(pieces)
        if tail is not None:
            shared = tail.shape[dim]
            # sin² is flat at both ends: a tile's outermost pixels, which lack context, count for next to nothing.
            ramp = torch.sin((torch.arange(shared) + 0.5) / shared * math.pi / 2).square().to(piece)
            piece = piece.clone() if dim == -1 else piece
            piece.narrow(dim, 0, shared).lerp_(tail, 1 - (ramp if dim == -1 else ramp[:, None]))
        scale = piece.shape[dim] // (place.stop - place.start)
        final, tail = piece.tensor_split([(end - place.start) * scale], dim)
        tail = tail.clone()
        yield final
        del piece, final


def _strips(
    forward: Callable[[Tensor, slice, list[slice]], Tensor], x: Tensor, tile: int, overlap: int, batch: int
) -> Iterator[Tensor]:
    """`forward` takes tiles of one size, joined on axis 0, with the rows that they share and the columns of each."""
    rows, columns = (spans(size, tile, overlap) for size in x.shape[-2:])

    def strip(row: slice) -> Tensor:
        done: dict[int, Tensor] = {}

        def result(column: slice) -> Tensor:
            if column.start not in done:
                waiting = [c for c in columns if c.start >= column.start and c.start not in done]
                alike = [c for c in waiting if c.stop - c.start == column.stop - column.start][:batch]
                results = forward(torch.cat([x[..., row, c] for c in alike]), row, alike)
                done.update(zip([c.start for c in alike], results.tensor_split(len(alike)), strict=True))
            return done.pop(column.start)

        return torch.cat(list(_cross_fade(map(result, columns), columns, -1)), -1)

    return _cross_fade(map(strip, rows), rows, -2)


def tiled_strips(
    forward: Forward, x: Tensor, *, tile: int = TILE, overlap: int = OVERLAP, batch: int = 1
) -> Iterator[Tensor]:
    """The result of `tiled` as strips of rows from the top down, holding only one row of tiles at a time."""
    if net := far_sighted(forward):
        strips = restored_strips(net, x, tile=tile, overlap=overlap, batch=batch)
        return (strip.to(x.dtype) for strip in strips)
    return _strips(lambda tiles, *_: forward(tiles), x, tile, overlap, batch)


def tiled(forward: Forward, x: Tensor, *, tile: int = TILE, overlap: int = OVERLAP, batch: int = 1) -> Tensor:
    """`forward(x)`, computed on tiles of at most `tile` x `tile` input pixels that cross-fade over `overlap`.

    Up to `batch` tiles of one size share a call. A CRWKV, given as the network itself, judges the picture whole.
    """
    return torch.cat(list(tiled_strips(forward, x, tile=tile, overlap=overlap, batch=batch)), -2)


def restored_strips(
    net: nn.Module,
    x: Tensor,
    *,
    peak: float = 1,
    tile: int = TILE,
    overlap: int = OVERLAP,
    batch: int = 1,
    ensemble: bool = False,
    progress: Callable[[int, int], object] | None = None,
) -> Iterator[Tensor]:
    """Float32 strips of `net(x / peak)` on the network's device, for x [B, C, H, W] of any type on any device.

    A CRWKV takes a picture of up to `HELD` tiles' area whole, and the tiles of a larger one in step with each other.
    `progress(done, total)` counts tiles.
    """
    check_tiling(tile, overlap)
    weight, (height, width) = next(net.parameters()), x.shape[-2:]
    turns, far = _TURNS if ensemble else _TURNS[:1], far_sighted(net)
    if far and (height * width <= HELD * tile**2 or len(x) == 0):
        tile = 0
    work, total = 0, len(spans(height, tile, overlap)) * len(spans(width, tile, overlap))

    def scaled(tiles: Tensor) -> Tensor:
        return (tiles.to(weight.device).to(torch.promote_types(weight.dtype, torch.float32)) / peak).to(weight.dtype)

    def advanced(tiles: int, passes: int = 1) -> None:
        nonlocal work
        before, work = work // passes, work + tiles
        if progress and work // passes > before:
            progress(work // passes, total)

    def forward(tiles: Tensor, _: slice, columns: list[slice]) -> Tensor:
        result = _mean_over(turns, net, scaled(tiles)).float()
        advanced(len(columns))
        return result

    def in_step(net: CRWKV, x: Tensor) -> Iterator[Tensor]:
        rows, columns = (spans(size, tile, overlap) for size in x.shape[-2:])
        result = in_context(
            net, lambda *at: scaled(x[..., *at]), rows, columns, len(x), lambda passes: advanced(1, passes * len(turns))
        )
        return _strips(lambda _, row, alike: result(row, alike[0]).float(), x, tile, overlap, 1)

    if not (far and tile):
        yield from _strips(forward, x, tile, overlap, batch)
    elif not ensemble:
        yield from in_step(far, x)
    else:  # each turn is a picture of its own
        mean = x.new_zeros((len(x), far.out_channels, height, width), dtype=torch.float32)
        for turn in turns:
            mean, top = turn.apply(mean), 0
            for strip in in_step(far, turn.apply(x)):
                mean.narrow(2, top, strip.shape[2]).add_(strip.to(mean), alpha=1 / len(turns))
                top += strip.shape[2]
            mean = turn.undo(mean)
        yield from (strip.to(weight.device) for strip in mean.split(tile, 2))


class _Turn(NamedTuple):
    """One of the eight symmetries of a square: perhaps a transposition, and then flips."""

    transposed: bool
    flips: tuple[int, ...]

    def apply(self, x: Tensor) -> Tensor:
        if x.dtype == torch.uint16:  # which torch 2.11 cannot flip
            return self.apply(x.view(torch.int16)).view(x.dtype)
        x = x.mT if self.transposed else x
        return x.flip(self.flips) if self.flips else x

    def undo(self, y: Tensor) -> Tensor:
        y = y.flip(self.flips) if self.flips else y
        return y.mT if self.transposed else y


_TURNS = [_Turn(transposed, flips) for transposed in (False, True) for flips in ((), (-1,), (-2,), (-1, -2))]


def _mean_over(turns: list[_Turn], forward: Forward, x: Tensor) -> Tensor:
    results = [turn.undo(forward(turn.apply(x).contiguous())) for turn in turns]
    return torch.stack(results).mean(0) if len(results) > 1 else results[0]


def self_ensemble(forward: Forward, x: Tensor) -> Tensor:
    """The mean of `forward` over the eight flips and rotations of `x`, each turned back."""
    return _mean_over(_TURNS, forward, x)
