"""AVIF. Pillow has its metadata, at 8 bits; imagecodecs has 10 and 12 bits, without metadata."""

import imagecodecs
import numpy as np
from PIL.AvifImagePlugin import AvifImageFile

from crwkv_sr.errors import InputError
from crwkv_sr.images import boxes, colour, exif, pillow
from crwkv_sr.images.picture import Extra, Metadata, Picture
from crwkv_sr.images.pixels import with_depth

_SPEED = 9  # three times as fast as 8, for about the same size and error


def read(data: bytes) -> Picture:
    image = pillow.open_as(AvifImageFile, data)
    if image.n_frames > 1:
        raise InputError("an animated AVIF is not supported; convert it to WebP or to a video")
    found, block = boxes.properties(data), exif.block_of(image.info.get("exif"))
    depth = found[b"pixi"][5] if b"pixi" in found else (8, 8, 10, 12)[found.get(b"av1C", bytes(3))[2] >> 5 & 3]
    rows, columns = slice(0, image.height), slice(0, image.width)
    if b"clap" in found:
        rows, columns = boxes.aperture(found[b"clap"], image.height, image.width)
    meta = Metadata(
        orientation=exif.orientation(block),  # Pillow puts the container's there
        exif=block,
        xmp=image.info.get("xmp"),
        icc=image.info.get("icc_profile"),
        cicp=boxes.cicp(found),
        bits=depth,
        lossy=True,
        extras=(Extra("gain map"),) * (b"tmap" in data[:64]),
    )
    bits, channels = 8 if depth <= 8 else 16, pillow.channels(image)

    def load() -> np.ndarray:
        if bits == 8:
            return pillow.to_array(image)[rows, columns]
        pixels = with_depth(np.atleast_3d(imagecodecs.avif_decode(data)), bits, 2**depth - 1)
        if pixels.shape[2] < channels:  # Pillow has no grey with alpha
            pixels = pixels[..., [0, 0, 0, 1][:channels]]
        return pixels[rows, columns]

    return Picture.of("AVIF", (rows.stop - rows.start, columns.stop - columns.start, channels), bits, meta, load)


def write(pixels: np.ndarray, meta: Metadata, quality: int) -> bytes:
    if pixels.dtype == np.uint8 and not colour.is_hdr(meta):
        # Pillow would rewrite a block that has an orientation, and garble its text. The pixels come upright.
        tags = {"exif": meta.exif and exif.without_orientation(meta.exif), "xmp": meta.xmp, "icc_profile": meta.icc}
        chroma = "4:0:0" if pixels.shape[2] < 3 else "4:4:4"
        return pillow.save(pixels, "AVIF", quality=quality, speed=_SPEED, subsampling=chroma, **tags)
    (primaries, curve), bits = meta.cicp or (1, 13), 8 if pixels.dtype == np.uint8 else meta.bits
    pixels = with_depth(pixels if pixels.shape[2] >= 3 else pixels[..., [0, 0, 0, 1][: pixels.shape[2] + 2]], bits)
    coded = imagecodecs.avif_encode(
        pixels, quality, speed=_SPEED, bitspersample=bits, primaries=primaries, transfer=curve
    )
    return bytes(coded)
