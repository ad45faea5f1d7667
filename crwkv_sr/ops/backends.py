"""Which implementation runs an operator."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

import torch
from torch import Tensor

BACKENDS = ("triton", "numba", "torch")
_INSTALLED = {name: find_spec(name) is not None for name in BACKENDS}
_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
_plain = False
_unfused = False


@contextmanager
def plain() -> Iterator[None]:
    """Run every operator in the process as ordinary torch calls, which any tracer can follow."""
    global _plain
    before, _plain = _plain, True
    try:
        yield
    finally:
        _plain = before


@contextmanager
def unfused() -> Iterator[None]:
    """Run the layers as their equations are written, with only the scans on their kernels."""
    global _unfused
    before, _unfused = _unfused, True
    try:
        yield
    finally:
        _unfused = before


def is_plain() -> bool:
    return _plain


def is_fused() -> bool:
    return not (_plain or _unfused)


def available_backends(device: torch.device | str, dtype: torch.dtype = torch.float32) -> list[str]:
    """The backends that take such tensors, fastest first. The kernels compute in float32, and leave float64."""
    kind = device.type if isinstance(device, torch.device) else torch.device(device).type
    if dtype == torch.float64:
        names = ["torch"]
    elif kind == "cpu":
        names = ["numba", "torch", "triton"] if _INTERPRETED else ["numba", "torch"]
    else:
        names = ["triton", "torch"] if kind == "cuda" else ["torch"]
    return [name for name in names if _INSTALLED[name]]


def choose_backend(backend: str | None, like: Tensor) -> str:
    usable = available_backends(like.device, like.dtype)
    if backend is None:
        return usable[0]
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS} or None, not {backend!r}")
    if backend not in usable:
        reason = f"does not take {like.dtype} tensors on {like.device}" if _INSTALLED[backend] else "is not installed"
        raise ValueError(f"backend {backend!r} {reason}; use one of {usable}")
    return backend
