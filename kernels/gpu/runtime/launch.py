"""Launches a kernel with the fastest of its tiles, which is timed once on each model of card and kept on disk.

`triton.autotune` would time small inputs too, is not safe across `DataParallel`'s threads, and keeps one choice for
all cards of an architecture.
"""

import hashlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import triton
from torch import Tensor
from triton.runtime.cache import get_cache_manager

from . import card

Config = Mapping[str, int]  # a tile: a kernel's compile-time sizes and launch options

MOST_TILES = 1 if card.INTERPRETED else 2  # of a kernel; each costs a compilation
LEAST_TUNED = 2**19  # elements; on less, launching takes longer than any tile
_chosen: dict[tuple[Any, ...], int] = {}
_thread = threading.local()


def launch(
    kernel: triton.JITFunction, like: Tensor, tiles: Sequence[Config], programs: Callable[[Config], int],
    *arguments: object, **constants: object,
) -> None:  # fmt: skip
    """Runs the kernel over maps such as `like`. One with several tiles may run repeatedly, so must not work in place.

    The choice of tile holds for these `constants`, and for sizes within a factor of eight.
    """
    if like.is_cuda and like.get_device() != torch.cuda.current_device():
        with torch.cuda.device_of(like):
            return launch(kernel, like, tiles, programs, *arguments, **constants)

    def run(tile: Config) -> None:
        kernel[(programs(tile),)](*arguments, **constants, **tile)

    if len(tiles) == 1:
        return run(tiles[0])
    tiles, index = tiles[:MOST_TILES], getattr(_thread, "index", 0)
    if len(tiles) > 1 and like.numel() >= LEAST_TUNED and not torch.are_deterministic_algorithms_enabled():
        use = like.dtype, like.numel().bit_length() // 3, *constants.items()
        if (key := (kernel.fn, like.device, *use)) not in _chosen and not card.is_recording(like.device):
            _chosen[key] = _fastest(f"{_identity(kernel, like)} {use} {tiles}", tiles, run)
        index = _chosen.get(key, 0)
    return run(tiles[index % len(tiles)])


def each_tile() -> Iterator[None]:
    """In each turn of a loop over this, small inputs take every kernel's next tile, so that all can be checked."""
    try:
        for _thread.index in range(MOST_TILES):
            yield
    finally:
        _thread.index = 0


def _identity(kernel: triton.JITFunction, like: Tensor) -> str:
    return f"{torch.cuda.get_device_name(like.device)} {triton.__version__} {kernel.cache_key}"


def _milliseconds(call: Callable[[], None]) -> float:
    return triton.testing.do_bench(call, warmup=2, rep=10, return_mode="median")


def _fastest(description: str, tiles: Sequence[Config], run: Callable[[Config], None]) -> int:
    """Kept in Triton's cache, beside the compiled kernels."""
    folder = get_cache_manager(hashlib.sha256(description.encode()).hexdigest())
    known = (index for index in range(len(tiles)) if folder.has_file(f"tile-{index}"))
    if (index := next(known, None)) is None:
        try:
            times = [_milliseconds(partial(run, tile)) for tile in tiles]
        except torch.OutOfMemoryError:  # timing takes 256 MB to clear the card's cache with
            return 0
        index = times.index(min(times))
        folder.put(description, f"tile-{index}", binary=False)
    return index
