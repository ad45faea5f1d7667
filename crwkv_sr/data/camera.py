"""Realistic noise for blind denoising: a new imagined camera for every sample."""

from typing import Annotated

import cv2
import numpy as np

from crwkv_sr.config.types import Several, Share, Within, interval
from crwkv_sr.data import pixels
from crwkv_sr.data.sensor import Sensor, log_uniform

_TO_YCC = np.array([[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]], np.float32)
_TO_RGB = np.linalg.inv(_TO_YCC)
# In-camera noise reduction leaves no more than this standard deviation, of 255.
_PROCESSED_SIGMA = 16.0

Quality = Several[Annotated[float, Within(1, 100)]]


class CameraNoise:
    """Sensor noise of standard deviation `sigma` (of 255; drawn log-uniformly), in one of four forms.

    `clean` and `white` are the shares of samples with no noise and with uncorrelated noise. Of the rest, the share
    `processed` has been through in-camera noise reduction and sharpening, and `jpeg` of those through JPEG at a
    `quality` in the given range. The others look like a raw file developed without noise reduction.
    The share `uneven` of the noisy samples is stronger in some places than in others, as local tone mapping leaves it.
    """

    def __init__(
        self,
        *,
        sigma: Several[Annotated[float, Within(0.1, 100)]] = (2, 60),
        clean: Share = 0.06,
        white: Share = 0.06,
        processed: Share = 0.5,
        jpeg: Share = 0.7,
        quality: Quality = (60, 100),
        uneven: Share = 0,
    ) -> None:
        self.sigma, self.quality = interval(sigma, "sigma"), interval(quality, "quality")
        self.clean, self.white, self.processed, self.jpeg, self.uneven = clean, white, processed, jpeg, uneven

    def __str__(self) -> str:
        return "synthetic camera noise"

    def __call__(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return a noisy copy of `image`, [H, W, 1 or 3]."""
        if image.dtype.kind == "f":  # the sensor saturates, and leaves alone what lies beyond
            within = pixels.converted(image, np.dtype(np.uint16))
            return image + (self(within, rng).astype(np.float32) - within) / 65535
        kind = rng.random()
        if kind < self.clean:
            return image
        rgb, compress = pixels.with_channels(image, 3), False
        if kind < self.clean + self.white:
            noise = _white_noise(rgb, log_uniform(rng, *self.sigma) / 255, rng)
        elif rng.random() < self.processed:
            least, most = self.sigma
            sigma = log_uniform(rng, least, max(least, min(most, _PROCESSED_SIGMA))) / 255
            noise = _process(Sensor.draw(rng).noise(rgb, min(sigma, 0.02), rng), rgb, sigma, rng)
            compress = rng.random() < self.jpeg
        else:
            # The larger of two draws: without noise reduction, strong noise is the rule.
            sigma = max(log_uniform(rng, *self.sigma), log_uniform(rng, *self.sigma)) / 255
            noise = Sensor.draw(rng).noise(rgb, sigma, rng)
        if self.uneven and rng.random() < self.uneven:
            noise = noise * _gain_field(rgb.shape[0], rgb.shape[1], rng)
        noisy = pixels.quantise(noise * np.iinfo(image.dtype).max + rgb, image.dtype)
        if compress:
            low, high = self.quality
            noisy = pixels.any_jpeg(noisy, round(high - (high - low) * rng.random() ** 2), rng)  # cameras save finely
        return pixels.with_channels(noisy, image.shape[2])


def _white_noise(image: np.ndarray, sigma: float, rng: np.random.Generator) -> np.ndarray:
    """Noise that is independent from pixel to pixel: coloured or grey, even or growing with brightness."""
    noise = sigma * rng.standard_normal((*image.shape[:2], 1 if rng.random() < 0.25 else 3), np.float32)
    if rng.random() < 0.5:
        return noise
    return noise * np.sqrt(rng.uniform(0.05, 0.6) + image * np.float32(1.5 / np.iinfo(image.dtype).max))


def _gain_field(height: int, width: int, rng: np.random.Generator) -> np.ndarray:
    """A smooth factor [H, W, 1] with a mean square of 1."""
    knots = rng.standard_normal((3, 3), np.float32) * rng.uniform(0.1, 0.6)
    return _unit(np.exp(cv2.resize(knots, (width, height))))[..., None]


def _process(noise: np.ndarray, image: np.ndarray, sigma: float, rng: np.random.Generator) -> np.ndarray:
    """Reshape sensor `noise` as a camera's JPEG engine does: soft grain, colour blotches; deviation `sigma`."""
    # Clipping gives the noise a mean, which blurring and rescaling would blow up into a colour cast.
    luma, blue, red = (plane - plane.mean() for plane in cv2.split(cv2.transform(noise, _TO_YCC)))
    grain = _unit(_blur(luma, rng.uniform(0.3, 1.2))) + rng.uniform(0, 0.6) ** 2 * _unit(luma)
    if rng.random() < 0.5:  # noise reduction reaches only so far, and leaves the coarse mottle
        grain += rng.uniform(0, 0.5) * _unit(_blur(luma, rng.uniform(1.5, 3)))
    if rng.random() < 0.3:  # a threshold removes weak noise and leaves specks
        grain *= np.abs(grain) ** rng.uniform(0, 0.7)
    if rng.random() < 0.5:  # sharpening
        grain += rng.uniform(0, 1.5) * (grain - _blur(grain, rng.uniform(0.8, 2)))
    chroma = cv2.merge([blue, red])
    blotches = _unit(_blur(chroma, log_uniform(rng, 0.7, 5))) + rng.uniform(0, 0.8) ** 2 * _unit(chroma)
    noise = cv2.transform(cv2.merge([_unit(grain), _unit(blotches) * log_uniform(rng, 0.15, 1.1)]), _TO_RGB)
    if rng.random() < 0.4:  # edges are spared the smoothing
        grey = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) * np.float32(1 / np.iinfo(image.dtype).max)
        edges = _blur(np.abs(grey - _blur(grey, 1.5)), 1.5)
        noise *= cv2.merge([1 + rng.uniform(0, 1) * edges / (edges + 0.015)] * 3)
    return sigma * _unit(noise)


def _blur(x: np.ndarray, deviation: float) -> np.ndarray:
    size = 2 * int(2.5 * deviation + 0.5) + 1
    return cv2.GaussianBlur(x, (size, size), deviation)


def _unit(x: np.ndarray) -> np.ndarray:
    """Scale to a mean square of 1."""
    return x * (x.size**0.5 / (cv2.norm(x) + 1e-6))
