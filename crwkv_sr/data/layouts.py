"""Recognising what a folder given to `prepare` holds."""

import posixpath
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import scipy.io

from crwkv_sr.data.pairing import holds_pairs, marked_scale, pair_all, split_roles
from crwkv_sr.data.stored import Stored
from crwkv_sr.data.stores import Store, open_store
from crwkv_sr.errors import InputError

_SIDD_BLOCKS = ("ValidationGtBlocksSrgb", "ValidationNoisyBlocksSrgb")


@dataclass(frozen=True)
class Layout:
    """Named images. `read(name)` gives the target and, if `paired`, the input."""

    description: str
    names: list[str]
    read: Callable[[str], list[Stored]]
    paired: bool


def find_layout(source: Path, inputs: Path | None, scale: int | None, unpaired: bool) -> Layout:
    """Return the images at `source`, with their partners in `inputs` or, if their names say so, beside them."""
    if source.is_file() and source.stem in _SIDD_BLOCKS:
        return _sidd_blocks(source.parent)
    if any((source / f"{name}.mat").exists() for name in _SIDD_BLOCKS):
        return _sidd_blocks(source)
    store = open_store(source)
    if inputs is not None:
        other = open_store(inputs)
        return _pairs(store, store.names, other, _at_scale(other.names, scale, inputs), "paired folders")
    if unpaired or not holds_pairs(store.names):
        return Layout("plain images", store.names, lambda name: [_decode(store, name)], paired=False)
    targets, partners = split_roles(store.names)
    others = len(store.names) - len(targets) - len(partners)
    description = "pairs, going by their names" + (f"; {others} unmarked images left out" if others else "")
    return _pairs(store, targets, store, _at_scale(partners, scale, source), description)


def _decode(store: Store, name: str) -> Stored:
    return Stored.decode(store.read(name), store.describe(name))


def _at_scale(names: list[str], scale: int | None, folder: Path) -> list[str]:
    """Pick one scale out of inputs that come as X2, X3 and X4."""
    scales = {marked_scale(name) for name in names}
    if len(scales) == 1 or None in scales:
        return names
    if scale not in scales:
        raise InputError(f"{folder} has inputs at scales {sorted(filter(None, scales))}; choose one with --scale")
    return [name for name in names if marked_scale(name) == scale]


def _pairs(store: Store, targets: list[str], other: Store, partners: list[str], description: str) -> Layout:
    try:
        pairs = pair_all(targets, partners)
    except InputError as error:
        raise InputError(f"{other.root}: {error}") from None
    shared = posixpath.commonpath([posixpath.dirname(name) for name in targets])  # such as HR or gt
    short = {name.removeprefix(f"{shared}/"): name for name in targets}

    def read(name: str) -> list[Stored]:
        return [_decode(store, short[name]), _decode(other, pairs[short[name]])]

    return Layout(description, list(short), read, paired=True)


def _sidd_blocks(folder: Path) -> Layout:
    """SIDD's validation set: two arrays [images, blocks, H, W, 3], some 250 MB each."""
    arrays = []
    for variable in _SIDD_BLOCKS:
        path = folder / f"{variable}.mat"
        try:
            arrays.append(scipy.io.loadmat(str(path), variable_names=[variable])[variable])
        except Exception as error:  # SciPy raises half a dozen kinds for a broken file
            raise InputError(f"{path}: cannot read its variable {variable} ({error})") from None
        if arrays[-1].dtype != np.uint8 or arrays[-1].shape[4:] != (3,) or arrays[-1].shape != arrays[0].shape:
            raise InputError(f"{path}: expected uint8 [images, blocks, H, W, 3], the same in both files")
    places = {f"{i + 1:02d}_{j + 1:02d}": (i, j) for i, j in np.ndindex(arrays[0].shape[:2])}

    def read(name: str) -> list[Stored]:
        return [Stored(np.ascontiguousarray(array[places[name]])) for array in arrays]

    return Layout("SIDD's validation blocks", list(places), read, paired=True)
