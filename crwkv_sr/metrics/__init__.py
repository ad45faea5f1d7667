"""The metrics that BasicSR lacks, and faster forms of the steps that scoring spends its time on."""

from .perceptual import calculate_dists, calculate_lpips
from .planes import enlarge, luma
from .ssim import calculate_ssim_2d, calculate_ssim_3d

METRICS = (calculate_ssim_3d, calculate_lpips, calculate_dists)

__all__ = ["METRICS", "calculate_dists", "calculate_lpips", "calculate_ssim_2d", "calculate_ssim_3d", "enlarge", "luma"]
