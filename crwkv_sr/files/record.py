"""The note at the end of each result that says what made it.

It is written with the file and travels with it, so neither an interruption nor a move can part the two. It is three
hashes, each of which covers the input's content: it names no file, model or setting, and links no two pictures.
"""

import hashlib
from functools import lru_cache

import torch

from crwkv_sr.images.formats import codec
from crwkv_sr.inference.recipe import Network, Steps

_MARK = b"crwkv-sr:1:"
_DIGITS = 24


def _hash(*parts: bytes | memoryview) -> bytes:
    digest = hashlib.sha256(_MARK)
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:_DIGITS].encode()


@lru_cache(maxsize=8)
def _weights(net: Network) -> bytes:
    """The same for a model under any name, and different once a checkpoint has been trained on."""
    state = sorted(net.state_dict().items())
    return _hash(*(name.encode() + value.cpu().flatten().view(torch.uint8).numpy().tobytes() for name, value in state))


class Record:
    def __init__(self, source: bytes, steps: Steps, *output_settings: object) -> None:
        """Whatever has an effect on the result counts, but for the device."""
        how = steps.size, steps.settings.decisive()
        self._source = _hash(source)
        self._recipe = _hash(self._source, *map(_weights, steps.networks), repr((how, output_settings)).encode())

    def sealed(self, data: bytes, kind: str) -> bytes:
        """An encoded result with the note added, in a place that viewers pass over."""
        note = _MARK + self._source + self._recipe
        draft = codec(kind).append(data, note + bytes(_DIGITS))
        return codec(kind).append(data, note + _hash(memoryview(draft)[: draft.rindex(note) + len(note)]))

    def objection(self, data: bytes) -> str | None:
        """Why an existing file is not this result, or None if it is."""
        start = data.rfind(_MARK)
        source, recipe, content = (start + len(_MARK) + part * _DIGITS for part in range(3))
        if start < 0:
            return "has no record of what made it"
        if data[source:recipe] != self._source:
            return "was made from another input"
        if data[recipe:content] != self._recipe:
            return "was made with another model or other settings"
        if data[content : content + _DIGITS] != _hash(memoryview(data)[:content]):
            return "has been changed since it was made"
        return None
