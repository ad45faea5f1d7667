"""What the two halves of a block have in common: a norm, a residual sum, and an operator that does it all at once."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules import module as torch_modules

from ..ops import fused
from ..ops.backends import is_fused, precision
from ..ops.operator import Operator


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


def is_as_built(module: nn.Module) -> bool:
    """Whether reading a module's weights is the same as calling it, which a hook, an adapter or an edit ends."""
    if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return False
    if "forward" in module.__dict__:
        return False
    if type(module) is nn.Linear:  # a quantised weight is a subclass, and computes in its own way
        return module.bias is None and type(module.weight) in (nn.Parameter, Tensor)
    if type(module) is Norm:
        return module.is_standard()
    if type(module) not in (nn.ModuleList, nn.ParameterList) and not module.__module__.startswith("crwkv_sr.layers."):
        return False
    return all(part is None or is_as_built(part) for part in module._modules.values())


class Branch(nn.Module):
    """A residual branch. `forward` is its one definition, and `operator` computes `add_to` from its `operands`."""

    operator: Operator

    def operands(self, scale: Tensor) -> tuple[Any, ...] | None:
        """What the operator takes between the norm and the dtype, or None if this form of the branch has none."""
        return None

    def arguments(self, x: Tensor, norm: Norm, scale: Tensor) -> tuple[Any, ...] | None:
        """All that the operator takes, or None if it cannot stand in for `add_to`."""
        fusable = is_fused() and not is_watched() and is_as_built(norm) and is_as_built(self)
        if not fusable or scale.shape != norm.weight.shape or (operands := self.operands(scale)) is None:
            return None
        # Under autocast the sum takes the wider type of the scale.
        start = x if x.dtype == scale.dtype else x.to(torch.promote_types(x.dtype, scale.dtype))
        return start, norm.weight, norm.bias, *operands, precision(x)

    def add_to(self, x: Tensor, norm: Norm, scale: Tensor) -> Tensor:
        arguments = self.arguments(x, norm, scale)
        if arguments is not None and (y := self.operator.fused(*arguments)) is not None:
            return y
        return x + scale * self(norm(x))
