"""The losses that BasicSR lacks, and a critic."""

from .lines import LineLoss
from .perceptual import FeatureCritic, FeatureLoss, GridLoss, ToneLoss
from .restoration_loss import FFTLoss, PSNRLoss

LOSSES = (FFTLoss, LineLoss, PSNRLoss, FeatureLoss, GridLoss, ToneLoss)

__all__ = ["LOSSES", "FFTLoss", "FeatureCritic", "FeatureLoss", "GridLoss", "LineLoss", "PSNRLoss", "ToneLoss"]
