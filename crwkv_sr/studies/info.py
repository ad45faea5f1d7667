"""What a paper's table of costs says of a network: parameters, arithmetic, time and memory."""

import textwrap
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from .. import tables
from ..bench.networks import Images, measure_network
from ..bench.rows import Figures, Settings
from ..checkpoints.foreign import architecture
from ..checkpoints.loading import choose_device
from ..config import Options
from ..errors import InputError
from . import subjects
from .counting import CONVENTION, Counts, count

MAX_SIDE = 16384
MAX_TIMED_PIXELS = 2048**2  # the image runs whole, for which CRWKV then takes about 11 GB


@dataclass(frozen=True)
class Info:
    network: str
    size: tuple[int, int]  # the input's width and height
    total: Counts
    stages: dict[str, Counts]
    device: str
    seconds: float | None = None
    peak_bytes: int | None = None  # beyond the weights and the input; on a CPU, known on Linux alone

    def as_dict(self) -> dict[str, Any]:
        def figures(counts: Counts) -> dict[str, int]:
            return asdict(counts) | {"multiply_adds": counts.multiply_adds}

        head = {"network": self.network, "width": self.size[0], "height": self.size[1], **figures(self.total)}
        cost = {"seconds": self.seconds, "peak_bytes": self.peak_bytes, "device": self.device}
        stages = [{"name": name, **figures(counts)} for name, counts in self.stages.items()]
        return head | cost | {"stages": stages, "convention": CONVENTION}

    def __str__(self) -> str:
        columns = {"flops": "GFLOP", "multiply_adds": "G multiply-adds"}
        apart = {"scan_flops": "scans, GFLOP", "fft_flops": "FFTs, GFLOP"}
        columns |= {key: title for key, title in apart.items() if getattr(self.total, key)}
        lines = [["stage", "parameters", *columns.values()]]
        for name, counts in [*self.stages.items(), ("total", self.total)]:
            lines.append([name, f"{counts.parameters:,}", *(f"{getattr(counts, k) / 1e9:,.3f}" for k in columns)])
        parts = [f"{self.network}, on one image of {self.size[0]} x {self.size[1]}", tables.text(lines)]
        if self.seconds is not None:
            memory = "" if self.peak_bytes is None else f", and {self.peak_bytes / 1e6:,.0f} MB beyond the weights"
            parts.append(f"{self.seconds * 1e3:,.1f} ms in float32 on {self.device}{memory}")
        return "\n\n".join([*parts, textwrap.fill(CONVENTION, 100)])


def info(
    model: subjects.Model | None = None,
    *,
    opt: Options | None = None,
    size: tuple[int, int] = (256, 256),
    timing: bool = True,
    device: str | torch.device | None = None,
) -> Info:
    """Count a network on one image of `size`, as (width, height), and time it.

    `model` is a module, a bundled name or a checkpoint, ours or any that spandrel knows. `opt`, from `read_options`,
    gives any registered network. A module is timed where it is, and the others on `device`: by default a GPU, if any.
    """
    width, height = size
    if not 1 <= min(size) <= max(size) <= MAX_SIDE:
        raise InputError(f"each side must be from 1 to {MAX_SIDE} pixels, not {width} x {height}")
    if timing and width * height > MAX_TIMED_PIXELS:
        raise InputError(f"at most {MAX_TIMED_PIXELS:,} pixels are timed; --no-timing counts larger images")
    net = subjects.network(model, opt)
    if net is not model:
        net.to(choose_device(device))
    name, channels, place = architecture(net), subjects.channels(net, opt), subjects.device_of(net)
    with subjects.running(net, name, shape := (1, channels, height, width)):
        total, stages = count(net, shape)
        figures = _measure(net, channels, Images(1, height, width)) if timing else Figures()
    threads = torch.get_num_threads()
    where = f"{place} ({threads} thread{'s' * (threads > 1)})" if place.type == "cpu" else str(place)
    return Info(name, (width, height), total, stages, where, figures.seconds, figures.peak_bytes)


@torch.no_grad()
def _measure(net: nn.Module, channels: int, images: Images) -> Figures:
    device = subjects.device_of(net)

    def prepare(images: Images) -> Callable[[], object]:
        return partial(net, torch.rand(1, channels, images.height, images.width, device=device))

    with torch.cuda.device(device if device.type == "cuda" else -1):
        return measure_network(net, prepare, images, Settings(device, torch.float32, torch.get_num_threads()))
