"""JPEG, through Pillow. Of a phone's file, which holds further pictures, the first is the photo."""

import re
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL.JpegImagePlugin import jpeg_factory

from crwkv_sr.errors import InputError
from crwkv_sr.images import colour, exif, pillow
from crwkv_sr.images.picture import PHOTOSHOP, Extra, Metadata, Picture

MAX_SEGMENT = 65_500  # of EXIF, XMP or IPTC, after the segment's own header

_APP13, _COMMENT = 0xFFED, 0xFFFE
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xda-\xfe]")
_FILLERS = ((1, 1), (72, 72), (96, 96))  # resolutions that writers state for want of one
_IPTC = 0x0404  # its number among Photoshop's resources
_IPTC_DIGEST = 0x0425
_PICTURES = 0xB002  # the list of them, among the tags of a multi-picture file
# These segments are read below, or describe only how the pixels were stored.
_UNDERSTOOD = (b"JFIF", b"JFXX", b"Exif", b"ICC_PROFILE", b"http://ns.adobe.com/xap/", b"Adobe", b"Ducky", b"MPF")
_LEFT_OUT = {
    b"http://ns.adobe.com/xmp/extension/": "extended XMP",
    b"urn:iso:std:iso:ts:21496": "gain map",
    b"JP": "content credentials",
    b"": "a maker's own JPEG segments",
}


def read(data: bytes) -> Picture:
    try:
        image = pillow.open_as(jpeg_factory, data)
    except SyntaxError as error:
        if "cannot handle" in str(error):
            raise InputError(f"this kind of JPEG is not supported ({error}); save it as PNG or TIFF") from None
        raise
    if data.find(b"\xff\xd9", _first_scan(data)) < 0:  # Pillow would decode a half-copied file's zeros as pixels
        raise OSError("its end is missing")
    info, cmyk = image.info, image.mode == "CMYK"
    block = exif.block_of(info.get("exif"))
    jfif = info.get("dpi") if info.get("jfif_unit") in (1, 2) else None  # otherwise Pillow's guess
    meta = Metadata(
        orientation=exif.orientation(block),
        exif=block,
        xmp=info.get("xmp"),
        iptc=info.get("photoshop", {}).get(_IPTC),
        dpi=max(exif.resolution(block), jfif, key=lambda dpi: (dpi is not None, dpi not in _FILLERS)),
        icc=None if cmyk else info.get("icc_profile"),
        lossy=True,
        extras=(*[colour.CMYK] * cmyk, *_extras(image, data)),
    )

    def load() -> np.ndarray:
        with image:
            return colour.cmyk_to_rgb(np.array(image), info.get("icc_profile")) if cmyk else pillow.to_array(image)

    return Picture.of("JPEG", (image.height, image.width, pillow.channels(image)), 8, meta, load)


def _first_scan(data: bytes) -> int:
    """Where the pixels start. The segments before them may hold a thumbnail, with an end mark of its own."""
    position = 2
    while (marker := _MARKER.search(data, position)) and marker[0] != b"\xff\xda":
        position = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2])
    return position


def _extras(image: Any, data: bytes) -> Iterator[Extra]:
    for name, body in image.applist:
        if name == "COM":
            yield Extra("JPEG comment", "JPEG", _segment(_COMMENT, body))
        elif name == "APP13":
            beyond_iptc = image.info.get("photoshop", {}).keys() - {_IPTC, _IPTC_DIGEST}
            yield Extra(PHOTOSHOP if beyond_iptc else "", "JPEG", _segment(_APP13, body))
        elif not body.startswith(_UNDERSTOOD):
            yield Extra(next(label for start, label in _LEFT_OUT.items() if body.startswith(start)))
    for entry in getattr(image, "mpinfo", {}).get(_PICTURES, ())[1:]:
        if "Thumbnail" not in entry["Attribute"]["MPType"]:
            yield Extra("gain map" if b"HDRGainMap" in data else "further pictures in the file")
    if b"MotionPhoto_Data" in data:  # Samsung's
        yield Extra("motion clip")


def _segment(marker: int, body: bytes) -> bytes:
    return struct.pack(">HH", marker, len(body) + 2) + body


def write(pixels: np.ndarray, meta: Metadata, quality: int) -> bytes:
    segments = meta.contents("JPEG")
    if meta.iptc and not any(segment.startswith(_APP13.to_bytes(2)) for segment in segments):
        resource = struct.pack(">4sH2xI", b"8BIM", _IPTC, len(meta.iptc)) + meta.iptc + bytes(len(meta.iptc) % 2)
        segments.append(_segment(_APP13, b"Photoshop 3.0\0" + resource))
    return pillow.save(
        pixels,
        "JPEG",
        quality=quality,
        subsampling="4:4:4" if quality >= 90 else "4:2:0",
        exif=meta.exif and exif.PREFIX + meta.exif,
        icc_profile=meta.icc,
        xmp=meta.xmp,
        dpi=meta.dpi if holds(meta.dpi) else None,
        extra=b"".join(segments),
    )


def holds(dpi: tuple[float, float] | None) -> bool:
    """Whether JFIF's header can state this resolution."""
    return dpi is not None and all(dots % 1 == 0 and dots < 2**16 for dots in dpi)
