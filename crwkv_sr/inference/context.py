"""Letting CRWKV's tiles see the whole picture, by which it tells noise from texture.

All tiles stop at each CRM and pool its sums, so there is a pass over the picture for each. Estimating the sums from a
sample would not do: where noise is as weak as the grain, that moves the result by tenths of a dB. FMix is global too,
but running it on tiles hardly matters.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from itertools import pairwise, product
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from crwkv_sr.archs import CRWKV
from crwkv_sr.archs.switches import check_images
from crwkv_sr.inference.deferred import Deferred
from crwkv_sr.inference.split_block import SplitBlock
from crwkv_sr.layers import CRM, Block, Stage
from crwkv_sr.memory import release_freed_memory

KEPT = 28_000_000  # a larger map than the stem's of this many pixels is not kept between passes, but computed again
_UNTIDY = 2**23  # pixels of tiles, after which freed memory is given back
_GRID = CRWKV.size_multiple


def far_sighted(net: object) -> CRWKV | None:
    """`net` without torch's wrappers, if it is a network whose result in one place depends on all the picture."""
    net = net.module if isinstance(net, nn.DataParallel) else getattr(net, "_orig_mod", net)
    if not isinstance(net, CRWKV) or type(net).forward is not CRWKV.forward:
        return None
    return net if any(isinstance(module, CRM) for module in net.modules()) else None


class _Side(NamedTuple):
    """A tile along one axis, in pixels. Of those that tiles share, each counts in the sums of one."""

    number: int
    span: slice
    counted: slice  # from the start of `span`

    def stride(self, size: int) -> int:
        """The pixels to a token, in a map of `size` tokens."""
        return -(-(self.span.stop - self.span.start) // _GRID) * _GRID // size

    def counted_in(self, size: int) -> slice:
        stride = self.stride(size)
        return slice(self.counted.start // stride, self.counted.stop // stride)


def _sides(spans: Sequence[slice]) -> list[_Side]:
    cuts = [(span.start + before.stop) // (2 * _GRID) * _GRID for before, span in pairwise(spans)]
    ends = zip(spans, [0, *cuts], [*cuts, spans[-1].stop + _GRID], strict=True)
    return [_Side(i, span, slice(start - span.start, stop - span.start)) for i, (span, start, stop) in enumerate(ends)]


class _Tile:
    """One tile's way through the network. `scans` is to gain each CRM's result, for all tiles, before it is needed."""

    def __init__(
        self, net: CRWKV, image: Deferred, down: _Side, across: _Side, scans: dict[Block, Tensor], room: float
    ) -> None:
        stops: deque[tuple[Block, Deferred]] = deque()

        def tokens(block: Block, x: Tensor) -> Tensor:
            return SplitBlock(block).tokens(x, across.counted_in(x.shape[2]))[:, :, down.counted_in(x.shape[1])]

        def finish(block: Block, x: Tensor) -> Tensor:
            rows = scans[block].narrow(1, down.span.start // down.stride(x.shape[1]), x.shape[1])
            return SplitBlock(block).finish(x, rows[:, :, across.number])

        def through(x: Deferred, block: Block) -> Deferred:
            if not isinstance(block.spatial, CRM):
                return Deferred(block, x, room=room)
            stops.append((block, Deferred(partial(tokens, block), x)))
            return Deferred(partial(finish, block), x, room=room)

        def run(step: Callable[..., Tensor], *maps: Deferred) -> Deferred:
            if isinstance(step, Stage):
                return reduce(through, cast(Iterable[Block], step), *maps)
            return Deferred(step, *maps, room=room)

        self.result, self.stops = net.flow(image, run), stops


def in_context(
    net: CRWKV,
    read: Callable[[slice, slice], Tensor],
    rows: Sequence[slice],
    columns: Sequence[slice],
    count: int,
    advanced: Callable[[int], object],
) -> Callable[[slice, slice], Tensor]:
    """Make all passes but the last over `count` pictures, whose tiles `read(row, column)` gives.

    Returns what gives each tile's result, once. `advanced(passes)` is called after each tile of each pass.
    """
    check_images(read(rows[0], columns[0]), net.in_channels)
    scans: dict[Block, Tensor] = {}
    values = KEPT * count * net.stem.out_channels / (rows[-1].stop * columns[-1].stop)  # for a pixel
    tiles = {}
    for down, across in product(_sides(rows), _sides(columns)):
        row, column = down.span, across.span
        room = values * (row.stop - row.start) * (column.stop - column.start)
        tiles[row.start, column.start] = _Tile(net, Deferred(partial(read, row, column)), down, across, scans, room)
    blocks, pixels = [block for block, _ in tiles[0, 0].stops], 0

    def take(step: Deferred) -> Tensor:
        nonlocal pixels
        taken, pixels = step(), pixels + count * rows[0].stop * columns[0].stop
        if pixels > _UNTIDY:
            release_freed_memory()
            pixels = 0
        advanced(len(blocks) + 1)
        return taken

    for block in blocks:
        tokens = [[take(tiles[row.start, column.start].stops.popleft()[1]) for column in columns] for row in rows]
        scans[block] = SplitBlock(block).scan(torch.cat([torch.stack(strip, 3) for strip in tokens], 2))
    return lambda row, column: take(tiles.pop((row.start, column.start)).result)
