"""BMP. Pillow decodes palettes and run lengths; imagecodecs knows every layout of bit fields, and writes alpha."""

import struct

import imagecodecs
import numpy as np
from PIL.BmpImagePlugin import BmpImageFile

from crwkv_sr.errors import InputError
from crwkv_sr.images import pillow
from crwkv_sr.images.picture import Extra, Metadata, Picture

_PLAIN, _RLE8, _RLE4, _BIT_FIELDS, _JPEG, _PNG, _ALPHA_BIT_FIELDS = range(7)
_INCH = 0.0254


def read(data: bytes) -> Picture:
    start, header_size = struct.unpack_from("<2I", data, 10)
    if header_size == 12:  # OS/2
        width, height, bits, compression, *density = *struct.unpack_from("<2H2xH", data, 18), _PLAIN, 0, 0
    else:
        header = data[18 : 14 + header_size].ljust(28, b"\0")
        width, height, bits, compression, *density = struct.unpack_from("<2i2xHI4x2i", header)
    if bits in (2, 64) or header_size == 16 or compression in (_JPEG, _PNG):
        raise InputError("this kind of BMP is not supported; save it as PNG")
    alpha = compression == _ALPHA_BIT_FIELDS or (compression == _BIT_FIELDS and header_size >= 56)
    image = None if compression in (_BIT_FIELDS, _ALPHA_BIT_FIELDS) else pillow.open_as(BmpImageFile, data)
    channels = pillow.channels(image) if image else 3 + (alpha and any(data[66:70]))
    icc = None
    if header_size == 124 and data[70:74] == b"DEBM":
        offset, size = struct.unpack_from("<2I", data, 126)
        icc = data[14 + offset : 14 + offset + size]

    def load() -> np.ndarray:
        stated = int.from_bytes(data[34:38], "little") if compression in (_RLE8, _RLE4) else 0
        if stated and b"\0\1" not in data[start : start + stated][-4:]:  # the end mark of run lengths
            raise OSError("its end is missing")
        if image:
            return pillow.to_array(image)
        # imagecodecs takes a mask for alpha only from the longer headers.
        fields = struct.pack("<I2iHHI", 108, width, height, 1, bits, _BIT_FIELDS).ljust(40, b"\0")
        masks = data[54 : 70 if alpha else 66].ljust(68, b"\0")
        body = data[start:]
        return imagecodecs.bmp_decode(struct.pack("<2sI4xI", b"BM", 122 + len(body), 122) + fields + masks + body)

    dpi = (density[0] * _INCH, density[1] * _INCH)
    lost = [Extra("bits beyond 8")] * (not image and int.from_bytes(data[54:58]).bit_count() > 8)
    return Picture.of("BMP", (abs(height), width, channels), 8, Metadata(dpi=dpi, icc=icc, extras=tuple(lost)), load)


def write(pixels: np.ndarray, meta: Metadata, quality: None) -> bytes:
    channels = ([0], [0, 0, 0, 1], [0, 1, 2], [0, 1, 2, 3])[pixels.shape[2] - 1]
    data = imagecodecs.bmp_encode(np.ascontiguousarray(pixels[..., channels if len(channels) > 1 else 0]))
    return b"".join([data[:38], struct.pack("<2i", *(round(dots / _INCH) for dots in meta.dpi or (0, 0))), data[46:]])
