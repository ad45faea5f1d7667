"""The losses that BasicSR lacks, and a critic."""

from .perceptual import FeatureCritic, FeatureLoss, GridLoss, ToneLoss
from .restoration_loss import FFTLoss, PSNRLoss

LOSSES = (FFTLoss, PSNRLoss, FeatureLoss, GridLoss, ToneLoss)

__all__ = ["LOSSES", "FFTLoss", "FeatureCritic", "FeatureLoss", "GridLoss", "PSNRLoss", "ToneLoss"]
