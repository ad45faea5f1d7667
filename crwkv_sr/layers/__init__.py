"""The parts of both networks. Every layer takes and gives channels-last maps, [B, H, W, C]."""

from . import examples  # noqa: F401 (gives the fused operators their definitions)
from .block import Block, Stage
from .branch import as_written
from .channel_mix import MLP, ChannelMix
from .frequency_mix import FrequencyMix
from .resampling import Conv
from .shifts import OmniShift, TokenShift
from .spatial_mix import CRM, VRSM
from .start_values import Depth

as_written(TokenShift)
as_written(OmniShift)

__all__ = [
    "CRM",
    "MLP",
    "VRSM",
    "Block",
    "ChannelMix",
    "Conv",
    "Depth",
    "FrequencyMix",
    "OmniShift",
    "Stage",
    "TokenShift",
]
