"""TIFF directories, which are also what EXIF consists of, copied byte for byte.

Pillow would re-encode them: it turns non-ASCII text into question marks, changes field types, and moves a camera's
maker notes away from the offsets that they point to. An "EXIF block" here starts at its `II` or `MM`.
"""

import struct
from contextlib import suppress
from typing import Literal, NamedTuple

from PIL.ExifTags import IFD
from PIL.ExifTags import Base as Tag

BYTE, SHORT, LONG, RATIONAL, UNDEFINED = 1, 3, 4, 5, 7
EMPTY = b"II*\0\x08\0\0\0" + bytes(6)

_TYPE_SIZES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 8, 6: 1, 7: 1, 8: 2, 9: 4, 10: 8, 11: 4, 12: 8, 13: 4, 16: 8, 18: 8, 129: 1}
# The tags of a first directory that describe the picture; the others describe how one file stores its pixels.
_DESCRIPTIVE = {
    *(Tag.DocumentName, Tag.ImageDescription, Tag.Make, Tag.Model, Tag.Orientation, Tag.PageName, Tag.Software),
    *(Tag.XResolution, Tag.YResolution, Tag.ResolutionUnit, Tag.DateTime, Tag.Artist, Tag.HostComputer, Tag.Copyright),
    *(Tag.WhitePoint, Tag.PrimaryChromaticities, Tag.Rating, Tag.RatingPercent, IFD.Exif, IFD.GPSInfo),
    *(Tag.XPTitle, Tag.XPComment, Tag.XPAuthor, Tag.XPKeywords, Tag.XPSubject),
}


class Field(NamedTuple):
    type: int
    value: bytes  # in the byte order of its block
    position: int = 0  # of its entry in the directory it was read from


def byte_order(block: bytes | bytearray) -> Literal["<", ">"]:
    return ">" if block[:2] == b"MM" else "<"


def numbers(block: bytes | bytearray, kind: int, *values: int) -> Field:
    """A SHORT, LONG or RATIONAL (numerator, denominator) field for `block`."""
    return Field(kind, struct.pack(f"{byte_order(block)}{len(values)}{'H' if kind == SHORT else 'I'}", *values))


def integer(block: bytes, field: Field) -> int:
    return int.from_bytes(field.value, "big" if byte_order(block) == ">" else "little")


def read_directory(block: bytes, pointer: Field | None = None) -> dict[int, Field]:
    """The fields of the first directory of a TIFF file or EXIF block, or of the one that `pointer` leads to.

    Cameras and editors leave many a damaged entry: as viewers do, this reads those that are whole.
    """
    order, big = byte_order(block), b"+" in block[2:4]
    word, word_size, counter = ("Q", 8, "Q") if big else ("I", 4, "H")
    fields = {}
    with suppress(struct.error, OverflowError):
        start = integer(block, pointer) if pointer else struct.unpack_from(order + word, block, word_size)[0]
        (entries,) = struct.unpack_from(order + counter, block, start)
        first, step = start + struct.calcsize(counter), 4 + 2 * word_size
        budget = len(block)  # honest fields do not share their bytes
        for position in range(first, first + entries * step, step):
            tag, kind, count, offset = struct.unpack_from(f"{order}HH2{word}", block, position)
            size = count * _TYPE_SIZES.get(kind, 0)
            offset = offset if size > word_size else position + step - word_size
            if 0 < size <= min(budget, len(block) - offset):
                fields[tag] = Field(kind, block[offset : offset + size], position)
                budget -= size
    return fields


def descriptive_fields(block: bytes) -> dict[int, Field]:
    return {tag: field for tag, field in read_directory(block).items() if tag in _DESCRIPTIVE}


def append_directory(block: bytearray, fields: dict[int, Field]) -> Field:
    """Add a directory at the end of `block` and return a pointer to it."""
    order, entries = byte_order(block), []
    for tag, (kind, value, _) in sorted(fields.items()):
        count = len(value) // _TYPE_SIZES[kind]
        if len(value) > 4:
            value = struct.pack(order + "I", _append(block, value))
        entries.append(struct.pack(order + "HHI4s", tag, kind, count, value))
    return numbers(block, LONG, _append(block, struct.pack(order + "H", len(entries)) + b"".join(entries) + bytes(4)))


def _append(block: bytearray, value: bytes) -> int:
    block += bytes(len(block) % 2) + value  # offsets must be even
    return len(block) - len(value)


def from_tiff(file: bytes) -> bytes:
    """The camera, GPS and descriptive tags of a TIFF file, as an EXIF block."""
    block = bytearray(b"MM\0*\0\0\0\0" if byte_order(file) == ">" else b"II*\0\0\0\0\0")

    def copy(fields: dict[int, Field], *children: int) -> Field:
        for tag in fields.keys() & children:
            below = (IFD.Interop,) if tag == IFD.Exif else ()
            fields[tag] = copy(read_directory(file, fields[tag]), *below)
        return append_directory(block, fields)

    fields = descriptive_fields(file)
    description = fields.get(Tag.ImageDescription)
    if description and (description.value.startswith(b'{"shape":') or b"<OME" in description.value):
        del fields[Tag.ImageDescription]  # scientific writers keep the old array's layout here, and readers obey it
    block[4:8] = copy(fields, IFD.Exif, IFD.GPSInfo).value
    return bytes(block)


def with_size(block: bytes, height: int, width: int) -> bytes:
    """An EXIF block with its record of the image's size, where it has one, brought up to date."""
    first = read_directory(block)
    fields = first | (read_directory(block, first[IFD.Exif]) if IFD.Exif in first else {})
    sizes = {Tag.ImageLength: height, Tag.ImageWidth: width, Tag.ExifImageHeight: height, Tag.ExifImageWidth: width}
    patched = bytearray(block)
    for tag, size in sizes.items():
        if tag in fields and integer(block, fields[tag]) != size:
            struct.pack_into(byte_order(block) + "HHII", patched, fields[tag].position, tag, LONG, 1, size)
    return bytes(patched)
