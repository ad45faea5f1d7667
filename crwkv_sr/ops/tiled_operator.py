"""Turns a plain-torch definition into a custom operator that runs the Numba kernels of the same name."""

from collections.abc import Callable
from functools import lru_cache
from inspect import signature
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import dispatch

LANES = 16
_WIDTHS = range(LANES, 2**31, LANES)
_ALLOWED = {"C": _WIDTHS, "D": _WIDTHS, "K": range(1, 2**31, 2)}


class TiledOperator:
    """`crwkv_sr::<name>` and its backward, for float32 on the CPU. `plain` is the definition.

    `axes` has a word for each tensor argument, with a letter or a fixed size for each of its axes; any further
    arguments are flags. `output` is such a word, and `kept` has one for each tensor that `<name>_keeping` returns after
    the output, for backward. Backward returns the first argument's gradient, and all the others end to end.
    """

    def __init__(self, plain: Callable[..., Tensor], axes: str, output: str, kept: str) -> None:
        self.plain, self.name, self.axes = plain, plain.__name__, tuple(axes.split())
        self._result_axes = output, *kept.split()
        names, self.count = tuple(signature(plain).parameters), len(self.axes)
        self.names = names[: self.count]
        tensors = ", ".join(f"Tensor {name}" for name in self.names)
        flags = "".join(f", bool {name}" for name in names[self.count :])
        self.forward = self._define("", f"({tensors}{flags}) -> Tensor", self._forward, self._fake_forward)
        self.keeping = self._define("_keeping", f"({tensors}{flags}) -> Tensor[]", self._run, self._fake_keeping)
        schema = f"(Tensor[] inputs, Tensor[] kept, Tensor gradient, bool[] needed{flags}) -> Tensor[]"
        self.backward = self._define("_backward", schema, self._backward, self._fake_backward)
        torch.library.impl(f"crwkv_sr::{self.name}", "Autograd", self._autograd)

    def __call__(self, *arguments: Tensor | bool) -> Tensor:
        return self.forward(*arguments)

    def _define(self, suffix: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
        name = f"crwkv_sr::{self.name}{suffix}"
        torch.library.define(name, schema)
        torch.library.impl(name, "cpu", real)
        torch.library.register_fake(name, fake)
        return getattr(torch.ops.crwkv_sr, self.name + suffix).default

    def _autograd(self, *arguments: Any) -> Tensor:
        if torch.is_grad_enabled() and any(x.requires_grad for x in arguments[: self.count]):
            return _Differentiable.apply(self, *arguments)
        with torch._C._AutoDispatchBelowAutograd():
            return self.forward(*arguments)

    def _run(self, *arguments: Any, keep: bool = True) -> list[Tensor]:
        inputs = [x.contiguous() for x in arguments[: self.count]]
        _check_shapes(self, *[x.shape for x in inputs])
        return dispatch.kernel("numba", self.name, "forward")(inputs, keep, *arguments[self.count :])

    def _forward(self, *arguments: Any) -> Tensor:
        return self._run(*arguments, keep=False)[0]

    def _backward(self, inputs: list[Tensor], kept: list[Tensor], gradient: Tensor, *options: Any) -> list[Tensor]:
        inputs, kept = [x.contiguous() for x in inputs], [x.contiguous() for x in kept]
        return dispatch.kernel("numba", self.name, "backward")(inputs, kept, gradient.contiguous(), *options)

    def _fake_forward(self, *arguments: Any) -> Tensor:
        return self._fake_keeping(*arguments)[0]

    def _fake_keeping(self, *arguments: Any) -> list[Tensor]:
        shapes = (size for x in arguments[: self.count] for size in x.shape)
        sizes = dict(zip("".join(self.axes), shapes, strict=True))
        sizes["F"] = sizes.get("W", 0) // 2 + 1  # the frequencies of a real FFT
        return [arguments[0].new_empty([sizes[letter] for letter in word]) for word in self._result_axes]

    @staticmethod
    def _fake_backward(inputs: list[Tensor], *_: Any) -> list[Tensor]:
        first, *others = inputs
        return [first.new_empty(first.shape), first.new_empty(sum(x.numel() for x in others))]


class _Differentiable(torch.autograd.Function):
    """What `torch.library.register_autograd` would build, less its handling of lists, which outlasts small kernels."""

    @staticmethod
    def forward(ctx: Any, operator: TiledOperator, *arguments: Any) -> Tensor:
        with torch._C._AutoDispatchBelowAutograd():
            output, *kept = operator.keeping(*arguments)
        ctx.operator, ctx.flags = operator, arguments[operator.count :]
        ctx.save_for_backward(*arguments[: operator.count], *kept)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        count, saved = ctx.operator.count, ctx.saved_tensors
        needed, others = ctx.needs_input_grad[1 : 1 + count], saved[1:count]
        first, joined = ctx.operator.backward(saved[:count], saved[count:], gradient, needed, *ctx.flags)
        parts = joined.split_with_sizes([x.numel() for x in others])
        shaped = [part.view_as(x) if x.dim() > 1 else part for part, x in zip(parts, others, strict=True)]
        return None, first, *shaped, *[None] * len(ctx.flags)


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
    if "E" in sizes and sizes["E"] != 2 * sizes["C"]:
        raise ValueError(f"a spectrum of {sizes['C']} channels does not have {sizes['E']} parts")
    if "G" in sizes and sizes["G"] * sizes["N"] != sizes["C"]:
        raise ValueError(f"{sizes['G']} heads of {sizes['N']} do not make {sizes['C']} channels")
