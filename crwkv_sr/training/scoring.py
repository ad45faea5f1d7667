"""Testing: one table over all the sets and networks, the protocol behind it, and every image's scores as CSV."""

import os
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from .. import tables
from ..checkpoints.foreign import Foreign, architecture
from ..checkpoints.loading import as_network_g, description_of
from ..checkpoints.locating import locate, short_names
from ..checkpoints.reading import read
from ..config import Options
from ..data import RestorationDataset
from ..errors import InputError
from ..inference.values import Range, checked_range
from ..metrics import enlarge
from ..models.cases import Method
from ..models.checkpoints import logger
from ..models.evaluation import Scores, compare, mean_scores
from ..models.normalisation import normalisation
from . import outputs
from .options import dataset_class
from .preflight import Run, further_model, prepared, scores_images
from .processes import from_first

NETWORK = "network"
_WINDOWS = {"calculate_ssim": " (2-D window)", "calculate_ssim_3d": " (3-D window)"}


@dataclass
class Row:
    dataset: str
    method: str  # "network" or the name of one of `models`; or the baseline, "bicubic" or "input"
    images: Scores

    @property
    def scores(self) -> dict[str, float]:
        return mean_scores(self.images)


def test(opt: Options, models: Iterable[str | os.PathLike[str]] = (), *, launcher: str = "none") -> list[Row]:
    """Score every set, print the table and write scores.csv in the results folder.

    `models` are checkpoints or bundled names, to be scored in place of `path:pretrain_network_g`. Each runs as
    the network that it says it is; else as `network_g` if it fits that; else as its weights show, to us or to spandrel.
    """
    given = short_names(models, taken=(NETWORK, "bicubic", "input"))
    for model in given.values():
        locate(model)
    opt = _with_kept_range(opt, list(given.values()) or [opt["path"]["pretrain_network_g"]])
    no_network = {
        "network_g": None,
        "path": opt["path"] | {"pretrain_network_g": None},
        "val": opt["val"] | {"baseline": True},
    }
    with prepared(opt | no_network if given else opt, launcher=launcher) as run, ExitStack() as stack:
        networks = {} if run.model is None else {NETWORK: run.model}
        if given:
            run.opt["val"]["baseline"] = opt["val"]["baseline"]
            networks = {name: _model(run, opt.get("network_g"), weights) for name, weights in given.items()}
        for model in networks.values():
            _check_range(model, run.opt)
        opt, folder = run.opt, Path(run.opt["path"]["results_root"])
        if opt["rank"] == 0:
            stack.enter_context(outputs.claimed(folder, afresh=True))
            run.log.begin(opt)
        from_first(None)  # no process writes before the folder is ready
        rows = [row for dataset in run.datasets.values() for row in _score(opt, networks, dataset)]
        if rows and opt["val"]["metrics"] and opt["rank"] == 0:
            logger.info(f"\n{_table(rows)}\n\n{_protocol(run, networks)}")
            lines: list[list[tables.Cell]]
            lines = [[row.dataset, row.method, name, *s.values()] for row in rows for name, s in row.images]
            tables.write_csv([["set", "method", "image", *rows[0].scores], *lines], folder / "scores.csv")
            logger.info(f"Each image's scores: {folder / 'scores.csv'}")
        return rows


test.__test__ = False  # type: ignore[attr-defined]  # or pytest would collect it from any file that imports it


def _value_range(weights: str | None) -> Range | None:
    return checked_range(read(weights).description.value_range) if weights else None


def _with_kept_range(opt: Options, models: list[str | None]) -> Options:
    """A range that all the checkpoints keep becomes the sets' own, as it was in their validation."""
    kept, *others = {_value_range(weights) for weights in models}
    if kept is None or others:
        return opt
    ours = (key for key, values in opt["datasets"].items() if dataset_class(values, "") is RestorationDataset)
    bare = {key: opt["datasets"][key] for key in ours if not opt["datasets"][key].get("value_range")}
    return opt | {"datasets": opt["datasets"] | {key: bare[key] | {"value_range": list(kept)} for key in bare}}


def _model(run: Run, network_g: Options | None, weights: str) -> Any:
    changes = {"path": run.opt["path"] | {"pretrain_network_g": weights}}
    if network_g := as_network_g(weights, network_g):
        with suppress(InputError):
            if scores_images(model := further_model(run, changes | {"network_g": network_g})):
                return model
    try:
        return further_model(run, changes | {"model_type": "RestorationModel"})
    except InputError as error:
        raise InputError(str(error) if weights in str(error) else f"{weights}: {error}") from error


def _check_range(model: Any, opt: Options) -> None:
    net = getattr(model, "net_g", None)
    by_spandrel = isinstance(net, Foreign) and description_of(net).network is None
    if by_spandrel and any(map(normalisation, opt["datasets"].values())):
        weights = model.opt["path"]["pretrain_network_g"]
        raise InputError(f"{weights}: spandrel's networks take images in 0..1, so a set cannot have a mean or std")


def _score(opt: Options, networks: dict[str, Any], dataset: Any) -> list[Row]:
    val = opt["val"]
    if NETWORK in networks and not scores_images(networks[NETWORK]):
        networks[NETWORK].validation(DataLoader(dataset), opt["name"], None, val["save_img"])
        return []
    methods = {}
    if val["baseline"]:
        name = "bicubic" if opt["scale"] > 1 else "input"
        tag = name if val["save_img"] and not networks else None
        rounded = not getattr(dataset, "unclipped", False)  # papers print the score of the very noise
        methods[name] = Method(partial(enlarge, scale=opt["scale"]), tag, rounded=rounded)
    for name, model in networks.items():
        tag = (val["suffix"] or opt["name"]) if name == NETWORK else name.strip("/").replace("/", "_")
        kept = _value_range(model.opt["path"]["pretrain_network_g"])
        methods[name] = Method(model.restore, tag if val["save_img"] else None, None if name == NETWORK else name, kept)
    scores = compare(list(methods.values()), dataset, opt)
    return [Row(dataset.opt["name"], name, images) for name, images in zip(methods, scores, strict=True)]


def _table(rows: list[Row]) -> str:
    lines = [[r.dataset, r.method, str(len(r.images)), *(f"{v:.4f}" for v in r.scores.values())] for r in rows]
    return tables.text([["set", "method", "images", *rows[0].scores], *lines], names=2)


def _protocol(run: Run, networks: dict[str, Any]) -> str:
    val = run.opt["val"]
    ours = [data for data in run.datasets.values() if isinstance(data, RestorationDataset)]
    rounding = "each rounded to 8 bits" if val["round"] else "not rounded or clipped"
    deep = any(not data.sources[0].ordinary.all() for data in ours)
    lines = [f"Protocol: the mean over images, {rounding}" + " if it is a plain 8-bit picture" * deep]
    for name, metric in val["metrics"].items():
        colour = "Y (BT.601)" if metric.get("test_y_channel") else "all channels"
        about = _WINDOWS.get(metric["type"], "") + (f" on {colour}" if metric["type"] != "calculate_niqe" else "")
        lines.append(f"{name}: {metric['type']}{about}, {metric.get('crop_border', 0)} border pixels cropped")
    lines += [f"{data.opt['name']}: {data.protocol}" for data in run.datasets.values() if hasattr(data, "protocol")]
    extent = f"tiles of {val['tile']} overlapping by {val['tile_overlap']}" if val["tile"] else "whole images"
    ensemble = ", x8 self-ensemble" if val["self_ensemble"] else ""
    bands = {data.channels for data in ours}
    for name, model in networks.items():
        path, size = model.opt["path"], sum(parameter.numel() for parameter in model.net_g.parameters())
        weights = f"{path['pretrain_network_g']} ({path.get('param_key_g') or 'params_ema'} if it has them)"
        network = f"{architecture(model.net_g)} of {size:,} parameters"
        by_band = ", each band as a grey picture" * (scores_images(model) and any(map(model.goes_by_band, bands)))
        lines.append(f"{name}: {weights}, {extent}{ensemble}{by_band}; {network}")
    return "\n  ".join(lines)
