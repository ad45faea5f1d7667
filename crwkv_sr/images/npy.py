"""NumPy's `.npy`: one picture of any number of bands, none of which is alpha."""

import io

import numpy as np

from crwkv_sr.errors import InputError
from crwkv_sr.images.picture import Extra, Metadata, Picture
from crwkv_sr.images.pixels import working_type


def has_bands_first(shape: tuple[int, ...]) -> bool:
    """Of three sides, the bands are the one that differs from two equal ones, or else the shorter end."""
    return shape[0] != shape[1] and (shape[1] == shape[2] or shape[0] < shape[2])


def read(data: bytes) -> Picture:
    file, layout = io.BytesIO(data), np.lib.format
    read_header = layout.read_array_header_1_0 if layout.read_magic(file) == (1, 0) else layout.read_array_header_2_0
    shape, _, stored = read_header(file)
    if len(shape) not in (2, 3) or stored.kind not in "buif":
        raise InputError(f"holds {stored} of shape {shape}; a picture is H x W, H x W x C or C x H x W numbers")
    first = len(shape) == 3 and has_bands_first(shape)
    height, width, channels = (*shape[1:], shape[0]) if first else (*shape, 1)[:3]
    dtype = working_type(stored)

    def load() -> np.ndarray:
        array = np.load(io.BytesIO(data))
        return np.ascontiguousarray(np.moveaxis(array, 0, 2) if first else np.atleast_3d(array), dtype)

    meta = Metadata(bands=True, extras=(Extra("", "NPY", (len(shape), first), colour=True),))
    return Picture.of("NPY", (height, width, channels), 8 * dtype.itemsize, meta, load, signed=dtype.kind == "i")


def write(pixels: np.ndarray, meta: Metadata, quality: None) -> bytes:
    sides, first = next(iter(meta.contents("NPY")), (2, False))
    flat, file = sides == 2 and pixels.shape[2] == 1, io.BytesIO()
    np.save(file, pixels[..., 0] if flat else np.moveaxis(pixels, 2, 0) if first else pixels)
    return file.getvalue()
