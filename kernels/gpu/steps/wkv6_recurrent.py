"""WKV6 by the plain recurrence: summarise chunks, scan the summaries, replay the chunks.

States live in registers as [value, PAIRS, key], where a thread holds a few keys and every value.
The adjoint G_t of the state S_t obeys G_t = diag(d_t) G_t+1 + r_tᵀ gy_t. Nothing is kept for backward.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from ..runtime.card import LANES, allow_registers, chunk_length
from ..runtime.launch import launch
from . import scan
from .wkv6_walk import (
    LOG2E,
    MAX_W,
    across,
    advance,
    decay_rate,
    locate,
    over_keys,
    read,
    read_bonus,
    read_state,
    spread_out,
    tile_at,
    write,
    write_summary,
)

_SIZES = ["pairs", "T", "H", "width", "reverse"]


@triton.jit(do_not_specialize=_SIZES)
def _summarise_kernel(
    K: tl.tensor, V: tl.tensor, W: tl.tensor, rates: tl.tensor, states: tl.tensor,
    pairs: int, T: int, H: int, width: int, reverse: int,
    N: tl.constexpr, L: tl.constexpr, PAIRS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Walks backwards, so that each token's kᵀv is added once, already decayed to the chunk's end."""
    slot, _, _, walk, token = locate(pairs, T, H, width, reverse, L, PAIRS, True)
    total, state = tl.zeros([PAIRS, N], tl.float32), tl.zeros([N, PAIRS, N], tl.float32)
    for step in tl.range(L, num_stages=STAGES):
        at, token = advance(walk, token, step, N)
        state += across(read(V, at)) * (read(K, at) * tl.exp2(-total))[None, :, :]
        total += decay_rate(read(W, at), at)
    write_summary(rates, states, slot, walk.length > 0, total, state)


@triton.jit(do_not_specialize=_SIZES)
def _output_kernel(
    R: tl.tensor, K: tl.tensor, V: tl.tensor, W: tl.tensor, U: tl.tensor, states: tl.tensor, Y: tl.tensor,
    SECOND: tl.constexpr, pairs: int, T: int, H: int, width: int, reverse: int,
    N: tl.constexpr, L: tl.constexpr, PAIRS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    slot, _, head, walk, token = locate(pairs, T, H, width, reverse, L, PAIRS, False)
    u = read_bonus(U, head, SECOND, N)
    state = read_state(states, slot, walk.length > 0, N)
    for step in tl.range(L, num_stages=STAGES):
        at, token = advance(walk, token, step, N)
        r, k, v, decay = read(R, at), read(K, at), read(V, at), tl.exp2(-decay_rate(read(W, at), at))
        write(Y, at, over_keys(state, r) + tl.sum(r * u * k, 1)[:, None] * v, SECOND)
        state = state * decay[None, :, :] + across(v) * k[None, :, :]


@triton.jit(do_not_specialize=_SIZES)
def _summarise_both_kernel(
    R: tl.tensor, K: tl.tensor, V: tl.tensor, W: tl.tensor, G: tl.tensor, rates: tl.tensor, states: tl.tensor,
    local: tl.tensor, pairs: int, T: int, H: int, width: int, reverse: int,
    N: tl.constexpr, L: tl.constexpr, PAIRS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Summarises the state and its adjoint, and on the way gives `local`: the part of gr from within the chunk."""
    slot, adjoint_slot, _, walk, token = locate(pairs, T, H, width, reverse, L, PAIRS, False)
    total = tl.zeros([PAIRS, N], tl.float64)
    state, adjoint = tl.zeros([N, PAIRS, N], tl.float32), tl.zeros([N, PAIRS, N], tl.float32)
    for step in tl.range(L, num_stages=STAGES):
        at, token = advance(walk, token, step, N)
        g, rate = across(read(G, at)), decay_rate(read(W, at), at)
        write(local, at, tl.sum(g * state, 0), False)
        adjoint += g * (read(R, at) * tl.exp2(-total.to(tl.float32)))[None, :, :]
        state = state * tl.exp2(-rate)[None, :, :] + across(read(V, at)) * read(K, at)[None, :, :]
        total += rate
    write_summary(rates, states, slot, walk.length > 0, total, state)
    write_summary(rates, states, adjoint_slot, walk.length > 0, total, adjoint)


@triton.jit(do_not_specialize=_SIZES)
def _gradient_kernel(
    R: tl.tensor, K: tl.tensor, V: tl.tensor, W: tl.tensor, U: tl.tensor, G: tl.tensor, rates: tl.tensor,
    states: tl.tensor, local: tl.tensor, GR: tl.tensor, GK: tl.tensor, GV: tl.tensor, GW: tl.tensor, GU: tl.tensor,
    SPREAD: tl.constexpr, SECOND: tl.constexpr, pairs: int, T: int, H: int, width: int, reverse: int,
    N: tl.constexpr, L: tl.constexpr, PAIRS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Walks backwards with the adjoint, and completes gr from the state at the chunk's start."""
    slot, adjoint_slot, head, walk, token = locate(pairs, T, H, width, reverse, L, PAIRS, True)
    live, tile = walk.length > 0, slot[:, None] * N + tl.arange(0, N)[None, :]
    u = read_bonus(U, head, SECOND, N)
    adjoint = read_state(states, adjoint_slot, live, N)
    # The log decay's gradient is a running sum that starts as Σ_value S ⊙ G at the chunk's end, where the next
    # chunk's state stands. After the last chunk that slot holds some other state, and G is 0.
    running = tl.sum(read_state(states, slot + H, live, N) * adjoint, 0)
    start = read_state(states, slot, live, N)
    remaining = tl.load(rates + tile, live[:, None], 0.0)  # float64, as it is counted down to 0
    gu = tl.zeros([PAIRS, N], tl.float32)
    for step in tl.range(L, num_stages=STAGES):
        out = tile_at(spread_out(walk, head, SPREAD), token, step, N)
        at, token = advance(walk, token, step, N)
        r, k, v, w, g = read(R, at), read(K, at), read(V, at), read(W, at), read(G, at)
        rate = decay_rate(w, at)
        remaining -= rate
        decay, match = tl.exp2(-rate), tl.sum(v * g, 1)[:, None]
        gr = read(local, at) + tl.exp2(-remaining.to(tl.float32)) * tl.sum(across(g) * start, 0)
        gk = tl.sum(across(v) * adjoint, 0)
        running -= k * gk
        write(GR, out, gr + match * u * k, SECOND)
        write(GK, out, gk + match * u * r, SECOND)
        write(GV, out, over_keys(adjoint, k) + tl.sum(r * u * k, 1)[:, None] * g, SECOND)
        write(GW, out, tl.where(w > MAX_W, 0.0, running * rate * (-1 / LOG2E)), SECOND)
        running += r * gr
        gu += match * r * k
        adjoint = adjoint * decay[None, :, :] + across(g) * r[None, :, :]
    if not SECOND:
        tl.store(GU + tile, gu, live[:, None])


# For each kernel: a tile's elements per thread, warps, and steps whose loads are in flight.
TILES = {
    _summarise_kernel: (4, 1, 3),
    _output_kernel: (4, 1, 3),
    _summarise_both_kernel: (2, 1, 3),
    _gradient_kernel: (4, 1, 3),
}
_OPTIONS = {_summarise_both_kernel: allow_registers(255)}


def _padded(*tensors: Tensor) -> list[Tensor]:
    """With zeros up to a head size of 16, 32 or 64, which add nothing to the other channels."""
    head = tensors[0].shape[-1]
    missing = max(1 << (head - 1).bit_length(), 16) - head
    return [F.pad(x, (0, missing)) if missing else x for x in tensors]


class _Plan:
    """How tensors shaped like `r` are cut into programs."""

    def __init__(self, r: Tensor, width: int) -> None:
        (self.batch, tokens, self.heads, self.size), length = r.shape, chunk_length(r.numel())
        self.chunks, self.like = -(-tokens // length), r
        self.pairs = self.batch * self.chunks * self.heads
        self.sizes, self.constants = (self.pairs, tokens, self.heads, width), (self.size, length)

    def summaries(self, kinds: int, rate_type: torch.dtype) -> tuple[Tensor, Tensor]:
        shape = (kinds * self.batch, self.chunks, self.heads, self.size)
        rates = self.like.new_empty(shape, dtype=rate_type)
        return rates, self.like.new_empty((*shape, self.size), dtype=torch.float32)

    def launch(self, kernel: triton.JITFunction, reverse: bool, *arguments: object) -> None:
        per_thread, warps, stages = TILES[kernel]
        warps = max(warps, self.size // 32)
        block = max(per_thread * 16 // self.size, 1) * warps * (LANES // 4) // self.size
        tile = {"PAIRS": block, "STAGES": stages, "num_warps": warps, **_OPTIONS.get(kernel, {})}
        sizes = *self.sizes, int(reverse), *self.constants
        launch(kernel, self.like, [tile], lambda _: -(-self.pairs // block), *arguments, *sizes)


def forward(out: Tensor, inputs: Sequence[Tensor], bidirectional: bool, width: int) -> None:
    r, k, v, w, u = _padded(*inputs)
    plan, y = _Plan(r, width), out if out.shape == v.shape else out.new_empty(v.shape)
    rates, states = plan.summaries(1, torch.float32)
    for reverse in (False, True)[: 1 + bidirectional]:
        plan.launch(_summarise_kernel, reverse, k, v, w, rates, states)
        scan.decayed_sums(rates, states)
        plan.launch(_output_kernel, reverse, r, k, v, w, u, states, y, reverse)
    if y is not out:
        out.copy_(y[..., : out.shape[3]])


def backward_into(
    gradients: Sequence[Tensor], spread: int, inputs: Sequence[Tensor], gy: Tensor, bidirectional: bool, width: int
) -> Tensor:
    head, (r, k, v, w, u, gy) = gy.shape[3], _padded(*inputs, gy)
    plan, is_padded = _Plan(r, width), r.shape[3] != head
    outs, spread = ([torch.empty_like(x) for x in (r, k, v, w)], 1) if is_padded else (gradients, spread)
    rates, states = plan.summaries(2, torch.float64)
    local = torch.empty_like(r, dtype=torch.float32)
    parts = torch.empty((plan.batch * plan.chunks, plan.heads, plan.size), dtype=torch.float32, device=r.device)
    for reverse in (False, True)[: 1 + bidirectional]:
        plan.launch(_summarise_both_kernel, reverse, r, k, v, w, gy, rates, states, local)
        scan.decayed_sums(rates, states)
        plan.launch(_gradient_kernel, reverse, r, k, v, w, u, gy, rates, states, local, *outs, parts, spread, reverse)
    if is_padded:
        for gradient, out in zip(gradients, outs, strict=True):
            gradient.copy_(out[..., :head])
    return parts[..., :head].flatten(1).contiguous()
