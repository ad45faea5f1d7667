"""How the process holds its memory."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """Stop glibc from returning a layer's memory to the system, only to fault it in again for the next layer.

    This lasts for the life of the process, so it is for commands to call, and not for the library.
    """
    if _GLIBC:
        _GLIBC.mallopt(_TRIM_THRESHOLD, 1 << 30)
        for size in 32 << 20, 128 << 20:  # an older glibc refuses the second, which holds a tile's widest map
            _GLIBC.mallopt(_MMAP_THRESHOLD, size)


def release_freed_memory() -> None:
    """Give back the holes in glibc's heap, which grow to gigabytes where lasting tensors are made among brief ones."""
    if _GLIBC:
        _GLIBC.malloc_trim(ctypes.c_size_t(0))
