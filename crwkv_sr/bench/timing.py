"""The time and peak memory of one call."""

import ctypes
import gc
import platform
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

from crwkv_sr.bench.rows import Figures, Settings
from crwkv_sr.memory import release_freed_memory

LONG_CALL_SECONDS = 30  # a call this long is timed once, cold; a shorter one would show its first page faults
SLOW_CALL_SECONDS = 1  # a call this long is timed twice more, and the quicker counts
UNRECORDED_CALLS = 3  # on a GPU, in which kernels are compiled and tuned and a CUDA graph is recorded
_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # from malloc.h
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def measure(call: Callable[[], object], settings: Settings) -> Figures:
    """The median time of `call`, and the most memory that it adds to what was held before, its result included."""
    gc.collect()
    return _measure_gpu(call, settings.quick) if settings.on_gpu else _measure_cpu(call, settings.quick)


def in_turns(call: Callable[[], object], slower: Callable[[], object], quick: bool) -> Figures:
    """On a CPU, the median ratio of neighbouring calls. A shared machine's slow spells then fall on both alike."""
    keep_all_freed_memory()
    pairs: list[tuple[float, float]] = []
    end = time.perf_counter() + (0 if quick else 6)
    while len(pairs) < 2 or time.perf_counter() < end:
        # Each is timed on its second call in a row, when the caches and the heap are its own.
        _, own, _, other = map(wall_time, (call, call, slower, slower))
        pairs.append((own, other / own))
    seconds, speed_up = map(statistics.median, zip(*pairs, strict=True))
    return Figures(seconds=seconds, speed_up=speed_up)


def recorded(call: Callable[[], object]) -> Callable[[], None]:
    """The replay of a call's CUDA graph."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(UNRECORDED_CALLS):
            call()
    with torch.cuda.graph(graph, stream=stream):
        call()

    def replay(inputs: object = call) -> None:  # which must outlive the graph that reads them
        graph.replay()

    return replay


def keep_all_freed_memory() -> None:
    """For the rest of the process. Our kernels reuse their maps, so a peer must not pay for fresh pages either."""
    if _GLIBC:
        _GLIBC.mallopt(_MMAP_MAX, 0)
        _GLIBC.mallopt(_TRIM_THRESHOLD, -1)


def wall_time(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _measure_gpu(call: Callable[[], object], quick: bool) -> Figures:
    from triton.testing import do_bench

    held = torch.cuda.memory_allocated()
    call()  # compiles and autotunes, whose scratch memory is not the call's
    torch.cuda.reset_peak_memory_stats()
    call()
    torch.cuda.synchronize()
    peak = torch.cuda.max_memory_allocated() - held
    milliseconds = do_bench(call, rep=20 if quick else 200, return_mode="median")
    return Figures(seconds=milliseconds / 1e3, peak_bytes=peak)


def _measure_cpu(call: Callable[[], object], quick: bool) -> Figures:
    """Memory is the kernel's high-water mark of resident pages, which sees Numba's and oneDNN's buffers too.

    It is read over the first call at this size in a new process, so that no buffer kept from an earlier call escapes.
    The caller has already loaded the code with a small input. The calls that are timed then keep what they free.
    """
    held = _reset_high_water_mark()
    first = wall_time(call)
    peak = None if held is None else _high_water_mark() - held
    keep_all_freed_memory()
    torch.zeros(3 * (peak or 0) // 2, dtype=torch.uint8)  # or the heap would go on growing, by fresh pages
    least_calls, least_seconds = (1, 0.0) if quick else (2 if first > SLOW_CALL_SECONDS else 3, 1.0)
    times = [first] if first > LONG_CALL_SECONDS else []
    while first <= LONG_CALL_SECONDS and (len(times) < least_calls or sum(times) < least_seconds):
        times.append(wall_time(call))
    return Figures(seconds=statistics.median_low(times), peak_bytes=peak)


def _reset_high_water_mark() -> int | None:
    """Return the resident bytes, or None where the mark cannot be reset (anything but Linux with glibc)."""
    clear_refs = Path("/proc/self/clear_refs")
    if not _GLIBC or not clear_refs.exists():
        return None
    release_freed_memory()  # freed pages that malloc still holds would be reused unseen
    clear_refs.write_text("5")
    return _high_water_mark()


def _high_water_mark() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])
