"""Sharing out a user's pictures between training and validation, in a form that is quick to read."""

import math
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import numpy as np
from tqdm import tqdm

from ..atomic import replacing
from ..config import Options
from ..data import opacity
from ..data.parallel import ordered_map
from ..data.source import GT, LQ, Source
from ..errors import InputError

_SHARE_HELD_OUT = 0.15
_SMALLEST = 8  # pixels of input; anything less is left out
_PIECE = 192  # pixels of input
CACHE_MB = 1024


@dataclass(frozen=True)
class Split:
    train: Options  # keys of the two datasets
    val: Options
    sides: np.ndarray  # the shorter side of each input that is trained on


def split(source: Source, out: Path, *, held_out: int, held_side: int, pieces_mb: int) -> Split:
    """Write to `out` the middle of at most `held_out` pictures, and the list of the others.

    If those exceed the cache, every patch would cost a whole photo's decoding. Then `pieces_mb` of them are cut out.
    """
    rng, inputs = np.random.default_rng(0), source.sizes // source.scale
    held, trained = _hold_out(source, held_out, rng)
    sizes = np.minimum(inputs, held_side)
    middles = {index: [np.r_[(inputs[index] - sizes[index]) // 2, sizes[index]]] for index in held}
    val = _cut(source, middles, out / "held_out")

    depth = source.channels * source.bits // 8
    mb_per_input_pixel = depth * (source.scale**2 + (LQ in source.stores)) / 2**20
    if inputs[trained].prod(1).sum() * mb_per_input_pixel <= CACHE_MB:
        files = (source.names[GT][index] + Path(source.describe(GT, index)).suffix for index in sorted(trained))
        with replacing(out / "trained_on.txt") as file:
            file.write("".join(f"{_listable(name)}\n" for name in files).encode())
        return Split({"meta_info_file": str(out / "trained_on.txt")}, val, inputs[trained].min(1))

    sizes = np.minimum(inputs, _PIECE)
    grid = [(index, place) for index in trained for place in np.ndindex(*(inputs[index] // sizes[index]))]
    pieces: dict[int, list[np.ndarray]] = {}
    room = pieces_mb / mb_per_input_pixel
    for index, place in (grid[drawn] for drawn in rng.permutation(len(grid))):
        if (room := room - sizes[index].prod()) < 0:
            break
        pieces.setdefault(index, []).append(np.r_[place * sizes[index], sizes[index]])
    return Split(_cut(source, pieces, out / "pieces"), val, sizes[list(pieces)].min(1))


def _listable(name: str) -> str:
    """Percent-encoded if a line of UTF-8 cannot hold it as it is."""
    return name if name.isprintable() and name == name.strip() else quote(os.fsencode(name))


def _hold_out(source: Source, most: int, rng: np.random.Generator) -> tuple[list[int], list[int]]:
    """Pieces of one photo, as `prepare --crop` names them, stay on one side, or they would flatter the score."""
    usable = np.flatnonzero(source.sizes.min(1) >= _SMALLEST * source.scale).tolist()
    photos: dict[str, list[int]] = {}
    for index in usable:
        photos.setdefault(re.sub(r"_s\d{3,}$", "", source.names[GT][index]), []).append(index)
    groups = list(photos.values()) if len(photos) > 1 else [[index] for index in usable]
    if len(groups) < 2:
        least = _SMALLEST * source.scale
        raise InputError(f"{source.stores[GT].root}: it takes two pictures of {least} pixels or more, to hold one out")
    groups = [groups[drawn] for drawn in rng.permutation(len(groups))]
    count = min(math.ceil(len(groups) * _SHARE_HELD_OUT), most)
    held = [index for group in groups[:count] for index in rng.permutation(group)[: most // count].tolist()]
    return held, [index for group in groups[count:] for index in group]


def _cut(source: Source, boxes: dict[int, list[np.ndarray]], folder: Path) -> Options:
    """Save each picture's boxes (top, left, height and width, in the input's pixels), and return their roots."""
    shutil.rmtree(folder, ignore_errors=True)
    roots = {key: folder / key.removeprefix("dataroot_") for key in source.stores}
    for root in roots.values():
        root.mkdir(parents=True)

    def save(index: int) -> None:
        for key, picture in source.stored(index).items():
            for number, box in enumerate(boxes[index], 1):
                piece = opacity.cut(picture.pixels, tuple(box * source.scale), source.scale if key == LQ else 1)
                content, suffix = picture.holding(piece).encode()
                (roots[key] / f"{index + 1:04d}_s{number:03d}{suffix}").write_bytes(content)

    for _ in tqdm(ordered_map(save, boxes), f"Cutting {folder.name}", len(boxes), False, delay=2, disable=None):
        pass
    return {key: str(root) for key, root in roots.items()}
