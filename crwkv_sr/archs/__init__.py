"""The two networks. They need torch alone, and take and give [B, C, H, W] in 0..1."""

from .crwkv_arch import CRWKV
from .omnirwkvsr_arch import OmniRWKVSR

__all__ = ["CRWKV", "OmniRWKVSR"]
