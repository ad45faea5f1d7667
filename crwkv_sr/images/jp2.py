"""JPEG 2000, which is only read. imagecodecs converts a picture with a profile to sRGB."""

import struct

import imagecodecs
import numpy as np

from crwkv_sr.errors import InputError
from crwkv_sr.images import boxes
from crwkv_sr.images.picture import Extra, Metadata, Picture
from crwkv_sr.images.pixels import with_depth

_SPACES = (b"\0\0\0\x10", b"\0\0\0\x11", b"\0\0\0\x12")  # sRGB, grey and sYCC


def read(data: bytes) -> Picture:
    found = dict(boxes.walk(data)) if data[4:8] == b"jP  " else {b"jp2c": memoryview(data)}
    about, stream = dict(boxes.walk(found.get(b"jp2h", b""))), found[b"jp2c"]
    if b"\xff\xd9" not in bytes(stream[-4096:]):
        raise OSError("its end is missing")
    right, bottom, left, top, channels, depth = struct.unpack_from(">4I16xHB", stream, 8)
    space = about.get(b"colr", b"\1\0\0" + _SPACES[0])
    if channels > 4 or depth > 15 or b"pclr" in about or (space[0] == 1 and space[3:7] not in _SPACES):
        raise InputError("this kind of JPEG 2000 is not supported; save it as TIFF")
    lost = ["ICC profile (the result is sRGB)"] * (space[0] > 1) + ["resolution"] * (b"res " in about)
    lost += ["JPEG 2000 metadata"] * bool(found.keys() & {b"uuid", b"xml ", b"asoc"})
    bits, meta = 8 if depth < 8 else 16, Metadata(bits=depth + 1, extras=tuple(map(Extra, lost)))

    def load() -> np.ndarray:
        pixels = with_depth(np.atleast_3d(imagecodecs.jpeg2k_decode(data)), bits, 2 ** (depth + 1) - 1)
        return pixels if pixels.shape[2] == channels else pixels[..., [0, -1][:channels]]

    return Picture.of("JP2", (bottom - top, right - left, channels), bits, meta, load)
