"""Restoring image files, one after another, so that a fault in one costs only that one."""

import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from tqdm import tqdm

from crwkv_sr import images
from crwkv_sr.atomic import replacing
from crwkv_sr.errors import InputError
from crwkv_sr.inference.encoding import check_fits, encode, without_alpha
from crwkv_sr.inference.metadata import Metadata, read_metadata
from crwkv_sr.inference.planning import Job, Plan, folded
from crwkv_sr.inference.restoring import Network, check_size, restore
from crwkv_sr.inference.tiling import OVERLAP, TILE


@dataclass
class Tally:
    restored: int = 0
    kept: int = 0  # their outputs were already there
    failed: int = 0


def restore_files(
    net: Network,
    plan: Plan,
    *,
    overwrite: bool = False,
    compare: bool = False,
    tile: int = TILE,
    overlap: int = OVERLAP,
    ensemble: bool = False,
) -> Tally:
    """Carry out a plan. Progress, and each input that fails, go to standard error."""
    tally = Tally(failed=len(plan.refusals))
    for refusal in plan.refusals:
        print(refusal, file=sys.stderr)
    settled: dict[str, list[Path]] = defaultdict(list)
    bar = tqdm(
        total=len(plan.jobs),
        bar_format="{percentage:3.0f}%|{bar:20}| {elapsed}<{remaining} {desc}",
        mininterval=0.1 if sys.stderr.isatty() else 30,
        miniters=0,
    )

    def writable(path: Path) -> bool:
        return overwrite or not os.path.lexists(path)

    def show(index: int, done: int, total: int) -> None:
        place = f"file {index + 1}/{len(plan.jobs)}, tile {done}/{total}: {plan.jobs[index].source.name}"
        bar.set_description_str(place, refresh=False)
        bar.update(index + done / total - bar.n)

    with bar:
        for index, job in enumerate(plan.jobs):
            run = partial(restore, net, tile=tile, overlap=overlap, ensemble=ensemble, progress=partial(show, index))
            try:
                # Only the disk knows whether A.jpg and a.jpg are one file.
                twins = settled[folded(job.target)]
                if job.target.exists() and any(job.target.samefile(twin) for twin in twins):
                    raise InputError(f"on this disk {job.target} is also the output of another input; rename one")
                if any(map(writable, job.outputs(compare))):
                    for path, content in zip(
                        job.outputs(compare), _contents(job, compare, run, net.upscale), strict=True
                    ):
                        if writable(path):  # asked again, since minutes may have passed
                            _write(path, content)
                    tally.restored += 1
                else:
                    tally.kept += 1
                twins += [job.target] if job.target.exists() else []
            except (InputError, OSError, MemoryError, RuntimeError) as error:
                bar.write(_explain(job, error), file=sys.stderr)
                tally.failed += 1
            bar.update(index + 1 - bar.n)
    return tally


def _contents(
    job: Job, compare: bool, run: Callable[[np.ndarray], np.ndarray], scale: int
) -> Iterator[bytes | bytearray]:
    """The content of each of the job's outputs. Whatever can be refused is refused before the network runs."""
    data = images.read_bytes(job.source)
    header = images.probe(data, str(job.source))
    kind = job.format or header.format
    check_size(header.height, header.width, scale)
    check_fits(kind, header.height * scale, header.width * scale, header.channels * header.bits // 8)
    pixels = images.decode(data, str(job.source))
    meta = read_metadata(data, header)
    if kind == "JPEG":
        pixels = without_alpha(pixels)
    job.target.parent.mkdir(parents=True, exist_ok=True)
    result = run(pixels)
    yield encode(result, kind, meta)
    if compare:
        before = cv2.resize(pixels, None, fx=scale, fy=scale, interpolation=cv2.INTER_CUBIC).reshape(result.shape)
        yield encode(np.hstack([before, result]), "PNG", Metadata(icc=meta.icc))


def _write(path: Path, content: bytes | bytearray) -> None:
    with replacing(path) as file:
        file.write(content)


def _explain(job: Job, error: Exception) -> str:
    if isinstance(error, OSError):
        return f"{job.source}: cannot write {job.target}: {error.strerror or error}"
    if isinstance(error, InputError):
        return f"{job.source}: {str(error).removeprefix(f'{job.source}: ')}"
    if isinstance(error, MemoryError) or "memory" in str(error):  # torch's CPU allocator raises a bare RuntimeError
        return f"{job.source}: out of memory; try a smaller --tile"
    raise error
