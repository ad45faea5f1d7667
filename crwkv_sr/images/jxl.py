"""JPEG XL, which is only read. imagecodecs gives the pixels and nothing else, so the header is read here."""

from dataclasses import replace

import imagecodecs
import numpy as np

from crwkv_sr.errors import InputError
from crwkv_sr.images import boxes, colour, jpeg
from crwkv_sr.images.picture import Metadata, Picture
from crwkv_sr.images.pixels import with_depth

_RATIOS = (1, 1), (12, 10), (4, 3), (3, 2), (16, 9), (5, 4), (2, 1)
_ENUM = (0, 0), (1, 0), (2, 4), (18, 6)
_PRIMARIES = {(1, 1): 1, (1, 9): 9, (1, 11): 12, (11, 11): 11}  # a white point and primaries, as H.273 numbers them


def read(data: bytes) -> Picture:
    parts = list(boxes.walk(data)) if data[4:8] == b"JXL " else [(b"jxlc", memoryview(data))]
    if b"jbrd" in dict(parts):  # a JPEG that was packed without loss, with all its metadata
        picture = jpeg.read(bytes(imagecodecs.jpegxl_decode_jpeg(data, numthreads=1)))
        return replace(picture, header=replace(picture.header, format="JXL"))
    stream = b"".join(body[4 * (name == b"jxlp") :][:256] for name, body in parts if name in (b"jxlc", b"jxlp"))
    rest = int.from_bytes(stream[2:256], "little")

    def take(bits: int) -> int:
        nonlocal rest
        rest, value = divmod(rest, 1 << bits)
        return value

    def choose(*choices: tuple[int, int]) -> int:
        offset, bits = choices[take(2)]
        return offset + take(bits)

    def side() -> int:
        return 8 + 8 * take(5) if small else choose((1, 9), (1, 13), (1, 18), (1, 30))

    def depth() -> int:
        refuse(take(1), "floating point")
        return choose((8, 0), (10, 0), (12, 0), (1, 6))

    def refuse(found: object, what: str) -> None:
        if found:
            raise InputError(f"a JPEG XL with {what} is not supported; convert it to PNG with djxl")

    small = take(1)
    height, ratio = side(), take(3)
    width = height * _RATIOS[ratio - 1][0] // _RATIOS[ratio - 1][1] if ratio else side()
    meta, colours, alpha = Metadata(bits=8), 3, 0
    if not take(1):  # here and below, a set bit stands for a group of default values
        turn = take(6) if take(1) else 0
        refuse(turn > 7, "a preview or several frames")
        meta, _ = Metadata(orientation=turn + 1, bits=depth()), take(1)
        alpha = choose((0, 0), (1, 0), (2, 4), (1, 12))
        refuse(alpha > 1 or (alpha and not take(1) and (choose(*_ENUM) or not depth() or take(5))), "further channels")
        meta = replace(meta, lossy=bool(take(1)))
        if not take(1):
            refuse(take(1), "an ICC profile")
            colours = 1 if choose(*_ENUM) == 1 else 3
            primaries = _PRIMARIES.get((choose(*_ENUM), choose(*_ENUM) if colours == 3 else 1), 0)
            refuse(not primaries, "primaries of its own")
            if take(1):
                meta = replace(meta, gamma=take(24) / 10**7, chromaticity=colour.PRIMARIES[primaries])
            else:
                meta = replace(meta, cicp=(primaries, choose(*_ENUM)))
    packed = {bytes(body[:4]): imagecodecs.brotli_decode(bytes(body[4:])) for name, body in parts if name == b"brob"}
    tags = {name: bytes(body) for name, body in [*packed.items(), *parts] if name in (b"Exif", b"xml ")}
    block = tags.get(b"Exif")
    meta = replace(meta, exif=block and block[4 + int.from_bytes(block[:4]) :], xmp=tags.get(b"xml "))
    bits = 8 if meta.bits <= 8 else 16

    def load() -> np.ndarray:
        pixels = np.atleast_3d(imagecodecs.jpegxl_decode(data, keeporientation=True))
        return with_depth(pixels, bits, 2**meta.bits - 1)

    return Picture.of("JXL", (height, width, colours + alpha), bits, meta, load)
