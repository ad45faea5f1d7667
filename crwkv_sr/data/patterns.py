"""Drawn training images of what photos hold too little of: gratings, lettering and thin lines, shaded as photos are."""

import os
import string
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from crwkv_sr.data import pixels
from crwkv_sr.data.sensor import log_uniform
from crwkv_sr.data.source import GT, Source
from crwkv_sr.errors import InputError

_FINE = 3  # drawn this many times as large, then averaged down
_AREA_PER_LINE = 10_000  # pixels
_LETTERS = list(string.ascii_letters + string.digits + " " * 12)


def write(photos: str | os.PathLike[str], folder: str | os.PathLike[str], count: int = 200, side: int = 320) -> None:
    """Fill a new `folder` with patterns, painted with the images in `photos`. They are the same each time."""
    source, rng = Source({GT: photos, "degradation": "jpeg"}, 1, 3), np.random.default_rng(0)
    if Path(folder).exists():
        raise InputError(f"{folder} exists already")

    Path(folder).mkdir(parents=True)
    for number in range(count):
        chosen = [source.sides(index)[GT] for index in rng.integers(len(source), size=3).tolist()]
        pattern = draw([pixels.converted(x, np.dtype(np.uint8)) for x in chosen], side, rng)
        Path(folder, f"{number:04}.png").write_bytes(pixels.png(pattern))


def draw(photos: Sequence[np.ndarray], side: int, rng: np.random.Generator) -> np.ndarray:
    """Return [side, side, 3] uint8: a few layers of marks, painted with pieces of the 8-bit RGB `photos`."""
    size = side * _FINE
    y, x = np.mgrid[:size, :size].astype(np.float32) / _FINE - side / 2
    canvas = _paint(photos, size, rng)
    for layer in range(rng.integers(1, 4)):
        across, down = rng.normal(size=2).tolist()
        region = x * across + y * down < rng.normal(0, side / 5) if layer else np.ones(x.shape, bool)
        for mask in [True, *_marks(x, y, side, rng)]:
            np.copyto(canvas, _paint(photos, size, rng), where=(region & mask)[..., None])
    soft = cv2.GaussianBlur(canvas, (0, 0), _FINE * rng.uniform(0.1, 0.6))
    return pixels.quantise(cv2.resize(soft, (side, side), interpolation=cv2.INTER_AREA), np.dtype(np.uint8))


def with_faint_lines(photo: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return an 8-bit `photo` with wires that are only a little lighter or darker than what lies behind them.

    They lie far apart: among many, a network learns to expect a line only where it sees another.
    """
    canvas, (height, width) = photo.astype(np.float32), photo.shape[:2]
    for fine in 1, _FINE, _FINE:  # a third are stepped, as on a screen
        page = np.zeros((height * fine, width * fine), np.float32)
        for _ in range(rng.poisson(height * width / _AREA_PER_LINE / 3)):
            middle, half = rng.random(2) * (width, height), rng.normal(0, 100, 2)
            half[rng.integers(2)] *= rng.random() > 0.15  # some are upright or level
            curve = _curve(middle - half, middle + half, rng.normal(0, 0.3, 2) * half[::-1]) * fine
            contrast = float(rng.choice([-1, 1])) * log_uniform(rng, 10, 60)
            _draw(page, curve, contrast, int(rng.integers(2, 6)) if fine > 1 else 1)
        canvas += cv2.resize(page, (width, height), interpolation=cv2.INTER_AREA)[..., None]
    return pixels.quantise(canvas, photo.dtype)


def _paint(photos: Sequence[np.ndarray], size: int, rng: np.random.Generator) -> np.ndarray:
    if rng.random() < 0.15:  # ink, often at the ends of the range
        return np.full((size, size, 3), rng.uniform(-120, 375, 3).clip(0, 255), np.float32)
    photo = photos[int(rng.integers(len(photos)))]
    side = int(rng.integers(min(*photo.shape[:2], size // _FINE))) + 1
    top, left = (rng.integers(n - side + 1) for n in photo.shape[:2])
    piece = cv2.resize(photo[top : top + side, left : left + side], (size, size), interpolation=cv2.INTER_CUBIC)
    tone = np.clip(rng.uniform(0, 255) + rng.normal(0, 25, 3), 0, 255).astype(np.float32)
    return tone + np.float32(rng.uniform(0.1, 0.8)) * (piece - tone)


def _marks(x: np.ndarray, y: np.ndarray, side: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Return masks over the coordinates `x` and `y`."""
    kind = rng.random()
    if kind < 0.35:
        return [_wires(len(x), rng) for _ in range(2)]
    u, v = _in_perspective(x, y, side, rng)
    if kind < 0.55:
        page = _lettering(len(x), rng)
        return [cv2.remap(page, u * _FINE, v * _FINE, cv2.INTER_NEAREST, borderMode=cv2.BORDER_WRAP) > 127]
    gratings = [_stripes(t, rng) for t in (u, v, u)[: rng.integers(1, 4)]]
    return [gratings[0] & gratings[-1], *gratings[1:2]] if rng.random() < 0.2 else gratings


def _in_perspective(x: np.ndarray, y: np.ndarray, side: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    upright = rng.random() < 0.5
    angle = rng.normal(0, 0.08) + np.pi / 2 * rng.integers(2) if upright else rng.uniform(0, np.pi)
    cos, sin = float(np.cos(angle)), float(np.sin(angle))
    across, down = (rng.uniform(-1, 1, 2) / side * rng.uniform(0, 0.9)).tolist()
    bend = rng.normal(0, 1e-3) * (rng.random() < 0.25)
    depth = 1 + across * x + down * y
    return (x * cos + y * sin + bend * y * y) / depth, (y * cos - x * sin) / depth


def _stripes(t: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return (t / log_uniform(rng, 4, 60) + rng.random()) % 1 < rng.uniform(0.08, 0.7)


def _wires(size: int, rng: np.random.Generator) -> np.ndarray:
    """Lone curves from a third of a pixel to two pixels wide, as wires, hairs and twigs are."""
    page = np.zeros((size, size), np.uint8)
    for _ in range(rng.integers(4, 20)):
        start, end = rng.uniform(-0.2, 1.2, (2, 2)) * size
        _draw(
            page, _curve(start, end, rng.normal(0, 0.4 * size * rng.random(), 2)), 255, int(rng.integers(1, 2 * _FINE))
        )
    return page > 0


def _curve(start: np.ndarray, end: np.ndarray, sag: np.ndarray) -> np.ndarray:
    t = np.linspace(0, 1, 64)[:, None]
    return start + t * (end - start) + t * (1 - t) * sag


def _draw(page: np.ndarray, curve: np.ndarray, ink: float, width: int) -> None:
    cv2.polylines(page, [curve.astype(np.int32)], False, ink, width)


def _lettering(size: int, rng: np.random.Generator) -> np.ndarray:
    page, top = np.zeros((size, size), np.uint8), 0
    while top < size:
        height = rng.uniform(0.8, 4)
        top += int(36 * height)
        words, font = "".join(rng.choice(_LETTERS, 90)), int(rng.integers(5))
        cv2.putText(page, words, (0, top), font, height, 255, max(2, int(height * rng.uniform(1.5, 3))))
    return page
