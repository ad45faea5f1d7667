"""Argument checks shared by the operators."""

from collections.abc import Sequence

import torch
from torch import Tensor

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def check_tensor(name: str, tensor: Tensor, axes: Sequence[str], like: Tensor | None = None) -> None:
    """Require a float tensor with these axes, sized and placed as the last axes of `like`."""
    if not isinstance(tensor, Tensor) or tensor.dtype not in _DTYPES:
        found = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
        raise TypeError(f"{name} must be a floating-point tensor, not {found}")
    shape = None if like is None else like.shape[-len(axes) :]
    if tensor.dim() != len(axes) or (shape is not None and tensor.shape != shape):
        sizes = "" if shape is None else f" = {list(shape)}"
        raise ValueError(f"{name} must have shape [{', '.join(axes)}]{sizes}, not {list(tensor.shape)}")
    if like is not None and tensor.device != like.device:
        raise ValueError(f"{name} is on {tensor.device}, but the other tensors are on {like.device}")
