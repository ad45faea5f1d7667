"""Scoring a function from degraded to restored images on a dataset, image by image."""

import itertools
import math
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePath
from statistics import fmean
from typing import Any

import numpy as np
import torch
from basicsr.metrics import calculate_psnr, calculate_ssim
from basicsr.utils.dist_util import get_dist_info
from basicsr.utils.registry import METRIC_REGISTRY
from torch import Tensor
from torch.nn.functional import interpolate
from tqdm import tqdm

from ..atomic import replacing
from ..config import Options
from ..config.messages import blamed_on
from ..data import locate
from ..data.stored import Stored
from ..errors import InputError, out_of_memory
from ..images import SUFFIXES
from ..metrics import calculate_ssim_2d
from .cases import Case, Method, Picture, case_of

Scores = list[tuple[str, dict[str, float]]]  # each image's name and its score under each metric
Restore = Callable[[Tensor], Tensor]


def evaluate(restore: Restore, dataset: Any, opt: Options, save_as: str | None = None) -> Scores:
    """Apply `val:metrics` to every image. One of 8 bits is rounded to them, unless `val:round` is false."""
    return compare([Method(restore, save_as)], dataset, opt)[0]


def compare(methods: Sequence[Method], dataset: Any, opt: Options) -> list[Scores]:
    """`evaluate` for each method, reading every image once.

    In a distributed run the processes share out the images, and each returns all the scores.
    """
    rank, world_size = get_dist_info()
    shown = rank == 0 and (opt["val"]["pbar"] or sys.stderr.isatty())
    found = []
    for index in tqdm(range(rank, len(dataset), world_size), dataset.opt["name"], leave=False, disable=not shown):
        with _blaming(f"{dataset.opt['name']}, image {index + 1}"):
            case = case_of(dataset, index, opt["val"]["round"], methods)
            name = _name(case.path, dataset.opt)
        found.append((index, name, _score_case(methods, case, dataset.opt, opt)))
    if world_size > 1:
        shares: list[Any] = [None] * world_size
        torch.distributed.all_gather_object(shares, found)
        found = sorted(itertools.chain(*shares))
    return [[(name, scores[place]) for _, name, scores in found] for place in range(len(methods))]


def try_metrics(sample: dict[str, Any], dataset: Any, opt: Options) -> None:
    """Score a sample's plainly enlarged input, to see that the metrics can take an image of its size."""
    case = Case(sample, dataset.opt, opt["val"]["round"])
    _score_case([Method(partial(interpolate, scale_factor=opt["scale"]))], case, dataset.opt, opt)


@contextmanager
def _blaming(where: str) -> Iterator[None]:
    try:
        yield
    except (InputError, OSError):
        raise
    except Exception as error:  # any dataset and any network may be at work here
        reason = "out of memory; set val:tile, or lower it" if out_of_memory(error) else repr(error)
        raise InputError(f"{where}: {reason}") from error


def _score_case(methods: Sequence[Method], case: Case, dataset_opt: Options, opt: Options) -> list[dict[str, float]]:
    name, found = _name(case.path, dataset_opt), []
    for method in methods:
        where = ", ".join(filter(None, (dataset_opt["name"], name, method.name)))
        with _blaming(where):
            output, to_save = case.run(method, where)
            if method.save_as is not None:
                _save(to_save(), _picture_path(opt, dataset_opt["name"], name, method.save_as))
            images = {"img": output} | ({"img2": case.target} if case.target else {})
            found.append(_scores(images, opt["val"]["metrics"] or {}, where))
    return found


def _scores(images: dict[str, Picture], metrics: Options, where: str) -> dict[str, float]:
    scores = {}
    for metric, settings in metrics.items():
        with blamed_on(f"val:metrics:{metric} on {where}"):
            scores[metric] = _score(images, settings)
    return scores


def finite_mean(scores: list[float]) -> float:
    """An image that comes out exact has an infinite PSNR, which would hide all the others."""
    return fmean([score for score in scores if math.isfinite(score)] or scores)


def beats(scores: list[float], others: list[float], better: str) -> bool:
    """Compare two sets of weights by the images on which both scores are finite, and on a tie by the other images."""
    sign = 1 if better == "higher" else -1
    gains = [sign * (score - other) for score, other in zip(scores, others, strict=True) if score != other]
    return (math.fsum(filter(math.isfinite, gains)), gains.count(math.inf) - gains.count(-math.inf)) > (0, 0)


def mean_scores(scores: Scores) -> dict[str, float]:
    return {metric: fmean(image[metric] for _, image in scores) for metric in scores[0][1]}


def _score(images: dict[str, Picture], settings: Options) -> float:
    """`images` are the output and the target, as BasicSR's metrics name them."""
    if 2 * settings.get("crop_border", 0) >= min(images["img"].pixels.shape[:2]):
        raise InputError("crop_border leaves nothing of the image")
    metric = METRIC_REGISTRY.get(settings["type"])
    arguments = {key: value for key, value in settings.items() if key not in ("type", "better")}
    # The same scores in a fraction of the time: Y is taken once for all metrics, and SSIM's window is separable.
    on_luma = metric in (calculate_psnr, calculate_ssim) and arguments.pop("test_y_channel", False)
    arguments |= {key: image.luma if on_luma else image.pixels for key, image in images.items()}
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # NumPy's, on the NaN that is named below
        score = float((calculate_ssim_2d if metric is calculate_ssim else metric)(**arguments))
        if metric is calculate_psnr:  # what is missing has no error, and must not count
            score += 10 * math.log10(images["img"].counted or 1)
    if np.isnan(score):
        raise InputError("the score is NaN; the image may be too small for the metric's window")
    return score


def _name(path: str, dataset_opt: Options) -> str:
    """The path below the dataset's folder, which tells apart images of one name in different subfolders."""
    roots = (locate(root) for key in ("dataroot_lq", "dataroot_gt") if (root := dataset_opt.get(key)))
    inside = (PurePath(path).relative_to(root) for root in roots if PurePath(path).is_relative_to(root))
    return next(inside, PurePath(path)).as_posix()


def _picture_path(opt: Options, dataset: str, name: str, tag: str) -> Path:
    path = PurePath(name)
    stem = path.stem if path.suffix.lower() in SUFFIXES else path.name
    # An LMDB's keys are anyone's text, and must not lead out of the folder.
    folders = [part for part in path.parts[:-1] if part not in ("..", path.anchor)]
    return Path(opt["path"]["visualization"], dataset, *folders, f"{stem}_{tag}")


def _save(picture: Stored, stem: Path) -> None:
    stem.parent.mkdir(parents=True, exist_ok=True)
    content, suffix = picture.encode()
    with replacing(stem.with_name(stem.name + suffix)) as file:
        file.write(content)
