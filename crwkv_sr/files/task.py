"""One file on its way from input to result, in the stages that a batch overlaps."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from crwkv_sr import images
from crwkv_sr.atomic import replacing
from crwkv_sr.errors import InputError
from crwkv_sr.files import comparing
from crwkv_sr.files.planning import Job, plan
from crwkv_sr.files.record import Record, is_result
from crwkv_sr.images import encoding, formats
from crwkv_sr.images.picture import Frame
from crwkv_sr.inference import pipeline
from crwkv_sr.inference.frames import open_for, restored_frames
from crwkv_sr.inference.recipe import Recipe
from crwkv_sr.inference.restoring import Models, recipe_for


@dataclass(frozen=True, kw_only=True)
class Output:
    """How results are written."""

    quality: int | None = None
    strip_metadata: bool = False
    compare: bool = False
    overwrite: bool = False
    hashes: dict[Any, bytes] = field(default_factory=dict)  # of the models, for the records of one run

    def __post_init__(self) -> None:
        encoding.check_quality(self.quality)


def restore_file(
    model: Models,
    source: str | os.PathLike[str],
    target: str | os.PathLike[str],
    *,
    format: str | None = None,
    quality: int | None = None,
    strip_metadata: bool = False,
    compare: bool = False,
    overwrite: bool = False,
    progress: pipeline.Report | None = None,
    **settings: Any,
) -> list[str]:
    """Do for one file what `crwkv-sr restore` does, and return the names of whatever the result does not carry over.

    `target` is a file's name, whose suffix sets the format, or a folder. The other keywords are those of `restore`.
    """
    output = Output(quality=quality, strip_metadata=strip_metadata, compare=compare, overwrite=overwrite)
    if not os.path.isfile(os.path.expanduser(source)):
        raise InputError(f"{source}: no such file")
    work = plan([Path(source)], Path(target), kind=formats.by_name(format), compare=compare)
    if work.refusals:
        raise InputError(work.refusals[0])
    task = Task(work.jobs[0], recipe_for(model, **settings), output)
    if task.is_done():
        return []
    task.decode()
    return task.stream(progress)


class Task:
    """Opens the job's input. What can be refused early is refused here or in `decode`, before the networks run."""

    pixels: np.ndarray  # upright, once decoded; of several frames, the first

    def __init__(self, job: Job, recipe: Recipe, output: Output) -> None:
        self.job, self._recipe, self._output = job, recipe, output
        self._picture = open_for(recipe, job.source, str(job.source))
        self.header = header = self._picture.header
        self.size, self.steps = (header.height, header.width), recipe.steps(header.height, header.width)
        self._kind = encoding.format_for(header, self.steps.size, job.format)
        self.input_bytes = header.height * header.width * header.channels * header.bits // 8
        self._quality = encoding.quality_for(self._kind, self._picture.metadata, output.quality)
        self._record = Record(job.source, self.steps, output.hashes, self._kind, self._quality, output.strip_metadata)

    def is_done(self) -> bool:
        """Whether an earlier run has written all the outputs. Refuses to go on if another file is in the way."""
        return not [path for path in self.job.outputs(self._output.compare) if self._is_wanted(path)]

    def decode(self) -> None:
        pixels, meta = next(self._picture.frames())
        self._meta = meta
        self.pixels = images.orient(pixels, meta.orientation)
        if not self.header.frames:
            del self._picture  # it holds the file, and the decoder's own copy of the pixels
        self.judgement = pipeline.Judgement.of(self.steps, self.pixels, meta.alpha, meta.nodata)
        encoding.check_holds(self._kind, self.pixels, meta)
        self.job.target.parent.mkdir(parents=True, exist_ok=True)

    def stream(self, progress: pipeline.Report | None) -> list[str]:
        """Restore and write it by itself, as a file of several frames must be."""
        if not self.header.frames:
            return self.write(pipeline.run(self.steps, self.pixels, progress, judgement=self.judgement))
        frames = restored_frames(self._recipe, self._picture, progress)
        first = next(frames)
        return self.write(first[0], chain([first], frames))

    def write(self, result: np.ndarray, frames: Iterable[Frame] | None = None) -> list[str]:
        """Write the outputs, and return the names of what the result lacks."""
        if not self._output.compare:
            del self.pixels
        lost, frames, strip = [], frames or [(result, self._meta)], self._output.strip_metadata
        if self._is_wanted(self.job.target):
            with self._writing(self.job.target, self._kind) as file:
                lost = encoding.write(file, frames, self._kind, self.header, self._quality, strip)
        if self._output.compare:
            _, picture, page = self.job.outputs(compare=True)
            turn = self._picture.metadata.orientation if formats.is_video(self._kind) else 1
            pixels, result = images.orient(self.pixels, turn), images.orient(result, turn)
            with self._writing(picture, "PNG") as file:
                file.write(comparing.side_by_side(pixels, result, self._meta, self.steps.value_range))
            with self._writing(page, "HTML") as file:
                file.write(comparing.page(self.job.source.name, picture.name, *result.shape[:2]))
            del self.pixels
        return lost

    def _is_wanted(self, path: Path) -> bool:
        if not os.path.lexists(path):
            return True
        if self.job.among_originals and not is_result(path):
            raise InputError(f"{path} lies inside an input folder and may be an original; choose another output folder")
        if self._output.overwrite:
            return True
        if objection := self._record.objection(path) if path.is_file() else "is not an ordinary file":
            raise InputError(f"{path} is already there, but {objection}; --overwrite replaces it")
        return False

    @contextmanager
    def _writing(self, path: Path, kind: str) -> Iterator[BinaryIO]:
        with replacing(path) as file:
            yield file
            self._record.seal(file, kind)
            self._is_wanted(path)  # asked again, since hours may have passed
