"""PNG. Pillow decodes 8 bits, at which it is the faster; libpng has the other depths, and their transparency, right."""

import io
import struct
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fractions import Fraction
from functools import partial
from typing import BinaryIO

import numpy as np
from PIL.PngImagePlugin import PngImageFile

from crwkv_sr.images import animation, exif, pillow
from crwkv_sr.images.picture import Extra, Frame, Header, Metadata, Picture

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_LAYOUT = (b"IHDR", b"PLTE", b"tRNS")
_TEXT = (b"tEXt", b"zTXt", b"iTXt")
_UNREAD = (*_TEXT, b"acTL")
_COLOUR = (b"gAMA", b"cHRM", b"sRGB", b"mDCV", b"cLLI")
# These are read below, or describe only how the pixels were stored.
_UNDERSTOOD = (*_LAYOUT, *b"iCCP cICP eXIf pHYs bKGD hIST sBIT sPLT tIME iDOT acTL crWK".split())
_XMP, _RAW_EXIF = b"XML:com.adobe.xmp\0", b"Raw profile type exif\0"
_INCH = 0.0254


def chunk(name: bytes, body: bytes = b"") -> bytes:
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))


def _chunks(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """Each chunk before the end mark: its name, and the whole of it."""
    position = len(_SIGNATURE)
    while (name := data[position + 4 : position + 8]) != b"IEND":
        if not name.isalpha():
            raise OSError("its end is missing")
        end = position + 12 + int.from_bytes(data[position : position + 4])
        yield name, memoryview(data)[position:end]
        position = end


def _file(*chunks: bytes | memoryview) -> bytes:
    return b"".join([_SIGNATURE, *chunks, chunk(b"IEND")])


def _bare(data: bytes) -> bytes:
    """The file without its metadata, so that no fault or limit there can cost the pixels."""
    return _file(*(whole for name, whole in _chunks(data) if name in (*_LAYOUT, b"IDAT")))


def read(data: bytes) -> Picture:
    # Metadata may follow the pixels, where Pillow would find it only by decoding them.
    others = [(name, bytes(whole[8:-4])) for name, whole in _chunks(data) if name not in (b"IDAT", b"fdAT", b"fcTL")]
    # Pillow would take a caption with the keyword "dpi" or "transparency" for the real thing.
    tags = (chunk(name, body) for name, body in others if name not in _UNREAD or body.startswith((_XMP, _RAW_EXIF)))
    image = pillow.open_as(PngImageFile, _file(*tags, chunk(b"IDAT")))
    bits, colour_type = dict(others)[b"IHDR"][8:10]
    channels = 2 if colour_type == 4 else pillow.channels(image)

    shape, meta = (image.height, image.width, channels), _metadata(image.info, others)
    count = int.from_bytes(dict(others).get(b"acTL", b"")[:4])
    frames = partial(animation.composed, partial(_patches, data), shape, max(bits, 8), meta)
    return Picture.of("PNG", shape, max(bits, 8), meta, frames if count else lambda: _pixels(_bare(data)), frames=count)


def _pixels(bare: bytes) -> np.ndarray:
    PngImageFile(io.BytesIO(bare)).verify()
    if bare[24] == 8 or bare[25] == 3:  # the depth, and the type of colour
        return pillow.to_array(PngImageFile(io.BytesIO(bare)))
    import imagecodecs

    return np.atleast_3d(imagecodecs.png_decode(bare))


def _patches(data: bytes) -> Iterator[animation.Patch]:
    """Each frame of an APNG is decoded as a file of its own."""
    header, *tables = (whole for name, whole in _chunks(data) if name in _LAYOUT)
    frames: list[list[memoryview]] = [[]]  # the first is what a viewer without APNG shows, if that is no frame
    for name, whole in _chunks(data):
        frames += [[]] * (name == b"fcTL")
        frames[-1] += [whole[8 + 4 * (name != b"IDAT") : -4]] * (name in (b"fcTL", b"IDAT", b"fdAT"))
    for control, *pieces in frames[1:]:
        left, top, delay, unit, disposal, blends = struct.unpack(">8x2I2H2B", control)
        if bytes(control[:4]) > bytes(header[8:12]) or bytes(control[4:8]) > bytes(header[12:16]):
            raise OSError("a frame is larger than the picture")
        start = chunk(b"IHDR", bytes(control[:8]) + header[16:21])
        pixels = _pixels(_file(start, *tables, chunk(b"IDAT", b"".join(pieces))))
        yield pixels, top, left, blends, disposal, Fraction(delay, unit or 100)


def verify(data: bytes) -> None:
    """Check the checksums, which is far quicker than decoding."""
    PngImageFile(io.BytesIO(_bare(data))).verify()


def read_top(data: bytes, rows: int) -> np.ndarray | None:
    """The first rows of an 8-bit file that is neither interlaced nor turned, decoded no further. None for any other."""
    if data[24] != 8 or data[28] != 0 or b"eXIf" in data or _RAW_EXIF in data:
        return None
    bare = _bare(data)
    header = chunk(b"IHDR", bare[16:20] + min(rows.to_bytes(4), bare[20:24]) + bare[24:29])  # says that it ends there
    return pillow.to_array(PngImageFile(io.BytesIO(_SIGNATURE + header + bare[33:])))


def _metadata(info: dict, chunks: list[tuple[bytes, bytes]]) -> Metadata:
    block = info.get("exif")
    with suppress(KeyError, IndexError, ValueError):  # where GIMP and ImageMagick put it
        block = block or bytes.fromhex(info["Raw profile type exif"].split("\n", 3)[3])
    block = exif.block_of(block)
    extras = []
    for name, body in chunks:
        if name in _TEXT and not body.startswith((_XMP, _RAW_EXIF)):
            extras.append(Extra("PNG text", "PNG", (name, body)))
        elif name in _COLOUR:
            extras.append(Extra("", "PNG", (name, body), colour=True))
        elif name not in _UNDERSTOOD and name not in _TEXT:
            extras.append(Extra("content credentials" if name == b"caBX" else "a program's own PNG chunks"))
    cicp = dict(chunks).get(b"cICP", b"")
    xmp = info.get("xmp") or info.get("XML:com.adobe.xmp", "").encode("latin-1")  # the second from a tEXt chunk
    return Metadata(
        orientation=exif.orientation(block),
        exif=block,
        xmp=xmp or None,
        dpi=info.get("dpi"),
        icc=info.get("icc_profile"),
        gamma=None if "srgb" in info else info.get("gamma"),
        chromaticity=None if "srgb" in info else info.get("chromaticity"),
        cicp=(cicp[0], cicp[1]) if len(cicp) == 4 else None,
        narrow=cicp[3:] == b"\0",
        plays=int.from_bytes(dict(chunks).get(b"acTL", b"\0\0\0\0\1")[4:]),
        extras=tuple(extras),
    )


def write(pixels: np.ndarray, meta: Metadata, quality: None) -> bytes:
    import imagecodecs

    # A photo has no repeats worth a search: run lengths alone are three times as fast, and smaller. Text has many.
    is_drawn = (pixels[::16, 1:] == pixels[::16, :-1]).all(2).sum() > pixels[::16, :, 0].size / 2
    strategy = imagecodecs.PNG.STRATEGY.DEFAULT if is_drawn else imagecodecs.PNG.STRATEGY.RLE
    planes = pixels if pixels.shape[2] > 1 else pixels[..., 0]
    bare = bytes(imagecodecs.png_encode(planes, 3, strategy=strategy, filter=imagecodecs.PNG.FILTER.PAETH))
    tags = [
        (b"cICP", meta.cicp and bytes([*meta.cicp, 0, not meta.narrow])),
        (b"iCCP", meta.icc and b"ICC profile\0\0" + zlib.compress(meta.icc)),
        (b"eXIf", meta.exif),
        (b"iTXt", meta.xmp and _XMP + b"\0\0\0\0" + meta.xmp),
        (b"pHYs", meta.dpi and struct.pack(">IIB", *(round(dots / _INCH) for dots in meta.dpi), 1)),
        *meta.contents("PNG"),
    ]
    header, *rest = (whole for name, whole in _chunks(bare) if name in (b"IHDR", b"IDAT"))
    return _file(header, *(chunk(name, body) for name, body in tags if body), *rest)


def write_frames(file: BinaryIO, frames: Iterable[Frame], kind: str, source: Header, quality: None) -> None:
    for index, (pixels, meta) in enumerate(frames):
        still = list(_chunks(write(pixels, meta, None)))
        if index == 0:
            file.writelines([_SIGNATURE, *(whole for name, whole in still if name != b"IDAT")])
            file.write(chunk(b"acTL", struct.pack(">II", source.frames, meta.plays)))
        seconds = meta.time[1] - meta.time[0]
        delay = seconds.limit_denominator(65535 // (int(seconds) + 1)).as_integer_ratio()
        file.write(chunk(b"fcTL", struct.pack(">3I8x2H2x", max(2 * index - 1, 0), *pixels.shape[1::-1], *delay)))
        body = b"".join(whole[8:-4] for name, whole in still if name == b"IDAT")
        file.write(chunk(b"fdAT", (2 * index).to_bytes(4) + body) if index else chunk(b"IDAT", body))
    file.write(chunk(b"IEND"))
