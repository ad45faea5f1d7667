"""What the kernels need to know of the card that they run on."""

from functools import cache

import torch
import triton
from torch import Tensor

INTERPRETED = triton.knobs.runtime.interpret
LANES = 4096 if INTERPRETED else 128  # of a program that has one a thread; the interpreter's time goes by programs
_SHARED_KB = {80: 163, 90: 227, 100: 227}  # NVIDIA's other cards with matrix units have 99 or more, and AMD's 64


@cache
def _capability(device: torch.device) -> int | None:
    """An NVIDIA card's, such as 90. None for AMD's."""
    if INTERPRETED:
        return 90
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        target = triton.runtime.driver.active.get_current_target()
    return target.arch if target.backend == "cuda" else None


def is_recording(device: torch.device) -> bool:
    """Whether launches go into a CUDA graph, in which case nothing may wait for the card."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def has_matrix_units(x: Tensor) -> bool:
    """Triton does not use those of NVIDIA's cards before sm_80."""
    return (_capability(x.device) or 80) >= 80


def shared_memory(x: Tensor) -> int:
    """The bytes that a program may have on x's card."""
    capability = _capability(x.device)
    return 1024 * (64 if capability is None else _SHARED_KB.get(capability, 99))


def widens_products(x: Tensor) -> bool:
    """Whether torch can multiply matrices like x into a float32 result."""
    if x.dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation:
        return False
    return x.dtype != torch.float32 and not x.is_cpu and has_matrix_units(x)


def dot_precision(x: Tensor) -> str:
    """For products of x's type. Float32 follows torch's setting: one TF32 product, or three that are as good as it."""
    if x.dtype != torch.float32 or (_capability(x.device) or 0) < 80:
        return "ieee"
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3"


def chunk_length(elements: int) -> int:
    """Of a scan. Long chunks store fewer states; short ones give a small input enough lanes to fill the card."""
    return 8 if INTERPRETED else 128 if elements >= 2**24 else 32


def allow_registers(count: int) -> dict[str, int]:
    """A launch option for kernels that NVIDIA's assembler would spill to fit one more warp. AMD's does not take it."""
    return {} if torch.version.hip else {"maxnreg": count}
