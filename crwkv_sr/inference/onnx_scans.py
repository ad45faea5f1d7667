"""The two WKV operators in standard ONNX operators, for any number of tokens."""

import numpy as np
import onnx.parser
from torch import Tensor

from crwkv_sr.inference.onnx_graph import Node, op

_SUM_CHUNK = 32
_FLOAT32_DECAY = 40.0  # up to here, every term of BiWKV that matters stays within the range of float32
_CHUNK = 16
_MAX_RATE = 9.0  # a decay below e^-9 counts as that, which keeps a chunk's factors within e^±72
_STEP = """
step (float[B, H, N, N] state, float[B, H, N, 1] decay, float[B, H, N, N] update)
    => (float[B, H, N, N] after, float[B, H, N, N] before) {
    faded = Mul(decay, state)
    after = Add(faded, update)
    before = Identity(state)
}
"""


def bi_wkv(decay: Tensor, bonus: Tensor, k: Node, v: Node) -> Node:
    """`ops.bi_wkv(decay / T, bonus / T, k, v)`. e^(-w(t-i)) splits into e^(-wt) e^(wi), which leaves running sums."""
    dtype = np.float32 if decay.abs().max() <= _FLOAT32_DECAY else np.float64
    tokens = op.Squeeze(k.size(1)).cast(np.float32)
    position = (op.Range(0.0, tokens, 1.0) / tokens - 0.5).reshape(-1, 1)
    rising, falling = (op.Exp((position * rate).cast(dtype)) for rate in (decay, -decay))
    own = op.Exp((op.Reciprocal(tokens) * (bonus - decay)).cast(dtype))
    weight = op.Exp((k - op.ReduceMax(k, [1])).cast(dtype))

    def sum_before(x: Node, reverse: bool) -> Node:
        """In two levels, since one long float32 sum would drift."""
        chunks = _chunked(x, _SUM_CHUNK, len(decay))
        within = op.MatMul(_earlier(_SUM_CHUNK, reverse, dtype), chunks)
        across = op.CumSum(op.ReduceSum(chunks, [2]), 1, exclusive=1, reverse=int(reverse))
        return _unchunked(within + across, k, len(decay))

    def attend(x: Node) -> Node:
        """All three terms lack a factor e^w, which cancels in the quotient."""
        return sum_before(x * rising, False) * falling + sum_before(x * falling, True) * rising + x * own

    return (attend(weight * v.cast(dtype)) / attend(weight)).cast(np.float32)


def wkv6(r: Node, k: Node, v: Node, w: Node, u: Tensor, *, bidirectional: bool) -> Node:
    """`ops.wkv6` on [B, T, H, N]: attention within chunks as matrix products, and a `Scan` over the chunks' states."""
    rate = op.Min(op.Exp(w), _MAX_RATE)
    parts = [_chunked(x, _CHUNK, *u.shape).permute(1, 0, 3, 2, 4) for x in (r, k, v, rate)]
    y = _recurrence(*parts, reverse=False)
    if bidirectional:
        y = y + _recurrence(*parts, reverse=True)
    return _unchunked(y.permute(1, 0, 3, 2, 4), r, *u.shape) + op.ReduceSum(r * u * k, [-1]) * v


def _recurrence(r: Node, k: Node, v: Node, rate: Node, *, reverse: bool) -> Node:
    """r_t S_t for tensors [chunks, B, H, L, N], where a token's decay is e^-rate."""
    middle = op.ReduceSum(rate, [3]) * 0.5
    before = op.MatMul(_earlier(_CHUNK, reverse, np.float32), rate) - middle
    # The decay between two tokens splits into a factor for each, taken from the middle of the chunk.
    r, k = r * op.Exp(-before), (k * op.Exp(before + rate)).permute(0, 1, 2, 4, 3)
    attention = op.Where(_earlier(_CHUNK, reverse, np.bool_), r @ k, 0.0)  # the rest may have overflowed
    half = op.Exp(-middle).permute(0, 1, 2, 4, 3)
    updates = half * (k @ v)
    states = op.Scan(
        op.ConstantOfShape(op.Shape(updates, start=1)),
        half * half,
        updates,
        outputs=2,
        body=onnx.parser.parse_graph(_STEP),
        num_scan_inputs=2,
        scan_input_directions=[int(reverse)] * 2,
        scan_output_directions=[int(reverse)],
    )
    return attention @ v + r @ (half * states)


def _earlier(length: int, reverse: bool, dtype: type) -> np.ndarray:
    """The mask [t, i] of the tokens i that a scan meets before t."""
    mask: np.ndarray = np.tri(length, k=-1, dtype=dtype)
    return mask.T if reverse else mask


def _chunked(x: Node, length: int, *tail: int) -> Node:
    """[B, T, *tail] to [B, chunks, length, *tail], with zeros added at the end."""
    missing = op.Mod(-x.size(1), length)
    return op.Pad(x, op.Concat([0], missing, axis=0), None, [1]).reshape(0, -1, length, *tail)


def _unchunked(x: Node, like: Node, *tail: int) -> Node:
    return op.Slice(x.reshape(0, -1, *tail), [0], like.size(1), [1])
