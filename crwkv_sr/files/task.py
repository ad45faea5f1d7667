"""One file on its way from input to result, in the stages that a batch overlaps."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from crwkv_sr import images
from crwkv_sr.atomic import replacing
from crwkv_sr.errors import InputError
from crwkv_sr.files.planning import Job
from crwkv_sr.files.record import Record
from crwkv_sr.images import encoding
from crwkv_sr.images.decoding import upright
from crwkv_sr.images.pixels import with_depth
from crwkv_sr.inference.recipe import Recipe
from crwkv_sr.inference.resampling import resized
from crwkv_sr.inference.values import Values


@dataclass(frozen=True, kw_only=True)
class Output:
    """How results are written."""

    quality: int | None = None
    strip_metadata: bool = False
    compare: bool = False
    overwrite: bool = False

    def __post_init__(self) -> None:
        if self.quality is not None and not 1 <= self.quality <= 100:
            raise InputError(f"the quality must be from 1 to 100, not {self.quality}")


class Task:
    """Opens the job's input. Whatever can be refused is refused here or in `decode`, before the networks run."""

    pixels: np.ndarray  # upright, once decoded

    def __init__(self, job: Job, recipe: Recipe, output: Output) -> None:
        self.job, self._output = job, output
        data = images.read_bytes(job.source)
        self._picture = images.open_picture(data, str(job.source))
        header, meta = self._picture.header, self._picture.metadata
        self.size, self._kind = (header.height, header.width), job.format or header.format
        self.steps = recipe.steps(*self.size)
        pixel_bytes = header.channels * header.bits // 8
        encoding.check_fits(self._kind, *self.steps.size, pixel_bytes)
        self.input_bytes = header.height * header.width * pixel_bytes
        self._quality = encoding.quality_for(self._kind, meta, output.quality)
        self._meta = encoding.stripped(meta) if output.strip_metadata else meta
        self._record = Record(data, self.steps, self._kind, self._quality, output.strip_metadata)

    def is_done(self) -> bool:
        """Whether an earlier run has written all the outputs. Refuses to go on if another file is in the way."""
        return not [path for path in self.job.outputs(self._output.compare) if self._is_wanted(path)]

    def decode(self) -> None:
        self.pixels = upright(self._picture)
        del self._picture  # it holds the file, and the decoder's own copy of the pixels
        encoding.check_holds(self._kind, self.pixels, self._meta)
        self.job.target.parent.mkdir(parents=True, exist_ok=True)

    def write(self, result: np.ndarray) -> list[str]:
        """Write the outputs, and return the names of what the result lacks."""
        if not self._output.compare:
            del self.pixels
        encoded, lost = encoding.encode(result, self._kind, self._meta, self._quality)
        self._save(self.job.target, encoded, self._kind)
        if self._output.compare:
            self._save(self.job.comparison, self._comparison(result), "PNG")
            del self.pixels
        return lost

    def _is_wanted(self, path: Path) -> bool:
        if self._output.overwrite or not os.path.lexists(path):
            return True
        if objection := self._record.objection(path.read_bytes()) if path.is_file() else "is not an ordinary file":
            raise InputError(f"{path} is already there, but {objection}; --overwrite replaces it")
        return False

    def _save(self, path: Path, encoded: bytes, kind: str) -> None:
        if self._is_wanted(path):  # asked again, since minutes may have passed
            _write(path, self._record.sealed(encoded, kind))

    def _comparison(self, result: np.ndarray) -> bytes:
        pair = np.hstack([resized(self.pixels, result.shape[:2]), result])
        colours = 3 if pair.shape[2] >= 3 else 1
        white = Values(torch.from_numpy(self.pixels[..., :colours]).permute(2, 0, 1)).levels[0].white
        if pair.dtype != np.uint8:  # as the networks saw it: 12 bits in 16 would look black
            pair = np.dstack([with_depth(pair[..., :colours], 16, white), with_depth(pair[..., colours:], 16)])
        return encoding.encode(pair, "PNG", encoding.stripped(self._meta))[0]


def _write(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)
