"""Turns a plain-torch definition into a custom operator that runs the Numba kernels of the same name."""

from collections.abc import Callable
from functools import lru_cache, partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import dispatch

LANES = 16
_WIDTHS = range(LANES, 2**31, LANES)
_ALLOWED = {"C": _WIDTHS, "D": _WIDTHS, "K": range(1, 2**31, 2), "P": range(1, 6), "M": (0, 3)}


class TiledOperator:
    """`crwkv_sr::<name>` and its backward, for float32 on the CPU. `plain` is the definition.

    `axes` has a word for each tensor argument, with a letter or a fixed size for each of its axes; any further
    arguments are flags. There is one output, or one for each index of an axis P. A first argument named `residual` is
    added to it. Backward keeps only the inputs.
    """

    def __init__(self, plain: Callable[..., list[Tensor]], axes: str, output_axes: str) -> None:
        self.plain, self.name, self.axes, self.output_axes = plain, plain.__name__, tuple(axes.split()), output_axes
        names, self.count = tuple(signature(plain).parameters), len(self.axes)
        self.names, self.residual = names[: self.count], int(names[0] == "residual")
        tensors = ", ".join(f"Tensor {name}" for name in self.names)
        flags = "".join(f", bool {name}" for name in names[self.count :])
        forward, backward = f"crwkv_sr::{self.name}", f"crwkv_sr::{self.name}_backward"
        torch.library.define(forward, f"({tensors}{flags}) -> Tensor[]")
        torch.library.define(backward, f"(Tensor[] inputs, Tensor[] gradients, bool[] needed{flags}) -> Tensor[]")
        torch.library.impl(forward, "cpu", self._forward)
        torch.library.impl(backward, "cpu", self._backward)
        torch.library.impl(forward, "Autograd", partial(_Differentiable.apply, self))
        torch.library.register_fake(forward, self._outputs)
        torch.library.register_fake(backward, lambda inputs, *_: [x.new_empty(x.shape) for x in inputs])
        self.forward = getattr(torch.ops.crwkv_sr, self.name).default
        self.backward = getattr(torch.ops.crwkv_sr, f"{self.name}_backward").default

    def __call__(self, *arguments: Tensor | bool) -> list[Tensor]:
        return self.forward(*arguments)

    def _forward(self, *arguments: Any) -> list[Tensor]:
        inputs = [x.contiguous() for x in arguments[: self.count]]
        _check_shapes(self, *[x.shape for x in inputs])
        return dispatch.kernel("numba", self.name, "forward")(*inputs, *arguments[self.count :])

    def _backward(self, inputs: list[Tensor], gradients: list[Tensor], *options: Any) -> list[Tensor]:
        inputs, gradients = [x.contiguous() for x in inputs], [x.contiguous() for x in gradients]
        return dispatch.kernel("numba", self.name, "backward")(inputs, gradients, *options)

    def _outputs(self, *arguments: Any) -> list[Tensor]:
        like = arguments[self.axes.index(self.output_axes)]
        count = next((len(x) for x, axes in zip(arguments, self.axes, strict=False) if axes[0] == "P"), 1)
        return [like.new_empty(like.shape) for _ in range(count)]


class _Differentiable(torch.autograd.Function):
    """What `torch.library.register_autograd` would build, less its handling of lists, which outlasts small kernels."""

    @staticmethod
    def forward(ctx: Any, operator: TiledOperator, *arguments: Any) -> tuple[Tensor, ...]:
        ctx.operator, ctx.flags = operator, arguments[operator.count :]
        ctx.save_for_backward(*arguments[operator.residual : operator.count])
        with torch._C._AutoDispatchBelowAutograd():
            return tuple(operator.forward(*arguments))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        operator = ctx.operator
        needed = ctx.needs_input_grad[1 + operator.residual : 1 + operator.count]
        results = operator.backward(ctx.saved_tensors, gradients, needed, *ctx.flags)
        return None, *gradients[: operator.residual], *results, *[None] * len(ctx.flags)


@lru_cache(1024)
def _check_shapes(operator: TiledOperator, *shapes: torch.Size) -> None:
    """The kernels take bare pointers, so this is what keeps them inside their tensors."""
    sizes = {str(size): size for size in range(10)}
    for name, letters, shape in zip(operator.names, operator.axes, shapes, strict=True):
        if len(shape) != len(letters) or any(
            sizes.setdefault(letter, size) != size or size not in _ALLOWED.get(letter, (size,))
            for letter, size in zip(letters, shape, strict=True)
        ):
            raise ValueError(f"{name} must have shape [{', '.join(letters)}], and {list(shape)} does not fit")
