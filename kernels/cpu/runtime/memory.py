"""Memory for the kernels' outputs. Taking fresh pages from the system costs more than most kernels do."""

import ctypes
import math
import mmap
import threading
import weakref

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from .simd import LANES

LARGE = 4 << 20  # bytes; the C library reuses smaller blocks well enough
SPARE_MAPS = 8
SLACK = 1 << 12  # floats, so that maps of nearly one size can share buffers
MOST_WASTE = 4  # a map may take a spare buffer of this many times its size

_madvise = ctypes.CDLL(None).madvise if hasattr(mmap, "MADV_HUGEPAGE") else None


class _Spares(list[np.ndarray]):
    """Buffers that no map uses. Only the maps on loan hold this list, so it goes when the last of them does."""


_spares: weakref.WeakValueDictionary[None, _Spares] = weakref.WeakValueDictionary()
_choosing = threading.Lock()

# glibc keeps freed memory up to twice the largest block of under 32 MiB that it has seen freed. Without this one, it
# would hand back a small training step's activations after every step. The block is never touched.
torch.empty(31 << 20, dtype=torch.uint8, device="cpu")


def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """`torch.empty`, on huge pages where Linux grants them."""
    tensor = torch.empty(size=shape, dtype=dtype, device="cpu")
    if _madvise and tensor.nbytes >= LARGE:
        start = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        _madvise(ctypes.c_void_p(start), ctypes.c_size_t(tensor.nbytes), mmap.MADV_HUGEPAGE)
    return tensor


def new_map(*shape: int) -> Tensor:
    """A large one takes over the memory of an earlier one that is no longer used."""
    size = math.prod(shape)
    if 4 * size < LARGE:
        return torch.empty(size=shape, dtype=torch.float32, device="cpu")
    with _choosing:
        spares = _spares.setdefault(None, _Spares())
        del spares[:-SPARE_MAPS]
        fitting = [(len(spare), -i) for i, spare in enumerate(spares) if size <= len(spare) <= MOST_WASTE * size]
        if fitting:
            buffer = spares.pop(-min(fitting)[1])
        else:  # those that are left would only add to the peak
            spares.clear()
            buffer = empty(size + SLACK).numpy()
    loan = buffer[:size].reshape(shape)  # lives exactly as long as the new tensor's storage, views included
    weakref.finalize(loan, spares.append, buffer)  # without the lock: the collector may call it at any time
    return torch.from_numpy(loan)


def empty_like(x: Tensor, *, half: bool = False, spare: int = 0) -> Tensor:
    """With `half`, for pairs of bfloat16. With `spare` floats after the last, it has one axis."""
    return new_map((x.numel() >> half) + spare) if spare or half else new_map(*x.shape)


def pad_lanes(tensor: Tensor) -> Tensor:
    """Pads the last axis with zeros to whole vectors."""
    missing = -tensor.shape[-1] % LANES
    return F.pad(tensor, (0, missing)) if missing else tensor


def crop_lanes(tensor: Tensor, size: int) -> Tensor:
    """Undoes `pad_lanes`."""
    return tensor if tensor.shape[-1] == size else tensor[..., :size].clone(memory_format=torch.contiguous_format)
