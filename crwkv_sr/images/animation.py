"""GIF and APNG store a frame as a patch on the one before. Pillow loses transparency in laying them on."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from fractions import Fraction

import numpy as np

from crwkv_sr.images.picture import Frame, Metadata
from crwkv_sr.images.pixels import peak

KEEP, CLEAR, UNDO = range(3)  # what happens to a patch after its time
Patch = tuple[np.ndarray, int, int, bool, int, Fraction]  # pixels, top, left, whether it blends, disposal, seconds


def composed(
    patches: Callable[[], Iterable[Patch]], shape: tuple[int, int, int], bits: int, meta: Metadata
) -> Iterator[Frame]:
    canvas, start = np.zeros(shape, f"uint{bits}"), Fraction(0)
    for pixels, top, left, blends, disposal, seconds in patches():
        area = canvas[top : top + pixels.shape[0], left : left + pixels.shape[1]]
        before, pixels = area.copy(), pixels[: area.shape[0], : area.shape[1]]
        if blends and pixels.shape[2] % 2 == 0:
            above = pixels[..., -1:] / np.float32(peak(pixels))
            alpha = above + (1 - above) * before[..., -1:] / peak(pixels)
            share = above / np.where(alpha, alpha, 1)
            pixels = np.dstack([(share * pixels + (1 - share) * before)[..., :-1], alpha * peak(pixels)]).round()
        area[..., : pixels.shape[2]], area[..., pixels.shape[2] :] = pixels, peak(canvas)
        yield canvas.copy(), replace(meta, time=(start, start + seconds))
        area[:], start = {CLEAR: 0, UNDO: before}.get(disposal, area), start + seconds
