"""What the two halves of a block have in common: a norm, a residual sum, and an operator that does it all at once."""

from inspect import isfunction
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules import module as torch_modules

from ..ops import fused
from ..ops.backends import is_fused, precision
from ..ops.operator import Operator
from .operands import ready_for, resolved

_Layer = TypeVar("_Layer", bound=type[nn.Module])


def as_written(layer: _Layer) -> _Layer:
    """Note a layer's methods as those for which the kernels were written. Overriding any of them is then an edit."""
    methods = tuple((name, value) for name, value in vars(layer).items() if isfunction(value) and name != "__init__")
    layer._written = (*methods, ("__call__", layer.__call__))  # type: ignore[attr-defined]
    return layer


@as_written
class Norm(nn.LayerNorm):
    """LayerNorm over the channels of a map, which may be in a wider type than the weights."""

    def is_standard(self) -> bool:
        return self.eps == fused.EPSILON and self.bias is not None

    def forward(self, x: Tensor) -> Tensor:
        if self.is_standard() and x.dim() == 4 and (y := fused.layer_norm.fused(x, self.weight, self.bias)) is not None:
            return y
        weight, bias = (None if vector is None else vector.to(x.dtype) for vector in (self.weight, self.bias))
        return F.layer_norm(x, self.normalized_shape, weight, bias, self.eps)


def is_watched() -> bool:
    """Whether a hook waits for every module to be called, as those of torch's FLOP counter do."""
    return bool(
        torch_modules._global_forward_hooks
        or torch_modules._global_forward_pre_hooks
        or torch_modules._global_backward_hooks
        or torch_modules._global_backward_pre_hooks
    )


def is_intercepted(module: nn.Module) -> bool:
    """Whether calling a module does more than its class's `forward`."""
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(hooks) or "forward" in module.__dict__


def is_as_built(module: nn.Module) -> bool:
    """Whether reading a module's weights is the same as calling it, which a hook, an adapter or an edit ends."""
    if is_intercepted(module):
        return False
    kind = type(module)
    if kind is nn.Linear:  # a quantised weight is a subclass, and computes in its own way
        return module.bias is None and type(module.weight) in (nn.Parameter, Tensor)
    if kind is not nn.ModuleList and kind is not nn.ParameterList:
        if not hasattr(kind, "_written"):
            return False
        for name, method in kind._written:
            if getattr(kind, name) is not method or name in module.__dict__:
                return False
        if isinstance(module, Norm):
            return module.is_standard() and not module._modules
    return all(part is None or is_as_built(part) for part in module._modules.values())


class Branch(nn.Module):
    """A residual branch. `forward` is its one definition, and `operator` computes `add_branch` from `operands`."""

    operator: Operator

    def operands(self, scale: Tensor) -> tuple[Any, ...] | None:
        """What the operator takes between the norm and the dtype, or None if this form of the branch has none.

        A tuple stands for the stack of its tensors, and a shift for its kernel.
        """
        return None

    def listed(self, norm: nn.Module, scale: Tensor) -> tuple[Any, ...] | None:
        """`operands`, if the norm and the scale are such as the operator takes."""
        return self.operands(scale) if isinstance(norm, Norm) and scale.shape == norm.weight.shape else None

    def arguments(self, x: Tensor, norm: nn.Module, scale: Tensor) -> tuple[Any, ...] | None:
        """All that the operator takes, or None if it cannot stand in for `add_branch`."""
        if not is_fused():
            return None
        if (operands := ready_for(x, self, norm, scale)) is None:
            if is_watched() or not (is_as_built(norm) and is_as_built(self)):
                return None
            if (listed := self.listed(norm, scale)) is None:
                return None
            operands = resolved(listed)
        # Under autocast the sum takes the wider type of the scale.
        start = x if x.dtype == scale.dtype else x.to(torch.promote_types(x.dtype, scale.dtype))
        return start, norm.weight, norm.bias, *operands, precision(x)

    def fused(self, x: Tensor, norm: nn.Module, scale: Tensor) -> Tensor | None:
        """`add_branch` by kernels, if any apply."""
        arguments = self.arguments(x, norm, scale)
        return None if arguments is None else self.operator.fused(*arguments)


def add_branch(x: Tensor, norm: nn.Module, branch: nn.Module, scale: Tensor) -> Tensor:
    """x + scale ⊙ branch(norm(x)), for any module from [B, H, W, C] to the same."""
    if isinstance(branch, Branch) and (y := branch.fused(x, norm, scale)) is not None:
        return y
    return x + scale * branch(norm(x))
