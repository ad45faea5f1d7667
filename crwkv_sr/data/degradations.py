"""What makes an input from a clean image: the `degradation` option."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from crwkv_sr.data import pixels, values
from crwkv_sr.data.camera import CameraNoise
from crwkv_sr.errors import InputError

Step = Callable[[np.ndarray, np.random.Generator], np.ndarray]


class Bicubic:
    """MATLAB's antialiased bicubic reduction by the option file's `scale`."""

    def __init__(self, scale: int) -> None:
        self.scale = scale

    def __str__(self) -> str:
        return f"bicubic x{self.scale}"

    def __call__(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return pixels.bicubic_down(image, self.scale)


class GaussianNoise:
    """Poisson(`poisson` x) / `poisson` + N(0, `sigma` / 255) for x in 0..1, clipped and rounded.

    `sigma` may be a range, drawn uniformly. `poisson` is the photon count at white; 0 leaves that part out.
    """

    def __init__(self, *, sigma: Any = 25, poisson: float = 0) -> None:
        self.sigma = values.interval(sigma, "sigma", 0, 255)
        self.poisson = values.number(poisson, "poisson", 0, 1_000_000)

    def __str__(self) -> str:
        sigma = " to ".join(f"{end:g}" for end in sorted(set(self.sigma)))
        return f"Gaussian noise, sigma {sigma}" + (f", and Poisson noise, peak {self.poisson:g}" * bool(self.poisson))

    def __call__(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        top = np.iinfo(image.dtype).max
        signal = rng.poisson(image * (self.poisson / top)) * (top / self.poisson) if self.poisson else image
        noise = rng.standard_normal(image.shape, np.float32) * (rng.uniform(*self.sigma) * top / 255)
        return pixels.quantise(signal + noise, image.dtype)


class Jpeg:
    """JPEG compression at a `quality`, or at one drawn uniformly from a range."""

    def __init__(self, *, quality: Any = (60, 95)) -> None:
        self.quality = values.interval(quality, "quality", 1, 100)

    def __str__(self) -> str:
        return "JPEG"

    def __call__(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return pixels.jpeg(image, round(rng.uniform(*self.quality)), rng)


_TYPES: dict[str, Callable[..., Step]] = {
    "bicubic": Bicubic,
    "gaussian": GaussianNoise,
    "camera": CameraNoise,
    "jpeg": Jpeg,
}


def build_steps(option: Any, scale: int) -> list[Step]:
    """Return the steps of a `degradation`: a type's name, a mapping with `type` and its settings, or a list of them."""
    steps = [_build_step(entry, scale) for entry in values.several(option, "degradation")]
    if sum(isinstance(step, Bicubic) for step in steps) != (scale > 1):
        need = "exactly one 'bicubic' step" if scale > 1 else "no 'bicubic' step"
        raise InputError(f"degradation: scale {scale} takes {need}")
    return steps


def _build_step(entry: Any, scale: int) -> Step:
    given = entry if isinstance(entry, dict) else {"type": entry}
    kind = str(given.get("type"))
    if kind not in _TYPES:
        raise InputError(f"degradation: type must be one of {', '.join(_TYPES)}, not '{kind}'")
    keys = [name for name, p in inspect.signature(_TYPES[kind]).parameters.items() if p.kind is p.KEYWORD_ONLY]
    settings = values.known(given, ["type", *keys], "degradation")
    del settings["type"]
    try:
        return Bicubic(scale) if kind == "bicubic" else _TYPES[kind](**settings)
    except InputError as error:
        raise InputError(f"degradation:{error}") from None
