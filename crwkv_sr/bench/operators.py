"""Measurements of the two scans, and of the machine's own limits."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from crwkv_sr import ops
from crwkv_sr.bench.peers import FLA, Peer
from crwkv_sr.bench.rows import Figures, Settings
from crwkv_sr.bench.timing import measure

FORWARD, BACKWARD, BOTH = "forward", "backward", "forward+backward"

# How many [B, T, C] tensors a chunked scan reads and writes, over its summary pass and its replay.
TRAFFIC = {
    "bi_wkv": {FORWARD: 5, BACKWARD: 8, BOTH: 13},
    "wkv6": {FORWARD: 8, BACKWARD: 15, BOTH: 23},
}
HEAD_SIZE = 16


@dataclass(frozen=True)
class Scan:
    """One operator at one shape. `wkv6` is causal, with its channels in heads of 16."""

    operator: str
    batch: int
    tokens: int
    channels: int

    def work(self, passes: str) -> str:
        return f"{self.operator} B={self.batch} T={self.tokens} C={self.channels} {passes}"

    def inputs(self, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        """Random arguments, with decays over the range that the networks start from."""
        randn = partial(torch.randn, device=device, dtype=dtype)
        ramp = torch.linspace(0, 1, self.channels, device=device)
        if self.operator == "bi_wkv":
            k, v = (randn(self.batch, self.tokens, self.channels) for _ in range(2))
            return [(8 * ramp - 5) / self.tokens, torch.randn_like(ramp) / self.tokens, k, v]
        heads = (self.channels // HEAD_SIZE, HEAD_SIZE)
        r, k, v, w = (randn(self.batch, self.tokens, *heads) for _ in range(4))
        return [r, k, v, w.mul_(0.5).add_((5 * ramp - 6).view(heads)), randn(heads)]


def scan(
    shape: Scan, passes: str, settings: Settings, *, peer: Peer | None = None, backend: str | None = None
) -> Figures:
    function = peer.resolve() if peer else partial(getattr(ops, shape.operator), backend=backend)

    def prepare(shape: Scan) -> Callable[[], object]:
        inputs = shape.inputs(settings.device, settings.dtype)
        if peer == FLA:
            inputs[3] = -inputs[3].exp()
        if passes == FORWARD:
            return partial(function, *inputs)
        gradient = torch.randn_like(inputs[2])  # has the output's shape in both operators
        inputs = [tensor.requires_grad_() for tensor in inputs]
        if passes == BACKWARD:
            return partial(torch.autograd.grad, function(*inputs), inputs, gradient, retain_graph=True)
        return lambda: torch.autograd.grad(function(*inputs), inputs, gradient)

    if not settings.on_gpu:
        prepare(replace(shape, tokens=min(shape.tokens, 2048)))()
    figures = measure(prepare(shape), settings)
    if peer or backend:
        return figures
    tensor_bytes = shape.batch * shape.tokens * shape.channels * settings.dtype.itemsize
    return replace(figures, traffic_bytes=TRAFFIC[shape.operator][passes] * tensor_bytes)


def addition(shape: Scan, settings: Settings) -> Figures:
    """`a + b` into a new tensor of the scan's shape: the cheapest thing that a network could do there."""
    a, b = torch.randn(2, shape.batch, shape.tokens, shape.channels, device=settings.device, dtype=settings.dtype)
    return replace(measure(partial(torch.add, a, b), settings), traffic_bytes=3 * a.nbytes)


def copy(settings: Settings) -> Figures:
    """A copy far larger than any cache. Bytes read and bytes written both count."""
    source = torch.rand(2**22 if settings.quick else 2**28 if settings.on_gpu else 2**27, device=settings.device)
    seconds = measure(partial(torch.zeros_like(source).copy_, source), settings).seconds
    return Figures(seconds=seconds, traffic_bytes=2 * source.nbytes)


def matrix_product(settings: Settings) -> Figures:
    """The faster of torch's two routes to it: on AMD processors a 1x1 convolution can be twice as fast as `mm`."""
    size = 256 if settings.quick else 8192 if settings.on_gpu else 2048
    a, b, out = torch.randn(3, size, size, device=settings.device, dtype=settings.dtype)
    pixels = a.view(1, size, 1, size).permute(0, 3, 1, 2)
    routes = (partial(torch.mm, a, b, out=out), partial(torch.conv2d, pixels, b[..., None, None]))
    return Figures(seconds=min(filter(None, (measure(call, settings).seconds for call in routes))), flops=2 * size**3)
