"""What a network is shown where a picture is transparent or missing: its mirror image, with no edge and the same noise.

Anything smoother would count as proof that the picture is clean.
"""

import torch
from torch import Tensor

SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32}  # torch can do little with the unsigned types
_VALUES = 2**18  # at a time


def mirrored(planes: Tensor, gaps: Tensor) -> Tensor:
    """A copy of [C, H, W] planes, filled where the [H, W] mask `gaps` is set, unless that is everywhere."""
    filled = planes.view(SIGNED.get(planes.dtype, planes.dtype)).clone(memory_format=torch.contiguous_format)
    known = ~gaps
    _fill_rows_(filled.mT, known.T, 2)  # or a pixel just above an edge would be filled from far along its row
    _fill_rows_(filled, known, gaps.shape[1])
    _fill_rows_(filled.mT, known.T, gaps.shape[0])
    return filled.view(planes.dtype)


def _fill_rows_(planes: Tensor, known: Tensor, reach: int) -> None:
    """Fill the gaps that lie within `reach` of a known place in their row, and mark them as known."""
    last = known.shape[1] - 1
    for rows in (known.any(1) & ~known.all(1)).nonzero()[:, 0].split(max(1, _VALUES // known.shape[1])):
        (left, from_left), (right, from_right) = _from_the_left(known[rows]), _from_the_left(known[rows].flip(1))
        sources = torch.where(from_left <= from_right.flip(1), left, last - right.flip(1))
        planes[:, rows] = planes[:, rows].gather(2, sources.long().expand(len(planes), -1, -1))
        known[rows] = torch.minimum(from_left, from_right.flip(1)) <= reach


def _from_the_left(known: Tensor) -> tuple[Tensor, Tensor]:
    """For each place, its image in the nearest known run to its left, folded to and fro; and that run's distance."""
    width = known.shape[1]
    places = torch.arange(width, dtype=torch.int32, device=known.device)
    edge = torch.where(known, places, -2 * width).cummax(1).values
    run = (places - torch.where(known, -1, places).cummax(1).values).gather(1, edge.clamp(min=0).long()).clamp_(min=1)
    distance = places - edge
    depth = (distance - 1).clamp_(min=0) % (2 * run)
    return edge - torch.minimum(depth, 2 * run - 1 - depth), distance
