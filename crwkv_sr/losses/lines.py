"""A loss that keeps wires, hairs and twigs. They hold so few pixels that a plain one gains little by saving them."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ..config.types import Amount
from .restoration_loss import PSNRLoss

_SIDE = 9  # pixels, over which a line is about straight
_ANGLES = 12
_FAINTEST = 2 / 255  # a line's contrast, below which it is none


def _strokes() -> Tensor:
    """[_ANGLES, 1, _SIDE, _SIDE]: means along lines through the middle."""
    angle, place = torch.arange(_ANGLES)[:, None, None] * torch.pi / _ANGLES, torch.arange(_SIDE) - _SIDE // 2
    cover = (1 - (place * angle.cos() + place[:, None] * angle.sin()).abs()).clamp(min=0)
    return (cover / cover.sum((1, 2), keepdim=True))[:, None]


def _greatest(x: Tensor) -> Tensor:
    return F.max_pool2d(x, 3, 1, 1)


class LineLoss(PSNRLoss):
    """PSNRLoss, in which an error counts 1 + `emphasis` times where the target has a lone, thin line."""

    strokes: Tensor

    def __init__(self, *, loss_weight: float = 1.0, emphasis: Amount = 3.0, eps: float = 1e-8) -> None:
        super().__init__(loss_weight=loss_weight, eps=eps)
        self.emphasis = emphasis
        self.register_buffer("strokes", _strokes(), persistent=False)

    def lines(self, images: Tensor) -> Tensor:
        """[B, 1, H, W]: near 1 on a line of up to two pixels' width; near 0 on edges, specks and texture."""
        grey = images.mean(1, keepdim=True)
        thin = 2 * grey - _greatest(-_greatest(-grey)) + _greatest(-_greatest(grey))  # less its opening and closing
        along = F.conv2d(thin, self.strokes, padding=_SIDE // 2).square().amax(1, keepdim=True)
        around = F.avg_pool2d(thin.square(), _SIDE, 1, _SIDE // 2)
        return (torch.minimum(along, thin.square()) / (around + _FAINTEST**2) - 1).clamp(0, 1)

    def forward(self, pred: Tensor, target: Tensor) -> Tensor:
        pred, target = pred.float(), target.float()
        with torch.no_grad():
            weight = (1 + self.emphasis * self.lines(target)).sqrt()
        return super().forward(weight * pred, weight * target)
