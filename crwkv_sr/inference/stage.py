"""One network of a chain, run on pictures of any number of bands."""

from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import partial

import torch
from torch import Tensor

from crwkv_sr.errors import InputError
from crwkv_sr.inference.precision import compute_dtype, computing_in, weight_of, why_not_finite
from crwkv_sr.inference.recipe import Network, Settings
from crwkv_sr.inference.replay import replayed
from crwkv_sr.inference.resampling import resized_bands, resized_rows
from crwkv_sr.inference.tiling import sizes
from crwkv_sr.inference.tiling.progress import Progress
from crwkv_sr.inference.tiling.tiler import Tiler

_STRIP_VALUES = 2**21  # on a CPU, the steps after a network take this many at a time, which stay in the cache


@dataclass
class Stage:
    """`share` is that of its card's room which the network may take."""

    net: Network
    strength: float
    settings: Settings
    height: int  # of the input
    width: int
    share: float = 1

    def __post_init__(self) -> None:
        self.upscale, self._takes, self._gives = self.net.upscale, self.net.in_channels, self.net.out_channels
        self.size = self.height * self.upscale, self.width * self.upscale
        self._weight = weight_of(self.net)
        self._dtype = compute_dtype(self.net, self.settings.precision)
        self.room = sizes.room(self._weight.device, self.share)
        tile, overlap = self.settings.tile, self.settings.blended_width
        self.tiling = sizes.choose(self.net, self.height, self.width, tile, overlap, self.room)
        self.tiles = self.tiling.count(self.height, self.width)

    def bands_from(self, bands: int) -> int:
        """The bands of the result. A grey or RGB network takes any other number one by one, each as a grey picture."""
        if bands == self._takes:
            return self._gives
        if self._takes == self._gives and self._takes in (1, 3):
            return bands
        raise InputError(f"the network takes pictures of {self._takes} channels, but this one has {bands}")

    def strips(self, x: Tensor, peak: float, progress: Progress) -> Iterator[Tensor]:
        """The result for x / peak, [B, C, H, W] of any type on any device, in float32 from the top down."""
        if self.strength == 0:
            for strip in resized_bands(x.flatten(0, 1), self.size):
                yield (
                    (strip / peak).unflatten(0, x.shape[:2]).repeat(1, self.bands_from(x.shape[1]) // x.shape[1], 1, 1)
                )
            progress.advance(Fraction(1))
            return
        by_band = x.shape[1] != self._takes
        planes = x.flatten(0, 1)[:, None].expand(-1, self._takes, -1, -1) if by_band else x
        parts = planes.split(self.tiling.pictures)
        tiler, top = self._tiler(peak, len(parts), progress), 0
        for pieces in zip(*[tiler.strips(part, Fraction(len(part), len(planes))) for part in parts], strict=True):
            whole = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
            rows = max(32, _STRIP_VALUES // whole[:, :, 0].numel()) if self.room is None else whole.shape[2]
            for strip in whole.split(-(-rows // self.upscale) * self.upscale, 2):
                if not strip.sum().isfinite():
                    raise InputError(why_not_finite(self.net, self._dtype))
                strip = (
                    strip.mean(1).unflatten(0, x.shape[:2])
                    if by_band
                    else strip.clone(memory_format=torch.contiguous_format)
                )
                yield self._beside_input(strip, top, x, peak)
                top += strip.shape[2]
            del pieces, whole  # before the next row of tiles is computed

    def _beside_input(self, strip: Tensor, top: int, x: Tensor, peak: float) -> Tensor:
        """Where the result's rows from `top` on meet the input, x / peak."""
        if self.strength < 1:
            plain = resized_rows(x.flatten(0, 1), self.size, range(top, top + strip.shape[2]), device=strip.device)
            strip = torch.lerp((plain / peak).unflatten(0, x.shape[:2]), strip, self.strength)
        return strip

    def _tiler(self, peak: float, parts: int, progress: Progress) -> Tiler:
        weight, tiling = self._weight, self.tiling._replace(kept=self.tiling.kept / parts)

        def prepare(tiles: Tensor) -> Tensor:
            return (tiles.to(weight.device).to(torch.promote_types(weight.dtype, torch.float32)) / peak).to(
                weight.dtype
            )

        computing = partial(computing_in, self._dtype, weight)
        forward = self.net if self.room is None else replayed(self.net, sizes.pixels_to_a_call(self.net, self.room))
        return Tiler(self.net, tiling, prepare, torch.float32, computing, self.settings.ensemble, progress, forward)
