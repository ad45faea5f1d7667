"""Which input goes to which output, settled before anything is written."""

import os
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from crwkv_sr.errors import InputError
from crwkv_sr.images import formats
from crwkv_sr.images.folders import find_files
from crwkv_sr.images.formats import FORMATS, SUFFIXES

# Pictures that we cannot read. Passing over them as stray files would let an album look finished when it is not.
_RAW = frozenset({".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".pef", ".raf", ".rw2", ".srw"})
_UNREADABLE = _RAW | {".exr", ".gif", ".jp2", ".jxl", ".pgm", ".ppm", ".tga"}
_COMPARISON = ".compare.png"


@dataclass(frozen=True)
class Job:
    source: Path
    target: Path
    format: str | None  # None keeps the source's

    @property
    def comparison(self) -> Path:
        return self.target.with_name(self.target.name + _COMPARISON)

    def outputs(self, compare: bool) -> list[Path]:
        return [self.target, self.comparison] if compare else [self.target]


@dataclass(frozen=True)
class Plan:
    jobs: list[Job]
    refusals: list[str]  # one for each input that has no job
    skipped: Sequence[Path] = ()  # no pictures, or raw files beside their developed ones


def plan(
    inputs: Sequence[Path], output: Path, *, kind: str | None = None, overwrite: bool = False, compare: bool = False
) -> Plan:
    """Mirror files and folders into the folder `output`, or one file to the image file that `output` names."""
    for path in inputs:
        if not path.exists():
            raise InputError(f"{path}: no such file or folder")
    if ".." in output.parts:  # new/../photos does not exist yet, but is photos once `new` has been made
        output = Path(os.path.realpath(output))
    named = formats.by_suffix(output.suffix)
    is_picture = output.suffix.lower() in SUFFIXES | _UNREADABLE and not output.is_dir()
    if is_picture and len(inputs) == 1 and not inputs[0].is_dir():
        if named is None:
            raise InputError(f"{output}: the name must end in .png, .jpg, .webp, .tif, .bmp, .heic or .avif")
        if kind not in (None, named):
            raise InputError(f"{output}: this name does not go with --format {kind.lower()}")
        return _vet([Job(inputs[0], output, named)], compare)
    if output.exists() and not output.is_dir():
        raise InputError(f"{output}: is a file, but the output must be a folder")

    jobs, inside, skipped = {}, [], set()
    for path in inputs:
        if output.exists() and path.samefile(output):
            raise InputError(f"{output}: the results would overwrite their inputs; choose another output folder")
        found, passed_over, strays = _walk(path, output) if path.is_dir() else ([path], [], [])
        skipped.update(strays)
        inside += passed_over
        for source in found:
            target = output / source.relative_to(path if path.is_dir() else path.parent)
            if kind and target.suffix.lower() not in FORMATS[kind].suffixes:
                target = target.with_suffix(FORMATS[kind].suffixes[0])
            jobs[os.path.realpath(source), target] = Job(source, target, kind)  # a file that is named twice is one job
    if not jobs:
        raise InputError(f"no {formats.IN_WORDS} images in {', '.join(map(str, inputs))}")
    if overwrite:
        _check_only_results(inside, list(jobs.values()), output)
    return replace(_vet(list(jobs.values()), compare), skipped=sorted(skipped))


def folded(path: Path) -> str:
    """What is left of a path on a disk that ignores letter case and Unicode normalisation."""
    return unicodedata.normalize("NFC", os.path.realpath(path)).casefold()


def _walk(folder: Path, output: Path) -> tuple[list[Path], list[Path], list[Path]]:
    """The files under `folder`: the pictures to restore, the pictures in the output folder, and those to skip."""
    files = find_files(folder)
    developed = {path.with_suffix("") for path in files if path.suffix.lower() in SUFFIXES}
    below = {parent for path in files for parent in path.relative_to(folder).parents}
    outputs = {parent for parent in below if output.exists() and (folder / parent).samefile(output)}
    found: list[Path] = []
    inside: list[Path] = []
    skipped: list[Path] = []
    for path in files:
        suffix = path.suffix.lower()
        is_picture = suffix in SUFFIXES | _UNREADABLE and not (suffix in _RAW and path.with_suffix("") in developed)
        if not outputs.intersection(path.relative_to(folder).parents):
            (found if is_picture else skipped).append(path)
        elif is_picture:
            inside.append(path)
    return found, inside, skipped


def _check_only_results(inside: list[Path], jobs: list[Job], output: Path) -> None:
    """An output folder within an input may hold earlier results, or be a mistyped album of originals."""
    stems = {folded(job.target.with_suffix("")) for job in jobs}
    for path in inside:
        if not path.name.endswith(_COMPARISON) and folded(path.with_suffix("")) not in stems:
            raise InputError(
                f"{output}: lies inside an input and holds pictures that are not results, such as {path.name}; "
                "nothing there will be overwritten, so choose another output folder"
            )


def _identity(path: Path) -> tuple[int, int] | None:
    """Equal for all names of one file: through links, and in any letter case that the disk accepts."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _vet(jobs: list[Job], compare: bool) -> Plan:
    def unreadable(job: Job) -> bool:
        return job.source.suffix.lower() in _UNREADABLE

    originals = {_identity(job.source) for job in jobs} - {None}
    claims = Counter(os.path.realpath(path) for job in jobs if not unreadable(job) for path in job.outputs(compare))
    vetted = Plan([], [])
    for job in jobs:
        if unreadable(job):
            reason = f"{job.source.suffix} files are not supported; convert it to PNG, JPEG or TIFF"
        elif not job.source.is_file():
            reason = "a broken link, or not an ordinary file"
        elif taken := [path for path in job.outputs(compare) if _identity(path) in originals]:
            reason = f"its result would overwrite an input, {taken[0]}; choose another output folder"
        elif shared := [path for path in job.outputs(compare) if claims[os.path.realpath(path)] > 1]:
            reason = f"another input would also be written to {shared[0]}; rename one, or restore them apart"
        else:
            vetted.jobs.append(job)
            continue
        vetted.refusals.append(f"{job.source}: {reason}")
    return vetted
