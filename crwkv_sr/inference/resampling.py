"""Resizing by any factor, a few rows at a time, so that a large picture is never whole in floating point.

The filters are Pillow's. They run in torch, which has all the cores and the GPU, where Pillow has one core.
"""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

Size = tuple[int, int]  # height, width
Filter = Callable[[Tensor], Tensor]  # a weight for each distance, in pixels of the smaller picture

_Pixels = TypeVar("_Pixels", np.ndarray, Tensor)
_SUPPORT = 3  # the distance from which on every filter is 0
_ROWS = 256


def lanczos(x: Tensor) -> Tensor:
    return x.sinc() * (x / 3).sinc() * (x < 3)


def bicubic(x: Tensor) -> Tensor:
    return torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2) * (x < 2)


def resized_rows(
    planes: Tensor, size: Size, rows: range, kernel: Filter = lanczos, device: torch.device | None = None
) -> Tensor:
    """These rows of `planes`, [C, H, W] of any type, resized to `size`; as float32 [C, rows, W'] on `device`."""
    sources = _taps(planes.shape[1], size[0], kernel)[0]
    first, last = int(sources[rows.start, 0]), int(sources[rows.stop - 1, -1])
    window = planes[:, first : last + 1].to(device).to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    return _resize(window, first, planes.shape[1], size, rows, kernel)


def resized_bands(planes: Tensor, size: Size, kernel: Filter = lanczos) -> Iterator[Tensor]:
    """All of `resized_rows`, from the top down."""
    for top in range(0, size[0], _ROWS):
        yield resized_rows(planes, size, range(top, min(top + _ROWS, size[0])), kernel)


def resized(pixels: _Pixels, size: Size, kernel: Filter = lanczos) -> _Pixels:
    """`pixels`, an [H, W, C] array or tensor, at `size`, in the same dtype."""
    if isinstance(pixels, np.ndarray):
        return resized(torch.from_numpy(np.require(pixels, requirements=["C", "W"])), size, kernel).numpy()
    result = pixels.new_empty((*size, pixels.shape[2]))
    for top, band in zip(range(0, size[0], _ROWS), resized_bands(pixels.permute(2, 0, 1), size, kernel), strict=True):
        if not pixels.is_floating_point():
            band.clamp_(torch.iinfo(pixels.dtype).min, torch.iinfo(pixels.dtype).max).round_()
        store(band.to(pixels.dtype), result[top:])
    return result


def store(strip: Tensor, pixels: Tensor) -> None:
    """Put [C, rows, W] into the first rows and channels of [H, W, C] pixels of the same type, on any device."""
    target = pixels[: strip.shape[1], :, : len(strip)]
    if strip.is_cpu and len(strip) <= 4:  # several times as fast as one copy whose innermost loop has three steps
        for source, plane in zip(strip, target.unbind(2), strict=True):
            plane.copy_(source)
    else:  # this way round, a card interleaves the channels before it sends them
        target.copy_(strip.permute(1, 2, 0))


class StripResizer:
    """Takes a picture of `height` rows as [C, rows, W] strips, and gives it at `size` by Lanczos, likewise."""

    def __init__(self, height: int, size: Size) -> None:
        self._height, self._size, self._sources = height, size, _taps(height, size[0], lanczos)[0]
        self._held: list[Tensor] = []  # the rows from `_first` on that are still needed
        self._first, self._done = 0, 0  # the latter counts the rows that were given

    def add(self, strip: Tensor) -> Tensor:
        """The rows that this strip completes, which may be none."""
        window, first, size = torch.cat([*self._held, strip], 1), self._first, self._size
        rows = range(self._done, int((self._sources[:, -1] < first + window.shape[1]).sum()))
        self._first = min(int(self._sources[min(rows.stop, size[0] - 1), 0]), first + window.shape[1])
        self._held, self._done = [window[:, self._first - first :].clone()], rows.stop
        if not rows:
            return strip.new_empty(len(strip), 0, size[1])
        return _resize(window, first, self._height, size, rows, lanczos)


@lru_cache(maxsize=16)
@torch.inference_mode()
def _taps(old: int, new: int, kernel: Filter) -> tuple[Tensor, Tensor]:
    """For each new place along an axis, the old places on which it depends, in order, and their weights: [new, K]."""
    if old == new:
        return torch.arange(old, device="cpu")[:, None], torch.ones(old, 1, dtype=torch.float32, device="cpu")
    step = old / new
    spread = max(step, 1)
    centres = (torch.arange(new, dtype=torch.float64, device="cpu")[:, None] + 0.5) * step - 0.5
    places = (centres - _SUPPORT * spread).floor() + 1 + torch.arange(math.ceil(2 * _SUPPORT * spread), device="cpu")
    weights = kernel((places - centres).abs() / spread) * ((places >= 0) & (places < old))
    return places.clamp(0, old - 1).long(), (weights / weights.sum(1, keepdim=True)).float()


def _resize(window: Tensor, first: int, height: int, size: Size, rows: range, kernel: Filter) -> Tensor:
    """`window`, [C, n, W], holds the source's rows from `first` on."""
    channels, count, width = window.shape
    if (height, width) == size:
        return window[:, rows.start - first : rows.stop - first]
    sources, weights = (part[rows.start : rows.stop] for part in _taps(height, size[0], kernel))
    sources = torch.cat([sources + (channel * count - first) for channel in range(channels)])

    def down(lines: Tensor) -> Tensor:
        return _mixed(lines, sources, weights.repeat(channels, 1))

    def across(lines: Tensor) -> Tensor:
        return _mixed(lines.T, *_taps(width, size[1], kernel)).T

    lines = window.flatten(0, 1)  # `across` has to transpose, so it gets the fewer rows
    return (across(down(lines)) if size[0] < height else down(across(lines))).unflatten(0, (channels, -1))


def _mixed(lines: Tensor, sources: Tensor, weights: Tensor) -> Tensor:
    """Line i of the result is the sum over k of weights[i, k] x lines[sources[i, k]]."""
    return F.embedding_bag(
        sources.to(lines.device), lines.contiguous(), mode="sum", per_sample_weights=weights.to(lines)
    )
