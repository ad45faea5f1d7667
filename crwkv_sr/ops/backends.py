"""Which backends may run an operator. The switches hold for every thread of the process."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import Tensor

BACKENDS = ("triton", "numba", "torch")
_INSTALLED = {name: find_spec(name) is not None for name in BACKENDS}
_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


@dataclass
class _Switches:
    backend: str | None = None
    plain: bool = False
    unfused: bool = False


_switches = _Switches()


@contextmanager
def using(backend: str) -> Iterator[None]:
    """Run every operator on "triton", "numba" or "torch". The last has no fused operators, and alone takes float64."""
    _check_name(backend)
    yield from _switched("backend", backend)


@contextmanager
def plain() -> Iterator[None]:
    """Run every operator as ordinary torch calls, which any tracer can follow."""
    yield from _switched("plain", True)


@contextmanager
def unfused() -> Iterator[None]:
    """Run the layers as their equations are written, with only the scans on their kernels."""
    yield from _switched("unfused", True)


def _switched(name: str, value: object) -> Iterator[None]:
    before = getattr(_switches, name)
    setattr(_switches, name, value)
    try:
        yield
    finally:
        setattr(_switches, name, before)


def is_plain() -> bool:
    return _switches.plain


def is_fused() -> bool:
    return not (_switches.plain or _switches.unfused or _switches.backend == "torch")


def precision(x: Tensor) -> torch.dtype:
    """The type in which a linear layer would take x."""
    kind = x.device.type
    autocast = x.dtype != torch.float64 and kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if autocast else x.dtype


def has_fast_bfloat16() -> bool:
    """Whether the CPU's kernels gain from bfloat16."""
    return _INSTALLED["numba"] and import_module("crwkv_sr.kernels.cpu.runtime.processor").FAST_BFLOAT16


def _suited(kind: str, dtype: torch.dtype) -> tuple[str, ...]:
    if dtype == torch.float64 or kind not in ("cpu", "cuda"):
        return ("torch",)
    if kind == "cuda":
        return "triton", "torch"
    return ("numba", "torch", "triton") if _INTERPRETED else ("numba", "torch")


def available_backends(device: torch.device | str, dtype: torch.dtype = torch.float32) -> list[str]:
    """The backends that take such tensors, fastest first. The kernels leave float64 to torch."""
    kind = device.type if isinstance(device, torch.device) else torch.device(device).type
    return [name for name in _suited(kind, dtype) if _INSTALLED[name]]


def preferred_backend(x: Tensor) -> str:
    """The one to try first. On a GPU that is Triton even if it is absent, so that its trial says what is missing."""
    if _switches.backend is None or x.dtype == torch.float64:
        name = _suited(x.device.type, x.dtype)[0]
        return name if x.is_cuda or _INSTALLED[name] else "torch"
    return require_backend(_switches.backend, x)


def fuses_on(backend: str, x: Tensor) -> bool:
    """Whether fused operators would try this backend for x."""
    return is_fused() and preferred_backend(x) == backend


def require_backend(backend: str, x: Tensor) -> str:
    _check_name(backend)
    if backend not in (usable := available_backends(x.device, x.dtype)):
        reason = f"does not take {x.dtype} tensors on {x.device}" if _INSTALLED[backend] else "is not installed"
        raise ValueError(f"backend {backend!r} {reason}; use one of {usable}")
    return backend


def _check_name(backend: str) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, not {backend!r}")
