"""RestorationDataset: folders or LMDBs, paired or degraded on the fly, alone or mixed."""

import os
import zlib
from collections.abc import Mapping
from functools import partial
from typing import Any

import cv2
import numpy as np
import torch
from torch.utils.data import Dataset, get_worker_info

from crwkv_sr.config import Options
from crwkv_sr.config.types import several
from crwkv_sr.data import pixels
from crwkv_sr.data.degradations import for_testing, is_unclipped
from crwkv_sr.data.patches import Patches
from crwkv_sr.data.source import GT, LQ, Source
from crwkv_sr.data.stored import Stored, degraded
from crwkv_sr.errors import InputError, refusal
from crwkv_sr.images.pixels import peak

_CHANNELS = {"rgb": None, "grey": 1, "gray": 1, "y": 3, "y8": 1}


class RestorationDataset(Dataset[dict[str, Any]]):
    """Items are {lq, gt: [C, H, W] float32 in a network's 0..1, lq_path, gt_path}; docs/data.md lists the options.

    Building it reads every image once, and raises an InputError with a line for each fault. In training, the index
    may be (index, seed, gt_size), which then decides the sample wholly. Test inputs are seeded by the image's name.
    """

    def __init__(self, opt: dict[str, Any]) -> None:
        self.opt = opt
        given, entries = _settings(opt)
        self.scale, self.seed, self.color = given["scale"], given["seed"], given["color"]
        ranged = ({**entry, "value_range": given["value_range"]} for entry in entries)
        self.sources = [Source(entry, self.scale, _CHANNELS[self.color], luma=self.color == "y8") for entry in ranged]
        if len(counts := sorted({source.channels for source in self.sources})) > 1:
            raise InputError(f"sources: some have {counts[0]} channels and some {counts[-1]}")
        self.channels = 1 if self.color == "y" else counts[0]
        self.mean, self.std = self._per_channel(given, "mean"), self._per_channel(given, "std")
        self.patches: list[Patches] = []
        self._draws = 0
        faults = self._set_up_training(given, entries) if given.get("phase") == "train" else self._set_up_testing()
        if faults:
            raise refusal(faults)
        self._as_stored = self.color != "y" and not self.mean.any() and bool((self.std == 1).all())
        self.unclipped = any(is_unclipped(source.steps) for source in self.sources)
        deep = self.unclipped or any(source.bits > 8 for source in self.sources)
        self._uint8 = given["uint8"] and bool(self.patches) and self._as_stored and not deep

    def _per_channel(self, given: Mapping[str, Any], key: str) -> np.ndarray:
        numbers = several(given[key], key)
        if len(numbers) not in (1, self.channels):
            raise InputError(f"{key}: expected one number, or one for each channel")
        return np.array(numbers, np.float32)[:, None, None]

    def _set_up_training(self, given: Mapping[str, Any], entries: list[dict[str, Any]]) -> list[str]:
        if given["gt_size"] is None:
            raise InputError("gt_size is missing")
        self.sizes = several(given["gt_size"], "gt_size")
        if odd := [size for size in self.sizes if size % self.scale]:
            raise InputError(f"gt_size: {odd[0]} is not a multiple of the scale, {self.scale}")
        self.patches = [Patches(source, entry) for source, entry in zip(self.sources, entries, strict=True)]
        self._odds = np.cumsum([entry["weight"] for entry in entries])
        budget = int(given["cache_mb"] * 2**20)
        faults = []
        for patches in self.patches:
            faults += patches.source.survey(budget, patches.zooms) + patches.faults(max(self.sizes))
            budget -= patches.source.cached_bytes
        return faults

    def _set_up_testing(self) -> list[str]:
        if len(self.sources) > 1:
            raise InputError("sources: only training data can be mixed; give each test set an entry of its own")
        (source,) = self.sources
        source.steps = for_testing(source.steps)
        return source.survey(0, []) + source.smaller_than(self.scale, "the scale")

    @property
    def protocol(self) -> str:
        """Where the inputs come from, in a few words."""
        source = self.sources[0]
        inputs = ", then ".join(["Y (BT.601)"] * (self.color == "y8") + ([*map(str, source.steps)] or ["paired"]))
        if source.ordinary.all():
            return inputs
        span = "{:g} to {:g}".format(*source.value_range) if source.value_range else "each target's own range"
        return f"{inputs}; scored in the files' own type, without missing values, with {span} as the peak"

    def __len__(self) -> int:
        return sum(map(len, self.sources))

    def __getitem__(self, index: int | tuple[int, int, int]) -> dict[str, Any]:
        if get_worker_info() is not None and cv2.getNumThreads() > 1:
            cv2.setNumThreads(0)  # the workers already fill the cores
        if isinstance(index, tuple):
            position, seed, size = index
            return self._patch(position, size, np.random.default_rng([self.seed, position, seed]))
        if not 0 <= index < len(self):
            raise IndexError(index)
        if not self.patches:
            return self._whole(index)
        # Stock BasicSR seeds `random` and NumPy alike in every epoch. Torch gives each new worker a new seed.
        self._draws += 1
        return self._patch(index, self.sizes[0], np.random.default_rng([torch.initial_seed(), self._draws, index]))

    def _patch(self, position: int, size: int, rng: np.random.Generator) -> dict[str, Any]:
        patches = self.patches[int(np.searchsorted(self._odds, rng.random() * self._odds[-1]))]
        index = patches.choose(position if len(self.patches) == 1 else None, size, rng)
        return self._item(patches.source, index, *patches.cut(index, size, rng))

    def _whole(self, index: int) -> dict[str, Any]:
        source = self.sources[0]
        sides = source.sides(index)
        if GT not in sides:
            return {"lq": self._tensor(sides[LQ]), "lq_path": source.describe(LQ, index)}
        gt = pixels.crop_to_multiple(sides[GT], self.scale)
        return self._item(source, index, self._degraded(index, gt) if source.steps else sides[LQ], gt)

    def as_files(self, index: int) -> tuple[Stored, Stored | None]:
        """A test input and its target, with the values that files of them hold or would hold."""
        source = self.sources[0]
        sides = source.stored(index)
        if not source.steps:
            return sides[LQ], sides[GT].in_units_of(sides[LQ]) if GT in sides else None
        gt = sides[GT].holding(pixels.crop_to_multiple(sides[GT].pixels, self.scale))
        return degraded(gt, source.value_range, partial(self._degraded, index)), gt

    def _degraded(self, index: int, image: np.ndarray) -> np.ndarray:
        source = self.sources[0]
        rng = np.random.default_rng([self.seed, zlib.crc32(os.fsencode(source.names[GT][index]))])
        for step in source.steps:
            image = step(image, rng)
        return image

    def _item(self, source: Source, index: int, lq: np.ndarray, gt: np.ndarray) -> dict[str, Any]:
        paths = {"lq_path": source.describe(GT if source.steps else LQ, index), "gt_path": source.describe(GT, index)}
        return {"lq": self._tensor(lq), "gt": self._tensor(gt), **paths}

    def _tensor(self, image: np.ndarray) -> torch.Tensor:
        planes = np.stack(cv2.split(image)) if image.shape[2] <= 4 else image.transpose(2, 0, 1).copy()
        if self._uint8:
            return torch.from_numpy(planes)
        planes = planes / np.float32(peak(image))
        if self.color == "y":
            planes = np.tensordot((pixels.BT601 / 255000).astype(np.float32), planes, 1)[None] + 16 / 255
        return torch.from_numpy(planes if self._as_stored else (planes - self.mean) / self.std)


def _settings(opt: Options) -> tuple[Options, list[Options]]:
    """Return the dataset's options and each source's, for which those are defaults. Given inputs are not degraded."""
    from crwkv_sr.config import schema  # slow to import
    from crwkv_sr.config.checking import checked

    # The launcher has refused unknown keys already. BasicSR's own scripts, or a subclass, may have a use for them.
    given = checked(schema.Dataset, opt, shared_with="BasicSR")
    shared = {key: given[key] for key in schema.Source.model_fields}
    if given["sources"] is None:
        return given, [shared | {"weight": 1}]
    if shared[GT] or shared[LQ]:
        raise InputError(f"with `sources`, {GT} and {LQ} belong in each source")
    for_pairs = {key: value for key, value in shared.items() if key not in Patches.CLEAN_KEYS | {"degradation"}}
    entries = [{k: v for k, v in entry.items() if v is not None} for entry in several(opt["sources"], "sources")]
    return given, [checked(schema.MixedSource, (for_pairs if LQ in e else shared) | e, "sources:") for e in entries]
