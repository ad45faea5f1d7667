"""A picture as its file holds it, and its way into the units in which patches are cut and degraded.

There, pixels are uint8 or uint16 with white at the type's top, or else float32 with white at 1.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from crwkv_sr import images
from crwkv_sr.data import pixels
from crwkv_sr.errors import InputError
from crwkv_sr.images import encoding
from crwkv_sr.images.decoding import upright
from crwkv_sr.images.picture import Metadata, Picture
from crwkv_sr.images.pixels import peak
from crwkv_sr.inference.missing import filled, find_missing
from crwkv_sr.inference.values import Levels, Range, Values, to_network


def opened(data: bytes, name: str) -> Picture:
    """A TIFF's pages are bands; but not three, which `restore` would give an RGB network one by one."""
    picture = images.open_picture(data, name)
    return picture if picture.header.frames in (1, 3) else images.open_picture(data, name, pages_as_bands=True)


@dataclass(frozen=True)
class Stored:
    pixels: np.ndarray  # [H, W, C], upright
    nodata: float | None = None
    alpha: np.ndarray | None = None  # [H, W]

    @classmethod
    def of(cls, picture: Picture, channels: int | None = None) -> "Stored":
        """Decode it. If `channels` are wanted and it has as many, none of them is alpha."""
        whole, header = upright(picture), picture.header
        has_alpha = header.alpha and header.channels != channels and not header.signed
        if has_alpha and header.format == "TIFF":  # programs mark any fourth band as alpha, unless told otherwise
            has_alpha = np.isin(whole[::4, ::4, -1], (0, peak(whole))).mean() > 0.5
        if has_alpha:
            return cls(np.ascontiguousarray(whole[..., :-1]), picture.metadata.nodata, whole[..., -1])
        return cls(whole, picture.metadata.nodata)

    @classmethod
    def decode(cls, data: bytes, name: str, channels: int | None = None) -> "Stored":
        return cls.of(opened(data, name), channels)

    def encode(self) -> tuple[bytes, str]:
        """Without loss and without alpha: the content and its suffix. It is a PNG if one can hold it."""
        if self.pixels.dtype.kind == "u" and self.pixels.shape[2] in (1, 3) and self.nodata is None:
            return pixels.png(self.pixels), ".png"
        meta = Metadata(bands=self.pixels.shape[2] not in (1, 3), nodata=self.nodata)
        return encoding.encode(np.ascontiguousarray(self.pixels), "TIFF", meta)[0], ".tif"

    def holding(self, other: np.ndarray) -> "Stored":
        return replace(self, pixels=other, alpha=None)

    @property
    def planes(self) -> Tensor:
        return torch.from_numpy(np.require(self.pixels, requirements="W")).permute(2, 0, 1)

    def values(self, value_range: Range | None) -> Values:
        return Values(self.planes, value_range, self.nodata)

    def missing(self, valid: Range | None = None) -> Tensor | None:
        return find_missing(self.planes, self.nodata, valid)

    def in_units_of(self, other: "Stored") -> "Stored":
        """The two types of a pair may have the same units, or each its own white: the medians tell."""
        if self.pixels.dtype == other.pixels.dtype:
            return self
        own, wanted = (np.nanmedian(side.pixels[::4, ::4]) for side in (self, other))
        factor = peak(other.pixels) / peak(self.pixels)
        if not abs(own * factor - wanted) < abs(own - wanted):
            return self
        scaled, missing = self.planes.float() * factor, self.missing()
        return Stored(_pixels(scaled if missing is None else scaled.masked_fill_(missing, torch.nan)))


def for_training(sides: list[Stored], value_range: Range | None) -> list[np.ndarray]:
    """The first side as `restore` shows it to a network; and its target, if any, by its levels and with its gaps."""
    source = sides[0]
    if value_range is None and all(side.pixels.dtype == np.uint8 and side.nodata is None for side in sides):
        return [side.pixels for side in sides]
    sides, values = [side.in_units_of(source) for side in sides], source.values(value_range)
    levels = values.levels
    gaps = [values.missing, *(target.missing(values.extent) for target in sides[1:])]
    planes = [_gapless(side, gaps) for side in sides]
    whole = all(band.black == band.low == 0 and band.high == band.white for band in levels)
    if whole and source.pixels.dtype.kind == "u" and all(side.pixels.dtype == source.pixels.dtype for side in sides):
        if {band.white for band in levels} == {peak(source.pixels)}:
            return [_pixels(side) for side in planes]
        if len(sides) == 1:  # 12 bits, say: what degrades them must clip as their sensor does
            return [pixels.converted(_pixels(to_network(planes[0], levels)), np.dtype(np.uint16))]
    if len(sides) > 1 and _share_beyond(planes[1], levels) > _share_beyond(planes[0], levels) + 0.1:
        span = f"{levels[0].black:g} to {levels[0].white:g}"
        raise InputError(f"its target lies far outside the input's range, {span}; give a value_range that holds both")
    return [_pixels(to_network(side, levels)) for side in planes]


def degraded(target: Stored, value_range: Range | None, degrade: Callable[[np.ndarray], np.ndarray]) -> Stored:
    """The input that `degrade` makes of `target`, in its units and type and with its gaps, as a file would hold it."""
    (clean,), values = for_training([target], value_range), target.values(value_range)
    if clean is target.pixels:
        return target.holding(degrade(clean))
    if clean.dtype.kind == "f" and values.excess is not None:
        clean = clean + _pixels(values.excess)
    result = torch.from_numpy(pixels.converted(degrade(clean), np.dtype(np.float32))).permute(2, 0, 1)
    if clean.dtype.kind == "f":  # noise may reach beyond the picture's own extremes
        values.levels = [band.within(-math.inf, math.inf, target.planes.dtype) for band in values.levels]
    return target.holding(_pixels(values.stored(result.clone())))


def joined_gaps(gaps: list[Tensor | None], size: Sequence[int]) -> Tensor | None:
    """Where any of some pictures of one scene has a gap, at a `size` that is a multiple or a divisor of theirs."""
    masks = [F.adaptive_max_pool2d(mask.float(), (size[0], size[1])) > 0 for mask in gaps if mask is not None]
    return reduce(torch.logical_or, masks) if masks else None


def _share_beyond(planes: Tensor, levels: list[Levels]) -> float:
    sample = planes[:, ::4, ::4]
    return float((to_network(sample, levels) != to_network(sample, levels, clipped=False)).float().mean())


def _gapless(side: Stored, gaps: list[Tensor | None]) -> Tensor:
    missing = joined_gaps(gaps, side.pixels.shape)
    return side.planes if missing is None else filled(side.planes, missing)


def _pixels(planes: Tensor) -> np.ndarray:
    return np.ascontiguousarray(planes.permute(1, 2, 0).numpy())
