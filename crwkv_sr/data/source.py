"""One collection of images: listed, paired, checked and, as far as memory allows, kept decoded."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from crwkv_sr import images
from crwkv_sr.data import opacity, pixels
from crwkv_sr.data.degradations import build_steps, check_bands
from crwkv_sr.data.lists import listed
from crwkv_sr.data.pairing import holds_pairs, pair_all, pair_names, size_fault, split_roles
from crwkv_sr.data.parallel import ordered_map
from crwkv_sr.data.stored import Stored, for_training, opened
from crwkv_sr.data.stores import Store, locate, open_store
from crwkv_sr.errors import InputError
from crwkv_sr.images.picture import Picture
from crwkv_sr.inference.values import checked_range

GT, LQ = "dataroot_gt", "dataroot_lq"
Sides = dict[str, np.ndarray]


class _Examined(NamedTuple):
    size: tuple[int, int]  # of the target's opaque part
    box: opacity.Box | None
    bits: int  # of what `sides` gives
    ordinary: bool
    as_stored: bool  # whether they are PNGs whose own values `sides` gives
    decoded: dict[float, Sides]  # at each zoom


class Source:
    """Targets with inputs, targets with a degradation, or inputs alone. GT and LQ name the two sides.

    Without `channels` its pictures are RGB, or have as many bands as the first. `luma` turns RGB into its Y.
    """

    def __init__(self, opt: Mapping[str, Any], scale: int, channels: int | None, *, luma: bool = False) -> None:
        opt = {key: value for key, value in opt.items() if value is not None}
        if GT not in opt and (LQ not in opt or "degradation" in opt):
            raise InputError(f"{GT} is missing")
        if (LQ in opt) == ("degradation" in opt):
            raise InputError(f"give either {LQ} or a degradation, which makes the inputs from {GT}")
        self.scale, self.value_range, self._luma = scale, checked_range(opt.get("value_range")), luma
        self.steps = build_steps(opt["degradation"], scale) if "degradation" in opt else []
        self.stores = {side: _open_side(side, opt[side]) for side in (GT, LQ) if side in opt}
        self.names = _list_names(self.stores, opt)
        self.channels = channels or self._first_channels()
        check_bands(self.steps, self.channels)
        self.sizes = np.zeros((len(self), 2), np.int64)  # of the targets' opaque parts; known after `survey`
        self.ordinary = np.zeros(len(self), bool)  # 8 bits that stand for 0..1, with nothing missing
        self._as_stored = np.zeros(len(self), bool)
        self._boxes: dict[int, opacity.Box] = {}
        self.bits = 8
        self.cached_bytes = 0
        self._cache: dict[tuple[int, float], Sides] = {}

    def __len__(self) -> int:
        return len(next(iter(self.names.values())))

    def describe(self, side: str, index: int) -> str:
        """Return the path to show for an image."""
        return self.stores[side].describe(self.names[side][index])

    def stored(self, index: int) -> dict[str, Stored]:
        """Return the opaque part of each side, with the values that its file holds."""
        sides = {side: Stored.decode(*self._file(side, index), self.channels) for side in self.stores}
        return self._usable(sides, self._boxes.get(index))

    def sides(self, index: int, zoom: float = 1, rows: int | None = None) -> Sides:
        """Return each side's [H, W, channels] pixels in a network's range, reduced if `zoom` is under 1.

        What lies below the target's first `rows` may be left out. The arrays may be shared: do not write to them.
        """
        if (index, zoom) in self._cache:
            return self._cache[index, zoom]
        if zoom < 1:
            return _shrunk(self.sides(index), zoom)
        if rows is None or index in self._boxes or not self._as_stored[index]:
            return self._mapped(self.stored(index))
        tops = {side: images.decode_top(*self._file(side, index), rows // self._step(side)) for side in self.stores}
        return {side: self._in_colours(top) for side, top in tops.items()}

    def _file(self, side: str, index: int) -> tuple[bytes, str]:
        return self.stores[side].read(self.names[side][index]), self.describe(side, index)

    def _step(self, side: str) -> int:
        """How many of the target's pixels make one of this side's."""
        return self.scale if side == LQ else 1

    def _first_channels(self) -> int:
        with suppress(InputError):  # the survey names it
            picture = opened(*self._file(next(iter(self.stores)), 0))
            if picture.header.channels not in (1, 3) and (count := Stored.of(picture).pixels.shape[2]) not in (1, 3):
                return count
        return 3

    def _in_colours(self, image: np.ndarray) -> np.ndarray:
        if self._luma:
            return pixels.luma(pixels.with_channels(image, 3 if image.shape[2] > 2 else 1))
        return pixels.with_channels(image, self.channels)

    def _usable(self, sides: dict[str, Stored], box: opacity.Box | None) -> dict[str, Stored]:
        cuts = {side: opacity.cut(picture.pixels, box, self._step(side)) for side, picture in sides.items()}
        if len(cuts) == 2:
            cuts[GT] = pixels.crop_to_multiple(cuts[GT], self.scale)
        return {side: picture.holding(self._in_colours(cuts[side])) for side, picture in sides.items()}

    def _mapped(self, sides: dict[str, Stored]) -> Sides:
        order = [side for side in (LQ, GT) if side in sides]
        mapped = for_training([sides[side] for side in order], self.value_range)
        return dict(zip(order, mapped, strict=True))

    def survey(self, budget: int, zooms: list[float]) -> list[str]:
        """Read every image once; return a line for each fault. Keep `budget` bytes of them decoded, at all `zooms`.

        The cache is filled here and never later, so that forked loader workers share its pages.
        """

        def examine(index: int) -> _Examined | str:
            try:
                return self._examine(index, None if full else zooms)
            except InputError as error:
                return str(error)

        faults, full = [], budget <= 0
        results = ordered_map(examine, range(len(self)))
        for index, result in enumerate(tqdm(results, "Checking images", len(self), False, delay=2, disable=None)):
            if isinstance(result, str):
                faults.append(result)
                continue
            self.sizes[index], self.ordinary[index] = result.size, result.ordinary
            self._as_stored[index], self.bits = result.as_stored, max(self.bits, result.bits)
            if result.box:
                self._boxes[index] = result.box
            size = sum(image.nbytes for sides in result.decoded.values() for image in sides.values())
            full = full or self.cached_bytes + size > budget
            if not full:
                self._cache |= {(index, zoom): sides for zoom, sides in result.decoded.items()}
                self.cached_bytes += size
        return faults

    def _examine(self, index: int, zooms: list[float] | None) -> _Examined:
        """Unless `zooms` is None, it decodes what to cache."""
        files, pictures, whole = {}, {}, {}
        for side in self.stores:
            with _blaming(side):
                files[side] = self._file(side, index)
                pictures[side] = opened(*files[side])
        sizes = [(picture.header.height, picture.header.width) for picture in pictures.values()]
        if len(sizes) == 2 and (fault := size_fault(sizes[0], sizes[1], self.scale)):
            raise InputError(f"{LQ}: {self.describe(LQ, index)} {fault}")
        ordinary = self.value_range is None and all(map(_is_ordinary, pictures.values()))
        pngs = all(picture.header.format == "PNG" for picture in pictures.values())  # checked and read in part
        unseen = zooms is None and ordinary and pngs and not any(p.header.alpha for p in pictures.values())
        for side, picture in pictures.items():
            with _blaming(side):
                if unseen:
                    images.verify(*files[side])
                else:
                    whole[side] = Stored.of(picture, self.channels)
                self._check_bands(picture.header.channels if unseen else whole[side].pixels.shape[2], files[side][1])
        box = opacity.opaque_box(list(whole.values()), self.scale) if GT in whole else None
        if unseen or (box and not box[2]):
            return _Examined(box[2:] if box else sizes[0], box, 8, ordinary, ordinary, {})
        with _blaming(f"{LQ}: {self.describe(LQ, index)}" if LQ in whole else GT):
            sides = self._mapped(usable := self._usable(whole, box))
        as_stored = pngs and all(
            x.dtype.kind == "u" and np.may_share_memory(x, usable[side].pixels) for side, x in sides.items()
        )
        decoded = {1.0: sides} | {zoom: _shrunk(sides, zoom) for zoom in zooms or () if zoom < 1}
        bits = 8 * max(image.itemsize for image in sides.values())
        return _Examined(box[2:] if box else sizes[0], box, bits, ordinary, as_stored, {} if zooms is None else decoded)

    def _check_bands(self, count: int, path: str) -> None:
        if count != self.channels and not {count, self.channels} <= {1, 3}:
            wanted = {1: "grey", 3: "RGB"}.get(self.channels, f"{self.channels} bands")
            raise InputError(f"{path} has {count} band{'s' * (count > 1)}, but the set is read as {wanted}")

    def smaller_than(self, side: float, what: str) -> list[str]:
        """Return a line for each readable target with a side under `side` pixels."""
        return [
            f"{GT}: {'the opaque part of ' * (index in self._boxes)}{self.describe(GT, index)} "
            f"is {width} x {height}, smaller than {what}"
            for index, (height, width) in enumerate(self.sizes.tolist())
            if GT in self.stores and (height or index in self._boxes) and min(height, width) < math.ceil(side)
        ]


def _is_ordinary(picture: Picture) -> bool:
    return picture.header.bits == 8 and picture.metadata.nodata is None


def _shrunk(sides: Sides, zoom: float) -> Sides:
    return {side: pixels.shrink(image, zoom) for side, image in sides.items()}


@contextmanager
def _blaming(where: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


def _open_side(side: str, path: Path) -> Store:
    with _blaming(side):
        return open_store(locate(path))


def _list_names(stores: dict[str, Store], opt: Mapping[str, Any]) -> dict[str, list[str]]:
    names = {side: store.names for side, store in stores.items()}
    if len(stores) == 2 and stores[GT].root.samefile(stores[LQ].root):
        names[GT], names[LQ] = split_roles(names[GT])
        if not names[GT]:
            raise InputError(f"{GT} and {LQ} are one folder, but no name there marks a target (as _mean or _GT do)")
    elif GT in stores and "meta_info_file" not in opt and holds_pairs(names[GT]):
        root = stores[GT].root
        raise InputError(f"{GT}: {root} holds inputs as well as targets; name the targets' folder, or it as {LQ} too")
    first = next(iter(stores))
    if "meta_info_file" in opt:
        names[first] = listed(locate(opt["meta_info_file"]), stores[first].root, names[first])
    if len(stores) == 2:
        pair = pair_names if "meta_info_file" in opt else pair_all
        try:
            pairs = pair(names[GT], names[LQ], opt["filename_tmpl"])
        except InputError as error:
            raise InputError(f"{LQ}: {error} (targets in {stores[GT].root}, inputs in {stores[LQ].root})") from None
        names[LQ] = [pairs[name] for name in names[GT]]
    return names
