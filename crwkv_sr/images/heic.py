"""HEIC, through pillow-heif."""

import io
import math

import numpy as np
import pillow_heif

from crwkv_sr.images import boxes, exif
from crwkv_sr.images.picture import Extra, Metadata, Picture
from crwkv_sr.images.pixels import unpremultiply, with_depth

_HDR_KEYS = ("content_light_level", "mastering_display_colour_volume", "ambient_viewing_environment")
_MAX_TILES = 900  # libheif refuses to read a file of over 1,000 items


def read(data: bytes) -> Picture:
    found, file = boxes.properties(data), pillow_heif.open_heif(data, convert_hdr_to_8bit=False, hdr_to_16bit=False)
    info, (width, height), channels = file.info, file.size, len(file.mode.partition(";")[0])
    extras = [Extra("gain map" if "gainmap" in name else "mattes") for name in info["aux"]]
    extras += [Extra("depth map")] * bool(info["depth_images"])
    extras += [Extra("further pictures in the file")] * (len(file) > 1)
    extras += [Extra("", "HEIC", (key, info[key]), colour=True) for key in _HDR_KEYS if key in info]
    meta = Metadata(  # the decoder turns the picture as the container says, whatever EXIF does
        exif=exif.block_of(info["exif"]),
        xmp=info.get("xmp"),
        iptc=next((item["data"] for item in info["metadata"] if item["type"] == "iptc"), None),
        icc=info.get("icc_profile") or None,
        cicp=boxes.cicp(found),
        bits=info["bit_depth"],
        lossy=True,
        extras=tuple(extras),
    )
    bits = 8 if info["bit_depth"] <= 8 else 16

    def load() -> np.ndarray:
        image = file[file.primary_index]
        image.load()  # NumPy would swallow its errors
        pixels = with_depth(np.atleast_3d(np.array(image)), bits, 2 ** info["bit_depth"] - 1)
        return unpremultiply(pixels) if file.premultiplied_alpha else pixels

    return Picture.of("HEIC", (height, width, channels), bits, meta, load)


def write(pixels: np.ndarray, meta: Metadata, quality: int) -> bytes:
    height, width, channels = pixels.shape
    mode, bits = ("L", "LA", "RGB", "RGBA")[channels - 1], 8 if pixels.dtype == np.uint8 else meta.bits
    primaries, transfer = meta.cicp or (1, 13)
    file = io.BytesIO()
    pillow_heif.encode(
        mode if bits == 8 else f"{mode};{bits}",
        (width, height),
        with_depth(pixels, bits).tobytes(),
        file,
        quality=quality,
        bit_depth=bits,
        enc_params={"preset": "ultrafast"},  # three times as fast as the next, for about the same size and error
        # Phones decode a large picture only as a grid of tiles, which also bounds the encoder's memory.
        tile_size=512 * math.ceil(max(height, width) / 512 / math.isqrt(_MAX_TILES))
        if max(height, width) > 2048
        else 0,
        exif=meta.exif and exif.PREFIX + meta.exif,
        xmp=meta.xmp,
        metadata=[{"type": "iptc", "content_type": "", "data": meta.iptc}] if meta.iptc else [],
        icc_profile=meta.icc,
        save_nclx_profile=bool(meta.cicp or not meta.icc),
        color_primaries=primaries,
        transfer_characteristics=transfer,
        matrix_coefficients=9 if primaries == 9 else 6,
        full_range_flag=1,
        **dict(meta.contents("HEIC")),
    )
    return file.getvalue()
