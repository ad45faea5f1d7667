"""What the projections read: base + μ_p ⊙ slope for each p, where for a normalised pixel x and its shifted s

mixed:      base = s,                      slope = x - s
modulated:  base = x + s ⊙ (α ⊙ s + β),    slope = s
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from ..runtime.access import given, load, load_first, load_rows, store_first, store_rows
from ..runtime.launch import subroutine
from ..runtime.parameters import OptionalFloats, OptionalScratch, ScratchOperands
from ..runtime.processor import ROWS
from ..runtime.simd import LANES, Floats, full, sum_rows
from .shift import Window, enter, shifted, unshifted
from .tile import ROOM, Tile, accumulate, fill


class Mixes(NamedTuple):
    mu: Floats
    modulation: OptionalFloats  # its rows start with α and β
    P: int
    tiles: ScratchOperands  # P of them, ROOM rows apart
    slopes: OptionalScratch


class MixGradients(NamedTuple):
    x: Floats
    shifted: Floats
    mu: Floats
    modulation: OptionalFloats = None
    adding: bool = False  # to what x's holds


def mixes_by(mu: Tensor, modulation: Tensor | None = None, *, for_backward: bool = False) -> Mixes:
    P, C = mu.shape
    return Mixes(mu, modulation, P, tiles=P * ROOM * C, slopes=ROOM * C if for_backward else None)


@subroutine
def mix(mixes: Mixes, w: Window, tile: Tile, fresh: bool) -> None:
    """Writes the mixes of a tile. It is `fresh` unless it follows the task's last one."""
    (mu, modulation, P, out, slopes), C, done = mixes, w.C, 0
    while done < tile.pixels:
        slot, start, stretch = enter(w, tile, done, fresh)
        for c in range(0, C, LANES):
            for t in range(0, stretch, ROWS):
                s, x, at = shifted(w, slot, start + t, c), unshifted(w, slot, start + t, c), (done + t) * C + c
                if given(modulation):
                    base, slope = x + s * (load(modulation + c) * s + load(modulation + (C + c))), s
                else:
                    base, slope = s, x - s
                for p in range(P):
                    store_rows(out + (p * ROOM * C + at), base + load(mu + (p * C + c)) * slope, C)
                if given(slopes):
                    store_rows(slopes + at, slope, C)
        done += stretch


@subroutine
def mix_backward(mixes: Mixes, g: MixGradients, own: int, at: int, count: int, C: int) -> None:
    """Writes a tile's gradient of s, and that of x without the path through the shift.

    The tiles of `mixes` have been replaced by their gradients. `own` is the task's offset in `Sums`, and `at` the
    tile's in a map.
    """
    mu, modulation, P, g_mixes, slopes = mixes
    gx, gs, g_mu, g_modulation, add = g.x + at, g.shifted + at, g.mu + own, g.modulation + own, g.adding
    for p in range(P + 1):  # rows beyond the last pixel must not count
        fill((g_mixes + p * ROOM * C if p < P else slopes) + count * C, 0.0, -count % ROWS * C)
    for t in range(0, count, ROWS):
        for c in range(0, C, LANES):
            i, left = t * C + c, count - t
            slope, g_base, g_slope = load_rows(slopes + i, ROWS, C), full(0, ROWS), full(0, ROWS)
            for p in range(P):
                g_mix = load_rows(g_mixes + (p * ROOM * C + i), ROWS, C)
                accumulate(g_mu + (p * C + c), sum_rows(g_mix * slope))
                g_base, g_slope = g_base + g_mix, g_slope + g_mix * load(mu + (p * C + c))
            if given(modulation):
                accumulate(g_modulation + c, sum_rows(g_base * slope * slope))
                accumulate(g_modulation + (C + c), sum_rows(g_base * slope))
                g_x, g_s = g_base, g_slope + g_base * (2 * load(modulation + c) * slope + load(modulation + (C + c)))
            else:
                g_x, g_s = g_slope, g_base - g_slope
            store_first(gs + i, g_s, C, left)
            store_first(gx + i, g_x + load_first(gx + i, ROWS, C, left) if add else g_x, C, left)
