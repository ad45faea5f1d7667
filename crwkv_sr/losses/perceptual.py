"""What trains a network to draw texture: a distance and a critic on VGG-16's maps, and two losses that keep it honest.

The cheap ways to please a critic are a change of tone or colour, and a grid at the period of the pixel shuffle.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import spectral_norm

from ..config.types import Size, check_arguments
from .vgg import unit_maps, vgg16_weights


class FeatureLoss(nn.Module):
    """The mean squared distance between unit-length features, summed over VGG-16's five stages.

    Like BasicSR's PerceptualLoss it returns a pair, whose second part, the style loss, is None.
    """

    def __init__(self, *, loss_weight: float = 1.0) -> None:
        super().__init__()
        self.loss_weight = loss_weight
        vgg16_weights()  # a failed download is told before the run starts

    def forward(self, pred: Tensor, target: Tensor) -> tuple[Tensor, None]:
        pairs = zip(unit_maps(pred), unit_maps(target), strict=True)
        distances = [(a - b).square().mean(dtype=torch.float32) * a.shape[1] for a, b in pairs]
        return self.loss_weight * torch.stack(distances).sum(), None


class ToneLoss(nn.Module):
    """L1 on the error's means over squares of two periods a side. `period` is the network's scale."""

    def __init__(self, *, period: Size = 4, loss_weight: float = 1.0) -> None:
        super().__init__()
        check_arguments(ToneLoss, locals())
        self.period, self.loss_weight = period, loss_weight

    def forward(self, pred: Tensor, target: Tensor) -> Tensor:
        error = pred.float() - target.float()
        return self.loss_weight * F.avg_pool2d(error, 2 * self.period, self.period).abs().mean()


class GridLoss(nn.Module):
    """How much the error's mean over 8 x 8 cells differs between the places in a cell. `period` is a cell's side."""

    def __init__(self, *, period: Size = 4, loss_weight: float = 1.0) -> None:
        super().__init__()
        check_arguments(GridLoss, locals())
        self.period, self.loss_weight = period, loss_weight

    def forward(self, pred: Tensor, target: Tensor) -> Tensor:
        height, width = (side - side % self.period for side in pred.shape[2:])
        phases = F.pixel_unshuffle((pred.float() - target.float())[..., :height, :width], self.period)
        means = F.avg_pool2d(phases, min(8, *phases.shape[2:]), 4).unflatten(1, (pred.shape[1], -1))
        return self.loss_weight * (means.var(2, correction=0) + 1e-7).sqrt().mean()


def _layer(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, (size - 1) // 2)
    return nn.Sequential(spectral_norm(convolution), nn.LeakyReLU(0.2, inplace=True))


class FeatureCritic(nn.Module):
    """A small U-Net that judges every second pixel, and two heads that judge VGG-16's third and fourth maps.

    [B, C, H, W] in 0..1 gives logits [B, 5, H / 2, W / 2]: the U-Net's three times and each head's once, so that any
    loss that takes their mean weighs them 0.6, 0.2 and 0.2. VGG is no part of its weights.
    """

    def __init__(self, *, num_in_ch: Size = 3, num_feat: Size = 32) -> None:
        super().__init__()
        check_arguments(FeatureCritic, locals())
        vgg16_weights()
        c = num_feat
        self.stem = nn.Sequential(nn.Conv2d(num_in_ch, c, 3, 1, 1), nn.LeakyReLU(0.2, True), _layer(c, 2 * c, 4, 2))
        self.downs = nn.ModuleList([_layer(2 * c, 4 * c, 4, 2), _layer(4 * c, 8 * c, 4, 2)])
        self.ups = nn.ModuleList([_layer(8 * c, 4 * c), _layer(4 * c, 2 * c)])
        self.pixels = nn.Sequential(_layer(2 * c, 2 * c), nn.Conv2d(2 * c, 8, 1))
        self.heads = nn.ModuleList(
            nn.Sequential(_layer(width, 4 * c), _layer(4 * c, 4 * c), nn.Conv2d(4 * c, 8, 1)) for width in (256, 512)
        )
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        maps = unit_maps(images)[2:4]
        skips = [self.stem(6 * (images - 0.45))]
        for down in self.downs:
            skips.append(down(skips[-1]))
        x = skips.pop()
        for up in self.ups:
            x, skip = up(x), skips.pop()
            with torch.autocast(x.device.type, enabled=False):  # which would resize in float32
                x = F.interpolate(x, skip.shape[2:]) + skip
        fine = self.pixels(x).float().mean(1, keepdim=True)
        coarse = (head(12 * m).float().mean(1, keepdim=True) for head, m in zip(self.heads, maps, strict=True))
        return torch.cat([fine, fine, fine, *(F.interpolate(logits, fine.shape[2:]) for logits in coarse)], 1)
