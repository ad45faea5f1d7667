"""Turns a plain-torch definition into a custom operator that runs the Numba kernels of the same name."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import dispatch

LANES = 16


class TiledOperator:
    """`crwkv_sr::<name>` and its backward, for float32 on the CPU. `plain` is the definition.

    `axes` has a word for each argument, with a letter or a fixed size for each of its axes. The outputs are maps: one,
    or one for each index of an axis P. A first argument named `residual` is added to the output. Backward keeps only
    the inputs.
    """

    def __init__(self, plain: Callable[..., list[Tensor]], axes: str) -> None:
        self.plain, self.name, self.axes = plain, plain.__name__, tuple(axes.split())
        self.names = tuple(signature(plain).parameters)
        self.residual = int(self.names[0] == "residual")
        forward, backward = f"crwkv_sr::{self.name}", f"crwkv_sr::{self.name}_backward"
        torch.library.define(forward, f"({', '.join(f'Tensor {name}' for name in self.names)}) -> Tensor[]")
        torch.library.define(backward, "(Tensor[] inputs, Tensor[] gradients, bool[] needed) -> Tensor[]")
        torch.library.impl(forward, "cpu", self._forward)
        torch.library.impl(backward, "cpu", self._backward)
        torch.library.register_fake(forward, self._outputs)
        torch.library.register_fake(backward, lambda inputs, *_: [x.new_empty(x.shape) for x in inputs])
        torch.library.impl(forward, "Autograd", partial(_Differentiable.apply, self))
        self.forward = getattr(torch.ops.crwkv_sr, self.name).default
        self.backward = getattr(torch.ops.crwkv_sr, f"{self.name}_backward").default

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        return self.forward(*inputs)

    def _forward(self, *inputs: Tensor) -> list[Tensor]:
        _check_shapes(self.names, self.axes, tuple(x.shape for x in inputs))
        return dispatch.kernel("numba", self.name, "forward")(*map(Tensor.contiguous, inputs))

    def _backward(self, inputs: list[Tensor], gradients: list[Tensor], needed: list[bool]) -> list[Tensor]:
        dense = [list(map(Tensor.contiguous, tensors)) for tensors in (inputs, gradients)]
        return dispatch.kernel("numba", self.name, "backward")(*dense, needed)

    def _outputs(self, *inputs: Tensor) -> list[Tensor]:
        count = next((len(x) for x, axes in zip(inputs, self.axes, strict=True) if axes[0] == "P"), 1)
        return [inputs[0].new_empty(inputs[0].shape) for _ in range(count)]


class _Differentiable(torch.autograd.Function):
    """What `torch.library.register_autograd` would build, less its handling of lists, which outlasts small kernels."""

    @staticmethod
    def forward(ctx: Any, operator: TiledOperator, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.operator = operator
        ctx.save_for_backward(*inputs[operator.residual :])
        with torch._C._AutoDispatchBelowAutograd():
            return tuple(operator.forward(*inputs))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        residual = ctx.operator.residual
        needed = ctx.needs_input_grad[1 + residual :]
        return None, *gradients[:residual], *ctx.operator.backward(ctx.saved_tensors, gradients, needed)


@lru_cache(1024)
def _check_shapes(names: Sequence[str], axes: Sequence[str], shapes: Sequence[torch.Size]) -> None:
    """The kernels take bare pointers, so this is all that keeps them inside their tensors."""
    sizes = {str(size): size for size in range(10)}
    allowed = {"C": range(LANES, 2**31, LANES), "K": range(1, 2**31, 2), "P": range(1, 6), "M": (0, 3)}
    allowed["D"] = allowed["C"]
    for name, letters, shape in zip(names, axes, shapes, strict=True):
        if len(shape) != len(letters) or any(
            sizes.setdefault(letter, size) != size or size not in allowed.get(letter, (size,))
            for letter, size in zip(letters, shape, strict=True)
        ):
            raise ValueError(f"{name} must have shape [{', '.join(letters)}], and {list(shape)} does not fit")
