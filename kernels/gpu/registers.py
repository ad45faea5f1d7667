"""A launch option for kernels that NVIDIA's assembler would otherwise spill, to fit one more warp."""

import torch


def allow_registers(count: int | None) -> dict[str, int]:
    """AMD's compiler neither needs nor takes the option."""
    return {} if count is None or torch.version.hip else {"maxnreg": count}
