"""The `meta_info_file` option: a list of images, one to a line, as people and their tools write it."""

import json
import os
import posixpath
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote_to_bytes

from crwkv_sr import images
from crwkv_sr.data.pairing import listing
from crwkv_sr.errors import InputError

_SUFFIX = rf"(?i:{'|'.join(map(re.escape, images.SUFFIXES))})"
# BasicSR's ` (480,480,3) 1`. A lone number in brackets is part of a name, unless it follows the suffix.
_SHAPE = re.compile(rf"(?P<file>.*{_SUFFIX})\s+\(\d[\d, ]*\).*|(?P<name>.*?)\s+\(\d+(, ?\d+)+\)[\s\d]*")


def listed(path: Path, root: Path, present: list[str]) -> list[str]:
    """Return those of the names `present` under `root` that the file lists, in its order."""
    try:
        data = path.read_bytes()
        lines = [line.strip() for line in data.decode(json.detect_encoding(data)).splitlines() if line.strip()]
    except OSError as error:
        raise InputError(f"meta_info_file: cannot read {path} ({error.strerror})") from None
    except UnicodeError:
        raise InputError(f"meta_info_file: {path} is neither UTF-8 nor UTF-16; save it as one of them") from None
    known = {_plain(name): name for name in present} | {name: name for name in present}
    names = {line: next((known[name] for name in _readings(line, root) if name in known), None) for line in lines}
    if missing := [line for line, name in names.items() if name is None]:
        raise InputError(f"meta_info_file: {path} lists {listing(missing)}, which {root} lacks")
    if not lines:
        raise InputError(f"meta_info_file: {path} is empty")
    return [str(names[line]) for line in lines]


def _plain(name: str) -> str:
    return posixpath.normpath(unicodedata.normalize("NFC", name).replace("\\", "/"))


def _readings(line: str, root: Path) -> Iterator[str]:
    """The names that a line may stand for, the most literal first."""
    shaped = _SHAPE.fullmatch(line)
    for text in (line, (shaped["file"] or shaped["name"]) if shaped else line.strip('"')):
        for name in (re.sub(rf"{_SUFFIX}$", "", text), text):
            yield from (name, _plain(name))
            # As `find` and `dir /s /b` give it: from the working directory, or in full.
            yield _plain(os.path.abspath(_plain(name))).removeprefix(f"{_plain(os.path.abspath(root))}/")
    yield re.sub(rf"{_SUFFIX}$", "", os.fsdecode(unquote_to_bytes(line)))  # a name that no line can hold as it is
