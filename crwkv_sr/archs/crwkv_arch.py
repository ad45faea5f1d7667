"""CRWKV: Chen et al., "Multi-View Learning with Context-Guided Receptance for Image Denoising", arXiv 2505.02705."""

from collections.abc import Sequence
from typing import Literal

from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import wrap_torch_function

from ..config.types import Count, Size, check_arguments
from ..errors import InputError
from ..layers import CRM, Block, ChannelMix, Conv, Depth, FrequencyMix, Stage, TokenShift
from ..layers.prepared import prepared
from ..layers.resampling import shuffle_beside, unshuffle
from .switches import Network, Switches, check_images


class CRWKV(Network):
    """A four-level U-Net of RWKV blocks that predicts a correction to its input.

    num_blocks: blocks at each level, in the encoder and again in the decoder; the last is the latent level.
    num_fmix_blocks: how many of those, the first ones, have FMix for CRM. By default the latent ones and no others.
    shift: the pattern of the token shift; "cts-release" is as in the authors' code. `shift_in` is where it is used.
    residual_scale, head_scale: γ's start value and a factor on the head's. Short runs learn faster with both small.
    """

    upscale = 1
    size_multiple = 8

    def __init__(
        self,
        *,
        inp_channels: Size = 3,
        out_channels: Size = 3,
        dim: Size = 48,
        num_blocks: Sequence[Count] = (3, 4, 4, 6),
        num_refinement_blocks: Count = 4,
        num_fmix_blocks: Sequence[Count] | None = None,
        shift: Literal["cts", "cts+", "quad", "bi", "uni", "cts-release"] = "cts",
        shift_in: Literal["both", "crm", "cmix", "none"] = "both",
        hidden_ratio: float = 4,
        residual_scale: float = 1.0,
        head_scale: float = 1.0,
        gradient_checkpointing: bool = False,
    ) -> None:
        super().__init__()
        check_arguments(CRWKV, locals())
        fmix = (0, 0, 0, num_blocks[-1]) if num_fmix_blocks is None else num_fmix_blocks
        if len(num_blocks) != 4 or len(fmix) != 4:
            raise InputError("num_blocks and num_fmix_blocks must each be a list of 4 block counts")
        if dim % 2:
            raise InputError(f"dim must be even, not {dim}")
        if any(some > total for some, total in zip(fmix, num_blocks, strict=True)):
            raise InputError(f"num_fmix_blocks {list(fmix)} exceeds num_blocks {list(num_blocks)}")
        if dim * hidden_ratio < 1 or dim * hidden_ratio % 1:
            raise InputError(f"hidden_ratio must make a whole number of channels from dim {dim}, not be {hidden_ratio}")
        self.in_channels, self.out_channels = inp_channels, out_channels
        self._shift, self._shift_in, self._hidden_ratio = shift, shift_in, hidden_ratio
        self.switches = Switches(shift=(shift, "cts"))

        def block(width: int, depth: Depth, use_fmix: bool) -> Block:
            spatial = FrequencyMix(dim=width) if use_fmix else self.spatial_mix(width, depth)
            return Block(
                dim=width, spatial=spatial, channel=self.channel_mix(width, depth), residual_scale=residual_scale
            )

        def stage(width: int, count: int, fmix_count: int) -> Stage:
            blocks = (block(width, Depth(i, count), i < fmix_count) for i in range(count))
            return Stage(blocks, gradient_checkpointing=gradient_checkpointing)

        widths = (dim, 2 * dim, 4 * dim)
        self.stem = Conv(inp_channels, dim)
        self.encoders = nn.ModuleList(stage(c, num_blocks[i], fmix[i]) for i, c in enumerate(widths))
        self.downs = nn.ModuleList(Conv(c, c // 2, bias=False) for c in widths)
        self.latent = stage(8 * dim, num_blocks[3], fmix[3])
        self.ups = nn.ModuleList(Conv(2 * c, 4 * c, bias=False) for c in widths)
        # The top level keeps both halves of the joined map, so its decoder is twice as wide as its encoder.
        self.reduces = nn.ModuleList([nn.Identity(), *(Conv(2 * c, c, size=1) for c in widths[1:])])
        self.decoders = nn.ModuleList(stage(max(c, 2 * dim), num_blocks[i], fmix[i]) for i, c in enumerate(widths))
        self.refinement = stage(2 * dim, num_refinement_blocks, 0)
        self.head = Conv(2 * dim, out_channels)
        self.head.shrink(head_scale)

    def spatial_mix(self, dim: int, depth: Depth) -> nn.Module:
        """Builds the first half of a block without FMix. A subclass may give any module that keeps [B, H, W, dim]."""
        return CRM(dim=dim, shift=self._new_shift(dim, "crm"), depth=depth)

    def channel_mix(self, dim: int, depth: Depth) -> nn.Module:
        """Builds the second half of every block, likewise."""
        return ChannelMix(
            dim=dim, hidden=round(dim * self._hidden_ratio), shift=self._new_shift(dim, "cmix"), depth=depth
        )

    def _new_shift(self, dim: int, part: str) -> TokenShift | None:
        return TokenShift(dim=dim, pattern=self._shift) if self._shift_in in (part, "both") else None

    @prepared
    def forward(self, image: Tensor) -> Tensor:
        x = self.stem(_padded(image, self.in_channels, self.size_multiple))
        skips = []
        for encoder, down in zip(self.encoders, self.downs, strict=True):
            x = encoder(x)
            skips.append(x)
            x = unshuffle(down(x))
        x = self.latent(x)
        for level in (2, 1, 0):
            x = shuffle_beside(self.ups[level](x), skips.pop())
            x = self.decoders[level](self.reduces[level](x))
        correction = self.head(self.refinement(x)).permute(0, 3, 1, 2)[..., : image.shape[2], : image.shape[3]]
        return (image + correction if self.in_channels == self.out_channels else correction).contiguous()


@wrap_torch_function(lambda image, channels, multiple: (image,))  # one step, where tiling records `forward`
def _padded(image: Tensor, channels: int, multiple: int) -> Tensor:
    """A channels-last map of the image, whose border is repeated until `multiple` divides its sides."""
    check_images(image, channels)
    below, after = (-side % multiple for side in image.shape[2:])
    return F.pad(image, (0, after, 0, below), mode="replicate").permute(0, 2, 3, 1)
