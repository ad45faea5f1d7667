"""The models that come with the package. How each was trained is in its own file's description."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

# denoise: a camera's noise. photo: enlarging real pictures faithfully. sharp: the same, with invented texture.
# bicubic: undoing a clean bicubic reduction, as the benchmarks ask.
Role = Literal["denoise", "photo", "sharp", "bicubic"]


@dataclass(frozen=True)
class Bundled:
    name: str
    role: Role
    scale: int

    @property
    def path(self) -> Path:
        return Path(__file__).parents[1] / "weights" / f"{self.name}.safetensors"


_TABLE = (
    Bundled("sr-x2", "bicubic", 2),
    Bundled("sr-x3", "bicubic", 3),
    Bundled("sr-x4", "bicubic", 4),
    Bundled("sr-x2-large", "bicubic", 2),
    Bundled("sr-x4-large", "bicubic", 4),
    Bundled("denoise", "denoise", 1),
    Bundled("photo-x2", "photo", 2),
    Bundled("photo-x4", "photo", 4),
    Bundled("sharp-x4", "sharp", 4),
)
BUNDLED = {model.name: model for model in _TABLE}


def enlarger_for(factor: float) -> str:
    """The faithful model that is added to a chain in which none enlarges: the least that reaches `factor`, if any."""
    models = sorted((model for model in _TABLE if model.role == "photo"), key=lambda model: model.scale)
    return next((model for model in models if model.scale >= factor), models[-1]).name
