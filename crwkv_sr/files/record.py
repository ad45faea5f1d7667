"""The note at the end of each result that says what made it.

It is written with the file and travels with it, so neither an interruption nor a move can part the two. It is three
hashes, each of which covers the input's content: it names no file, model or setting, and links no two pictures.
"""

import hashlib
import os
import re
import struct
from pathlib import Path
from typing import BinaryIO

import torch

from crwkv_sr.checkpoints.loading import description_of
from crwkv_sr.images.formats import codec
from crwkv_sr.inference.recipe import Network, Steps

ALGORITHM = 2  # raise it with any change that makes another result of the same input, weights and settings

_MARK = b"crwkv-sr:1:"
_DIGITS = 24
_NOTE = re.compile(_MARK + rb"([0-9a-f]{24})" * 3)
_TAIL, _BLOCK = 128, 2**20  # bytes: at a file's end that hold the note, and that are read at a time


def _hash(*parts: bytes, file: BinaryIO | None = None, length: int = 2**63) -> bytes:
    digest = hashlib.sha256(b"".join([_MARK, *parts]))
    while file and (block := file.read(min(_BLOCK, length - file.tell()))):
        digest.update(block)
    return digest.hexdigest()[:_DIGITS].encode()


def _model(net: Network) -> bytes:
    """The same for a model under any name, and different once it has been trained on."""
    state, about = sorted(net.state_dict().items()), description_of(net)
    weights = (_hash(name.encode(), value.cpu().flatten().view(torch.uint8).numpy().tobytes()) for name, value in state)
    return _hash(repr((about.classes, about.normalisation, about.value_range)).encode(), *weights)


def _find(file: BinaryIO) -> tuple[re.Match[bytes] | None, int]:
    """The note, and where its last hash starts."""
    start = file.seek(max(file.seek(0, 2) - _TAIL, 0))
    note = _NOTE.search(file.read())
    file.seek(0)
    return note, start + note.start(3) if note else 0


def is_result(path: Path) -> bool:
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        return _find(file)[0] is not None


def _append(file: BinaryIO, note: bytes, kind: str) -> None:
    """In a place that viewers pass over. The PNG chunk's name says that an editor must drop it with the pixels."""
    file.seek(-12 if kind == "PNG" else 0, 2)
    if kind == "PNG":
        file.write(codec(kind).chunk(b"crWK", note) + codec(kind).chunk(b"IEND"))
    elif kind == "WEBP":
        codec(kind).finish(file, codec(kind).chunk(b"CRWK", note))
    elif kind in ("HEIC", "AVIF", "MP4", "MOV"):
        file.write(struct.pack(">I4s", 8 + len(note), b"free") + note)
    else:
        void = bytes([0xEC, 128 + len(note)])
        file.write({"MKV": void + note, "WEBM": void + note, "HTML": b"<!--%s-->" % note}.get(kind, note))


class Record:
    def __init__(self, source: Path, steps: Steps, known: dict[Network, bytes], *output_settings: object) -> None:
        """Whatever has an effect on the result counts, but for the device. `known` keeps the models' hashes."""
        how = ALGORITHM, steps.size, steps.settings.decisive(), output_settings
        with source.open("rb") as file:
            self._source = _hash(file=file)
        known |= {net: _model(net) for net in steps.networks if net not in known}
        self._recipe = _hash(self._source, *(known[net] for net in steps.networks), repr(how).encode())

    def seal(self, file: BinaryIO, kind: str) -> None:
        """Add the note to a result that has been written."""
        note, end = _MARK + self._source + self._recipe, file.seek(0, 2)
        _append(file, note + b"0" * _DIGITS, kind)
        content = _hash(length=_find(file)[1], file=file)
        file.truncate(end)
        _append(file, note + content, kind)

    def objection(self, path: Path) -> str | None:
        """Why an existing file is not this result, or None if it is."""
        with path.open("rb") as file:
            note, length = _find(file)
            if note is None:
                return "has no record of what made it"
            if note[1] != self._source:
                return "was made from another input"
            if note[2] != self._recipe:
                return "was made with another model or other settings, or by another version"
            return None if note[3] == _hash(file=file, length=length) else "has been changed since it was made"
