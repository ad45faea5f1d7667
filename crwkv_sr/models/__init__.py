"""BasicSR models, in three layers: SafeModel (devices and files), ScoringModel (validation), RestorationModel."""

from .restoration_model import RestorationModel
from .safe_model import SafeModel
from .scoring_model import ScoringModel

__all__ = ["RestorationModel", "SafeModel", "ScoringModel"]
