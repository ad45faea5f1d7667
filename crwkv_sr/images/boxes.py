"""The boxes of which HEIC, AVIF, MP4, JPEG XL and JPEG 2000 consist."""

import struct
from collections.abc import Iterator
from typing import Any

_UNSPECIFIED, _HDR = 2, (16, 18)
_NEEDED = (b"meta", b"moov", b"moof", b"mdat", b"jp2c", b"jxlc", b"jxlp")  # other names may be a stray trailer's bytes


def walk(data: Any) -> Iterator[tuple[bytes, memoryview]]:
    """Each box's name and content. The decoders would make up what is missing of one."""
    rest = memoryview(data)
    while len(rest) >= 8:
        name, size, start = bytes(rest[4:8]), int.from_bytes(rest[:4]) or len(rest), 8
        size, start = (int.from_bytes(rest[8:16]), 16) if size == 1 else (size, start)
        if size > len(rest) and name in _NEEDED:
            raise OSError("its end is missing")
        yield name, rest[start:size]
        rest = rest[max(size, start) :]


def properties(data: bytes) -> dict[bytes, bytes]:
    """Those of the main picture of a HEIC or AVIF. A colour box goes by its type: `nclx` or `prof`."""
    meta = dict(walk(dict(walk(data))[b"meta"][4:]))
    about = dict(walk(meta[b"iprp"]))
    listed, links, position = list(walk(about[b"ipco"])), about[b"ipma"], 8
    id_size, step = 4 if links[0] else 2, 1 + (links[3] & 1)
    while int.from_bytes(links[position : position + id_size]) != int.from_bytes(meta[b"pitm"][4:]):
        position += id_size + 1 + step * links[position + id_size]
    starts = range(position + id_size + 1, len(links), step)[: links[position + id_size]]
    own = [listed[index - 1] for at in starts if (index := int.from_bytes(links[at : at + step]) % 2 ** (8 * step - 1))]
    own = own if b"colr" in dict(own) else [*(box for box in listed[::-1] if box[0] == b"colr"), *own]  # its tiles'
    return {bytes(body[:4]) if name == b"colr" else name: bytes(body) for name, body in own}


def cicp(found: dict[bytes, bytes]) -> tuple[int, int] | None:
    """A profile prevails over the code points, unless they are HDR's."""
    primaries, transfer = struct.unpack_from(">HH", found.get(b"nclx", b"nclx\0\2\0\2"), 4)
    is_stated = transfer in _HDR if found.keys() & {b"prof", b"rICC"} else {primaries, transfer} != {_UNSPECIFIED}
    return (primaries, transfer) if is_stated else None


def aperture(clap: Any, height: int, width: int) -> tuple[slice, slice]:
    """The rows and columns that a `clap` box says to show."""
    numbers = struct.unpack_from(">8i", clap)
    across, down, right, lower = (top / bottom for top, bottom in zip(numbers[::2], numbers[1::2], strict=True))
    top, left = max(int((height - down) / 2 + lower), 0), max(int((width - across) / 2 + right), 0)
    return slice(top, min(top + int(down), height)), slice(left, min(left + int(across), width))
