"""From the operands that a half-block lists to the tensors that its operator takes, for one block or many at once.

Beside tensors and options, a list may hold a tuple, which stands for the stack of its tensors, and a shift, which
stands for its kernel.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._utils import _unflatten_dense_tensors

from ..ops import fused
from ..ops.backends import precision
from ..ops.operator import Copy, Operator

_AFTER_NORM = 3  # the place of a half-block's first operand, behind x and the norm's gain and bias


class Ready(NamedTuple):
    """Half-blocks' operands, for products in this type, by the identities of the branch, its norm and its scale."""

    dtype: torch.dtype
    operands: dict[tuple[int, int, int], list[Any]]


READY: ContextVar[Ready | None] = ContextVar("ready", default=None)


def ready_for(x: Tensor, branch: nn.Module, norm: nn.Module, scale: Tensor) -> list[Any] | None:
    """What an enclosing `prepared` has made for a half-block."""
    if torch.compiler.is_compiling() or (ready := READY.get()) is None or ready.dtype != precision(x):
        return None
    return ready.operands.get((id(branch), id(norm), id(scale)))


def resolved(listed: Sequence[Any]) -> list[Any]:
    """One half-block's, by ordinary torch calls."""
    return [torch.stack(x) if type(x) is tuple else x.kernel() if isinstance(x, nn.Module) else x for x in listed]  # type: ignore[operator]


class _Copies:
    """Stacks and casts any number of tensors, in one call of torch's for each pair of types."""

    def __init__(self) -> None:
        self._orders: dict[Any, list[tuple[list[Any], int]]] = defaultdict(list)

    def order(self, operands: list[Any], place: int, dtype: torch.dtype | None = None) -> None:
        """Have a tensor or a tuple in a list replaced with its `Copy`, in its own type or in another."""
        given = operands[place]
        first = given[0] if type(given) is tuple else given
        if given is not first or dtype not in (None, first.dtype):
            self._orders[first.device, first.dtype, dtype or first.dtype].append((operands, place))

    @torch.no_grad()
    def make(self) -> None:
        for (device, _, dtype), orders in self._orders.items():
            given = [operands[place] for operands, place in orders]
            groups = [x if type(x) is tuple else (x,) for x in given]
            sizes, sources = [len(group) * group[0].numel() for group in groups], [x for group in groups for x in group]
            flat = torch.empty(sum(sizes), dtype=dtype, device=device)
            torch._foreach_copy_(_unflatten_dense_tensors(flat, sources), sources)
            for (operands, place), source, part in zip(orders, given, flat.split_with_sizes(sizes), strict=True):
                shape = (len(source), *source[0].shape) if type(source) is tuple else source.shape
                operands[place] = Copy(part.view(shape), source)


def gather(halves: Sequence[tuple[Operator, list[Any]]], dtype: torch.dtype) -> None:
    """Resolves the lists of many half-blocks in place, with their matrices in `dtype`, in three launches or so."""
    copies, shifts = _Copies(), defaultdict(list)
    for operator, operands in halves:
        for place, operand in enumerate(operands):
            if _AFTER_NORM + place in operator.signature.matrices:
                copies.order(operands, place, dtype)
            elif type(operand) is tuple:
                copies.order(operands, place)
            elif isinstance(operand, nn.Module):
                if terms := operand.terms():  # type: ignore[operator]
                    shifts[terms[0].shape, terms[0].dtype].append((operands, place, terms))
                else:
                    operands[place] = operand.kernel()  # type: ignore[operator]
    stacks = [list(zip(*[terms for _, _, terms in alike], strict=True)) for alike in shifts.values()]
    for terms in stacks:
        for place in range(len(terms)):
            copies.order(terms, place)
    copies.make()
    for alike, terms in zip(shifts.values(), stacks, strict=True):
        folded = fused.fold_many.fused(*terms)
        kernels = [None] * len(alike) if folded is None else folded.permute(0, 3, 1, 2).unbind()
        for (operands, place, _), kernel in zip(alike, kernels, strict=True):
            operands[place] = operands[place].kernel() if kernel is None else kernel
