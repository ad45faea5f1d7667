"""Calls a backend's forward or backward with tensors in the form it takes."""

from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from . import portable

_PACKAGES = {"triton": "crwkv_sr.kernels.gpu", "numba": "crwkv_sr.kernels.cpu"}


@cache
def kernel(backend: str, operator: str, name: str) -> Callable[..., Any]:
    return getattr(import_module(f"{_PACKAGES[backend]}.{operator}"), name)


def launch(backend: str, operator: str, direction: str, tensors: Sequence[Tensor], options: Sequence[Any]) -> Any:
    dense = [(x.float() if backend == "numba" else x).detach().contiguous() for x in tensors]
    with torch.cuda.device_of(dense[0]):
        return kernel(backend, operator, direction)(*dense, *options)


def forward(backend: str, operator: str, inputs: Sequence[Tensor], *options: Any) -> Tensor:
    """The operator's output, in whichever float type the backend gives."""
    if backend == "torch":
        return getattr(portable, operator)(*inputs, *options).contiguous()
    return launch(backend, operator, "forward", inputs, options)


def backward(backend: str, operator: str, inputs: Sequence[Tensor], gy: Tensor, *options: Any) -> list[Tensor]:
    """The gradient of each input."""
    if backend == "torch":
        _, pull_back = torch.func.vjp(lambda *xs: getattr(portable, operator)(*xs, *options), *inputs)[:2]
        grads = pull_back(gy)
    else:
        grads = launch(backend, operator, "backward", [*inputs, gy], options)
    return [grad.to(x.dtype).contiguous() for grad, x in zip(grads, inputs, strict=True)]
