"""OmniRWKVSR: Lu et al., "Exploring Linear Attention Alternative for Single Image Super-Resolution" (2502.00404)."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..config.types import Count, Size, check_arguments
from ..errors import InputError
from ..layers import MLP, VRSM, Block, ChannelMix, Conv, Depth, OmniShift, Stage, TokenShift
from ..layers.prepared import prepared
from ..layers.resampling import add_conv, enlarge
from .switches import Network, Switches, check_images

_VARIANCE_FLOOR = 1e-4  # keeps a flat image's rounding noise from being blown up to unit spread


class OmniRWKVSR(Network):
    """Residual groups of RWKV-6 blocks at the input's size, then a pixel shuffle.

    depths: blocks in each group.
    shift: "omni-quad", "omni" (identity and 1, 3 and 5 pixel kernels) or "quad". `dilation` spreads the kernels.
    scans: 2 for rows and columns, 1 for rows alone. `bidirectional` also runs each from its end.
    bicubic_base: add a bicubic enlargement of the input to the output, which speeds up short runs.
    residual_scale, head_scale: γ's start value and a factor on the head's.
    """

    size_multiple = 1

    def __init__(
        self,
        *,
        upscale: Size = 4,
        in_chans: Size = 3,
        embed_dim: Size = 96,
        depths: Sequence[Count] = (4, 4, 4, 4),
        head_size: Size = 16,
        shift: Literal["omni-quad", "omni", "quad"] = "omni-quad",
        channel_mix: Literal["vrcm", "mlp"] = "vrcm",
        scans: Literal[1, 2] = 2,
        bidirectional: bool = False,
        dilation: Size = 1,
        bicubic_base: bool = False,
        hidden_ratio: float = 4,
        residual_scale: float = 0.1,
        head_scale: float = 1.0,
        gradient_checkpointing: bool = False,
    ) -> None:
        super().__init__()
        check_arguments(OmniRWKVSR, locals())
        dim, hidden = embed_dim, round(embed_dim * hidden_ratio)
        if hidden < 1:
            raise InputError(f"hidden_ratio {hidden_ratio} leaves no channel of embed_dim {dim}")
        if dim % head_size:
            raise InputError(f"embed_dim {dim} must be a multiple of head_size {head_size}")
        self.upscale, self.bicubic_base = upscale, bicubic_base
        self.in_channels = self.out_channels = in_chans
        self._head_size, self._scans, self._bidirectional = head_size, scans, bool(bidirectional)
        self._shift, self._dilation, self._hidden, self._is_mlp = shift, dilation, hidden, channel_mix == "mlp"
        self.switches = Switches(
            bidirectional=(bool(bidirectional), False), dilation=(dilation, 1), bicubic_base=(bool(bicubic_base), False)
        )

        def block(depth: Depth) -> Block:
            spatial, channel = self.spatial_mix(dim, depth), self.channel_mix(dim, depth)
            return Block(dim=dim, spatial=spatial, channel=channel, residual_scale=residual_scale)

        self.stem = Conv(in_chans, dim)
        self.groups = nn.ModuleList(
            Stage((block(Depth(i, count)) for i in range(count)), gradient_checkpointing=gradient_checkpointing)
            for count in depths
        )
        self.group_convs = nn.ModuleList(Conv(dim, dim) for _ in depths)
        self.body_conv = Conv(dim, dim)
        self.head = Conv(dim, in_chans * upscale**2)
        self.head.shrink(head_scale)

    def spatial_mix(self, dim: int, depth: Depth) -> nn.Module:
        """Builds the first half of a block. A subclass may give any module that keeps [B, H, W, dim]."""
        shifts = [self._new_shift(dim) for _ in range(self._scans)]
        return VRSM(dim=dim, head_size=self._head_size, shifts=shifts, bidirectional=self._bidirectional, depth=depth)

    def channel_mix(self, dim: int, depth: Depth) -> nn.Module:
        """Builds the second half, likewise."""
        if self._is_mlp:
            return MLP(dim=dim, hidden=self._hidden)
        return ChannelMix(dim=dim, hidden=self._hidden, shift=self._new_shift(dim), depth=depth)

    def _new_shift(self, dim: int) -> OmniShift | TokenShift:
        if self._shift == "quad":
            return TokenShift(dim=dim, pattern=self._shift)
        return OmniShift(dim=dim, pattern=self._shift, dilation=self._dilation)

    @prepared
    def forward(self, image: Tensor) -> Tensor:
        check_images(image, self.in_channels)
        mean = image.mean((2, 3), keepdim=True)
        centred = image - mean
        spread = torch.sqrt(centred.square().mean((1, 2, 3), keepdim=True) + _VARIANCE_FLOOR)
        x = shallow = self.stem((centred / spread).permute(0, 2, 3, 1))
        for group, conv in zip(self.groups, self.group_convs, strict=True):
            x = add_conv(x, conv, group(x))
        detail = self.head(add_conv(shallow, self.body_conv, x))
        if self.bicubic_base:
            return enlarge(detail, image, spread, self.upscale)
        return (mean + spread * F.pixel_shuffle(detail.permute(0, 3, 1, 2), self.upscale)).contiguous()
