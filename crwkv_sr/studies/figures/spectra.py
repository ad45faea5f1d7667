"""How the power of a network's feature maps is spread over frequencies, block by block."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.figure import Figure
from torch import Tensor, nn

from ...checkpoints.loading import choose_device
from ...config import Options
from ...errors import InputError
from ...layers import Block
from .. import subjects
from ..tracing import Call, traced
from .drawing import Images, files, label, middles, square_side, styled

HIGH = 0.25  # cycles per pixel, above which a frequency counts as high
_RINGS = 32
_LEAST_SIDE = 4
_LABELS = 24  # block names that fit under a panel


@dataclass(frozen=True)
class Spectrum:
    frequencies: np.ndarray  # up to 0.5, in cycles per pixel of the block's own map
    power: np.ndarray  # the mean on each ring over that on all frequencies, so that white noise has 1 throughout
    high_share: float  # of the power, above HIGH


def block_spectra(net: nn.Module, inputs: Iterable[Tensor], name: str = "the network") -> dict[str, Spectrum]:
    """The spectrum of each block's output, over all its channels and all `inputs` [1, C, S, S] of one size.

    A channel's mean is taken out, and a Hann window applied. The blocks of a network that is not ours are its outermost
    modules, with each `Sequential` opened once.
    """
    totals: dict[str, Tensor] = {}
    blocks: dict[nn.Module, str] = {}

    def add(module: nn.Module, _inputs: Any, output: Any) -> None:
        if (maps := _maps(module, output)) is not None:
            power = _power(maps)
            # A module that is used at several sizes has a curve for its first.
            if totals.setdefault(blocks[module], torch.zeros_like(power)).shape == power.shape:
                totals[blocks[module]] += power

    for given in inputs:
        with subjects.running(net, name, given.shape), torch.no_grad():
            image = given.to(subjects.device_of(net))
            blocks = blocks or _blocks(net, image)
            hooks = [module.register_forward_hook(add) for module in blocks]
            try:
                net(image.clone())
            finally:
                for hook in hooks:
                    hook.remove()
    spectra = {block: _rings(power.numpy()) for block, power in totals.items() if 0 < power.sum() < torch.inf}
    if not spectra:
        raise InputError(f"{name}: no block gives a feature map that varies from pixel to pixel")
    return spectra


def _blocks(net: nn.Module, image: Tensor) -> dict[nn.Module, str]:
    ours: dict[nn.Module, str] = {module: name for name, module in net.named_modules() if isinstance(module, Block)}
    if ours:
        return ours
    with traced(net, lambda *_: None, lambda *_: None) as root:
        net(image.clone())

    def opened(stages: list[Call]) -> Iterator[Call]:
        for call in stages:
            yield from call.inner if isinstance(call.module, nn.Sequential) else [call]

    learned = [call for call in opened(root.stages()) if next(call.module.parameters(), None) is not None]
    return {call.module: call.name or type(net).__name__ for call in learned}


def _maps(module: nn.Module, output: Any) -> Tensor | None:
    """[C, S, S], from channels first, channels last or a row of tokens; None if the output is no square map."""
    if not isinstance(output, Tensor) or output.dim() not in (3, 4) or len(output) != 1:
        return None
    x = output[0].float()
    if x.dim() == 2 and (side := round(len(x) ** 0.5)) ** 2 == len(x):
        x = x.mT.unflatten(1, (side, side))
    elif x.dim() == 3 and (isinstance(module, Block) or x.shape[1] != x.shape[2]):
        x = x.permute(2, 0, 1)
    return x if x.dim() == 3 and x.shape[1] == x.shape[2] >= _LEAST_SIDE else None


def _power(maps: Tensor) -> Tensor:
    taper = torch.hann_window(maps.shape[1], device=maps.device)
    window = torch.outer(taper, taper)
    centred = maps - (maps * window).sum((1, 2), keepdim=True) / window.sum()
    return torch.fft.fft2(centred * window).abs().square().sum(0).double().cpu()


def _rings(power: np.ndarray) -> Spectrum:
    along = np.fft.fftfreq(len(power))
    radius, count = np.hypot.outer(along, along), min(_RINGS, len(power) // 2)
    ring = (radius * 2 * count + 0.5).astype(int).ravel()
    sums, sizes = (np.bincount(ring, weights)[1 : count + 1] for weights in (power.ravel(), None))
    frequencies = np.arange(1, count + 1) / (2 * count)
    return Spectrum(frequencies, sums / sizes / power.mean(), float(power[radius > HIGH].sum() / power.sum()))


@styled
def spectrum(
    images: Images,
    models: subjects.Models = (),
    *,
    size: int = 256,
    opt: Options | None = None,
    device: str | torch.device | None = None,
) -> Figure:
    """A column for each model: every block's spectrum, and below it each block's share of high frequencies."""
    paths = files(images)
    side, nets = square_side(paths, size), subjects.trained(models, opt, choose_device(device))
    figure = Figure(figsize=(4.2 * len(nets) + 0.6, 6), layout="constrained")
    grid = figure.subplots(2, len(nets), sharey="row", squeeze=False, height_ratios=(3, 2))
    for (curves, shares), (name, net) in zip(grid.T, nets.items(), strict=True):
        found = block_spectra(net, middles(paths, side, subjects.channels(net, opt)), name)
        colours = colormaps["viridis"](np.linspace(0, 0.95, len(found)))
        for block, colour in zip(found.values(), colours, strict=True):
            curves.plot(block.frequencies, 10 * np.log10(block.power.clip(1e-12)), color=colour, linewidth=1.2)
        curves.set(title=label(name), xlabel="cycles per pixel of the block's map", xlim=(0, 0.5))
        curves.grid(alpha=0.25)
        shares.bar(range(len(found)), [100 * block.high_share for block in found.values()], color=colours)
        step = -(-len(found) // _LABELS)
        labels = [block.removeprefix("model.") for block in found]
        shares.set_xticks(range(0, len(found), step), labels[::step], rotation=90, fontsize=7)
    grid[0, 0].set_ylabel("power over its mean (dB)")
    grid[1, 0].set_ylabel(f"power above {HIGH} cycles (%)")
    return figure
