"""The losses that BasicSR lacks."""

from crwkv_sr.losses.restoration_loss import FFTLoss, PSNRLoss

__all__ = ["FFTLoss", "PSNRLoss"]
