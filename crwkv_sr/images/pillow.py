"""Pixels to and from Pillow."""

import io
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import Image, PngImagePlugin

_MAX_METADATA_BYTES = 64 * 2**20
_LIMITS = threading.Lock()


@contextmanager
def own_limits() -> Iterator[None]:
    """Lift Pillow's process-wide limits for a moment: they are below a phone's 200 megapixels and an editor's XMP."""
    with _LIMITS:
        limits = Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK
        Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = None, _MAX_METADATA_BYTES
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = limits


def open_as(plugin: Callable[[io.BytesIO], Any], data: bytes) -> Any:
    """Unlike `Image.open`, a format's own opener says why it refuses a file."""
    with own_limits():
        return plugin(io.BytesIO(data))


def channels(image: Image.Image) -> int:
    """How many channels `to_array` gives; for CMYK, how many are left in RGB."""
    return (1 if Image.getmodebase(image.mode) == "L" else 3) + image.has_transparency_data


def to_array(image: Image.Image) -> np.ndarray:
    """8-bit pixels, with any palette or transparent colour expanded."""
    mode = ("L", "LA", "RGB", "RGBA")[channels(image) - 1]
    return np.atleast_3d(np.array(image if image.mode == mode else image.convert(mode)))


def from_array(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def save(pixels: np.ndarray, kind: str, **options: Any) -> bytes:
    file = io.BytesIO()
    from_array(pixels).save(file, kind, **{name: value for name, value in options.items() if value is not None})
    return file.getvalue()
