"""Letting CRWKV's tiles see the whole picture, by which it tells noise from texture.

All tiles stop at each CRM and pool its sums, so there is a pass over the picture for each. Estimating the sums from a
sample would not do: where noise is as weak as the grain, that moves the result by tenths of a dB. FMix is global too,
but running it on tiles hardly matters.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise, product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from crwkv_sr.errors import InputError
from crwkv_sr.layers import CRM, tile_context
from crwkv_sr.layers.branch import is_intercepted
from crwkv_sr.layers.tile_context import TileContext, Tokens
from crwkv_sr.memory import release_freed_memory

from .graph import Graph, Step
from .grid import GRID

_SAMPLE = (32, 64)  # a picture on which the network is tried; not square, to show a CRM that runs along the columns
_PIXELS_BETWEEN_RELEASES = 2**23  # of tiles, after which freed memory is given back
_ASTRAY = "this network leaves out a CRM for some inputs, so its tiles cannot keep in step; give a tile size of 0"
_FLOAT16_MAX = torch.finfo(torch.float16).max


class Stop(NamedTuple):
    """A CRM at which all tiles meet."""

    step: Step
    crm: CRM
    stride: int  # the pixels to a token
    transposed: bool  # whether the rows of its map are the picture's columns


class Route:
    """A network's steps and stops, found by trying it on a small picture like the tiles `like`.

    A CRM is no stop if its map is not the picture's, as in a window of its own: each tile then scans by itself.
    """

    def __init__(self, net: nn.Module, like: Tensor) -> None:
        if not is_intercepted(net):
            net = net.module if isinstance(net, nn.DataParallel) else getattr(net, "_orig_mod", net)
        generator = torch.Generator().manual_seed(0)
        sample = torch.rand(1, like.shape[1], *_SAMPLE, generator=generator, device="cpu").to(like)
        self.graph = Graph(net, split=False)
        expected, self.stops = _tried(self.graph, sample)
        # A `forward` that cannot be recorded faithfully stays one step, which each pass takes from its start.
        with suppress(Exception):
            graph = Graph(net, split=True)
            found, stops = _tried(graph, sample)
            if torch.allclose(found, expected, rtol=0, atol=1e-5):
                self.graph, self.stops = graph, stops


def _in_context(context: TileContext, compute: Callable[[], Any]) -> Any:
    token = tile_context.CURRENT.set(context)
    try:
        return compute()
    finally:
        tile_context.CURRENT.reset(token)


def _tried(graph: Graph, sample: Tensor) -> tuple[Tensor, list[Stop]]:
    """The result for a picture of one tile, and the stops on the way to it."""
    stops, local = [], set()

    def alone(step: Step, crm: CRM, shape: torch.Size, tokens: Tokens) -> Tensor:
        count, height, width, _ = shape
        stride = min(_SAMPLE) // min(height, width)
        if count != 1 or sorted((height * stride, width * stride)) != sorted(_SAMPLE) or GRID % stride:
            local.add((step, crm))
        stops.append(Stop(step, crm, stride, height > width))
        return crm.scan_rows(*tokens(slice(None)))

    def take(step: Step, compute: Callable[[], Any]) -> Any:
        return _in_context(partial(alone, step), compute)

    result = graph.run(graph.output, {graph.input: sample.clone}, take)
    return result, [stop for stop in stops if (stop.step, stop.crm) not in local]


class Side(NamedTuple):
    """A tile along one axis. Of the pixels that tiles share, each counts in the sums of one."""

    number: int
    start: int
    first: int  # the first pixel that counts, and the end of those, both from `start`
    end: int | None

    def counted(self, stride: int) -> slice:
        return slice(self.first // stride, None if self.end is None else self.end // stride)


def sides(spans: Sequence[slice]) -> list[Side]:
    cuts = [(span.start + before.stop) // (2 * GRID) * GRID for before, span in pairwise(spans)]
    ends = enumerate(zip(spans, [0, *cuts], [*cuts, None], strict=True))
    return [
        Side(i, at.start, first - at.start, None if end is None else end - at.start) for i, (at, first, end) in ends
    ]


class _Arrived(BaseException):
    """Ends a tile's pass with its tokens. It is no `Exception`, which a network's own code might catch."""


class _Tile:
    """One tile's way through the network. Between passes it keeps those maps of up to `room` values that it needs."""

    def __init__(self, route: Route, read: Callable[[], Tensor], down: Side, across: Side, room: float) -> None:
        self._graph, self._stops, self._sides, self._room = route.graph, route.stops, (down, across), room
        self._known: dict[Step, Callable[[], Tensor]] = {route.graph.input: read}

    def sides(self, stop: Stop) -> tuple[Side, ...]:
        """Down and across the map of a stop."""
        return self._sides[::-1] if stop.transposed else self._sides

    def go_on(self, scans: Sequence[Tensor]) -> Tensor:
        """Given the picture's scans at the first stops: this tile's tokens at the next, or at last its result."""
        graph, is_last = self._graph, len(scans) == len(self._stops)
        goal = graph.output if is_last else self._stops[len(scans)].step
        try:
            result = graph.run(goal, dict(self._known), partial(self._take, scans, goal))
        except _Arrived as arrival:
            needed = graph.needed(graph.output, self._known)
            self._known = {step: self._known[step] for step in needed if step in self._known}
            return arrival.args[0]
        if not is_last:
            raise InputError(_ASTRAY)
        return result

    def _take(self, scans: Sequence[Tensor], goal: Step, step: Step, compute: Callable[[], Any]) -> Any:
        ahead = [number for number, stop in enumerate(self._stops) if stop.step is step]
        value = _in_context(partial(self._answer, scans, ahead), compute)
        is_wanted = len(scans) < len(self._stops) and any(user >= goal for user in step.users)
        if is_wanted and step in self._graph.features and isinstance(value, Tensor) and value.numel() <= self._room:
            self._known[step] = partial(_compact(value).to, value.dtype, copy=True)
        return value

    def _answer(
        self, scans: Sequence[Tensor], ahead: list[int], crm: CRM, shape: torch.Size, tokens: Tokens
    ) -> Tensor | None:
        """`ahead` has the numbers of the stops that the step under way has still to pass."""
        number = next((number for number in ahead if self._stops[number].crm is crm), None)
        if number is None:
            return None
        if number > len(scans):
            raise InputError(_ASTRAY)
        ahead.remove(number)
        stop = self._stops[number]
        down, across = self.sides(stop)
        if number == len(scans):
            raise _Arrived(tokens(across.counted(stop.stride))[:, :, down.counted(stop.stride)])
        scan = scans[number][:, :, across.number]
        rows = torch.arange(shape[1], device=scan.device) + down.start // stop.stride
        return scan[:, rows.clamp_(max=scan.shape[1] - 1)]  # a tile may be padded further than the picture


def _compact(value: Tensor) -> Tensor:
    """A copy on the same device, as float16 where that has the range."""
    fits = value.dtype == torch.float32 and max(map(abs, value.aminmax())) < _FLOAT16_MAX
    return value.to(torch.float16 if fits else value.dtype, copy=True)


class PooledTiles:
    """The tiles of one picture, which `read(row, column)` gives. Maps of up to `kept` values are kept."""

    def __init__(
        self, route: Route, read: Callable[[slice, slice], Tensor], rows: list[slice], columns: list[slice], kept: float
    ) -> None:
        self._stops, self._scans, self._tiles = route.stops, list[Tensor](), {}
        self._area, self._pixels = rows[0].stop * columns[0].stop, 0
        share = kept / (rows[-1].stop * columns[-1].stop)
        for (row, down), (column, across) in product(
            zip(rows, sides(rows), strict=True), zip(columns, sides(columns), strict=True)
        ):
            room = share * (row.stop - row.start) * (column.stop - column.start)
            self._tiles[row.start, column.start] = _Tile(route, partial(read, row, column), down, across, room)

    def pool(self, advanced: Callable[[], object]) -> None:
        """Make all passes but the last. `advanced` is called after each tile of each."""
        for stop in self._stops:
            strips: dict[int, list[Tensor]] = {}
            for tile in self._tiles.values():
                strips.setdefault(tile.sides(stop)[0].number, []).append(self._go_on(tile))
                advanced()
            tokens = torch.cat([torch.stack(strip, 3) for strip in strips.values()], 2)  # [2, B, H, columns, C]
            self._scans.append(stop.crm.scan_rows(*tokens.flatten(2, 3)).view(tokens.shape[1:]))

    def result(self, row: slice, column: slice) -> Tensor:
        """The last pass over one tile."""
        return self._go_on(self._tiles.pop((row.start, column.start)))

    def _go_on(self, tile: _Tile) -> Tensor:
        value = tile.go_on(self._scans)
        self._pixels += self._area
        if self._pixels > _PIXELS_BETWEEN_RELEASES:
            release_freed_memory()
            self._pixels = 0
        return value
