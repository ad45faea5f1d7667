"""Keeping transparent pixels out of targets: what a file holds under them is arbitrary, and no viewer shows it."""

import numpy as np

from crwkv_sr.data.stored import Stored
from crwkv_sr.images.pixels import peak

Box = tuple[int, int, int, int]  # top, left, height and width, in the target's pixels


def opaque_box(sides: list[Stored], scale: int) -> Box | None:
    """The largest rectangle in which a target and its input, if given, are at least half opaque; None if all is."""
    (height, width), scale, opaque = sides[-1].pixels.shape[:2], scale if len(sides) > 1 else 1, None
    for side, step in zip(sides, (scale, 1), strict=False):
        if side.alpha is None:
            continue
        alpha = side.alpha[: height * step, : width * step].reshape(height, step, width, step).min((1, 3))
        opaque = (alpha > peak(alpha) / 2) & (True if opaque is None else opaque)
    if opaque is None or opaque.all():
        return None
    top, left, rows, columns = _largest_rectangle(opaque)
    return top * scale, left * scale, rows * scale, columns * scale


def cut(image: np.ndarray, box: Box | None, reduction: int = 1) -> np.ndarray:
    """The part within `box` of an image that is `reduction` times smaller than the target."""
    if box is None:
        return image
    top, left, height, width = (length // reduction for length in box)
    return image[top : top + height, left : left + width].copy()


def _largest_rectangle(mask: np.ndarray) -> Box:
    """Row by row, each column's unbroken run upwards is widened as far as it goes."""
    width = mask.shape[1]
    columns, best = np.arange(width), (0, 0, 0, 0)
    rise, left, right = np.zeros(width, int), np.zeros(width, int), np.full(width, width)
    for y, row in enumerate(mask):
        rise = (rise + 1) * row
        left = np.maximum(left, np.maximum.accumulate(np.where(row, 0, columns + 1))) * row
        right = np.where(
            row, np.minimum(right, np.minimum.accumulate(np.where(row, width, columns)[::-1])[::-1]), width
        )
        x = int(np.argmax(rise * (right - left)))
        if rise[x] * (right[x] - left[x]) > best[2] * best[3]:
            best = y + 1 - int(rise[x]), int(left[x]), int(rise[x]), int(right[x] - left[x])
    return best
