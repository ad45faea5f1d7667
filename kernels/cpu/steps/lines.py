"""How a dense convolution reads the lines of its input."""

from __future__ import annotations

from typing import NamedTuple

from ..runtime.access import load, load_lanes, store
from ..runtime.launch import inline, subroutine
from ..runtime.simd import LANES, Floats, Operands


class Convolution(NamedTuple):
    """Of x, from C channels to D, with K x K taps."""

    x: Floats
    B: int
    H: int
    W: int
    C: int
    D: int
    K: int


@inline
def padded(size: int) -> int:
    return size + -size % LANES


@subroutine
def gather(out: Operands, conv: Convolution, item: int, line: int, start: int, stop: int) -> None:
    """The pixels of a line from `start` up to `stop`, with zeros beyond the map."""
    x, _, H, W, C, _, _ = conv
    source, size = x + ((item * H + line) * W + start) * C, (stop - start) * C
    first, last = max(-start, 0) * C, (min(stop, W) - start) * C if 0 <= line < H else 0
    head = padded(min(first, size))
    tail = max(last // LANES * LANES, head)
    for i in range(0, head, LANES):
        store(out + i, load_lanes(source + i, first - i, last - i))
    for i in range(head, tail, LANES):
        store(out + i, load(source + i))
    for i in range(tail, size, LANES):
        store(out + i, load_lanes(source + i, first - i, last - i))
