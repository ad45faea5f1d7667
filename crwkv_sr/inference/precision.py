"""The type in which a network computes while restoring."""

from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from typing import Literal

import torch
from torch import Tensor, nn

from crwkv_sr.archs import CRWKV, OmniRWKVSR
from crwkv_sr.errors import InputError
from crwkv_sr.ops import backends

Precision = Literal["auto", "float32", "bfloat16", "float16"]


def weight_of(net: nn.Module) -> Tensor:
    """A tensor that shows a network's device and type."""
    tensors = (tensor for tensor in chain(net.parameters(), net.buffers()) if tensor.is_floating_point())
    return next(tensors, torch.empty(0))


def gains_from_bfloat16(device: torch.device) -> bool:
    """Any card that has it does; a CPU only in the fused kernels."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and backends.is_fused() and backends.has_fast_bfloat16()


def compute_dtype(net: nn.Module, precision: Precision) -> torch.dtype:
    """A converted network keeps its type. Else the type asked for, that of the caller's autocast, or the quickest.

    A network's `dtypes`, if it has any, are the only ones in which it works.
    """
    weight, allowed = weight_of(net), getattr(net, "dtypes", (torch.float32, torch.bfloat16, torch.float16))
    if weight.dtype != torch.float32:
        return weight.dtype
    if precision != "auto":
        if getattr(torch, precision) not in allowed:
            names = " or ".join(str(dtype).removeprefix("torch.") for dtype in allowed)
            raise InputError(f"this network does not work in {precision}; use {names}")
        return getattr(torch, precision)
    device = weight.device
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return dtype if (dtype := torch.get_autocast_dtype(device.type)) in allowed else torch.float32
    is_ours = isinstance(net, CRWKV | OmniRWKVSR)  # which are known to lose nothing that shows
    return torch.bfloat16 if is_ours and gains_from_bfloat16(device) else torch.float32


def computing_in(dtype: torch.dtype, weight: Tensor) -> AbstractContextManager[object]:
    if not torch.amp.is_autocast_available(weight.device.type):
        return nullcontext()
    lowered = dtype != weight.dtype and dtype.itemsize == 2
    # A graph that is recorded must cast the weights itself.
    return torch.autocast(weight.device.type, dtype if lowered else None, enabled=lowered, cache_enabled=False)


def why_not_finite(net: nn.Module, dtype: torch.dtype) -> str:
    if not all(parameter.isfinite().all() for parameter in net.parameters()):
        return "the network's weights hold NaN or infinity"
    name = str(dtype).removeprefix("torch.")
    remedy = "float32 has more room" if dtype.itemsize == 2 else "its training may have diverged"
    return f"the network overflowed in {name} on this picture; {remedy}"
