"""The frames of a file through the models, a few at a time."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby, islice

from crwkv_sr.images.decoding import open_picture
from crwkv_sr.images.folders import Source
from crwkv_sr.images.formats import is_video
from crwkv_sr.images.picture import Frame, Picture
from crwkv_sr.images.pixels import orient
from crwkv_sr.inference import pipeline
from crwkv_sr.inference.recipe import Recipe, Steps

_LOT_FRAMES, _LOT_PIXELS = 16, 2**20  # of the frames that are given to the pipeline at once


def open_for(recipe: Recipe, source: Source, name: str) -> Picture:
    """For a network of bands, the pages of a stack are its bands."""
    return open_picture(source, name, any(net.in_channels not in (1, 3) for net in recipe.networks))


def _film_steps(recipe: Recipe, film: Picture) -> Steps:
    """A video's frames stay the way round that they are stored, and a dark one does not have fewer bits."""
    steps = recipe.steps(film.header.height, film.header.width)
    settings = replace(steps.settings, value_range=steps.value_range or (0, 2**film.header.bits - 1))
    return replace(steps, settings=settings, size=steps.size[::-1] if film.metadata.orientation >= 5 else steps.size)


def restored_frames(recipe: Recipe, picture: Picture, progress: pipeline.Report | None = None) -> Iterator[Frame]:
    """Levels, and grey or colour, are decided once for all frames of one type, so that they do not flicker."""
    read = picture.frames if picture.header.frames else partial(iter, list(picture.frames()))
    upright = ((orient(pixels, meta.orientation), meta) for pixels, meta in read())
    judgements, passed = {}, 0

    def report(done: int, total: int) -> None:
        if progress:
            progress(passed * (total // len(lot)) + done, max(picture.header.frames, 1) * (total // len(lot)))

    for ((height, width, channels), dtype), alike in groupby(upright, lambda frame: (frame[0].shape, frame[0].dtype)):
        steps = _film_steps(recipe, picture) if is_video(picture.header.format) else recipe.steps(height, width)
        while lot := list(islice(alike, min(_LOT_FRAMES, _LOT_PIXELS // (height * width) or 1))):
            pictures, metas = zip(*lot, strict=True)
            if (kind := (channels, dtype, metas[0].bands)) not in judgements:
                same = (pixels for pixels, meta in read() if (pixels.shape[2], pixels.dtype, meta.bands) == kind)
                judgements[kind] = pipeline.judge(steps, same, alpha=metas[0].alpha, nodata=metas[0].nodata)
            yield from zip(
                pipeline.run_together(steps, pictures, report, judgement=judgements[kind]), metas, strict=True
            )
            passed += len(lot)
