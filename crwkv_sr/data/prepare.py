"""Packing images into gt.lmdb and lq.lmdb."""

import errno
import itertools
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path

import lmdb
from tqdm import tqdm

from crwkv_sr.atomic import replacing
from crwkv_sr.data import opacity, pixels
from crwkv_sr.data.layouts import Layout
from crwkv_sr.data.pairing import size_fault
from crwkv_sr.data.parallel import ordered_map
from crwkv_sr.data.stored import Stored, degraded
from crwkv_sr.data.writing import LmdbWriter
from crwkv_sr.errors import InputError, out_of_memory, refusal

_FOLDERS = ("gt.lmdb", "lq.lmdb")
_LOCK, _SCRATCH, _READY = ".prepare.lock", ".prepare.part", "ready"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
Piece = tuple[str, list[tuple[bytes, tuple[int, ...]]]]  # a name; the file and shape of the target and of the input


def prepare(
    layout: Layout,
    out: Path,
    *,
    scale: int | None = None,
    crop: int | None = None,
    step: int | None = None,
    threads: int | None = None,
    overwrite: bool = False,
) -> dict[Path, int]:
    """Write `out`/gt.lmdb and, for pairs or with `scale`, `out`/lq.lmdb. Return each one's number of images.

    `crop` cuts targets into squares, `step` apart. If anything fails, `out` keeps what it had.
    """
    if layout.paired and scale is None:
        target, source = layout.read(layout.names[0])
        scale = max(len(target.pixels) // len(source.pixels), 1)
    if step and not crop:
        raise InputError("--step needs --crop")
    for flag, value in (("--crop", crop), ("--step", step)):
        if value and value % (scale or 1):
            raise InputError(f"{flag} {value} is not a multiple of the scale, {scale}")

    def encode(name: str) -> list[Piece] | str:
        try:
            return list(_pieces(name, _sides(name, layout.read(name), scale), crop, step))
        except InputError as error:
            return str(error)

    with _claimed(out), closing(ordered_map(encode, layout.names, threads)) as encoded:
        for folder in _FOLDERS:
            if (out / folder).exists() and not overwrite:
                raise InputError(f"{out / folder} exists; --overwrite replaces it")
            if (out / folder).exists() and not (out / folder / "data.mdb").exists():
                raise InputError(f"{out / folder} is no LMDB, so it is not replaced")
        results = tqdm(encoded, "Packing", len(layout.names), unit="image", disable=None)
        (out / _SCRATCH).mkdir()
        folders = _FOLDERS[: 2 if scale else 1]
        count = _write(iter(results), [out / _SCRATCH / folder for folder in folders])
        with replacing(out / _SCRATCH / _READY) as file:  # from here on they are swapped in, come what may
            file.write(" ".join(folders).encode())
    return {out / folder: count for folder in folders}


@contextmanager
def _claimed(out: Path) -> Iterator[None]:
    """Hold `out` against a second `prepare`, and clear up in it after an earlier one and after this one."""
    from filelock import FileLock, Timeout  # slow to import

    out.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(out / _LOCK).acquire(timeout=0)
    except Timeout:
        raise InputError(f"{out} is in use by a prepare that is still going") from None
    with held:
        try:
            _clear_up(out)
            yield
        except (OSError, lmdb.Error) as error:
            # LMDB calls a write that was cut short an input/output error, so look at the disk before clearing it.
            if shutil.disk_usage(out).free < 2**20 or any(os.strerror(code) in str(error) for code in _NO_ROOM):
                raise OSError(f"{out}: the disk is full; the LMDBs take as much room as the images as PNGs") from error
            if out_of_memory(error):
                raise
            raise OSError(f"{out}: cannot write there ({error})") from error
        finally:
            _clear_up(out)
            with suppress(PermissionError):  # on Windows, where releasing it removes it
                (out / _LOCK).unlink()


def _clear_up(out: Path) -> None:
    _put_in_place(out)
    for scratch in out.glob(".*.part"):
        if scratch.name == _SCRATCH or any(scratch.glob("*.lmdb")):
            shutil.rmtree(scratch)


def _put_in_place(out: Path) -> None:
    """Swap in the scratch folder's LMDBs, if they are whole. It takes up where a swap that was killed left off."""
    scratch = out / _SCRATCH
    wanted = (scratch / _READY).read_text().split() if (scratch / _READY).exists() else []
    for folder in _FOLDERS if wanted else ():  # all go first: an old lq.lmdb must not meet new targets
        if (out / folder).exists() and ((scratch / folder).exists() or folder not in wanted):
            (out / folder).rename(scratch / f"old.{folder}")
    for folder in reversed(wanted):
        if (scratch / folder).exists():
            (scratch / folder).rename(out / folder)


def _write(results: Iterator[list[Piece] | str], paths: list[Path]) -> int:
    with ExitStack() as stack:
        writers = [stack.enter_context(closing(LmdbWriter(path))) for path in paths]
        for result in results:
            if isinstance(result, str):  # name the other faults too, so that one more run is enough
                raise refusal([result, *(other for other in results if isinstance(other, str))])
            for name, sides in result:
                for writer, (encoded, shape) in zip(writers, sides, strict=True):
                    writer.put(name, encoded, shape)
        for writer in writers:
            writer.finish()
        return len(writers[0])


def _sides(name: str, read: list[Stored], scale: int | None) -> list[Stored]:
    """Return the target's opaque part and, with a `scale`, an input that is exactly that much smaller."""
    if len(read) > 1 and (fault := size_fault(read[0].pixels.shape, read[1].pixels.shape, scale or 1)):
        raise InputError(f"the input for '{name}' {fault}")
    box = opacity.opaque_box(read, scale or 1)
    if box and not box[2]:
        raise InputError(f"'{name}' is transparent all over")
    steps = zip(read, (1, scale or 1), strict=False)
    target, *given = (side.holding(opacity.cut(side.pixels, box, step)) for side, step in steps)
    if scale is None:
        return [target]
    if min(target.pixels.shape[:2]) < scale:
        raise InputError(f"'{name}' is smaller than the scale")
    target = target.holding(pixels.crop_to_multiple(target.pixels, scale))
    return [target, given[0] if given else degraded(target, None, partial(pixels.bicubic_down, scale=scale))]


def _pieces(name: str, sides: list[Stored], crop: int | None, step: int | None) -> Iterator[Piece]:
    if crop is None:
        yield name, [(side.encode()[0], side.pixels.shape) for side in sides]
        return
    height, width = sides[0].pixels.shape[:2]
    # The last piece of a row or column ends at the edge. A side shorter than `crop` stays whole.
    starts = ([*range(0, side - crop, step or crop), max(side - crop, 0)] for side in (height, width))
    for number, (y, x) in enumerate(itertools.product(*starts), 1):
        cuts = [
            side.holding(opacity.cut(side.pixels, (y, x, crop, crop), height // len(side.pixels))) for side in sides
        ]
        yield from _pieces(f"{name}_s{number:03d}", cuts, None, None)
