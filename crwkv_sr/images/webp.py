"""WebP, through Pillow."""

import struct
from collections.abc import Iterable, Iterator
from dataclasses import replace
from fractions import Fraction
from typing import BinaryIO

import numpy as np
from PIL.WebPImagePlugin import WebPImageFile

from crwkv_sr.images import exif, pillow
from crwkv_sr.images.picture import Extra, Frame, Header, Metadata, Picture

_PIXELS = (b"ALPH", b"VP8 ", b"VP8L")


def read(data: bytes) -> Picture:
    try:
        image = pillow.open_as(WebPImageFile, data)
    except OSError:  # Pillow has the same words for damage and for a lack of memory; this call tells them apart
        import imagecodecs

        imagecodecs.webp_decode(data)
        raise
    block, plays = exif.block_of(image.info.get("exif")), image.info["loop"]
    tags = {"xmp": image.info.get("xmp"), "icc": image.info.get("icc_profile"), "extras": (Extra("", "WEBP"),)}
    lossy = any(name == b"VP8 " for name, _ in _chunks(data))
    meta = Metadata(orientation=exif.orientation(block), exif=block, lossy=lossy, plays=plays, **tags)

    def frames() -> Iterator[Frame]:
        with pillow.open_as(WebPImageFile, data) as frame:
            for index in range(frame.n_frames):
                frame.seek(index)
                pixels, start = pillow.to_array(frame), Fraction(frame.info["timestamp"], 1000)
                yield pixels, replace(meta, time=(start, start + Fraction(frame.info["duration"], 1000)))

    shape = image.height, image.width, pillow.channels(image)
    count = image.n_frames * image.is_animated
    return Picture.of("WEBP", shape, 8, meta, frames if count else lambda: next(frames())[0], frames=count)


def chunk(name: bytes, body: bytes | None) -> bytes:
    return struct.pack("<4sI", name, len(body)) + body + bytes(len(body) % 2) if body else b""


def _chunks(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    position = 12
    while position + 8 <= min(len(data), 8 + int.from_bytes(data[4:8], "little")):
        name, size = struct.unpack_from("<4sI", data, position)
        yield name, data[position + 8 : position + 8 + size]
        position += 8 + (16 if name == b"ANMF" else size + size % 2)  # a frame has its chunks inside it


def write(pixels: np.ndarray, meta: Metadata, quality: int | None, quickly: bool = False) -> bytes:
    # Without loss, "quality" is effort: the default takes four times as long to save a photo's last few percent.
    coding = {"quality": quality} if quality else {"lossless": True, "quality": 25, "method": 1}
    coding |= {"method": 2 if quality else 0} if quickly else {}  # two to six times as fast, for a few percent
    return pillow.save(pixels, "WEBP", exact=True, exif=meta.exif, icc_profile=meta.icc, xmp=meta.xmp, **coding)


def write_frames(file: BinaryIO, frames: Iterable[Frame], kind: str, source: Header, quality: int | None) -> None:
    """Pillow would hold all the frames, and merge those that are alike."""
    for index, (pixels, meta) in enumerate(frames):
        size = b"".join((side - 1).to_bytes(3, "little") for side in pixels.shape[1::-1])
        if index == 0:
            flags = 2 + 4 * bool(meta.xmp) + 8 * bool(meta.exif) + 16 * source.alpha + 32 * bool(meta.icc)
            file.write(b"RIFF\0\0\0\0WEBP" + chunk(b"VP8X", struct.pack("<I", flags) + size) + chunk(b"ICCP", meta.icc))
            file.write(chunk(b"ANIM", struct.pack("<4xH", min(meta.plays, 65535))))
        still = write(pixels, Metadata(), quality, quickly=True)
        coded = (chunk(name, body) for name, body in _chunks(still) if name in _PIXELS)
        file.write(chunk(b"ANMF", b"".join([bytes(6), size, meta.ticks(1000).to_bytes(3, "little"), b"\2", *coded])))
    finish(file, chunk(b"EXIF", meta.exif) + chunk(b"XMP ", meta.xmp))


def finish(file: BinaryIO, chunks: bytes) -> None:
    """Add chunks at the end of a file, and state its length."""
    length = file.seek(0, 2) + file.write(chunks)
    file.seek(4)
    file.write(struct.pack("<I", length - 8))
