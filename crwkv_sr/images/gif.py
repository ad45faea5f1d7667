"""GIF. Pillow codes each frame."""

import struct
from collections.abc import Iterable, Iterator
from fractions import Fraction
from functools import partial
from typing import Any, BinaryIO

import numpy as np
from PIL.GifImagePlugin import GifImageFile, getdata
from PIL.Image import Quantize

from crwkv_sr.images import animation, pillow
from crwkv_sr.images.picture import Extra, Frame, Header, Metadata, Picture

_CONTROL, _LOOP, _CLEAR_INDEX = b"!\xf9\4", b"!\xff\x0bNETSCAPE2.0\3\1", 255


def _palette_size(flags: int) -> int:
    return 6 << (flags & 7) if flags & 128 else 0


def read(data: bytes) -> Picture:
    width, height, flags = struct.unpack_from("<HHB", data, 6)
    position = first = 13 + _palette_size(flags)
    blocks, control, plays, extras = [], _CONTROL + bytes(5), 1, []
    while data[position] != ord(";"):  # the end mark
        start, position = position, position + 1
        if data[start] in b"!,":
            position += 1 if data[start] == ord("!") else 10 + _palette_size(data[start + 9])
            while data[position]:
                position += data[position] + 1
            block = data[start : (position := position + 1)]
            if block.startswith(b","):
                blocks.append((control, block))
                control = _CONTROL + bytes(5)
            elif block.startswith(_CONTROL):
                control = block
            elif block.startswith(_LOOP):  # which counts the repeats
                plays = (repeats := int.from_bytes(block[16:18], "little")) and repeats + 1
            else:
                extras.append(Extra("GIF comments and extensions"))

    def patches() -> Iterator[animation.Patch]:
        for control, block in blocks:
            alone = data[:6] + block[5:9] + data[10:first] + control + b",\0\0\0\0" + block[5:] + b";"
            image = pillow.open_as(GifImageFile, alone)
            if image.width * image.height > 4 * width * height:
                raise OSError("a frame is far larger than the picture")
            pixels = np.array(image.convert("RGBA"))
            (left, top), (flags, delay) = struct.unpack_from("<HH", block, 1), struct.unpack_from("<BH", control, 3)
            yield pixels[..., : 3 + (flags & 1)], top, left, True, (flags >> 2 & 7) - 1, Fraction(delay, 100)

    left, top, across, down = struct.unpack_from("<4H", blocks[0][1], 1)
    width, height = max(width, left + across), max(height, top + down)  # as browsers do
    is_opaque = len(blocks) == 1 and not blocks[0][0][3] & 1 and (across, down) == (width, height)
    shape, meta = (height, width, 4 - is_opaque), Metadata(plays=plays, extras=tuple(extras))
    frames = partial(animation.composed, patches, shape, 8, meta)
    return Picture.of("GIF", shape, 8, meta, frames, frames=len(blocks))


def write_frames(file: BinaryIO, frames: Iterable[Frame], kind: str, source: Header, quality: None) -> list[str]:
    for index, (pixels, meta) in enumerate(frames):
        if index == 0:
            file.write(b"GIF89a" + struct.pack("<HHB2x", *pixels.shape[1::-1], 0x70))
            file.write(_LOOP + struct.pack("<Hx", np.clip(meta.plays - 1, 0, 65535)) if meta.plays != 1 else b"")
        image = pillow.from_array(pixels).convert("RGB").quantize(_CLEAR_INDEX, Quantize.FASTOCTREE)
        image.putpalette(bytes(image.getpalette() or ()).ljust(768, b"\0"))
        clear: Any = {"transparency": _CLEAR_INDEX, "disposal": 2} if source.alpha else {}
        if source.alpha:
            image.paste(_CLEAR_INDEX, mask=pillow.from_array(pixels[..., -1:] < 128))
        file.writelines(getdata(image, duration=10 * meta.ticks(100), include_color_table=True, **clear))
    file.write(b";")
    fewer = ["colours beyond 255 a frame", *["partial transparency"] * source.alpha]
    return [] if source.format == "GIF" else fewer
