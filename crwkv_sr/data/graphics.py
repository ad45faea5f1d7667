"""Drawn training images that no camera made, and that must come back as they are: screenshots and printed tones."""

import string

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from crwkv_sr.data import pixels

FINE = 4  # a screen is drawn this many times as large, which is the truth of its enlargement
_LETTERS = list(3 * string.ascii_lowercase + string.ascii_uppercase + 2 * string.digits + ".,:/-_()%" + " " * 24)


def flat_colour(rng: np.random.Generator) -> np.ndarray:
    """[3] uint8: mostly white, black or grey, as paper, frames and windows are."""
    level = rng.choice([255, 255, 0, int(rng.integers(256)), -1])
    return (rng.integers(256, size=3) if level < 0 else np.full(3, level)).astype(np.uint8)


def printed_tone(side: int, rng: np.random.Generator) -> np.ndarray:
    """[side, side, 3] uint8: dots on a square or a slanted grid."""
    y, x = np.mgrid[:side, :side] * 2 * np.pi / (rng.integers(2, 8) if rng.random() < 0.5 else rng.uniform(3, 9))
    y, x = ((y + x) / 2, (y - x) / 2) if rng.random() < 0.5 else (y, x)
    dots = np.cos(y) + np.cos(x) > rng.uniform(-1, 1.9)
    return np.where(dots[..., None], flat_colour(rng) // 4, 255 - flat_colour(rng) // 4)


def screen(photo: np.ndarray, side: int, rng: np.random.Generator) -> np.ndarray:
    """[FINE side, FINE side, 3] uint8: windows with lettering, or with a piece of the 8-bit RGB `photo`.

    Windows, their borders and pixel fonts lie on the screen's grid, so averaging FINE x FINE pixels gives a screenshot.
    """
    canvas = np.empty((side * FINE, side * FINE, 3), np.uint8)
    canvas[:] = paper = flat_colour(rng)
    _write(canvas, paper, rng)
    for _ in range(rng.integers(2, 7)):
        height, width = rng.integers((12, 24), (side // 2, side))
        top, left = rng.integers((side - height, side - width))
        window = canvas[top * FINE : (top + height) * FINE, left * FINE : (left + width) * FINE]
        if rng.random() < 0.5:
            window[:] = flat_colour(rng)
            window = window[FINE:-FINE, FINE:-FINE]
        if rng.random() < 0.12:
            window[:] = cv2.resize(photo, window.shape[1::-1], interpolation=cv2.INTER_AREA)
        else:
            window[:] = paper = flat_colour(rng) if rng.random() < 0.7 else rng.integers(256, size=3, dtype=np.uint8)
            _write(window, paper, rng)
    return canvas


def _write(window: np.ndarray, paper: np.ndarray, rng: np.random.Generator) -> None:
    """Fill some of a window with lines in one font, smooth or made of whole pixels."""
    ink = flat_colour(rng)
    while abs(ink.mean() - paper.mean()) < 70:
        ink = flat_colour(rng)
    zoom = FINE if rng.random() < 0.55 else 1
    size, stroked, face = int(rng.integers(9, 20)) * zoom, rng.random() < 0.35, int(rng.choice([0, 0, 1, 2, 3]))
    page = np.zeros([side * zoom // FINE for side in window.shape[:2]], np.uint8)
    for top in range(0, len(page), int(size * rng.uniform(1.15, 2))):
        words, left = "".join(rng.choice(_LETTERS, rng.integers(60))), int(rng.integers(12)) * zoom
        if stroked:
            cv2.putText(page, words, (left, top + size), face, size / (16 if face == 1 else 32), 255, zoom)
        else:
            sheet = Image.fromarray(page)
            pen = ImageDraw.Draw(sheet)
            pen.fontmode = "L" if zoom > 1 else "1"
            pen.text((left, top), words, 255, ImageFont.load_default(size))
            page = np.array(sheet)
    cover = page / np.float32(255) if zoom > 1 else (page > 100).repeat(FINE, 0).repeat(FINE, 1)
    window[:] = pixels.quantise(paper + cover[..., None] * (ink.astype(np.float32) - paper), window.dtype)
