"""Finding and reading files."""

import io
import mmap
import os
from pathlib import Path
from typing import Any, BinaryIO

from crwkv_sr.errors import InputError
from crwkv_sr.images.formats import SUFFIXES

Source = bytes | Path  # a file's content, or a file that may be too long to hold

_STRAY_FOLDERS = frozenset({"__MACOSX", "@eaDir", "$RECYCLE.BIN"})


def find_files(folder: str | os.PathLike[str]) -> list[Path]:
    """Return the files anywhere under `folder`, sorted. Hidden entries are passed over."""
    if not Path(folder).is_dir():
        raise InputError(f"{folder}: no such folder")

    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename}: {error.strerror}")

    found: list[Path] = []
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        here = Path(parent)
        above = {path.resolve() for path in (here, *here.parents)} if folders else set()  # a link may lead back up
        folders[:] = [
            name
            for name in folders
            if not name.startswith(".") and name not in _STRAY_FOLDERS and (here / name).resolve() not in above
        ]
        found += [here / name for name in files if not name.startswith(".")]
    return sorted(found)


def find_images(folder: str | os.PathLike[str]) -> list[Path]:
    """Return those of `find_files` that are named as images of a format that can be read."""
    return [path for path in find_files(folder) if path.suffix.lower() in SUFFIXES]


def read_bytes(path: str | os.PathLike[str], count: int = -1) -> bytes:
    """Return a file's content, or the first `count` bytes of it, or raise an InputError that names it."""
    try:
        with open(path, "rb") as file:
            return file.read(count)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def opened(source: Source) -> BinaryIO:
    return source.open("rb") if isinstance(source, Path) else io.BytesIO(source)


def mapped(source: Source) -> Any:
    """The content, of which only those parts are read that are looked at."""
    with opened(source) as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if isinstance(source, Path) else source
