"""Empty margins round a training pair. Without them, a denoiser takes a frame for proof that its photo is clean."""

import numpy as np

from crwkv_sr.data.graphics import flat_colour


def framed(lq: np.ndarray, gt: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Both square patches, in one flat colour outside a rectangle or an ellipse that covers a fifth of them or more."""
    half = rng.uniform(0.23, 0.5, 2)
    centre = 0.5 + rng.uniform(-1, 1, 2) * (0.55 - half)
    y, x = np.abs(np.linspace(0, 1, len(lq)) - centre[:, None]) / half[:, None]
    outside = (np.maximum.outer(y, x) if rng.random() < 0.6 else np.hypot.outer(y, x) / 1.1) > 1
    colour = np.resize(flat_colour(rng), lq.shape[2])

    def painted(patch: np.ndarray) -> np.ndarray:
        scale, white = len(patch) // len(lq), np.iinfo(patch.dtype).max if patch.dtype.kind in "iu" else 1
        paint = (colour * (white / 255)).astype(patch.dtype)
        return np.where(outside.repeat(scale, 0).repeat(scale, 1)[..., None], paint, patch)

    return painted(lq), painted(gt)
