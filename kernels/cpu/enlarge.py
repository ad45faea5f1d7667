"""OmniRWKVSR's last step, bicubic(image) + gain pixel_shuffle(detail), in one pass over the large picture."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

from .runtime.access import load, load_lanes, load_rows, prefetch, spread, store
from .runtime.launch import Kernel, Task
from .runtime.memory import empty, pad_lanes
from .runtime.parameters import Scratch
from .runtime.simd import LANES, Floats, sum_rows
from .steps.tile import share, task_count

REACH = 2  # pixels on each side that an enlarged one draws on
TAPS = 2 * REACH + 1


@cache
def _phases(scale: int) -> Tensor:
    """[2, TAPS, scale²]: the weights down and across of each of the pixels that one becomes, as torch gives them."""
    impulses = torch.eye(TAPS, dtype=torch.float64, device="cpu").view(TAPS, 1, 1, TAPS)
    responses = F.interpolate(impulses, scale_factor=(1, scale), mode="bicubic")
    own = responses[:, 0, 0, REACH * scale : (REACH + 1) * scale].float()
    return pad_lanes(torch.stack([own.repeat_interleave(scale, 1), own.repeat(1, scale)]))


@Kernel
def _forward(
    task: Task, detail: Floats, image: Floats, gain: Floats, phases: Floats, y: Floats,
    B: int, H: int, W: int, P: int, scale: int, lines: Scratch, columns: Scratch, blocks: Scratch,
) -> None:  # fmt: skip
    """A vector holds the block of pixels that one becomes, or a part of it."""
    area = scale * scale
    pitch, safe = area + -area % LANES, max(W - -(-LANES // scale), 0) if scale <= LANES else 0
    for index in share(task, B * H):
        item, row = divmod(index, H)
        for channel in range(P):
            plane, factor, own = (item * P + channel) * H, gain[item], detail + (index * W * P + channel) * area
            for tap in range(TAPS):
                source = image + (plane + min(max(row + tap - REACH, 0), H - 1)) * W
                for x in range(0, W, LANES):
                    store(lines + (tap * (W + LANES) + x), load_lanes(source + x, 0, W - x))
            for part in range(0, area, LANES):
                down = load_rows(phases + part, TAPS, pitch)
                for x in range(W + 2 * REACH):
                    pixels = spread(lines + min(max(x - REACH, 0), W - 1), TAPS, W + LANES)
                    store(columns + x * LANES, sum_rows(down * pixels))
                across = load_rows(phases + (TAPS * pitch + part), TAPS, pitch)
                for x in range(W):
                    base = sum_rows(across * load_rows(columns + x * LANES, TAPS, LANES))
                    prefetch(own + ((x + W) * P * area + part))
                    extra = load_lanes(own + (x * P * area + part), 0, area - part)
                    store(blocks + (x * pitch + part), base + factor * extra)
            for i in range(scale):
                out, source = y + ((plane + row) * scale + i) * W * scale, blocks + i * scale
                for x in range(safe):  # what a store writes too much, the next replaces
                    store(out + x * scale, load(source + x * pitch))
                for x in range(safe, W):
                    for j in range(scale):
                        out[x * scale + j] = source[x * pitch + j]


def _scale(detail: Tensor, image: Tensor) -> int:
    scale = math.isqrt(detail.shape[3] // image.shape[1])
    if image.shape[1] * scale**2 != detail.shape[3]:
        raise ValueError(f"{detail.shape[3]} channels of detail do not enlarge a picture of {image.shape[1]}")
    return scale


def supports(sizes: Mapping[str, int]) -> bool:
    return True


def forward(inputs: Sequence[Tensor], keep: bool) -> list[Tensor]:
    (B, P, H, W), scale = inputs[1].shape, _scale(*inputs[:2])
    y, phases = empty(B, P, scale * H, scale * W), _phases(scale)
    scratch = {"lines": TAPS * (W + LANES), "columns": (W + 2 * REACH) * LANES, "blocks": W * phases.shape[2] + LANES}
    _forward(task_count(B * H), *inputs, phases, y, B, H, W, P, scale, **scratch)
    return [y]


def kept(inputs: Sequence[Tensor]) -> list[Tensor]:
    return []


def backward(inputs: Sequence[Tensor], kept: Sequence[Tensor], gy: Tensor, needed: Sequence[bool]) -> list[Tensor]:
    detail, image, gain = inputs
    g = F.pixel_unshuffle(gy, _scale(detail, image)).permute(0, 2, 3, 1).contiguous()
    g_gain = (g * detail).sum((1, 2, 3)) if needed[2] else torch.zeros_like(gain)
    adjoint = torch.ops.aten.upsample_bicubic2d_backward
    g_image = adjoint(gy, gy.shape[2:], image.shape, False) if needed[1] else torch.zeros_like(image)
    return [g * gain.view(-1, 1, 1, 1), g_image, g_gain, gy.new_empty(0)]
