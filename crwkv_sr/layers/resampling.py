"""What stands between the blocks: dense convolutions, and pixel shuffles that change a map's size."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import wrap_torch_function

from ..ops import fused
from ..ops.backends import fuses_on, precision
from .branch import is_intercepted, is_watched


class Conv(nn.Conv2d):
    """A size-keeping convolution of a channels-last map. Under autocast the result keeps the input's precision."""

    def __init__(self, inputs: int, outputs: int, *, size: int = 3, bias: bool = True) -> None:
        super().__init__(inputs, outputs, size, padding=size // 2, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        if fuses_on("numba", x) and self._is_standard() and not is_watched():
            bias = self.weight.new_zeros(len(self.weight)) if self.bias is None else self.bias
            if (y := fused.conv.fused(x, self.weight, bias, precision(x))) is not None:
                return y
        return super().forward(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).to(x.dtype).contiguous()

    @torch.no_grad()
    def shrink(self, factor: float) -> None:
        """Scale the start values."""
        for parameter in self.parameters():
            parameter.mul_(factor)

    def _is_standard(self) -> bool:
        reach = self.weight.shape[-1] // 2
        settings = self.stride, self.dilation, self.padding, self.groups, self.padding_mode
        is_plain = type(self.weight) in (nn.Parameter, Tensor) and type(self)._conv_forward is nn.Conv2d._conv_forward
        return is_plain and settings == ((1, 1), (1, 1), (reach, reach), 1, "zeros")


def add_conv(residual: Tensor, conv: nn.Module, x: Tensor) -> Tensor:
    """residual + conv(x), in the convolution's memory if nobody else has seen that."""
    y = conv(x)
    is_seen = type(conv) is not Conv or is_intercepted(conv) or is_watched() or y.requires_grad
    return y + residual if is_seen else y.add_(residual)


@wrap_torch_function(lambda x: (x,))  # one step, where tiling records a network's `forward`
def unshuffle(x: Tensor) -> Tensor:
    """`pixel_unshuffle` by 2 of a channels-last map."""
    if x.shape[0] == 0:  # which torch's would leave as it is
        return x.reshape(0, x.shape[1] // 2, x.shape[2] // 2, 4 * x.shape[3])
    return F.pixel_unshuffle(x.permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1).contiguous()


@wrap_torch_function(lambda x, skip: (x, skip))
def shuffle_beside(x: Tensor, skip: Tensor) -> Tensor:
    """`pixel_shuffle` by 2 of a channels-last map, followed along the channels by `skip`."""
    if (y := fused.join.fused(x, skip)) is not None:
        return y
    return torch.cat([F.pixel_shuffle(x.permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1), skip], -1)


def enlarge(detail: Tensor, image: Tensor, gain: Tensor, scale: int) -> Tensor:
    """bicubic(image) + gain pixel_shuffle(detail), for a channels-last map of detail and one gain for each image."""
    if not is_watched() and (y := fused.enlarge.fused(detail, image, gain.flatten())) is not None:
        return y
    base = F.interpolate(image, scale_factor=scale, mode="bicubic")
    return torch.addcmul(base, gain, F.pixel_shuffle(detail.permute(0, 3, 1, 2), scale)).contiguous()
