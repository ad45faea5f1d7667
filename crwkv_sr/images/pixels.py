"""Turning pixels and changing their depth."""

import numpy as np

_INVERSE_ORIENTATION = {6: 8, 8: 6}  # the other six undo themselves


def orient(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Turn stored pixels upright, given their EXIF orientation."""
    if orientation >= 5:
        pixels = pixels.swapaxes(0, 1)
    down, across = (-1 if orientation in (3, 4, 7, 8) else 1), (-1 if orientation in (2, 3, 6, 7) else 1)
    return np.ascontiguousarray(pixels[::down, ::across])


def as_stored(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """The inverse of `orient`."""
    return orient(pixels, _INVERSE_ORIENTATION.get(orientation, orientation))


def peak(pixels: np.ndarray) -> int:
    """The value of white."""
    return 1 if pixels.dtype.kind == "f" else int(np.iinfo(pixels.dtype).max)


def with_depth(pixels: np.ndarray, bits: int, white: float | None = None) -> np.ndarray:
    """Scale 0..`white`, by default the dtype's range, to whole numbers of `bits` bits, in uint8 or uint16."""
    top, white = 2**bits - 1, white or peak(pixels)
    result = np.empty(pixels.shape, np.uint8 if bits <= 8 else np.uint16)
    if (pixels.dtype, white) == (result.dtype, top):
        return pixels
    for row, values in zip(result, pixels, strict=True):  # the whole image in floating point could be gigabytes
        row[:] = np.clip(values * np.float64(top / white) + 0.5, 0, top)
    return result


def working_type(stored: np.dtype) -> np.dtype:
    """The narrowest of the types that are restored which holds the values of `stored`."""
    types = ("f4", "f8") if stored.kind == "f" else ("u1", "u2", "i2", "i4", "f8")
    return np.dtype(next((name for name in types if np.can_cast(stored, name)), "f8"))


def unpremultiply(pixels: np.ndarray) -> np.ndarray:
    """Divide the colours by their alpha, in place."""
    for row in pixels:
        alpha = row[:, -1:] / peak(pixels)
        colours = row[:, :-1] / np.where(alpha > 0, alpha, 1)
        row[:, :-1] = colours if pixels.dtype.kind == "f" else np.minimum(colours + 0.5, peak(pixels))
    return pixels
