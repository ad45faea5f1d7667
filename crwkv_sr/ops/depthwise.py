"""The depthwise correlation behind every shift, as a custom operator on its Triton kernels."""

from typing import Any

import torch
from torch import Tensor

from . import dispatch
from .backends import available_backends, is_fused

MAX_SIZE = 7  # a larger kernel does not fit in registers


def takes(x: Tensor, kernel: Tensor) -> bool:
    fits = kernel.shape[-1] <= MAX_SIZE and x.numel() > 0
    return fits and is_fused() and available_backends(x.device, x.dtype)[0] == "triton"


@torch.library.custom_op("crwkv_sr::depthwise", mutates_args=())
def depthwise(x: Tensor, kernel: Tensor) -> Tensor:
    """`fused.depthwise`, summed in float32."""
    return dispatch.launch("triton", "depthwise", "forward", (x, kernel), ())


@torch.library.custom_op("crwkv_sr::depthwise_kernel_gradient", mutates_args=())
def _kernel_gradient(x: Tensor, gy: Tensor, size: int) -> Tensor:
    return dispatch.launch("triton", "depthwise", "kernel_gradient", (x, gy), (size,)).contiguous()


def _backward(ctx: Any, gy: Tensor) -> tuple[Tensor, Tensor | None]:
    kernel, *x = ctx.saved_tensors
    return depthwise(gy, kernel.flip(1, 2)), _kernel_gradient(x[0], gy, kernel.shape[-1]) if x else None


def _save(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    x, kernel = inputs
    ctx.save_for_backward(*((kernel, x) if kernel.requires_grad else (kernel,)))


depthwise.register_fake(lambda x, kernel: x.new_empty(x.shape))
_kernel_gradient.register_fake(lambda x, gy, size: x.new_empty((x.shape[3], size, size), dtype=torch.float32))
depthwise.register_autograd(_backward, setup_context=_save)
