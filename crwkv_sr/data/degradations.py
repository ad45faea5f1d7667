"""What makes an input from a clean image: the `degradation` option."""

import math
from collections.abc import Callable
from typing import Annotated, Any

import cv2
import numpy as np

from crwkv_sr.config.types import Several, Share, Within, interval, several
from crwkv_sr.data import pixels
from crwkv_sr.data.camera import CameraNoise, Quality
from crwkv_sr.errors import InputError
from crwkv_sr.images.pixels import peak

Step = Callable[[np.ndarray, np.random.Generator], np.ndarray]


class Reduction:
    """A step that divides both sides by the option file's `scale`."""

    def __init__(self, scale: int) -> None:
        self.scale = scale


class Bicubic(Reduction):
    """MATLAB's antialiased bicubic reduction."""

    def __str__(self) -> str:
        return f"bicubic x{self.scale}"

    def __call__(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return pixels.bicubic_down(image, self.scale)


class Lanczos(Reduction):
    """The antialiased Lanczos reduction of Pillow and of most image editors."""

    def __str__(self) -> str:
        return f"Lanczos x{self.scale}"

    def __call__(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return pixels.lanczos_down(image, self.scale)


class Photo(Reduction):
    """A small picture as it comes from a phone or the web: reduced by any common filter.

    The share `blur` of the samples is blurred first. Then come weak camera `noise`, `sharpen`ing, and JPEG or WebP
    (`compress`), once or twice, at a `quality` in the given range; each for its share.
    """

    def __init__(
        self,
        scale: int,
        *,
        blur: Share = 0.25,
        noise: Share = 0.25,
        sharpen: Share = 0.12,
        compress: Share = 0.85,
        quality: Quality = (30, 98),
    ) -> None:
        super().__init__(scale)
        self.blur, self.noise, self.sharpen, self.compress = blur, noise, sharpen, compress
        self.quality = interval(quality, "quality")
        self._camera = CameraNoise(sigma=(1, 12), clean=0, white=0.25, processed=0.6, jpeg=0)

    def __str__(self) -> str:
        return f"synthetic web photos x{self.scale}"

    def __call__(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        small = self._reduce(image, rng)
        if rng.random() < self.noise:
            small = self._camera(small, rng)
        if rng.random() < self.sharpen:
            amount, soft = rng.uniform(0.1, 0.8), cv2.GaussianBlur(small, (0, 0), rng.uniform(0.6, 1.2))
            small = np.atleast_3d(cv2.addWeighted(small, 1 + amount, np.atleast_3d(soft), -amount, 0))
        if rng.random() < self.compress:
            low, high = self.quality
            for _ in range(1 + (rng.random() < 0.15)):
                quality = round(high - (high - low) * rng.random() ** 1.3)
                small = pixels.any_jpeg(small, quality, rng) if rng.random() < 0.9 else pixels.webp(small, quality)
        return small

    def _reduce(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        filters = [cv2.INTER_AREA]
        if rng.random() < self.blur:
            # Mostly slight: a network that has undone much blur also sharpens what was soft to begin with.
            across = self.scale * rng.uniform(0.15, 0.6) ** 1.3
            image = cv2.GaussianBlur(image, (0, 0), across, sigmaY=across * np.exp(rng.normal(0, 0.15)))
            filters += [cv2.INTER_LINEAR, cv2.INTER_CUBIC, cv2.INTER_LANCZOS4]  # these do not antialias
        kind = rng.random()
        if kind < 0.75:
            return (pixels.lanczos_down if kind < 0.45 else pixels.bicubic_down)(image, self.scale)
        size = image.shape[1] // self.scale, image.shape[0] // self.scale
        return np.atleast_3d(cv2.resize(image, size, interpolation=filters[rng.integers(len(filters))]))


class GaussianNoise:
    """Poisson(`poisson` x) / `poisson` + N(0, `sigma` / 255) for x in 0..1; clipped and rounded if `clip`.

    `sigma` may be a range, drawn uniformly. `poisson` is the photon count at white; 0 leaves that part out.
    """

    def __init__(
        self,
        *,
        sigma: Several[Annotated[float, Within(0, 255)]] = 25,
        poisson: Annotated[float, Within(0, 1e6)] = 0,
        clip: bool = True,
    ) -> None:
        self.sigma, self.poisson, self.clip = interval(sigma, "sigma"), poisson, clip

    def __str__(self) -> str:
        poisson = f", and Poisson noise, peak {self.poisson:g}" * bool(self.poisson)
        return f"Gaussian noise, sigma {_spelt(self.sigma)}{poisson}" + ", neither clipped nor rounded" * (
            not self.clip
        )

    def __call__(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        signal = image = image if self.clip else pixels.converted(image, np.dtype(np.float32))
        top = peak(image)
        if self.poisson:
            light = image.clip(0)
            signal = rng.poisson(light * (self.poisson / top)) * (top / self.poisson) + (image - light)
        noise = rng.standard_normal(image.shape, np.float32) * (rng.uniform(*self.sigma) * top / 255)
        return pixels.quantise(signal + noise, image.dtype)


class Jpeg:
    """JPEG compression at a `quality`, or at one drawn uniformly from a range.

    It is libjpeg's baseline, 4:2:0 with the blocks starting at the corner. In training only, unless `standard`, the
    subsampling and the blocks' place are drawn at random.
    """

    def __init__(self, *, quality: Quality = (60, 95), standard: bool = False) -> None:
        self.quality, self.standard = interval(quality, "quality"), standard

    def __str__(self) -> str:
        return f"JPEG, quality {_spelt(self.quality)}"

    def __call__(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        quality = round(rng.uniform(*self.quality))
        return pixels.jpeg(image, quality) if self.standard else pixels.any_jpeg(image, quality, rng)


class Blur:
    """A Gaussian blur of deviation `sigma`, and a straight movement over `motion` in a random direction.

    Both are in pixels, and may be ranges, drawn uniformly.
    """

    def __init__(
        self,
        *,
        sigma: Several[Annotated[float, Within(0, 32)]] = (0.5, 2.5),
        motion: Several[Annotated[float, Within(0, 128)]] = 0,
    ) -> None:
        self.sigma, self.motion = interval(sigma, "sigma"), interval(motion, "motion")
        self.reach = self._reach(self.sigma[1], self.motion[1])

    def __str__(self) -> str:
        return f"blur, sigma {_spelt(self.sigma)}" + f", and motion over {_spelt(self.motion)} pixels" * any(
            self.motion
        )

    def __call__(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        sigma, motion, angle = rng.uniform(*self.sigma), rng.uniform(*self.motion), rng.uniform(0, np.pi)
        reach = self._reach(sigma, motion)
        places, path = np.arange(-reach, reach + 1), np.linspace(-motion / 2, motion / 2, 1 + math.ceil(4 * motion))
        down, across = (
            np.maximum(1 - abs(places - path[:, None] * part), 0) for part in (np.sin(angle), np.cos(angle))
        )
        kernel = down.T @ across  # each point of the path is shared among its four pixels
        if sigma:
            kernel = cv2.GaussianBlur(
                kernel, (2 * math.ceil(3 * sigma) + 1,) * 2, sigma, borderType=cv2.BORDER_CONSTANT
            )
        return pixels.filtered(image, (kernel / kernel.sum()).astype(np.float32))

    @staticmethod
    def _reach(sigma: float, motion: float) -> int:
        return math.ceil(3 * sigma) + math.ceil(motion / 2)


def _spelt(ends: tuple[float, float]) -> str:
    return " to ".join(f"{end:g}" for end in sorted(set(ends)))


TYPES: dict[str, Any] = {
    "bicubic": Bicubic,
    "lanczos": Lanczos,
    "photo": Photo,
    "gaussian": GaussianNoise,
    "camera": CameraNoise,
    "jpeg": Jpeg,
    "blur": Blur,
}


def build_steps(option: Any, scale: int) -> list[Step]:
    """Return the steps of a `degradation`: a type's name, a mapping with `type` and its settings, or a list of them."""
    steps = [_build_step(entry, scale) for entry in several(option, "degradation")]
    if sum(isinstance(step, Reduction) for step in steps) != (scale > 1):
        count = "exactly one" if scale > 1 else "no"
        raise InputError(f"degradation: scale {scale} takes {count} 'bicubic', 'lanczos' or 'photo' step")
    return steps


def reach(steps: list[Step], scale: int) -> int:
    """How many of the target's pixels the steps see beyond a patch, as they would in the whole image."""
    total, size = 0, 1
    for step in steps:
        if isinstance(step, Reduction):
            total, size = total + 2 * scale, scale
        elif isinstance(step, Blur):
            total += step.reach * size
    return math.ceil(total / scale) * scale


def for_testing(steps: list[Step]) -> list[Step]:
    """The steps without the variety that only serves training."""
    return [Jpeg(quality=step.quality, standard=True) if isinstance(step, Jpeg) else step for step in steps]


def is_unclipped(steps: list[Step]) -> bool:
    return any(isinstance(step, GaussianNoise) and not step.clip for step in steps)


def check_bands(steps: list[Step], channels: int) -> None:
    for step in steps:
        if channels not in (1, 3) and isinstance(step, Photo | CameraNoise | Jpeg):
            raise InputError(f"degradation: {step} takes grey or RGB, not {channels} bands; gaussian and blur take any")


def _build_step(entry: Any, scale: int) -> Step:
    from crwkv_sr.config.checking import checked_call  # slow to import

    settings = checked_call(entry if isinstance(entry, dict) else {"type": entry}, "degradation:", TYPES)
    kind = TYPES[settings.pop("type")]
    try:
        return kind(scale, **settings) if issubclass(kind, Reduction) else kind(**settings)
    except InputError as error:
        raise InputError(f"degradation:{error}") from None
