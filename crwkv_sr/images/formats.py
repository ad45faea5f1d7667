"""The formats, and what each can hold."""

import re
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType


@dataclass(frozen=True)
class Format:
    suffixes: tuple[str, ...]  # the usual one first
    magic: bytes  # a pattern that a file's first bytes match
    quality: int | None = None  # the default, if the format is lossy
    bits: int = 8  # of the deepest array that it takes; with 64 it also takes signed values, and any number of bands
    hdr: bool = False  # whether it can say that its values are PQ or HLG
    max_side: int = 2**31 - 1
    max_bytes: int = 2**63


FORMATS = {
    "PNG": Format((".png",), rb"\x89PNG", bits=16, hdr=True),
    "JPEG": Format((".jpg", ".jpeg", ".jpe", ".jfif"), rb"\xff\xd8\xff", quality=95, max_side=65_500),
    "WEBP": Format((".webp",), rb"RIFF....WEBP", quality=95, max_side=16_383),
    "TIFF": Format((".tif", ".tiff"), rb"II[*+]\0|MM\0[*+]|II\0\*|MM\*\0", bits=64, max_bytes=4 * 10**9),
    "BMP": Format((".bmp",), rb"BM", max_bytes=4 * 10**9),
    "AVIF": Format((".avif",), rb"....ftyp(....){0,8}avi[fs]", quality=90, bits=16, hdr=True, max_side=16_384),
    "HEIC": Format((".heic", ".heif", ".hif"), rb"....ftyp(he[iv].|m[is]f1)", 70, 16, hdr=True, max_side=32_768),
    "NPY": Format((".npy",), rb"\x93NUMPY", bits=64),
}
SUFFIXES = frozenset(suffix for entry in FORMATS.values() for suffix in entry.suffixes)
IN_WORDS = "PNG, JPEG, WebP, TIFF, BMP, HEIC or AVIF"


def by_content(data: bytes) -> str | None:
    return next((kind for kind, entry in FORMATS.items() if re.match(entry.magic, data, re.DOTALL)), None)


def by_suffix(suffix: str) -> str | None:
    return next((kind for kind, entry in FORMATS.items() if suffix.lower() in entry.suffixes), None)


def codec(kind: str) -> ModuleType:
    """The module with `read(data) -> Picture` and `write(pixels, metadata, quality) -> bytes` for this format."""
    return import_module(f"crwkv_sr.images.{kind.lower()}")
