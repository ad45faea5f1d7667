"""Enlarged crops of each model's result, beside the baseline and the truth."""

import os
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import Tensor, nn
from torch.nn import functional as F

from ...checkpoints.loading import choose_device
from ...config import Options
from ...data.pairing import pair_names, size_fault
from ...errors import InputError
from ...inference.tiling import tiled
from ...metrics import enlarge, luma
from .. import subjects
from .drawing import Images, files, label, read, styled

Box = tuple[int, int, int]  # left, top and side, in pixels of the result

MAX_IMAGES = 16
MAX_PIXELS = 2**26  # of one result
TILE = 1024  # the benchmarks' images run whole, as in `crwkv-sr test`
_OVERVIEW = 600  # pixels along the longer side of the whole picture


@styled
def crops(
    images: Images,
    models: subjects.Models = (),
    *,
    truth: Images | None = None,
    box: Box | None = None,
    size: int = 96,
    opt: Options | None = None,
    device: str | torch.device | None = None,
) -> Figure:
    """A row for each degraded image: where the crop lies, then the baseline, each model's result and the truth.

    `truth` has a clean image for each, in the same order, or is a folder in which they are found by name. Without a
    `box`, the crop is the square of `size` pixels that has the most detail. A PSNR is that of the whole image.
    """
    paths = files(images)
    if len(paths) > MAX_IMAGES:
        raise InputError(f"a figure has room for {MAX_IMAGES} images, not {len(paths)}")
    if size < 1:
        raise InputError(f"--size must be at least 1, not {size}")
    targets, nets = _targets(paths, truth), subjects.trained(models, opt, choose_device(device))
    forms = {name: (_scale(net, name, opt), subjects.channels(net, opt)) for name, net in nets.items()}
    if len(set(forms.values())) > 1:
        listing = ", ".join(f"{name} is x{scale} on {count} channels" for name, (scale, count) in forms.items())
        raise InputError(f"the models must have one scale and one number of channels, but {listing}")
    scale, channels = next(iter(forms.values()))
    columns = 2 + len(nets) + (truth is not None)
    figure = Figure(figsize=(1.9 * columns, 2.3 * len(paths) + 0.2), layout="constrained")
    for row, path, target in zip(figure.subplots(len(paths), columns, squeeze=False), paths, targets, strict=True):
        image = read(path, channels)
        if image[0, 0].numel() * scale**2 > MAX_PIXELS:
            raise InputError(f"{path}: its result would have more than {MAX_PIXELS:,} pixels; cut a piece out of it")
        baseline = _levels(enlarge(image, scale))
        clean = None if target is None else _clean(target, path, image, scale)
        scene = baseline if clean is None else clean
        left, top, side = _checked(box or _detailed(scene, size), scene, path)
        _overview(row[0], scene, (left, top, side), label(path.name))
        for axes, (name, net) in zip(
            row[1:], [("bicubic" if scale > 1 else "input", None), *nets.items()], strict=False
        ):
            result = baseline if net is None else _levels(_run(net, name, image))
            score = "" if clean is None else f"\n{psnr(result, clean, scale):.2f} dB"
            _show(axes, result[top : top + side, left : left + side], label(name) + score)
        if clean is not None:
            _show(row[-1], clean[top : top + side, left : left + side], "truth")
    if truth is not None:
        protocol = f"on Y, less a border of {scale}" if scale > 1 else "on all channels"
        figure.supxlabel(f"PSNR of the whole image, {protocol}", fontsize=8)
    return figure


def psnr(result: np.ndarray, clean: np.ndarray, scale: int) -> float:
    """As the shipped test recipes take it, for RGB or grey [H, W, C] in 8 bits."""
    if scale > 1 and min(clean.shape[:2]) > 2 * scale:
        result, clean = (luma(image[scale:-scale, scale:-scale, ::-1]) for image in (result, clean))
    with np.errstate(divide="ignore"):
        return float(10 * np.log10(255**2 / np.mean((result.astype(np.float64) - clean) ** 2)))


def _targets(paths: list[Path], truth: Images | None) -> list[Path] | list[None]:
    if truth is None:
        return [None] * len(paths)
    given = [truth] if isinstance(truth, str | os.PathLike) else list(truth)
    found = files(given)
    if any(Path(entry).expanduser().is_dir() for entry in given):
        return [_namesake(path, found) for path in paths]
    if len(found) != len(paths):
        raise InputError(f"--truth needs a file for each of the {len(paths)} images, but has {len(found)}")
    return found


def _namesake(image: Path, targets: list[Path]) -> Path:
    """By the rules that pair a dataset's files, such as baby.png with babyx4.png."""
    matches = [target for target in targets if target.stem == image.stem]
    for target in [] if matches else targets:
        with suppress(InputError):
            pair_names([target.stem], [image.stem])
            matches.append(target)
    if len(matches) != 1:
        raise InputError(f"--truth: no single file there is named like {image.name}; give the files, in their order")
    return matches[0]


def _scale(net: nn.Module, name: str, opt: Options | None) -> int:
    known = getattr(net, "upscale", None)
    if isinstance(known, int):
        return known
    return _run(net, name, torch.zeros(1, subjects.channels(net, opt), 64, 64)).shape[2] // 64


@torch.no_grad()
def _run(net: nn.Module, name: str, image: Tensor) -> Tensor:
    with subjects.running(net, name, image.shape):
        result = tiled(lambda tile: net(tile.to(subjects.device_of(net), copy=True)).cpu(), image, tile=TILE)
    if not result.isfinite().all() or result.shape[1] != image.shape[1]:
        raise InputError(f"{name}: its output holds NaN or infinity, or has other channels than its input")
    return result


def _levels(image: Tensor) -> np.ndarray:
    return (image[0].clamp(0, 1) * 255).round().byte().permute(1, 2, 0).contiguous().numpy()


def _clean(target: Path, path: Path, image: Tensor, scale: int) -> np.ndarray:
    clean = _levels(read(target, image.shape[1]))
    if fault := size_fault(clean.shape, image.shape[2:], scale):
        raise InputError(f"{path} {fault}")
    return clean[: image.shape[2] * scale, : image.shape[3] * scale]


def _detailed(scene: np.ndarray, size: int) -> Box:
    """The square with the most edges. No model has a say, so the choice favours none."""
    side, smooth = min(size, *scene.shape[:2]), cv2.GaussianBlur(scene.mean(2, np.float32), (0, 0), 1.5)  # not noise
    edges, step = torch.from_numpy(np.abs(cv2.Laplacian(smooth, -1))), max(side // 8, 1)
    detail = F.avg_pool2d(edges[None], side, step)[0]
    top, left = divmod(int(detail.argmax()), detail.shape[1])
    return left * step, top * step, side


def _checked(box: Box, scene: np.ndarray, path: Path) -> Box:
    (left, top, side), (height, width) = box, scene.shape[:2]
    if min(left, top, side - 1) < 0 or left + side > width or top + side > height:
        raise InputError(f"--box {left},{top},{side} does not lie in the result of {path}, which is {width} x {height}")
    return box


def _overview(axes: Axes, scene: np.ndarray, box: Box, name: str) -> None:
    factor = min(_OVERVIEW / max(scene.shape), 1)
    size = [max(round(side * factor), 1) for side in scene.shape[1::-1]]
    _show(axes, cv2.resize(scene, size, interpolation=cv2.INTER_AREA), name, "antialiased")
    left, top, side = (length * factor for length in box)
    axes.add_patch(Rectangle((left - 0.5, top - 0.5), side, side, fill=False, color="red"))


def _show(axes: Axes, pixels: np.ndarray, text: str, interpolation: str = "none") -> None:
    """With no interpolation, PDF and SVG hold the pixels themselves."""
    axes.imshow(pixels, "gray", vmin=0, vmax=255, interpolation=interpolation)
    axes.set(xticks=[], yticks=[], frame_on=False)
    axes.set_xlabel(text)
