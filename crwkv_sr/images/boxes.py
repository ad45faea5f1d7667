"""The boxes of which HEIC, AVIF, MP4, JPEG XL and JPEG 2000 consist."""

import struct
from collections.abc import Iterator
from typing import Any

_UNSPECIFIED = 2


def walk(data: Any) -> Iterator[tuple[bytes, memoryview]]:
    """Each box's name and content. The decoders would make up what is missing of one."""
    rest = memoryview(data)
    while len(rest) >= 8 and (name := bytes(rest[4:8])).strip().isalnum():
        size, start = int.from_bytes(rest[:4]) or len(rest), 8
        size, start = (int.from_bytes(rest[8:16]), 16) if size == 1 else (size, start)
        if not start <= size <= len(rest):
            raise OSError("its end is missing")
        yield name, rest[start:size]
        rest = rest[size:]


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
    return {bytes(body[:4]) if name == b"colr" else name: bytes(body) for name, body in own}


def cicp(found: dict[bytes, bytes]) -> tuple[int, int] | None:
    codes = struct.unpack_from(">HH", found[b"nclx"], 4) if b"nclx" in found else None
    return None if codes == (_UNSPECIFIED, _UNSPECIFIED) else codes  # type: ignore[return-value]


def aperture(clap: Any, height: int, width: int) -> tuple[slice, slice]:
    """The rows and columns that a `clap` box says to show."""
    numbers = struct.unpack_from(">8i", clap)
    across, down, right, lower = (top / bottom for top, bottom in zip(numbers[::2], numbers[1::2], strict=True))
    top, left = max(int((height - down) / 2 + lower), 0), max(int((width - across) / 2 + right), 0)
    return slice(top, min(top + int(down), height)), slice(left, min(left + int(across), width))
