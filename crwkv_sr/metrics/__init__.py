"""The metric that BasicSR lacks."""

from crwkv_sr.metrics.ssim_3d import calculate_ssim_3d

__all__ = ["calculate_ssim_3d"]
