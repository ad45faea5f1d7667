"""The effective receptive field, after Luo et al. (arXiv 1701.04128): what the central output pixel depends on."""

from collections.abc import Iterable

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from ...checkpoints.loading import choose_device
from ...config import Options
from ...errors import InputError
from .. import subjects
from .drawing import Images, files, label, middles, square_side, styled

_DECADES = 6  # shown below the strongest pixel
_SHARE = 0.9


def receptive_field(net: nn.Module, inputs: Iterable[Tensor], name: str = "the network") -> np.ndarray:
    """[H, W] with a peak of 1, for inputs [1, C, H, W].

    It is the size of the gradient of the output at the central input pixel, summed over channels and inputs.
    """
    total = torch.zeros(())
    for given in inputs:
        with subjects.running(net, name, given.shape), torch.enable_grad():
            image = given.to(subjects.device_of(net), copy=True).requires_grad_()
            output = net(image.clone())  # a network may write to its input
            scale = max(output.shape[2] // image.shape[2], 1)
            top, left = (side // 2 * scale for side in image.shape[2:])
            (gradient,) = torch.autograd.grad(output[..., top : top + scale, left : left + scale].sum(), image)
        total = total + gradient[0].abs().sum(0).cpu()
    if not 0 < total.max() < torch.inf:
        raise InputError(f"{name}: its central pixel has no gradient, or none that is finite")
    return (total / total.max()).numpy()


def reach(weights: np.ndarray, share: float = _SHARE) -> int:
    """The side of the smallest central square that holds this share of a field."""
    down, across = (np.abs(np.arange(side) - side // 2) for side in weights.shape)
    within = np.bincount(np.maximum.outer(down, across).ravel(), weights.ravel()).cumsum()
    return min(2 * int(np.searchsorted(within, share * within[-1])) + 1, max(weights.shape))


@styled
def field(
    images: Images,
    models: subjects.Models = (),
    *,
    size: int = 128,
    opt: Options | None = None,
    device: str | torch.device | None = None,
) -> Figure:
    """A panel for each model, all on one logarithmic scale, from the central `size` x `size` pixels of the images."""
    paths = files(images)
    side, nets = square_side(paths, size), subjects.trained(models, opt, choose_device(device))
    figure = Figure(figsize=(2.7 * len(nets) + 1.3, 3.4), layout="compressed")
    panels = figure.subplots(1, len(nets), sharey=True, squeeze=False)[0]
    low, high = -(side // 2) - 0.5, side - side // 2 - 0.5
    for axes, (name, net) in zip(panels, nets.items(), strict=True):
        weights = receptive_field(net, middles(paths, side, subjects.channels(net, opt)), name)
        decades = np.log10(weights.clip(10.0**-_DECADES))
        shown = axes.imshow(
            decades, "magma", vmin=-_DECADES, vmax=0, extent=(low, high, high, low), interpolation="none"
        )
        axes.set(title=f"{label(name)}\n{_SHARE:.0%} within {reach(weights)} x {reach(weights)}", xlabel="input pixels")
    figure.colorbar(shown, ax=panels, label="log10 of the gradient over its peak")
    return figure
