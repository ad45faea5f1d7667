"""The calls that ONNX lacks, such as the scans and FFTs, or does badly, in steps that it does well at any size."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..layers import shifts

_SUM_CHUNK = 32
_FLOAT32_DECAY = 40.0  # of w T: up to here, every term of BiWKV that matters stays within the range of float32
_CHUNK = 16
_GROUP = 32  # chunks
_MAX_RATE = 9.0  # a decay below e^-9 counts as that, which keeps a chunk's factors within e^±72


def bi_wkv(w: Tensor, u: Tensor, k: Tensor, v: Tensor, backend: str) -> Tensor:
    """A matrix for each channel within chunks. Across them e^(-w(t-i)) splits into e^(-wt) e^(wi): running sums."""
    tokens = k.shape[1]
    dtype = torch.float32 if w.abs().max() * tokens <= _FLOAT32_DECAY else torch.float64
    w, u = w.to(dtype)[:, None, None], u.to(dtype)[:, None, None]

    def decayed(distance: Tensor) -> Tensor:
        """Padding can lie farther off than any token does, and must not overflow."""
        return (-w * distance.clamp(max=tokens).to(dtype)).exp()

    place = torch.arange(_SUM_CHUNK)
    lag = (place[:, None] - place).abs()
    within = torch.where(lag == 0, (u - w).exp(), decayed(lag))  # all terms lack a factor e^w, which cancels
    rising, falling = decayed(-place.clamp(max=tokens)[None]), decayed(place[None])
    starts = torch.arange(0, tokens, _SUM_CHUNK)[:, None] - tokens // 2
    far = torch.cat([decayed(-starts), decayed(starts)], 2)

    def attend(x: Tensor) -> Tensor:
        chunks = _chunked(x, _SUM_CHUNK).permute(0, 3, 1, 2)
        forwards, backwards = (chunks @ torch.cat([rising, falling], 1).transpose(1, 2) * far).unbind(3)
        others = torch.stack([_sum_before(forwards), _sum_before(backwards.flip(2)).flip(2)], 3) / far
        return chunks @ within + others @ torch.cat([falling, rising], 1)

    weight = (k - k.amax(1, keepdim=True)).to(dtype).exp()
    return (attend(weight * v.to(dtype)) / attend(weight)).float().flatten(2).transpose(1, 2)[:, :tokens]


def _sum_before(x: Tensor) -> Tensor:
    return F.pad(x[:, :, :-1], (1, 0)).cumsum(2)


def wkv6(
    r: Tensor, k: Tensor, v: Tensor, w: Tensor, u: Tensor, bidirectional: bool, width: int, backend: str
) -> Tensor:
    """Attention within chunks as matrix products, and `Scan`s over the chunks' states."""
    heads, size = u.shape
    rate = w.exp().clamp(max=_MAX_RATE)
    within_heads = torch.block_diag(*u[:, :, None].expand(-1, -1, size))
    y = ((r * k).flatten(2) @ within_heads).reshape(r.shape) * v
    for reverse in (False, True)[: 1 + bidirectional]:
        there, back = _chunk_order(r.shape[0], r.shape[1], heads, width, reverse)
        scanned = _recurrence(*(F.embedding(there, x.reshape(-1, size)) for x in (r, k, v, rate)))
        y = y + F.embedding(back, scanned.reshape(-1, size))
    return y


def _chunk_order(batch: int, tokens: int, heads: int, width: int, reverse: bool) -> tuple[Tensor, Tensor]:
    """The rows of [B, T, H, N] that make up [chunk in its group, group, B, H, L, N], and the other way round.

    So one `Gather` turns, reverses, pads and splits a map. The padding repeats a token, after all that count.
    """
    span, items, each_head = _GROUP * _CHUNK, torch.arange(batch)[:, None, None], torch.arange(heads)
    groups, steps = (tokens + span - 1) // span, torch.arange(tokens)
    order = steps.reshape(-1, width).t().flatten()
    order = F.pad(order.flip(0) if reverse else order, (0, groups * span - tokens))
    first = (order * heads).reshape(-1, _GROUP, 1, 1, _CHUNK).transpose(0, 1)
    there = first + (items * tokens * heads + each_head[:, None])

    chunks = torch.arange(_GROUP * groups).reshape(_GROUP, -1).t().reshape(-1, 1)
    first = (chunks * (batch * heads * _CHUNK) + torch.arange(_CHUNK)).flatten()[:tokens]
    first = (first.flip(0) if reverse else first).reshape(width, -1).t().flatten()
    return there, (first + (items * heads + each_head[:, None]) * _CHUNK).transpose(1, 2)


def _recurrence(r: Tensor, k: Tensor, v: Tensor, rate: Tensor) -> Tensor:
    """r_t S_t for tensors in `_chunk_order`, where a token's decay is e^-rate."""
    # The decay between two tokens splits into a factor for each, taken from the middle of the chunk.
    after = (torch.ones(_CHUNK, _CHUNK).tril() - 0.5) @ rate
    r, k = r * (rate - after).exp(), (k * after.exp()).transpose(4, 5)
    half = after[..., _CHUNK - 1 :, :].reshape(*rate.shape[:4], -1, 1)
    fade = (-half).exp()
    states = _states(half + half, fade * (k @ v))
    return (r @ k).tril(-1) @ v + r @ (fade * states)  # what `tril` drops may have overflowed


def _states(rates: Tensor, updates: Tensor) -> Tensor:
    """The state before each chunk. A step of `Scan` is slow, so all groups step at once, and are then chained."""
    decays, sums = (-rates).exp(), rates.cumsum(0)
    own = States.apply(torch.zeros_like(updates[0].flatten(0, 1)), decays.flatten(1, 2), updates.flatten(1, 2), False)
    own = own.reshape(updates.shape)
    totals = decays[-1] * own[-1] + updates[-1]
    entering = States.apply(torch.zeros_like(totals[0]), (-sums[-1]).exp(), totals, False)
    return own + (rates - sums).exp() * entering


class States(torch.autograd.Function):
    """The state before each chunk. The tracer cannot give `Scan` its body, so `onnx_model` adds `BODY` afterwards."""

    BODY = """step (float[B, H, N, N] state, float[B, H, N, 1] decay, float[B, H, N, N] update)
        => (float[B, H, N, N] after, float[B, H, N, N] before) {
        faded = Mul(decay, state)
        after = Add(faded, update)
        before = Identity(state)
    }"""

    @staticmethod
    def forward(ctx: Any, start: Tensor, decays: Tensor, updates: Tensor, reverse: bool) -> Tensor:
        return torch.zeros_like(updates)  # tracing needs only the shape

    @staticmethod
    def symbolic(graph: Any, start: Any, decays: Any, updates: Any, reverse: bool) -> Any:
        directions = {"scan_input_directions_i": [int(reverse)] * 2, "scan_output_directions_i": [int(reverse)]}
        _, states = graph.op("crwkv_sr::Scan", start, decays, updates, outputs=2, num_scan_inputs_i=2, **directions)
        return states.setType(updates.type())


def _chunked(x: Tensor, length: int) -> Tensor:
    """[B, T, ...] to [B, chunks, length, ...], with zeros added at the end."""
    batch, tokens, *tail = x.shape
    return torch.cat([x, x.new_zeros(batch, -tokens % length, *tail)], 1).reshape(batch, -1, length, *tail)


def spectrum(x: Tensor) -> Tensor:
    """As matrix products, which every runtime has, at any size."""
    cos, sin = _waves(x.shape[2] // 2 + 1, x.shape[2])
    return torch.cat(_along_height(cos @ x, -sin @ x, -1), 3)


def image(parts: Tensor, width: int) -> Tensor:
    halves = parts.chunk(2, 3)
    real, imaginary = _along_height(halves[0], halves[1], 1)
    cos, sin = _waves(parts.shape[2], width)
    # Each frequency along x stands for its mirror image too, unless it is its own.
    copies = torch.where(2 * torch.arange(parts.shape[2]) % width == 0, 1.0, 2.0)
    return (cos.t() * copies) @ real - (sin.t() * copies) @ imaginary


def _along_height(real: Tensor, imaginary: Tensor, sign: int) -> list[Tensor]:
    cos, sin = _waves(real.shape[1], real.shape[1])
    a, b, sin = real.flatten(2), imaginary.flatten(2), sign * sin
    return [part.reshape(real.shape) for part in (cos @ a - sin @ b, cos @ b + sin @ a)]


def _waves(frequencies: int, size: int) -> tuple[Tensor, Tensor]:
    """cos and sin of 2π f n / size, over √size: [frequencies, size]."""
    steps = torch.arange(frequencies)[:, None] * torch.arange(size) % size  # whole turns go while still exact
    angle = steps.float() / size * (2 * math.pi)
    return angle.cos() / size**0.5, angle.sin() / size**0.5


def move(x: Tensor, bands: Sequence[shifts.Band]) -> Tensor:
    """One convolution, where the slices would be hundreds of nodes."""
    return shifts.depthwise(x, shifts.one_hot(bands))


def mean(x: Tensor, dims: Sequence[int], *, keepdim: bool) -> Tensor:
    """Axis by axis, since ONNX Runtime's one long float32 sum drifts: by 1% over 12 megapixels."""
    for dim in sorted(dims, reverse=True):
        x = x.sum(dim, keepdim=keepdim) / x.shape[dim]
    return x


def unflatten(x: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """The exporter's own form fixes every size at the traced one."""
    return x.reshape(*x.shape[:dim], *sizes, *x.shape[dim:][1:])


def interpolate(x: Tensor, *, scale_factor: int, mode: str, **_: Any) -> Tensor:
    """A convolution with the response to impulses, and a pixel shuffle. ONNX Runtime's cubic `Resize` is far slower."""
    responses = F.interpolate(torch.eye(25).view(25, 1, 5, 5), scale_factor=scale_factor, mode=mode)
    middle = slice(2 * scale_factor, 3 * scale_factor)
    kernel = responses[..., middle, middle].reshape(25, -1).t().reshape(-1, 1, 5, 5)
    planes = F.pad(x.flatten(0, 1)[:, None], (2, 2, 2, 2), mode="replicate")
    large = F.pixel_shuffle(F.conv2d(planes, kernel), scale_factor)
    return large.reshape(*x.shape[:2], *large.shape[2:])
