"""WKV6 on the matrix units, for heads of 16. A warp walks one chunk of one head, 16 tokens at a step.

With e the log2 decay from a token to the step's middle, r̂ = r·2^e and k̂ = k·2^(rate - e) turn the step into 16 x 16
products: y = tril(r̂ k̂ᵀ) v + r̂ S, with S the state at the middle. Those factors need bfloat16's range. States are
stored as [value, key].
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ..runtime.launch import launch
from . import scan
from .products import dot
from .scan import LOG2E
from .tile import new_parts

# One token then decays to 6e-4, under bfloat16's rounding, and eight to 2^-85, which leaves range for the values.
MAX_W = tl.constexpr(2.0)
PROGRAMS = 4096  # that a small input is cut into, if it has two steps for each
_SIZES = ["T", "H", "width", "steps"]


@triton.jit
def _locate(T: int, H: int, steps: int) -> tl.tuple:
    """This program's head and item, its first step, its slot, and its slot among the adjoints, which run backwards."""
    slot, chunks = tl.program_id(0).to(tl.int64), tl.cdiv(T, 16 * steps)
    head, chunk, item = slot % H, slot // H % chunks, slot // H // chunks
    return head, item, (chunk * steps).to(tl.int32), slot, (item * chunks + chunks - 1 - chunk) * H + head


@triton.jit
def _tile(head: int, item: int, step: int, T: int, H: int, width: int) -> tl.tuple:
    """Offsets and mask. H is the number of heads from one token to the next."""
    position, height = step * 16 + tl.arange(0, 16), T // width
    token = position % height * width + position // height
    return (((item * T + token) * H + head) * 16)[:, None] + tl.arange(0, 16)[None, :], (position < T)[:, None]


@triton.jit
def _square(slot: int) -> tl.tensor:
    return slot * 256 + tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]


@triton.jit
def _decays(w: tl.tensor, live: tl.tensor) -> tl.tuple:
    """The rate, e, and half of the step's total rate in every row. A rate that is rounded first is summed exactly."""
    rate = tl.where(live, tl.exp2(tl.where(w > MAX_W, MAX_W, w) * LOG2E) * LOG2E, 0.0).to(tl.float16)
    earlier = tl.arange(0, 16)[None, :] < tl.arange(0, 16)[:, None]
    return rate.to(tl.float32), dot(tl.where(earlier, -0.5, 0.5), rate), dot(tl.full([16, 16], 0.5, tl.float32), rate)


@triton.jit(do_not_specialize=_SIZES)
def _summarise(
    KEYS: tl.tensor, VALUES: tl.tensor, W: tl.tensor, RATES: tl.tensor, STATES: tl.tensor,
    T: int, H: int, width: int, steps: int, ADJOINT: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """What a chunk adds to the state; or, given r and gy, to its adjoint."""
    head, item, first, state_slot, adjoint_slot = _locate(T, H, steps)
    state, total = tl.zeros([16, 16], tl.float32), tl.zeros([16, 16], tl.float32)
    for i in tl.range(steps, num_stages=STAGES):
        at, live = _tile(head, item, first + (i if ADJOINT else steps - 1 - i), T, H, width)
        rate, e, half = _decays(tl.load(W + at, live, 0.0).to(tl.float32), live)
        k = tl.load(KEYS + at, live, 0.0)
        decayed = k * tl.exp2((e if ADJOINT else rate - e) - half - total)
        state = dot(tl.load(VALUES + at, live, 0.0).T, decayed.to(k.dtype), state)
        total += 2 * half
    slot = adjoint_slot if ADJOINT else state_slot
    tl.store(RATES + slot * 16 + tl.arange(0, 16), tl.max(total, 0))
    tl.store(STATES + _square(slot), state)


@triton.jit(do_not_specialize=_SIZES)
def _outputs(
    R: tl.tensor, K: tl.tensor, V: tl.tensor, W: tl.tensor, U: tl.tensor, STATES: tl.tensor, Y: tl.tensor,
    MIDDLES: tl.tensor, T: int, H: int, width: int, steps: int, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    head, item, first, slot, _ = _locate(T, H, steps)
    row, column = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :]
    u, state = tl.load(U + head * 16 + column).to(tl.float32), tl.load(STATES + _square(slot))
    for i in tl.range(steps, num_stages=STAGES):
        at, live = _tile(head, item, first + i, T, H, width)
        r, k, v = tl.load(R + at, live, 0.0), tl.load(K + at, live, 0.0), tl.load(V + at, live, 0.0)
        rate, e, half = _decays(tl.load(W + at, live, 0.0).to(tl.float32), live)
        r_hat, k_hat, fade = (r * tl.exp2(e)).to(v.dtype), (k * tl.exp2(rate - e)).to(v.dtype), tl.exp2(-half)
        weights = tl.where(column < row, dot(r_hat, k_hat.T), tl.where(row == column, dot(r * u, k.T), 0.0))
        state *= fade
        middle = state.to(v.dtype)
        tl.store(Y + at, dot(r_hat, middle.T, dot(weights, v)), live)
        if MIDDLES is not None:
            tl.store(MIDDLES + _square(slot * steps + i), middle)
        state = dot(v.T, (k_hat * fade).to(v.dtype), state * fade)


@triton.jit
def _sum_rows(pick: tl.tensor, x: tl.tensor, total: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """total + pick·x, with x in two parts, since its terms cancel."""
    high = x.to(HALF)
    return dot(pick, high, dot(pick, (x - high.to(tl.float32)).to(HALF), total))


@triton.jit(do_not_specialize=_SIZES)
def _gradients(
    R: tl.tensor, K: tl.tensor, V: tl.tensor, W: tl.tensor, U: tl.tensor, G: tl.tensor, MIDDLES: tl.tensor,
    ADJOINTS: tl.tensor, GR: tl.tensor, GK: tl.tensor, GV: tl.tensor, GW: tl.tensor, GU: tl.tensor,
    SPREAD: tl.constexpr, T: int, H: int, width: int, steps: int, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    head, item, first, slot, adjoint_slot = _locate(T, H, steps)
    row, column = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :]
    u, adjoint = tl.load(U + head * 16 + column).to(tl.float32), tl.load(ADJOINTS + _square(adjoint_slot))
    later, gu = tl.where(column > row, 1.0, 0.0), tl.zeros([16, 16], tl.float32)
    for i in tl.range(steps, num_stages=STAGES):
        at, live = _tile(head, item, first + steps - 1 - i, T, H, width)
        out, _ = _tile(head, item, first + steps - 1 - i, T, H * SPREAD, width)
        r, k, v = tl.load(R + at, live, 0.0), tl.load(K + at, live, 0.0), tl.load(V + at, live, 0.0)
        w, g = tl.load(W + at, live, 0.0).to(tl.float32), tl.load(G + at, live, 0.0)
        middle = tl.load(MIDDLES + _square(slot * steps + steps - 1 - i))
        rate, e, half = _decays(w, live)
        on_r, on_k, fade = tl.exp2(e), tl.exp2(rate - e), tl.exp2(-half)
        r_hat, k_hat = (r * on_r).to(v.dtype), (k * on_k).to(v.dtype)
        adjoint *= fade
        back, matches = adjoint.to(v.dtype), dot(g, v.T)
        match = tl.sum(tl.where(row == column, matches, 0.0), 1)[:, None]
        gr_hat = dot(g, middle, dot(tl.where(column < row, matches, 0.0), k_hat))
        gk_far = dot(v, back)
        gk_hat = dot(tl.where(column > row, dot(v, g.T), 0.0), r_hat, gk_far)
        own = tl.where(row == column, dot(k, (r * u).to(v.dtype).T), 0.0)
        tl.store(GR + out, gr_hat * on_r + match * u * k, live)
        tl.store(GK + out, gk_hat * on_k + match * u * r, live)
        tl.store(GV + out, dot(k_hat, back.T, dot(tl.where(column > row, dot(k_hat, r_hat.T), own), g)), live)
        # The log decay's gradient: Σ S ⊙ G at the step's end, plus r ⊙ gr of later tokens, minus k ⊙ gk from here on.
        by_k = k_hat * gk_hat
        at_end = tl.sum(middle.to(tl.float32) * back + k_hat * gk_far, 0)[None, :]
        running = _sum_rows(later, r_hat * gr_hat - by_k, at_end - by_k, v.dtype)
        tl.store(GW + out, tl.where(w > MAX_W, 0.0, running * rate * (-1 / LOG2E)), live)
        gu += match * r * k
        adjoint = dot(g.T, (r_hat * fade).to(v.dtype), adjoint * fade)
    tl.store(GU + slot * 16 + tl.arange(0, 16), tl.sum(gu, 0))


_STAGES = {_summarise: 2, _outputs: 3, _gradients: 3}  # the quickest on an H200


def _chunks(r: Tensor) -> tuple[tuple[int, int, int], int]:
    """The programs, as [batch, chunks, heads], and the steps of each."""
    batch, tokens, heads, _ = r.shape
    steps = min(max(r.numel() // 256 // PROGRAMS, 2), 32)
    return (batch, (tokens + 16 * steps - 1) // (16 * steps), heads), steps


def _launch(kernel: triton.JITFunction, r: Tensor, width: int, *arguments: object, **constants: object) -> None:
    (batch, chunks, heads), steps = _chunks(r)
    tiles = [{"STAGES": _STAGES[kernel], "num_warps": 1}]
    launch(kernel, r, tiles, lambda _: batch * chunks * heads, *arguments, r.shape[1], heads, width, steps, **constants)


def _entering_states(keys: Tensor, values: Tensor, w: Tensor, width: int, adjoint: bool) -> Tensor:
    slots = _chunks(keys)[0]
    rates, states = new_parts(keys, *slots, 16), new_parts(keys, *slots, 16, 16)
    _launch(_summarise, keys, width, keys, values, w, rates, states, ADJOINT=adjoint)
    scan.decayed_sums(rates, states)
    return states


def new_middles(r: Tensor) -> Tensor:
    """Room for the state at the middle of each step."""
    slots, steps = _chunks(r)
    return r.new_empty((*slots, steps, 16, 16))


def forward(y: Tensor, inputs: Sequence[Tensor], keep: bool, width: int) -> list[Tensor]:
    r, k, v, w, _ = inputs
    middles = new_middles(r) if keep else None
    _launch(_outputs, r, width, *inputs, _entering_states(k, v, w, width, False), y, middles)
    return [] if middles is None else [middles]


def backward_into(
    gradients: Sequence[Tensor], spread: int, inputs: Sequence[Tensor], middles: Tensor, gy: Tensor, width: int
) -> Tensor:
    r, _, _, w, u = inputs
    adjoints, parts = _entering_states(r, gy, w, width, True), new_parts(r, *_chunks(r)[0], 16)
    _launch(_gradients, r, width, *inputs, gy, middles, adjoints, *gradients, parts, spread)
    return parts.view(-1, u.numel())
