"""TIFF directories, which are also what EXIF consists of, copied byte for byte.

Pillow would re-encode them: it turns non-ASCII text into question marks, changes field types, and moves a camera's
maker notes away from the offsets that they point to. An "EXIF block" here starts at its `II` or `MM`.
"""

import struct
from contextlib import suppress
from fractions import Fraction
from typing import Literal, NamedTuple, TypeGuard

from PIL.ExifTags import IFD
from PIL.ExifTags import Base as Tag

BYTE, SHORT, LONG, RATIONAL, UNDEFINED = 1, 3, 4, 5, 7
EMPTY = b"II*\0\x08\0\0\0" + bytes(6)
PREFIX = b"Exif\0\0"
RESOLUTION = (Tag.XResolution, Tag.YResolution, Tag.ResolutionUnit)

_INCHES_PER_UNIT = {2: 1, 3: 1 / 2.54}
_TYPE_SIZES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 8, 6: 1, 7: 1, 8: 2, 9: 4, 10: 8, 11: 4, 12: 8, 13: 4, 16: 8, 18: 8, 129: 1}
# The tags of a first directory that describe the picture; the others describe how one file stores its pixels.
DESCRIPTIVE = {
    *(Tag.DocumentName, Tag.ImageDescription, Tag.Make, Tag.Model, Tag.Orientation, Tag.PageName, Tag.Software),
    *(*RESOLUTION, Tag.DateTime, Tag.Artist, Tag.HostComputer, Tag.Copyright),
    *(Tag.WhitePoint, Tag.PrimaryChromaticities, Tag.Rating, Tag.RatingPercent, IFD.Exif, IFD.GPSInfo),
    *(Tag.XPTitle, Tag.XPComment, Tag.XPAuthor, Tag.XPKeywords, Tag.XPSubject),
}


class Field(NamedTuple):
    type: int
    value: bytes  # in the byte order of its block
    position: int = 0  # of its entry in the directory it was read from


def block_of(tag: object) -> bytes | None:
    """A library's EXIF, with or without JPEG's prefix, as a block."""
    return tag.removeprefix(PREFIX).removeprefix(PREFIX) or None if isinstance(tag, bytes) else None


def is_block(block: bytes | None) -> TypeGuard[bytes]:
    return block is not None and len(block) > 8 and block[:4] in (b"II*\0", b"MM\0*")


def byte_order(block: bytes | bytearray) -> Literal["<", ">"]:
    return ">" if block[:2] == b"MM" else "<"


def numbers(block: bytes | bytearray, kind: int, *values: int) -> Field:
    """A SHORT, LONG or RATIONAL (numerator, denominator) field for `block`."""
    return Field(kind, struct.pack(f"{byte_order(block)}{len(values)}{'H' if kind == SHORT else 'I'}", *values))


def integer(block: bytes, field: Field) -> int:
    return int.from_bytes(field.value, "big" if byte_order(block) == ">" else "little")


def read_directory(block: bytes, start: int | None = None) -> dict[int, Field]:
    """The fields of the first directory of a TIFF file or EXIF block, or of the one at `start`.

    Cameras and editors leave many a damaged entry: as viewers do, this reads those that are whole.
    """
    order, big = byte_order(block), b"+" in block[2:4]
    word, word_size, counter = ("Q", 8, "Q") if big else ("I", 4, "H")
    fields = {}
    with suppress(struct.error, OverflowError):
        start = struct.unpack_from(order + word, block, word_size)[0] if start is None else start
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


def descriptive(fields: dict[int, Field]) -> dict[int, Field]:
    return {tag: field for tag, field in fields.items() if tag in DESCRIPTIVE}


def says_something(block: bytes | None) -> bool:
    """Whether a block holds more than the orientation and the resolution."""
    return bool(read_directory(block or b"").keys() - {Tag.Orientation, *RESOLUTION})


def says_adobe_rgb(block: bytes | None) -> bool:
    fields = read_directory(block := block or b"")
    for tag in IFD.Exif, IFD.Interop:
        fields = read_directory(block, integer(block, fields[tag])) if tag in fields else {}
    return Tag.InteropIndex in fields and fields[Tag.InteropIndex].value.startswith(b"R03")


def orientation(block: bytes | None) -> int:
    """1..8. Viewers, too, show a picture with broken EXIF as it is stored."""
    field = read_directory(block or b"").get(Tag.Orientation)
    value = integer(block, field) if block and field else 1
    return value if value in range(1, 9) else 1


def resolution(block: bytes | None) -> tuple[float, float] | None:
    """Dots per inch, across and down."""
    block = block or b""
    fields = read_directory(block)
    try:
        inches = _INCHES_PER_UNIT[integer(block, fields[Tag.ResolutionUnit]) if Tag.ResolutionUnit in fields else 2]
        across, down = (Fraction(*struct.unpack(byte_order(block) + "2I", fields[tag].value)) for tag in RESOLUTION[:2])
    except (KeyError, ZeroDivisionError, struct.error):
        return None
    return float(across / inches), float(down / inches)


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


def rebuilt(file: bytes, fields: dict[int, Field], longest: int = 2**32) -> bytes | None:
    """A block of the camera, GPS and descriptive tags among a directory's `fields`, up to `longest` bytes each."""
    block = bytearray(b"MM\0*\0\0\0\0" if byte_order(file) == ">" else b"II*\0\0\0\0\0")

    def copy(fields: dict[int, Field], *children: int) -> Field:
        for tag in fields.keys() & children:
            below = (IFD.Interop,) if tag == IFD.Exif else ()
            fields[tag] = copy(read_directory(file, integer(file, fields[tag])), *below)
        return append_directory(block, {tag: field for tag, field in fields.items() if len(field.value) <= longest})

    fields = descriptive(fields)
    description = fields.get(Tag.ImageDescription)
    if description and (description.value.startswith((b'{"shape":', b"ImageJ=")) or b"<OME" in description.value):
        del fields[Tag.ImageDescription]  # scientific writers keep the old array's layout here, and readers obey it
    block[4:8] = copy(fields, IFD.Exif, IFD.GPSInfo).value
    return bytes(block) if fields else None


def updated(block: bytes | None, height: int, width: int, turn: int, dpi: tuple[float, float] | None) -> bytes | None:
    """A block that states this orientation, this resolution if one is given, and this size if it stated any."""
    source = block if is_block(block) else EMPTY
    patched, first = bytearray(source), read_directory(source)
    fields = first | (read_directory(source, integer(source, first[IFD.Exif])) if IFD.Exif in first else {})
    sizes = {Tag.ImageLength: height, Tag.ImageWidth: width, Tag.ExifImageHeight: height, Tag.ExifImageWidth: width}
    for tag, size in sizes.items():
        if tag in fields and integer(source, fields[tag]) != size:
            struct.pack_into(byte_order(source) + "HHII", patched, fields[tag].position, tag, LONG, 1, size)

    changes: dict[int, Field] = {Tag.Orientation: numbers(source, SHORT, turn)} if turn != orientation(source) else {}
    stated = resolution(source)
    if dpi and not (stated and all(abs(old - new) < 0.03 for old, new in zip(stated, dpi, strict=True))):
        for tag, dots in zip(RESOLUTION[:2], dpi, strict=True):
            changes[tag] = numbers(source, RATIONAL, *Fraction(dots).limit_denominator(400).as_integer_ratio())
        changes[Tag.ResolutionUnit] = numbers(source, SHORT, 2)
    result = bytes(patched)
    if changes:
        return _with_first_directory(result, read_directory(result) | changes)
    return None if result == EMPTY else result


def without_orientation(block: bytes) -> bytes:
    fields = read_directory(block)
    return _with_first_directory(block, fields) if fields.pop(Tag.Orientation, None) else block


def _with_first_directory(block: bytes, fields: dict[int, Field]) -> bytes:
    """The new directory goes at the end, so that nothing moves, and leads on to the thumbnail's as the old one did."""
    result = bytearray(block)
    result[4:8] = append_directory(result, fields).value
    with suppress(struct.error):
        (start,) = struct.unpack_from(byte_order(block) + "I", block, 4)
        (entries,) = struct.unpack_from(byte_order(block) + "H", block, start)
        (result[-4:],) = struct.unpack_from("4s", block, start + 2 + 12 * entries)
    return bytes(result)
