"""Which of our networks are measured, and on which inputs."""

from dataclasses import dataclass

from crwkv_sr.archs import CRWKV, OmniRWKVSR
from crwkv_sr.bench.networks import Build, Images
from crwkv_sr.bench.recipes import DENOISE_RECIPE, SR_RECIPE
from crwkv_sr.checkpoints.bundled import BUNDLED

PICTURES = Images(1, 128, 128), Images(1, 256, 256), Images(1, 360, 488)


@dataclass(frozen=True)
class Task:
    """One of our networks at its paper's size."""

    name: str
    slot: str
    build: Build
    recipe: str
    usual: Images
    tenfold: Images
    large: Images

    @property
    def inference(self) -> str:
        return f"{self.name} inference"


@dataclass(frozen=True)
class Family:
    """The bundled models of one scale."""

    name: str
    slot: str
    scale: int
    pictures: tuple[Images, ...] = PICTURES

    @property
    def models(self) -> list[str]:
        """The smallest comes first. A `photo` model is left out, as it has that one's network."""
        return [model.name for model in BUNDLED.values() if model.scale == self.scale and model.role != "photo"]

    @property
    def networks(self) -> str:
        return f"bundled {self.name}"


DENOISE = Task(
    "CRWKV", "denoise", CRWKV, DENOISE_RECIPE, Images(1, 256, 256), Images(1, 640, 1024), Images(1, 1024, 1024)
)
SR = Task(
    "OmniRWKVSR x4", "sr", OmniRWKVSR, SR_RECIPE, Images(1, 128, 128, 4), Images(1, 320, 512, 4), Images(1, 512, 512, 4)
)
X4, X2, DENOISERS = Family("x4", "sr", 4), Family("x2", "sr-x2", 2, PICTURES[:1]), Family("denoisers", "denoise", 1)
