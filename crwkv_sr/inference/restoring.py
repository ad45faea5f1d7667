"""`crwkv_sr.restore`: one picture, held in whichever way the caller has it."""

import io
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar, overload

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from crwkv_sr import images
from crwkv_sr.checkpoints.loading import choose_device
from crwkv_sr.errors import InputError
from crwkv_sr.images import colour, encoding, exif, formats, pillow
from crwkv_sr.images.encoding import as_pillow, turned_upright
from crwkv_sr.images.picture import Metadata
from crwkv_sr.inference import pipeline
from crwkv_sr.inference.frames import open_for, restored_frames
from crwkv_sr.inference.precision import weight_of
from crwkv_sr.inference.recipe import Model, Network, Recipe, Settings

__all__ = ["Network", "restore"]

Models = Model | Sequence[Model] | None
_DTYPES = ("uint8", "uint16", "int16", "int32", "float16", "bfloat16", "float32", "float64")
_Kind = TypeVar("_Kind", np.ndarray, Tensor, Image.Image, bytes)


@overload
def restore(net: Models, image: _Kind, **options: Any) -> _Kind: ...
@overload
def restore(net: Models, image: str | os.PathLike[str], **options: Any) -> Image.Image: ...
def restore(  # type: ignore[misc]
    net: Models,
    image: np.ndarray | Tensor | Image.Image | bytes | str | os.PathLike[str],
    *,
    device: str | torch.device | None = None,
    progress: Callable[[int, int], object] | None = None,
    format: str | None = None,
    quality: int | None = None,
    strip_metadata: bool = False,
    **settings: Any,
) -> np.ndarray | Tensor | Image.Image | bytes:
    """Return `image` restored, as the same kind of object; a path gives a PIL image.

    `net` is a network, a bundled model's name or a checkpoint's path, or a list of these to run in turn. `image` is a
    PIL image, a path, an encoded file's bytes, an [H, W] or [H, W, C] array, or a [C, H, W] or [B, C, H, W] tensor.

    `scale` is any factor, and `size` a (width, height) to fit; either adds a `photo` model if none enlarges. `strength`
    blends from plain Lanczos (0) to the networks' result (1), and may be a list with one for each. `value_range` is the
    values of black and white, and `nodata` one that marks missing data. `tile=0` runs the whole image at once,
    `overlap` is the blend between tiles, `ensemble` averages eight flips and rotations, and `precision` is the
    networks'. `progress(done, total)` counts tiles. Models that are given by name or path run on `device`: by default
    that of a network or a tensor given here, else a GPU. `format`, `quality` and `strip_metadata` are for bytes.
    """
    recipe = recipe_for(net, device, image, **settings)
    if isinstance(image, bytes | bytearray | memoryview):
        return _encoded(recipe, bytes(image), progress, format, quality, strip_metadata)
    if format or quality or strip_metadata:
        raise InputError("format, quality and strip_metadata are for bytes, and for restore_file")
    if isinstance(image, np.ndarray):
        return _array(recipe, image, progress)
    if isinstance(image, Tensor):
        return _tensor(recipe, image, progress)
    if isinstance(image, Image.Image):
        return _pillow(recipe, image, progress)
    if isinstance(image, str | os.PathLike):
        return _file(recipe, image, progress)
    raise InputError(f"image must be a NumPy array, a tensor, a PIL image, bytes or a path, not {type(image).__name__}")


def recipe_for(net: Models, device: str | torch.device | None = None, image: object = None, **settings: Any) -> Recipe:
    models: list[Any] = [] if net is None else list(net) if isinstance(net, list | tuple) else [net]
    placed: list[Tensor] = [weight_of(model) for model in models if isinstance(model, torch.nn.Module)]
    placed += [image] if isinstance(image, Tensor) else []
    return Recipe.of(
        models, Settings(**settings), placed[0].device if placed and device is None else choose_device(device)
    )


def _check(recipe: Recipe, dtype: str, channels: int, far_side: int, layout: str) -> None:
    """Many bands beside a very short side are a picture whose axes are the other way round."""
    if channels > 4 and far_side <= 4 and all(net.in_channels != channels for net in recipe.networks):
        raise InputError(layout)
    if dtype not in _DTYPES:
        raise InputError(f"image must be uint8, uint16, int16, int32 or float, not {dtype}")


def _array(recipe: Recipe, image: np.ndarray, progress: pipeline.Report | None) -> np.ndarray:
    layout = f"an array must be H x W, or H x W x C with the channels last, not {image.shape}"
    if image.ndim not in (2, 3) or image.size == 0:
        raise InputError(layout)
    pixels = np.atleast_3d(image)
    _check(recipe, image.dtype.name, pixels.shape[2], len(pixels), layout)
    steps = recipe.steps(*image.shape[:2])
    result = pipeline.run(steps, np.require(pixels, image.dtype.newbyteorder("="), ["C", "W"]), progress)
    return (result[..., 0] if image.ndim == 2 and result.shape[2] == 1 else result).astype(image.dtype, copy=False)


def _tensor(recipe: Recipe, image: Tensor, progress: pipeline.Report | None) -> Tensor:
    """Each picture of a batch is judged on its own, on the device where it lies."""
    layout = f"a tensor must be [C, H, W] or [B, C, H, W], not {list(image.shape)}"
    if image.ndim not in (3, 4) or 0 in image.shape[-3:]:
        raise InputError(layout)
    _check(recipe, str(image.dtype).removeprefix("torch."), image.shape[-3], image.shape[-1], layout)
    batch = image.detach() if image.ndim == 4 else image.detach()[None]
    steps = recipe.steps(*batch.shape[2:])
    results = [
        pixels.permute(2, 0, 1) for pixels in pipeline.run_together(steps, batch.permute(0, 2, 3, 1).unbind(), progress)
    ]
    result = torch.stack(results).contiguous() if results else batch.new_empty(*batch.shape[:2], *steps.size)
    return result if image.ndim == 4 else result[0]


def _pillow(recipe: Recipe, image: Image.Image, progress: pipeline.Report | None) -> Image.Image:
    """The pixels stay the way round that they are, and so does the orientation in `info`."""
    cicp = None  # which Pillow does not tell of
    if image.format in ("PNG", "AVIF") and os.path.isfile(path := getattr(image, "filename", "")):
        cicp = images.open_picture(Path(path), path).metadata.cicp
    elif codes := image.info.get("nclx_profile"):
        cicp = codes["color_primaries"], codes["transfer_characteristics"]
    image.load()
    if 0 in image.size:
        raise InputError("the image has no pixels")
    steps, icc = recipe.steps(image.height, image.width), image.info.get("icc_profile")
    if image.mode == "CMYK":
        pixels, icc = colour.cmyk_to_rgb(np.array(image), icc), None
    elif image.mode in ("I", "F") or image.mode.startswith("I;16"):
        pixels = np.atleast_3d(np.array(image, np.uint16 if image.mode.startswith("I;16") else np.float32))
    else:
        pixels = pillow.to_array(image)
    block = exif.block_of(image.info.get("exif"))
    packet = image.info["xmp"] if isinstance(image.info.get("xmp"), bytes) else None
    meta = Metadata(exif.orientation(block), block, packet, dpi=image.info.get("dpi"), icc=icc, cicp=cicp)
    result = pipeline.run(steps, pixels, progress)
    return as_pillow(result.round().astype(np.int32) if image.mode == "I" else result, meta)


def _file(recipe: Recipe, path: str | os.PathLike[str], progress: pipeline.Report | None) -> Image.Image:
    picture = images.open_picture(Path(path).expanduser(), str(path))
    if picture.header.frames > 1 or formats.is_video(picture.header.format):
        raise InputError(f"{path}: has several pages or frames; use restore_file, or give its bytes")
    pixels, meta = next(restored_frames(recipe, picture, progress))
    return as_pillow(pixels, turned_upright(meta))


def _encoded(
    recipe: Recipe, data: bytes, progress: pipeline.Report | None, name: str | None, quality: int | None, strip: bool
) -> bytes:
    picture, file = open_for(recipe, data, "the image"), io.BytesIO()
    header = picture.header
    kind = encoding.format_for(header, recipe.steps(header.height, header.width).size, formats.by_name(name))
    quality = encoding.quality_for(kind, picture.metadata, quality)
    if lost := encoding.write(file, restored_frames(recipe, picture, progress), kind, header, quality, strip):
        logging.getLogger("crwkv_sr").warning("not carried over: %s", "; ".join(lost))
    return file.getvalue()
