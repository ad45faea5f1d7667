"""The x8 self-ensemble."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

Forward = Callable[[Tensor], Tensor]


class Turn(NamedTuple):
    """One of the eight symmetries of a square: perhaps a transposition, and then flips."""

    transposed: bool
    flips: tuple[int, ...]

    def apply(self, x: Tensor) -> Tensor:
        if x.dtype == torch.uint16:  # which torch 2.11 cannot flip
            return self.apply(x.view(torch.int16)).view(x.dtype)
        x = x.mT if self.transposed else x
        return x.flip(self.flips) if self.flips else x

    def undo(self, y: Tensor) -> Tensor:
        y = y.flip(self.flips) if self.flips else y
        return y.mT if self.transposed else y


TURNS = [Turn(transposed, flips) for transposed in (False, True) for flips in ((), (-1,), (-2,), (-1, -2))]


def self_ensemble(forward: Forward, x: Tensor) -> Tensor:
    """The mean of `forward` over the eight flips and rotations of `x`, each turned back."""
    first, *others = TURNS
    total = first.undo(forward(x.contiguous()))
    kind, total = total.dtype, total.to(torch.promote_types(total.dtype, torch.float32))
    for turn in others:
        total = total + turn.undo(forward(turn.apply(x).contiguous()))
    return (total / len(TURNS)).to(kind)
