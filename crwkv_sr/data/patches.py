"""Random training patches from one source."""

import math
from collections.abc import Mapping
from typing import Any

import cv2
import numpy as np

from crwkv_sr.config.types import several
from crwkv_sr.data import pixels
from crwkv_sr.data.degradations import reach
from crwkv_sr.data.margins import framed
from crwkv_sr.data.source import GT, LQ, Source
from crwkv_sr.errors import InputError

_PIECE = 80  # the usual side of a collage's pieces, in pixels


class Patches:
    """Cuts, augments and degrades. A patch depends on nothing but the arguments of `cut`."""

    CLEAN_KEYS = frozenset({"zoom", "exposure", "collage"})  # these change the target before it is degraded

    def __init__(self, source: Source, opt: Mapping[str, Any]) -> None:
        if GT not in source.stores:
            raise InputError(f"{GT} is missing; training needs targets")
        self.source = source
        self.hflip, self.rot, self.shuffle_channels = opt["use_hflip"], opt["use_rot"], opt["shuffle_channels"]
        self.skip_small, self.by_area = opt["skip_small"], opt["by_area"]
        self.zooms, self.stops = several(opt["zoom"], "zoom"), several(opt["exposure"], "exposure")
        self.collage, self.grey, self.margins = opt["collage"], opt["grey"], opt["margins"]
        if not source.steps and (set(self.zooms) != {1} or any(self.stops) or self.collage):
            raise InputError(f"zoom, exposure and collage need a degradation: they would falsify the inputs in {LQ}")
        if self.grey and source.channels not in (1, 3):
            raise InputError(f"grey takes RGB pictures, not {source.channels} bands")
        self._margin = reach(source.steps, source.scale)
        self._odds: dict[int, np.ndarray] = {}

    def faults(self, size: int) -> list[str]:
        """Return a line for each image that cannot give a patch of `size`."""
        small = self.source.smaller_than(size / max(self.zooms), f"gt_size {size}")
        if not self.skip_small:
            return [f"{line}; `skip_small: true` leaves it out" for line in small]
        return small if len(small) == len(self.source) else []

    def choose(self, index: int | None, size: int, rng: np.random.Generator) -> int:
        """Return `index` if that image is to be used, or else a random one that is large enough."""
        sizes, least = self.source.sizes, size / max(self.zooms)
        if index is not None and not self.by_area and sizes[index].min() >= least:
            return index
        if size not in self._odds:
            self._odds[size] = np.cumsum((sizes.min(1) >= least) * (sizes.prod(1) if self.by_area else 1))
        return int(np.searchsorted(self._odds[size], rng.integers(self._odds[size][-1]), side="right"))

    def cut(self, index: int, size: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return an input [size / scale, size / scale, C] and its target [size, size, C] from image `index`."""
        lq, gt = self._cut_in_colour(index, size, rng)
        if self.grey and rng.random() < self.grey:  # after the degradation, as when a photo is made black and white
            lq, gt = (pixels.with_channels(pixels.with_channels(x, 1), self.source.channels) for x in (lq, gt))
        return framed(lq, gt, rng) if self.margins and rng.random() < self.margins else (lq, gt)

    def _cut_in_colour(self, index: int, size: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        flips = rng.random(3) < (0.5 * self.hflip, 0.5 * self.rot, 0.5 * self.rot)
        order = rng.permutation(self.source.channels).tolist() if self.shuffle_channels else None
        if not self.source.steps:
            lq, gt = self._cut_pair(index, size, rng)
            return _augment(lq, flips, order), _augment(gt, flips, order)
        joined = self.collage and rng.random() < self.collage
        gt = _augment(self._cut_collage(size, rng) if joined else self._cut_clean(index, size, rng), flips, order)
        if stops := self.stops[rng.integers(len(self.stops))]:
            gt = pixels.expose(gt, stops)
        lq = gt
        for step in self.source.steps:
            lq = step(lq, rng)
        return _trim(lq, self._margin // self.source.scale), _trim(gt, self._margin)

    def _cut_pair(self, index: int, size: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        scale = self.source.scale
        small = size // scale
        y, x = _corner(self.source.sizes[index] // scale, small, rng)
        sides = self.source.sides(index, rows=y * scale + size)
        lq, gt = sides[LQ], sides[GT]
        return lq[y : y + small, x : x + small], gt[y * scale : y * scale + size, x * scale : x * scale + size]

    def _cut_collage(self, size: int, rng: np.random.Generator) -> np.ndarray:
        """Return rows of pieces from random images. Its mean says as little of each place as a whole photo's does."""
        side, count = size + 2 * self._margin, max(2, round(size / _PIECE))
        dtype = np.dtype({8: np.uint8, 16: np.uint16, 32: np.float32}[self.source.bits])

        def lengths() -> list[int]:
            cuts = (np.arange(1, count) + rng.uniform(-0.25, 0.25, count - 1)) * side / count
            return np.diff(cuts.astype(int), prepend=0, append=side).tolist()

        def piece(height: int, width: int) -> np.ndarray:
            square = self._cut_clean(self.choose(None, size, rng), min(max(height, width, 1), size), rng)
            return pixels.converted(square[:height, :width], dtype)

        return np.vstack([np.hstack([piece(height, width) for width in lengths()]) for height in lengths()])

    def _cut_clean(self, index: int, size: int, rng: np.random.Generator) -> np.ndarray:
        """Return a patch with its margin, at one of the zooms at which the image is large enough."""
        shortest = int(self.source.sizes[index].min())
        fitting = [zoom for zoom in self.zooms if shortest >= size / zoom]
        zoom = fitting[rng.integers(len(fitting))]
        side, context = (math.ceil(size / zoom), self._margin + 4) if zoom > 1 else (size, self._margin)
        y, x = _corner(np.ceil(self.source.sizes[index] * min(zoom, 1)), side, rng)
        window = _window(self.source.sides(index, min(zoom, 1), y + side + context)[GT], y, x, side, context)
        if zoom <= 1:
            return window
        return _window(_zoomed(window, zoom), int(context * zoom), int(context * zoom), size, self._margin)


def _corner(sides: np.ndarray, size: int, rng: np.random.Generator) -> tuple[int, int]:
    return int(rng.integers(int(sides[0]) - size + 1)), int(rng.integers(int(sides[1]) - size + 1))


@pixels.on_any_bands
def _zoomed(image: np.ndarray, zoom: float) -> np.ndarray:
    return cv2.resize(image, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_LANCZOS4)


def _window(image: np.ndarray, y: int, x: int, size: int, margin: int) -> np.ndarray:
    """Return the square at (y, x) with a margin all round, mirrored where the image ends."""
    top, left, bottom, right = y - margin, x - margin, y + size + margin, x + size + margin
    lacking = (max(n, 0) for n in (-top, bottom - image.shape[0], -left, right - image.shape[1]))
    above, below, before, after = lacking
    inside = image[max(top, 0) : bottom, max(left, 0) : right]
    if above or below or before or after:
        return np.pad(inside, ((above, below), (before, after), (0, 0)), "symmetric")
    return inside


def _trim(image: np.ndarray, margin: int) -> np.ndarray:
    return image[margin:-margin, margin:-margin] if margin else image


def _augment(image: np.ndarray, flips: np.ndarray, order: list[int] | None) -> np.ndarray:
    if image.shape[2] > 4:  # beyond OpenCV, and NumPy is quick where a pixel is long
        image = image[:: -1 if flips[1] else 1, :: -1 if flips[0] else 1, order or slice(None)]
        return np.ascontiguousarray(image.swapaxes(0, 1) if flips[2] else image)
    if flips[0]:
        image = cv2.flip(image, 1)
    if flips[1]:
        image = cv2.flip(image, 0)
    if flips[2]:
        image = cv2.transpose(image)
    if order:
        planes = cv2.split(image)
        image = cv2.merge([planes[channel] for channel in order])
    return np.atleast_3d(image)
