"""Which input goes to which output, settled before anything is written."""

import glob
import os
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from crwkv_sr.errors import InputError
from crwkv_sr.files.record import is_result
from crwkv_sr.images import formats
from crwkv_sr.images.folders import find_files
from crwkv_sr.images.formats import FORMATS, KINDS, SUFFIXES

# Pictures that we cannot read. Passing over them as stray files would let an album look finished when it is not.
_RAW = frozenset({".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".pef", ".raf", ".rw2", ".srw"})
_UNREADABLE = _RAW | {".exr", ".pgm", ".ppm", ".tga"}
_PICTURES = _UNREADABLE | KINDS.keys()


@dataclass(frozen=True)
class Job:
    source: Path
    target: Path
    format: str | None  # None keeps the source's
    among_originals: bool = False  # whether the target lies inside an input folder

    def outputs(self, compare: bool) -> list[Path]:
        return [Path(f"{self.target}{end}") for end in ("", *(".compare.png", ".compare.html") * compare)]


@dataclass(frozen=True)
class Plan:
    jobs: list[Job]
    refusals: list[str]  # one for each input that has no job
    skipped: Sequence[Path] = ()  # no pictures, raw files beside their developed ones, and results


def plan(names: Sequence[Path], output: Path, *, kind: str | None = None, compare: bool = False) -> Plan:
    """Mirror files and folders into the folder `output`, or one file to the file that `output` names."""
    inputs, output = [path for name in names for path in _matches(_typed(name))], _typed(output)
    if ".." in output.parts:  # new/../photos does not exist yet, but is photos once `new` has been made
        output = Path(os.path.realpath(output))
    is_picture = output.suffix.lower() in _PICTURES and not output.is_dir()
    if is_picture and len(inputs) == 1 and not inputs[0].is_dir():
        named = formats.by_name(output.suffix)
        if kind not in (None, named):
            raise InputError(f"{output}: this name does not go with --format {str(kind).lower()}")
        return _vet([Job(inputs[0], output, named)], compare)
    if output.exists() and not output.is_dir():
        raise InputError(f"{output}: is a file, but the output must be a folder")

    found, skipped, folders = [], set[Path](), set[object]()
    for path in inputs:
        if identity(path) == identity(output):
            raise InputError(f"{output}: the results would overwrite their inputs; choose another output folder")
        taken, strays, below = _walk(path, output) if path.is_dir() else ([path], [], set())
        found += [(source, output / source.relative_to(path if path.is_dir() else path.parent)) for source in taken]
        skipped, folders = skipped.union(strays), folders | below
    if not found:
        again = "; results in a folder are not restored again, unless named as files" * any(map(is_result, skipped))
        raise InputError(f"no {formats.IN_WORDS} images or videos in {', '.join(map(str, inputs))}{again}")

    @cache
    def is_inside(folder: Path) -> bool:
        return any(identity(above) in folders for above in Path(os.path.realpath(folder), "x").parents)

    jobs = {}
    for source, target in found:
        own = KINDS.get(source.suffix.lower())
        asked = kind if formats.is_video(kind) == formats.is_video(own) else None
        asked = asked or (FORMATS[own].becomes if own else None)
        target = target.with_suffix(FORMATS[asked].suffixes.split()[0]) if asked and asked != own else target
        # A file that is named twice is one job.
        jobs[os.path.realpath(source), target] = Job(source, target, asked, is_inside(target.parent))
    return replace(_vet(list(jobs.values()), compare), skipped=sorted(skipped))


def _typed(path: Path) -> Path:
    """What was meant where the shell left a ~, or where Windows took a backslash and a quote for part of the name."""
    return Path(os.path.expanduser(str(path).removesuffix('"') if os.name == "nt" else path))


def _matches(path: Path) -> list[Path]:
    """Windows's shells leave * and ? to the program."""
    if found := [path] if path.exists() else sorted(map(Path, glob.glob(str(path).replace("[", "[[]")))):
        return found
    raise InputError(f"{path}: no such file or folder")


def folded(path: Path) -> str:
    """What is left of a path on a disk that ignores letter case and Unicode normalisation."""
    return unicodedata.normalize("NFC", os.path.realpath(path)).casefold()


def _walk(folder: Path, output: Path) -> tuple[list[Path], list[Path], set[object]]:
    """Under `folder`: the files to restore, those to skip, and the identities of the folders."""
    files = find_files(folder)
    developed = {path.with_suffix("") for path in files if path.suffix.lower() in SUFFIXES}
    below = {parent for path in files for parent in path.relative_to(folder).parents}
    identities = {parent: identity(folder / parent) for parent in below}
    outputs = {parent for parent in below if identities[parent] == identity(output)}
    found: list[Path] = []
    skipped: list[Path] = []
    for path in files:
        suffix, is_in_output = path.suffix.lower(), outputs.intersection(path.relative_to(folder).parents)
        is_picture = suffix in _PICTURES and not (suffix in _RAW and path.with_suffix("") in developed)
        if not (is_in_output and is_result(path)):
            (found if is_picture and not is_in_output and not is_result(path) else skipped).append(path)
    return found, skipped, {identity(folder), *identities.values()}


def identity(path: Path) -> object:
    """Equal for all names of one file: through links, and in any letter case that the disk accepts."""
    try:
        status = path.stat()
    except OSError:
        return None
    return (status.st_dev, status.st_ino) if status.st_ino else folded(path)  # some network drives have no inodes


def _vet(jobs: list[Job], compare: bool) -> Plan:
    def unreadable(job: Job) -> bool:
        return job.source.suffix.lower() in _UNREADABLE

    originals = {identity(job.source) for job in jobs} - {None}
    claims = Counter(os.path.realpath(path) for job in jobs if not unreadable(job) for path in job.outputs(compare))
    vetted = Plan([], [])
    for job in jobs:
        if unreadable(job):
            reason = f"{job.source.suffix} files are not supported; convert it to PNG, JPEG or TIFF"
        elif not job.source.is_file():
            reason = "a broken link, or not an ordinary file"
        elif taken := [path for path in job.outputs(compare) if identity(path) in originals]:
            reason = f"its result would overwrite an input, {taken[0]}; choose another output folder"
        elif shared := [path for path in job.outputs(compare) if claims[os.path.realpath(path)] > 1]:
            reason = f"another input would also be written to {shared[0]}; rename one, or restore them apart"
        else:
            vetted.jobs.append(job)
            continue
        vetted.refusals.append(f"{job.source}: {reason}")
    return vetted
