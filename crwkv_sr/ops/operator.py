"""An operator as the layers call it: it chooses the backend that runs it, or gives way to its definition."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from operator import index
from typing import Any

import torch
from torch import Tensor

from crwkv_sr.kernels.cpu.runtime import deferring

from . import trial
from .backends import is_fused, preferred_backend
from .registered import Registered, Source, members, wants_gradients

OPERATORS: dict[str, "Operator"] = {}


@dataclass(frozen=True)
class Copy:
    """An operand that was stacked or cast outside autograd. Its gradient goes to its source, and is not rounded."""

    tensor: Tensor
    source: Source


class Operator(Registered):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        OPERATORS[self.name] = self

    def fused(self, *arguments: Any) -> Tensor | None:
        """The result, or None where no kernel applies and the caller is to run its definition."""
        if not torch.compiler.is_compiling() and Copy in map(type, arguments):
            return self._fused_from_copies(arguments)
        if not is_fused() or arguments[self.signature.like].numel() == 0:
            return None
        if not self.differentiable and wants_gradients(arguments[: self.signature.count]):
            return None
        backend = self.choose_backend(*arguments)
        try:
            if backend == "torch":
                return None
            direct = backend == "numba" and _is_unobserved(arguments[: self.signature.count])
            return (self._forward if direct else self.forward)(*arguments, backend)
        except deferring.NotCompiled:
            return None

    def choose_backend(self, *arguments: Any, gradients: bool = False) -> str:
        """The preferred one if it supports these arguments and, in Triton's case, has passed its trial; else torch."""
        signature = self.signature
        tensors, like = arguments[: signature.count], arguments[signature.like]
        if (backend := preferred_backend(like)) == "torch":
            return backend
        shapes: list[tuple[int, ...]] = [tensors[i].shape for i in signature.parameters]
        if torch.compiler.is_compiling():  # makes constants of any symbolic sizes
            shapes = [tuple([index(size) for size in shape]) for shape in shapes]
        dtypes, flags = [x.dtype for x in tensors], [arguments[i] for i in signature.flags]
        use = like.device, tuple(shapes), tuple(dtypes), tuple(flags), gradients or wants_gradients(tensors)
        return backend if _runs_on(self.name, backend, *use) else "torch"

    def _fused_from_copies(self, given: Sequence[Any]) -> Tensor | None:
        arguments = [x.tensor if type(x) is Copy else x for x in given]
        sources = [x.source if type(x) is Copy else x for x in given[: self.signature.count]]
        if not (torch.is_grad_enabled() and wants_gradients(members(sources))):
            return self.fused(*arguments)
        if not self.differentiable or (backend := self.choose_backend(*arguments, gradients=True)) == "torch":
            return None
        return self._differentiated([*arguments, backend], sources)


def _is_unobserved(tensors: Sequence[Tensor]) -> bool:
    """Whether torch's dispatcher would only pass a call on, which on small maps takes as long as the kernels."""
    return (
        not torch.compiler.is_compiling()
        and torch.is_inference_mode_enabled()
        and not (torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack())
        and not (torch._C._is_tracing() or torch._C._are_functorch_transforms_active())
        and not torch.autograd._profiler_enabled()
        and all(type(x) is Tensor or type(x) is torch.nn.Parameter for x in tensors)
    )


def _runs_on(name: str, backend: str, *use: Any) -> bool:
    try:
        return _verdict(name, backend, backend == "triton" and trial.allows_tf32(), *use)
    except trial.Postponed:
        return False


# All that `torch.compiler.assume_constant_result` does, but for importing the compiler, which takes as long as torch.
_runs_on._dynamo_marked_constant = True  # type: ignore[attr-defined]


@cache
def _verdict(
    name: str, backend: str, tf32: bool, device: torch.device, shapes: Sequence[Sequence[int]],
    dtypes: tuple[torch.dtype, ...], flags: tuple[Any, ...], gradients: bool,
) -> bool:  # fmt: skip
    operator = OPERATORS[name]
    try:
        sizes = operator.signature.sizes(dict(zip(operator.signature.parameters, shapes, strict=True)))
    except ValueError:  # a layer that was edited into another shape
        return False
    if backend == "triton":
        return trial.Trial(operator, backend, device, sizes, dtypes, flags, gradients).passes()
    return operator.kernels(backend).supports(sizes)
