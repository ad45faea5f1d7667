"""Gives each fused operator its definition: a layer with random weights, whose `forward` runs in float64."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..kernels.one_hot import taps
from ..ops import fused
from ..ops.operator import Operator
from ..ops.registered import Example, MakeExample
from ..ops.signature import Sizes
from .branch import Branch, Norm
from .channel_mix import ChannelMix
from .frequency_mix import FrequencyMix
from .operands import resolved
from .resampling import Conv, enlarge, shuffle_beside
from .shifts import OmniShift, depthwise
from .spatial_mix import CRM, VRSM, row_tokens
from .start_values import Depth

_Module = TypeVar("_Module", bound=nn.Module)


class _AnyShift(nn.Module):
    """A shift with a kernel of any size, to learn or with one neighbour for each channel."""

    def __init__(self, sizes: Sizes, one_hot: str = "") -> None:
        super().__init__()
        shape, self.one_hot = (sizes["C"], sizes["K"], sizes["K"]), one_hot
        if one_hot:
            self.taps = F.one_hot(torch.tensor(taps(one_hot)), sizes["K"] ** 2).view(shape).double()
        else:
            self.taps = nn.Parameter(torch.randn(shape) / sizes["K"])

    def kernel(self) -> Tensor:
        return self.taps

    def forward(self, x: Tensor) -> Tensor:
        return depthwise(x, self.taps)


def _perturbed(module: _Module) -> _Module:
    """Start values hide mistakes: several are all zero or all one."""
    for parameter in module.double().parameters():
        parameter.data += torch.randn_like(parameter) * 0.5 / parameter.shape[-1] ** 0.5
    return module


def _random(sizes: Sizes, axes: str = "BHWC") -> Tensor:
    return torch.randn([sizes[axis] for axis in axes], dtype=torch.float64, requires_grad=True)


def _defines(operator: Operator) -> Callable[[MakeExample], MakeExample]:
    def register(example: MakeExample) -> MakeExample:
        operator.example = example
        return example

    return register


def _half_block(branch: Branch, sizes: Sizes, dtype: torch.dtype) -> Example:
    branch, norm, x, scale = _perturbed(branch), _perturbed(Norm(sizes["C"])), _random(sizes), _random(sizes, "C")
    arguments = x, norm.weight, norm.bias, *resolved(branch.operands(scale) or ()), dtype
    return Example([x, scale, *norm.parameters(), *branch.parameters()], arguments, x + scale * branch(norm(x)))


@_defines(fused.conv)
def _conv(sizes: Sizes, dtype: torch.dtype) -> Example:
    conv, x = Conv(sizes["C"], sizes["D"], size=sizes["K"]).double(), _random(sizes)
    leaves = x, *conv.parameters()
    return Example(leaves, (*leaves, dtype), conv(x))


@_defines(fused.join)
def _join(sizes: Sizes) -> Example:
    sizes = {"C": 48, **sizes}  # which no parameter gives
    sizes = {**sizes, "S": 4 * sizes["C"], "Y": 2 * sizes["H"], "X": 2 * sizes["W"]}
    leaves = _random(sizes, "BHWS"), _random(sizes, "BYXC")
    return Example(leaves, leaves, shuffle_beside(*leaves))


@_defines(fused.enlarge)
def _enlarge(sizes: Sizes) -> Example:
    scale = 1 + sizes["W"] % 4  # so that different sizes try different scales
    sizes = {**sizes, "P": 3, "S": 3 * scale**2}
    detail, image, gain = leaves = _random(sizes, "BHWS"), _random(sizes, "BPHW"), _random(sizes, "B")
    return Example(leaves, leaves, enlarge(detail, image, gain.view(-1, 1, 1, 1), scale))


@_defines(fused.layer_norm)
def _layer_norm(sizes: Sizes) -> Example:
    norm, x = _perturbed(Norm(sizes["C"])), _random(sizes)
    leaves = x, norm.weight, norm.bias
    return Example(leaves, leaves, norm(x))


@_defines(fused.depthwise)
def _depthwise(sizes: Sizes) -> Example:
    leaves = _random(sizes), _random(sizes, "CKK")
    return Example(leaves, leaves, depthwise(*leaves))


@_defines(fused.fold)
def _fold(sizes: Sizes) -> Example:
    shift = _perturbed(OmniShift(dim=sizes["C"], pattern="omni-quad"))
    return Example(list(shift.parameters()), shift.terms() or (), shift.kernel())


@_defines(fused.fold_many)
def _fold_many(sizes: Sizes) -> Example:
    shifts = [_fold(sizes) for _ in range(sizes["M"])]
    terms = [torch.stack(alike) for alike in zip(*[shift.arguments for shift in shifts], strict=True)]
    kernels = torch.stack([shift.result for shift in shifts]).permute(0, 2, 3, 1)
    return Example([leaf for shift in shifts for leaf in shift.leaves], terms, kernels)


@_defines(fused.crm)
def _crm(sizes: Sizes, one_hot: str, dtype: torch.dtype) -> Example:
    shift: Any = _AnyShift(sizes, one_hot)
    return _half_block(CRM(dim=sizes["C"], shift=shift, depth=Depth()), sizes, dtype)


def _split_crm(sizes: Sizes, one_hot: str) -> tuple[CRM, Tensor, Tensor, tuple[Tensor, ...], tuple[Any, ...]]:
    """A layer, a map, a scale, the layer's projections of the map, and `crm`'s arguments but for the dtype."""
    shift: Any = _AnyShift(sizes, one_hot)
    crm, norm = _perturbed(CRM(dim=sizes["C"], shift=shift, depth=Depth())), _perturbed(Norm(sizes["C"]))
    x, scale = _random(sizes), _random(sizes, "C")
    return crm, x, scale, crm.project(norm(x)), (x, norm.weight, norm.bias, *resolved(crm.operands(scale) or ()))


@_defines(fused.crm_tokens)
def _crm_tokens(sizes: Sizes, one_hot: str, dtype: torch.dtype) -> Example:
    _, x, _, (k, v, _), arguments = _split_crm(sizes, one_hot)
    left, right = sizes["W"] // 3, sizes["W"] - sizes["W"] // 20
    return Example([x], (*arguments, dtype, left, right), row_tokens(k, v, slice(left, right)))


@_defines(fused.crm_finish)
def _crm_finish(sizes: Sizes, one_hot: str, dtype: torch.dtype) -> Example:
    crm, x, scale, (_, _, r), (*tensors, flag) = _split_crm(sizes, one_hot)
    scanned = _random(sizes, "BHC")
    return Example([x], (*tensors, scanned, flag, dtype), x + scale * crm.finish(r, scanned[:, :, None]))


@_defines(fused.fmix)
def _fmix(sizes: Sizes, dtype: torch.dtype) -> Example:
    return _half_block(FrequencyMix(dim=sizes["C"]), sizes, dtype)


@_defines(fused.vrsm)
def _vrsm(sizes: Sizes, bidirectional: bool, dtype: torch.dtype) -> Example:
    shifts: Any = _AnyShift(sizes), _AnyShift(sizes)
    branch = VRSM(dim=sizes["C"], head_size=sizes["N"], shifts=shifts, bidirectional=bidirectional, depth=Depth())
    return _half_block(branch, sizes, dtype)


@_defines(fused.channel_mix)
def _channel_mix(sizes: Sizes, one_hot: str, dtype: torch.dtype) -> Example:
    shift: Any = _AnyShift(sizes, one_hot)
    return _half_block(ChannelMix(dim=sizes["C"], hidden=sizes["D"], shift=shift, depth=Depth()), sizes, dtype)
