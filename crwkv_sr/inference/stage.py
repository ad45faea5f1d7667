"""One network of a chain, run on pictures of any number of bands."""

from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import partial

import torch
from torch import Tensor

from crwkv_sr.errors import InputError
from crwkv_sr.inference.fidelity import hold_
from crwkv_sr.inference.precision import compute_dtype, computing_in, weight_of, why_not_finite
from crwkv_sr.inference.recipe import Network, Settings
from crwkv_sr.inference.replay import replayed
from crwkv_sr.inference.resampling import resized_rows
from crwkv_sr.inference.tiling import sizes
from crwkv_sr.inference.tiling.progress import Progress
from crwkv_sr.inference.tiling.tiler import Tiler

_CPU_STRIP_VALUES = 2**21  # the steps after a network take this many at a time, which stay in the cache
_CARD_BYTES_PER_VALUE = 128  # of the room; those steps hold a few copies of a strip, beside the maps that tiles keep
_DENSE = torch.contiguous_format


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
        # A network that undoes a synthetic degradation keeps tones and colours. One trained on pairs may not.
        degradation = getattr(getattr(self.net, "crwkv_sr_description", None), "degradation", None)
        self._is_faithful = degradation is not None and self._takes == self._gives
        self._weight = weight_of(self.net)
        self.device, self._dtype = self._weight.device, compute_dtype(self.net, self.settings.precision)
        self.room = sizes.room(self.device, self.share)
        tile, overlap = self.settings.tile, self.settings.overlap
        self.tiling = sizes.choose(self.net, self.height, self.width, tile, overlap, self.room)
        self.tiles = self.tiling.tiles(self.height, self.width)

    def holds(self, values: int) -> bool:
        """Whether a whole picture of so many values, in float32, takes little of the network's device."""
        return self.room is None or 4 * values <= self.room / 4

    def bands_from(self, bands: int) -> int:
        """The bands of the result. A grey or RGB network takes any other number one by one, each as a grey picture."""
        if bands == self._takes:
            return self._gives
        if self._takes == self._gives and self._takes in (1, 3):
            return bands
        raise InputError(f"the network takes pictures of {self._takes} channels, but this one has {bands}")

    def strips(self, x: Tensor, peak: float, progress: Progress) -> Iterator[Tensor]:
        """The result for x / peak, [B, C, H, W] of any type on any device, in float32 from the top down."""
        if self.room is not None and self.holds(x.numel()):
            x = x.to(self.device)
        by_band = x.shape[1] != self._takes
        planes = x.flatten(0, 1)[:, None].expand(-1, self._takes, -1, -1) if by_band else x
        parts = planes.split(self.tiling.pictures)
        tiler, top = self._tiler(peak, len(parts), progress), 0
        rows = [tiler.strips(part, Fraction(len(part), len(planes))) for part in parts]
        while top < self.size[0]:
            for strip in self._split([next(source) for source in rows]):
                if not strip.sum().isfinite():
                    raise InputError(why_not_finite(self.net, self._dtype))
                strip = strip.mean(1).unflatten(0, x.shape[:2]) if by_band else strip.clone(memory_format=_DENSE)
                yield self._beside_input(strip, top, x, peak)
                top += strip.shape[2]

    def _split(self, parts: list[Tensor]) -> tuple[Tensor, ...]:
        """A row of tiles in the strips that the further steps take, each of whole rows of the input."""
        whole = torch.cat(parts) if len(parts) > 1 else parts[0]
        values = _CPU_STRIP_VALUES if self.room is None else int(self.room) // _CARD_BYTES_PER_VALUE
        rows = max(32, values // whole[:, :, 0].numel())
        return whole.split(-(-rows // self.upscale) * self.upscale, 2)

    def _beside_input(self, strip: Tensor, top: int, x: Tensor, peak: float) -> Tensor:
        """Where the result's rows from `top` on meet the input, x / peak."""
        if self._is_faithful:
            hold_(strip, top, x, peak)
        if self.strength < 1:
            plain = resized_rows(x.flatten(0, 1), self.size, range(top, top + strip.shape[2]), device=strip.device)
            strip = torch.lerp((plain / peak).unflatten(0, x.shape[:2]), strip, self.strength)
        return strip

    def _tiler(self, peak: float, parts: int, progress: Progress) -> Tiler:
        device, dtype = self.device, self._weight.dtype
        return Tiler(
            self.net,
            self.tiling._replace(kept=self.tiling.kept / parts),
            prepare=lambda tiles: (tiles.to(device).to(torch.promote_types(dtype, torch.float32)) / peak).to(dtype),
            result_dtype=torch.float32,
            computing=partial(computing_in, self._dtype, self._weight),
            ensemble=self.settings.ensemble,
            progress=progress,
            forward=None if self.room is None else replayed(self.net, sizes.pixels_to_a_call(self.net, self.room)),
        )
