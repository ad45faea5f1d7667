"""The noise that a Bayer sensor and a plain raw converter leave in a picture.

The picture is taken back to the sensor's linear colours, as in Brooks et al. 2019 ("Unprocessing images"). Only the
noise is mosaicked and demosaicked, so the picture itself comes back sharp and free of zipper artefacts.
"""

from dataclasses import dataclass

import cv2
import numpy as np


def _kernel(corner: list[list[float]]) -> np.ndarray:
    """Mirror the lower right 3 x 3 of a 5 x 5 kernel, given in eighths."""
    return np.pad(np.array(corner, np.float32) / 8, (2, 0), "reflect")


# Green at a red site; red at a green site in a red row; red at a blue site.
_BILINEAR = [_kernel([[0, a, 0], [b, c, 0], [0, 0, 0]]) for a, b, c in [(2, 2, 0), (4, 0, 0), (0, 0, 2)]]
_MALVAR = [
    _kernel([[4, 2, -1], [2, 0, 0], [-1, 0, 0]]),
    _kernel([[5, 4, -1], [0, -1, 0], [0.5, 0, 0]]),
    _kernel([[6, 0, -1.5], [0, 2, 0], [-1.5, 0, 0]]),
]
_GRID = np.linspace(0, 1, 1025)


def log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    """Draw a number whose logarithm is uniform."""
    return float(low * (high / low) ** rng.random())


@dataclass(frozen=True)
class Sensor:
    """One imagined camera, up to the strength of its noise."""

    gains: np.ndarray  # [3] white balance
    matrix: np.ndarray  # [3, 3] balanced camera colours to linear sRGB; rows sum to 1
    toe: float  # offset under the gamma curve: the larger, the less the shadows are lifted
    contrast: float  # share of an S-curve in the tone curve
    read: float  # the linear level at which read noise equals shot noise
    clips_black: bool  # negative raw values are lost, which tints noisy shadows
    detail: float  # how much of the other colours' detail the demosaicer borrows; 0 is bilinear
    directional: bool  # green is interpolated along edges (Hamilton and Adams), not evenly (Malvar et al.)

    @classmethod
    def draw(cls, rng: np.random.Generator) -> "Sensor":
        """Return a random camera, from phone to full frame."""
        crosstalk = np.array([[0, 0.6, 0], [0.22, 0, 0.22], [0, 0.65, 0]]) * rng.uniform(0.2, 1.4)
        crosstalk *= rng.uniform(0.6, 1.4, (3, 3))
        crosstalk[[0, 2], [2, 0]] = rng.normal(-0.02, 0.1, 2)  # red and blue noise go together where this is negative
        warmth = rng.uniform(-0.4, 0.4)
        return cls(
            gains=np.array([1.8 * np.exp(-warmth), 1, 1.9 * np.exp(warmth)]) * rng.uniform(0.85, 1.15, 3),
            matrix=np.diag(1 + crosstalk.sum(1)) - crosstalk,
            toe=log_uniform(rng, 1e-4, 2e-2),
            contrast=float(np.clip(rng.uniform(-0.4, 1.2), 0, 0.95)),
            read=log_uniform(rng, 3e-4, 1e-1),
            clips_black=rng.random() < 0.7,
            detail=float(rng.choice([0, rng.uniform(0.4, 1), 1], p=[0.1, 0.25, 0.65])),
            directional=rng.random() < 0.35,
        )

    def noise(self, image: np.ndarray, sigma: float, rng: np.random.Generator) -> np.ndarray:
        """Return what the camera adds to `image` ([H, W, 3] integers), as float32 on a scale of 0..1.

        `sigma` is roughly its standard deviation at the image's mean brightness.
        """
        top = np.iinfo(image.dtype).max
        linear = self._linear(np.arange(top + 1) / top).astype(np.float32).take(image)
        develop = self.matrix.astype(np.float32)
        balanced = cv2.transform(linear, np.linalg.inv(develop))
        colour = np.roll([[0, 1], [1, 2]], rng.integers(0, 2, 2), (0, 1))  # any of the four Bayer layouts
        mosaic = np.empty(image.shape[:2], np.float32)
        gains = np.empty_like(mosaic)
        for (y, x), channel in np.ndenumerate(colour):
            mosaic[y::2, x::2], gains[y::2, x::2] = balanced[y::2, x::2, channel], self.gains[channel]
        raw = np.maximum(mosaic, 0) / gains
        noise = self._raw_noise(raw, self._shot(float(np.mean(cv2.mean(image)[:3])) / top, sigma), rng) * gains
        if self.directional:
            noise = _demosaic_along_edges(noise, mosaic + noise, colour, self.detail)
        else:
            noise = _demosaic_linear(noise, colour, self.detail)
        linear += cv2.transform(noise, develop)
        return self._tone(np.clip(linear, 0, 1, out=linear)) - image * np.float32(1 / top)

    def _tone(self, linear: np.ndarray) -> np.ndarray:
        black, white = self.toe ** (1 / 2.2), (1 + self.toe) ** (1 / 2.2)
        return self._s_curve(((linear + self.toe) ** (1 / 2.2) - black) * (1 / (white - black)))

    def _s_curve(self, x: np.ndarray) -> np.ndarray:
        return x * (1 - self.contrast + x * (3 * self.contrast - 2 * self.contrast * x))

    def _linear(self, shown: np.ndarray) -> np.ndarray:
        black, white = self.toe ** (1 / 2.2), (1 + self.toe) ** (1 / 2.2)
        return (np.interp(shown, self._s_curve(_GRID), _GRID) * (white - black) + black) ** 2.2 - self.toe

    def _shot(self, brightness: float, sigma: float) -> float:
        """Return the a of variance = a (raw + read) that gives about `sigma` at this brightness."""
        brightness = min(max(brightness, sigma, 0.05), 0.7)
        below, level, above = self._linear(brightness + np.array([-0.5, 0, 0.5]) * sigma)
        per_colour = 0.7 * (level * self.gains + self.read * self.gains**2)  # demosaicing averages some away
        return float((above - below) ** 2 / np.mean(self.matrix**2 @ per_colour))

    def _raw_noise(self, raw: np.ndarray, shot: float, rng: np.random.Generator) -> np.ndarray:
        deviation = np.sqrt(shot * (raw + self.read))
        normal = rng.standard_normal(raw.shape, np.float32)
        # Few photons give a skewed count. This is Poisson's skew, at a fraction of the cost of drawing from it.
        noise = deviation * normal + np.minimum(shot / 6 * raw / (raw + self.read), deviation / 5) * (normal**2 - 1)
        if rng.random() < 0.2:  # banding, along rows or columns
            shape = (raw.shape[0], 1) if rng.random() < 0.5 else (1, raw.shape[1])
            noise += rng.standard_normal(shape, np.float32) * (rng.uniform(0, 0.2) * (shot * self.read) ** 0.5)
        if rng.random() < 0.15:  # hot pixels
            hot = rng.integers(0, raw.size, rng.poisson(raw.size * 3e-4))
            noise.flat[hot] += deviation.flat[hot] * rng.uniform(3, 10, hot.size)
        return np.maximum(noise, -raw) if self.clips_black else noise


def _demosaic_linear(noise: np.ndarray, colour: np.ndarray, detail: float) -> np.ndarray:
    """Interpolate the mosaic `noise` [H, W] to [H, W, 3]: bilinear at `detail` 0, Malvar et al. 2004 at 1."""
    cross, row, diagonal = (plain + detail * (full - plain) for plain, full in zip(_BILINEAR, _MALVAR, strict=True))
    green, across, down, opposite = (cv2.filter2D(noise, -1, kernel) for kernel in (cross, row, row.T, diagonal))
    rgb = np.empty((*noise.shape, 3), np.float32)
    for (y, x), own in np.ndenumerate(colour):
        beside = colour[y, 1 - x]
        planes = {1: noise, beside: across, 2 - beside: down} if own == 1 else {own: noise, 1: green, 2 - own: opposite}
        for channel, plane in planes.items():
            rgb[y::2, x::2, channel] = plane[y::2, x::2]
    return rgb


def _demosaic_along_edges(noise: np.ndarray, noisy: np.ndarray, colour: np.ndarray, detail: float) -> np.ndarray:
    """Interpolate `noise` after Hamilton and Adams, in the directions in which the `noisy` mosaic is smoother."""
    taps = np.array([[-detail, 2, 2 * detail, 2, -detail]], np.float32) / 4
    across, down = cv2.filter2D(noise, -1, taps), cv2.filter2D(noise, -1, taps.T)
    change = np.array([[-1, 2, -1, 0, 1, -2, 1]], np.float32)  # of the colour difference, along a row
    vote = np.abs(cv2.filter2D(noisy, -1, change)) - np.abs(cv2.filter2D(noisy, -1, change.T))
    green = across + (cv2.blur(vote, (3, 3)) > 0) * (down - across)
    planes = [np.zeros_like(noise), green, np.zeros_like(noise)]
    for (y, x), own in np.ndenumerate(colour):
        sites = np.s_[y::2, x::2]
        planes[own][sites] = noise[sites] if own == 1 else noise[sites] - detail * green[sites]
    tent = np.array([0.5, 1, 0.5], np.float32)
    for channel in (0, 2):
        planes[channel] = cv2.sepFilter2D(planes[channel], -1, tent, tent) + detail * green
    return cv2.merge(planes)
