"""Taking pictures through one network, a row of tiles at a time."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from fractions import Fraction
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from .graph import has_crm
from .grid import CrossFade, length, spans
from .pooling import PooledTiles, Route
from .progress import Progress
from .sizes import Tiling
from .turns import TURNS, Forward, self_ensemble

Results = Callable[[slice, list[slice]], list[Tensor]]  # of the tiles of a row, at some columns; they may be changed


@dataclass
class Tiler:
    net: Forward
    tiling: Tiling
    prepare: Forward = torch.clone  # makes the network's input of a piece of the picture, which it must not share
    result_dtype: torch.dtype | None = None
    computing: Callable[[], AbstractContextManager[object]] = nullcontext  # holds while the network runs
    ensemble: bool = False
    progress: Progress = field(default_factory=Progress)
    forward: Forward | None = None  # a quicker way to call the network on tiles that are not pooled

    def strips(self, x: Tensor, share: Fraction = Fraction(1)) -> Iterator[Tensor]:
        """The result for x [B, C, H, W], from the top down. It is this `share` of the progress's stage."""
        route = None
        if len(x) and self.tiling.tile and has_crm(self.net):
            with self.computing():
                route = Route(cast(nn.Module, self.net), self.prepare(x[..., :1, :1]))
        if route is None or not route.stops:
            return self._joined(x, partial(self._plain, x, share / self.tiling.tiles(*x.shape[-2:])))
        if not self.ensemble:
            return self._joined(x, self._pooled(route, x, share))
        return iter(self._pooled_ensemble(route, x, share).split(self.tiling.tile, -2))

    def _spans(self, x: Tensor) -> list[list[slice]]:
        return [spans(size, self.tiling.tile, self.tiling.overlap) for size in x.shape[-2:]]

    def _joined(self, x: Tensor, results: Results) -> Iterator[Tensor]:
        rows, columns = self._spans(x)
        down = CrossFade(rows, -2)
        for row in rows:
            yield down.add(_side_by_side(results(row, columns), columns))

    def _plain(self, x: Tensor, share: Fraction, row: slice, columns: list[slice]) -> list[Tensor]:
        """Each tile by itself, though those of one size may share a call. `share` is that of one."""
        done, forward = dict[int, Tensor](), self.forward or self.net
        while waiting := [column for column in columns if column.start not in done]:
            alike = [column for column in waiting if length(column) == length(waiting[0])][: self.tiling.batch]
            tiles = self.prepare(torch.cat([x[..., row, at] for at in alike]) if alike[1:] else x[..., row, alike[0]])
            with self.computing():
                results = self_ensemble(forward, tiles) if self.ensemble else forward(tiles)
            # The results are blended in place, and a network may hold on to its own.
            results = results.to(self.result_dtype or results.dtype, copy=self.tiling.tile > 0)
            done.update(zip([column.start for column in alike], results.tensor_split(len(alike)), strict=True))
            self.progress.advance(share * len(alike))
        return [done[column.start] for column in columns]

    def _pooled(self, route: Route, x: Tensor, share: Fraction) -> Results:
        """Makes all passes but the last."""
        rows, columns = self._spans(x)
        advanced = partial(self.progress.advance, share / (len(rows) * len(columns) * (len(route.stops) + 1)))
        tiles = PooledTiles(route, lambda *at: self.prepare(x[..., *at]), rows, columns, self.tiling.kept)
        with self.computing():
            tiles.pool(advanced)

        def result(row: slice, column: slice) -> Tensor:
            with self.computing():
                y = tiles.result(row, column)
            advanced()
            return y.to(self.result_dtype or y.dtype, copy=True)

        return lambda row, columns: [result(row, column) for column in columns]

    def _pooled_ensemble(self, route: Route, x: Tensor, share: Fraction) -> Tensor:
        """Each turn is a picture of its own. Their mean is held whole, beside x."""
        mean = None
        for turn in TURNS:
            turned, top = turn.apply(x), 0
            mean = None if mean is None else turn.apply(mean)
            for strip in self._joined(turned, self._pooled(route, turned, share / len(TURNS))):
                if mean is None:
                    height = x.shape[2] * strip.shape[3] // x.shape[3]
                    mean = strip.new_zeros(*strip.shape[:2], height, strip.shape[3], device=x.device)
                mean.narrow(2, top, strip.shape[2]).add_(strip.to(mean), alpha=1 / len(TURNS))
                top += strip.shape[2]
            mean = turn.undo(cast(Tensor, mean))
        return cast(Tensor, mean)


def _side_by_side(pieces: list[Tensor], columns: list[slice]) -> Tensor:
    across = CrossFade(columns, -1)
    return torch.cat([across.add(piece) for piece in pieces], -1) if len(pieces) > 1 else pieces[0]
