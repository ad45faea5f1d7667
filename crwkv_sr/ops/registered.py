"""The one way to register an operator with torch.

Each backend has a module of the operator's name, which keeps the contract of `Kernels`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib import import_module
from itertools import islice
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from crwkv_sr.kernels.cpu.runtime import deferring

from . import portable
from .signature import Signature, Sizes

Shape = Callable[..., Sequence[int]]  # of a result, from the arguments
Source = Tensor | tuple[Tensor, ...]  # of an operand: itself, or the tensors that it stacks
_PACKAGES = {"triton": "crwkv_sr.kernels.gpu", "numba": "crwkv_sr.kernels.cpu"}


@dataclass(frozen=True)
class Example:
    """An operator's arguments and the result of its definition, all computed from `leaves` in float64 on the CPU."""

    leaves: Sequence[Tensor]
    arguments: Sequence[Any]
    result: Tensor


MakeExample = Callable[..., Example]  # from the sizes, and the operator's flags


class Kernels(Protocol):
    """One operator on one backend. Tensors are contiguous and not empty; for Numba they are also float32.

    For Triton, a shift's kernel keeps its strides.
    """

    def supports(self, sizes: Sizes) -> bool:
        """Whether it takes parameters of these sizes."""

    def forward(self, inputs: Sequence[Tensor], keep: bool, *options: Any) -> list[Tensor]:
        """The result, followed with `keep` by what backward needs besides the inputs."""

    def kept(self, inputs: Sequence[Tensor], *options: Any) -> list[Tensor]:
        """Empty tensors like those that `forward` keeps, for tracing."""

    def backward(
        self, inputs: Sequence[Tensor], kept: Sequence[Tensor], gy: Tensor, needed: Sequence[bool], *options: Any
    ) -> list[Tensor]:
        """The gradient of each map, and then those of all parameters end to end, in float32."""


class Registered:
    """`crwkv_sr::<name>`, with `<name>_keeping` and `<name>_backward`. Each takes the backend as its last argument."""

    example: MakeExample  # given by whoever holds the definition: `scans` or `layers.examples`

    def __init__(
        self, name: str, tensors: str, options: str = "", *, like: str = "x", shape: Shape | None = None,
        differentiable: bool = True,
    ) -> None:  # fmt: skip
        """The result has the type of the tensor `like`, and also its shape unless `shape` says otherwise.

        The kernels of an operator that is not `differentiable` need only `supports` and `forward`.
        """
        self.differentiable = differentiable
        self.name, self.signature, self._shape = name, Signature(tensors, options, like), shape
        arguments = self.signature.schema()
        saved = self.signature.schema("Tensor[] inputs", "Tensor[] kept", "Tensor gy", "bool[] needed")
        self.forward = self._define("", f"{arguments} -> Tensor", self._forward, self._fake_forward)
        self.keeping = self._define("_keeping", f"{arguments} -> Tensor[]", self._run, self._fake_keeping)
        self.backward = self._define("_backward", f"{saved} -> Tensor[]", self._backward, self._fake_backward)
        torch.library.impl(f"crwkv_sr::{name}", "Autograd", self._autograd)

    def kernels(self, backend: str) -> Kernels:
        return _kernels(self.name, backend)

    def gradients(self, inputs: Sequence[Tensor], *arguments: Any) -> list[Tensor]:
        """Calls `<name>_backward`, and gives one gradient for each input."""
        *maps, joined = self.backward(inputs, *arguments)
        parameters = [inputs[i] for i in self.signature.parameters]
        parts = joined.split_with_sizes([x.numel() for x in parameters])
        found = [part.view_as(x) if x.dim() > 1 else part for part, x in zip(parts, parameters, strict=True)]
        for i, gradient in zip(self.signature.maps, maps, strict=True):
            found.insert(i, gradient)
        return found

    def _define(self, suffix: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
        name = f"crwkv_sr::{self.name}{suffix}"
        torch.library.define(name, schema)
        torch.library.impl(name, "default", real)
        torch.library.register_fake(name, fake)
        return getattr(torch.ops.crwkv_sr, self.name + suffix).default

    def _autograd(self, *arguments: Any) -> Tensor:
        if wants_gradients(arguments[: self.signature.count]):
            if not self.differentiable:
                raise RuntimeError(f"{self.name} has no gradient: call it under torch.no_grad()")
            return self._differentiated(arguments, arguments[: self.signature.count])
        with torch._C._AutoDispatchBelowAutograd():
            return self.forward(*arguments)

    def _differentiated(self, arguments: Sequence[Any], sources: Sequence[Source]) -> Tensor:
        """The result for these arguments, with each tensor's gradient going to its source."""
        stacked = [len(source) if type(source) is tuple else 0 for source in sources]
        return _Differentiable.apply(self, tuple(arguments), stacked, *members(sources))

    def _run(self, *arguments: Any, keep: bool = True) -> list[Tensor]:
        count, backend = self.signature.count, arguments[-1]
        inputs = self._dense(arguments[:count], backend)
        _check_shapes(self, backend, *[x.shape for x in inputs])
        if len(devices := {x.device for x in inputs}) > 1:  # a kernel would take another device's address for its own
            raise ValueError(f"{self.name} needs its tensors on one device, not on {sorted(map(str, devices))}")
        y, *kept = self.kernels(backend).forward(inputs, keep, *arguments[count:-1])
        return [_typed(y, arguments[self.signature.like]), *kept]

    def _forward(self, *arguments: Any) -> Tensor:
        if arguments[-1] == "numba" and deferring.applies(arguments[self.signature.like].numel()):
            with deferring.attempt():
                return self._run(*arguments, keep=False)[0]
        return self._run(*arguments, keep=False)[0]

    def _backward(self, inputs: list[Tensor], kept: list[Tensor], gy: Tensor, *rest: Any) -> list[Tensor]:
        *options, backend = rest
        *dense, gy = self._dense([*inputs, gy], backend)
        *maps, joined = self.kernels(backend).backward(dense, [x.contiguous() for x in kept], gy, *options)
        return [*[_typed(g, inputs[i]) for g, i in zip(maps, self.signature.maps, strict=True)], joined]

    def _dense(self, tensors: Sequence[Tensor], backend: str) -> list[Tensor]:
        if backend == "triton":
            return [x if i in self.signature.shifts else x.contiguous() for i, x in enumerate(tensors)]
        return [(x.float() if backend == "numba" and x.dtype != torch.float32 else x).contiguous() for x in tensors]

    def _fake_forward(self, *arguments: Any) -> Tensor:
        like = arguments[self.signature.like]
        return like.new_empty(self._shape(*arguments) if self._shape else like.shape)

    def _fake_keeping(self, *arguments: Any) -> list[Tensor]:
        count, backend = self.signature.count, arguments[-1]
        kept = self.kernels(backend).kept(self._dense(arguments[:count], backend), *arguments[count:-1])
        return [self._fake_forward(*arguments), *kept]

    def _fake_backward(self, inputs: list[Tensor], kept: list[Tensor], gy: Tensor, *_: Any) -> list[Tensor]:
        size = sum(inputs[i].numel() for i in self.signature.parameters)
        joined = gy.new_empty(size, dtype=torch.promote_types(gy.dtype, torch.float32))
        return [*[inputs[i].new_empty(inputs[i].shape) for i in self.signature.maps], joined]


class _Differentiable(torch.autograd.Function):
    """What `torch.library.register_autograd` would build, less its handling of lists, which outlasts small kernels."""

    @staticmethod
    def forward(ctx: Any, operator: Registered, arguments: tuple[Any, ...], stacked: list[int], *_: Tensor) -> Tensor:
        """`stacked` is the number of sources that each tensor stacks, or 0 for one that has a single source."""
        with torch._C._AutoDispatchBelowAutograd():
            y, *kept = operator.keeping(*arguments)
        ctx.operator, ctx.stacked, ctx.options = operator, stacked, arguments[len(stacked) :]
        ctx.save_for_backward(*arguments[: len(stacked)], *kept)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gy: Tensor) -> tuple[Tensor | None, ...]:
        count, saved, wanted = len(ctx.stacked), ctx.saved_tensors, iter(ctx.needs_input_grad[3:])
        needed = [any(list(islice(wanted, size or 1))) for size in ctx.stacked]
        gradients = ctx.operator.gradients(saved[:count], saved[count:], gy, needed, *ctx.options)
        return None, None, None, *members([g.unbind() if n else g for g, n in zip(gradients, ctx.stacked, strict=True)])


def members(sources: Sequence[Source]) -> list[Tensor]:
    return [x for source in sources for x in (source if isinstance(source, tuple) else (source,))]


def wants_gradients(tensors: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def _typed(x: Tensor, like: Tensor) -> Tensor:
    return x if x.dtype == like.dtype else x.to(like.dtype)


@cache
def _kernels(name: str, backend: str) -> Any:
    return portable.Kernels(name) if backend == "torch" else import_module(f"{_PACKAGES[backend]}.{name}")


@lru_cache(1024)
def _check_shapes(operator: Registered, backend: str, *shapes: torch.Size) -> None:
    if not operator.kernels(backend).supports(sizes := operator.signature.sizes(dict(enumerate(shapes)))):
        raise ValueError(f"backend {backend!r} has no {operator.name} for the sizes {sizes}")
