"""Checking the sections of an option file that a model reads, against the schema and BasicSR's registries."""

from typing import Any

from basicsr.utils.registry import ARCH_REGISTRY, LOSS_REGISTRY, METRIC_REGISTRY

from ..config import Options, schema
from ..config.checking import Section, checked, checked_call, is_ours
from ..config.messages import blamed_on
from ..config.types import with_numbers
from ..errors import InputError
from ..inference.tiling import check_tiling
from .normalisation import normalisation
from .optimizers import OPTIMIZERS
from .schedules import SCHEDULES


def choices() -> dict[str, tuple[dict[str, Any], type[Section]]]:
    """For each kind of section with a `type`: the types there are now, and the keys that all of them take."""
    # BasicSR also registers forms for tensors, which would fail on the arrays that validation has.
    metrics = {name: metric for name, metric in METRIC_REGISTRY if not name.endswith("_pt")}
    return {
        "network": (dict(iter(ARCH_REGISTRY)), Section),
        "loss": (dict(iter(LOSS_REGISTRY)), Section),
        "metric": (metrics, schema.Metric),
        "optimizer": (OPTIMIZERS, schema.Optimizer),
        "scheduler": (SCHEDULES, Section),
    }


def other_reader(model: Any) -> str | None:
    """The model's name, if it has code that is not ours and may read keys that we do not know."""
    return None if is_ours(model) and model.OWN_STEP else model.__name__


def check_settings(opt: Options, model: Any) -> None:
    """Check `path`, `val`, `train` and the networks for a class of model, and fill in their defaults."""
    known, reader = choices(), other_reader(model)
    sections = {key: opt[key] for key in schema.Model.model_fields if key in opt}
    if not opt["is_train"] and sections.get("val") is None:
        sections["val"] = {}
    opt |= checked(schema.Model, sections, shared_with=reader)
    for key in ("network_g", "network_d"):
        if opt.get(key) is not None:
            opt[key] = checked_call(with_numbers(opt[key]), f"{key}:", *known["network"])
    if opt["is_train"]:
        opt["train"] = _checked_train(with_numbers(opt.get("train")), model, known)
        if model.OWN_STEP:
            _check_objective(opt)
    if (val := opt.get("val")) is not None:
        with blamed_on("val:tile"):
            check_tiling(val["tile"], val["tile_overlap"])
        if opt["is_train"]:
            val["val_freq"] = val["val_freq"] or opt["train"]["total_iter"]
        for name, given in (val["metrics"] or {}).items():
            metric = val["metrics"][name] = checked_call(with_numbers(given), f"val:metrics:{name}:", *known["metric"])
            if "crop_border" in metric or metric["type"] in ("calculate_psnr", "calculate_ssim", "calculate_niqe"):
                border = metric.get("crop_border") or 0
                metric["crop_border"] = opt.get("scale", 1) if border == "scale" else border
            if metric["type"] in ("calculate_niqe", "calculate_lpips", "calculate_dists"):
                metric.setdefault("better", "lower")


def _checked_train(given: Any, model: Any, known: dict[str, Any]) -> Options:
    section, reader = schema.TrainStep if model.OWN_STEP else schema.Train, other_reader(model)
    train = checked(section, given, "train:", shared_with=reader)
    if is_ours(model) and not model.OWN_STEP:
        for key in schema.TrainStep.model_fields.keys() - schema.Train.model_fields.keys() & train.keys():
            raise InputError(f"train:{key} is not an option of {model.__name__}, whose step is BasicSR's")
    for key, field in section.model_fields.items():
        kind = str(dict(field.json_schema_extra or {}).get("built"))  # type: ignore[arg-type]
        # Someone else's model may build an optimiser, schedule or loss that only it knows.
        if kind in known and train[key] is not None and (is_ours(model) or train[key].get("type") in [*known[kind][0]]):
            train[key] = checked_call(train[key], f"train:{key}:", *known[kind])
    for name, loss in (train.get("losses") or {}).items() if model.OWN_STEP else ():
        train["losses"][name] = loss and checked_call(loss, f"train:losses:{name}:", *known["loss"])
    return train


def _check_objective(opt: Options) -> None:
    train = opt["train"]
    needed = {"network_d": opt.get("network_d"), "train:gan_opt": train["gan_opt"], "train:optim_d": train["optim_d"]}
    missing = [key for key, section in needed.items() if section is None]
    paced = train["net_d_iters"] > 1 or train["net_d_init_iters"]
    if missing and (paced or len(missing) < len(needed)):
        raise InputError(f"{missing[0]} is missing: training against a critic needs {', '.join(needed)}")
    for key in ("sharpen_gt", "saturate"):
        if train[key] and normalisation((opt.get("datasets") or {}).get("train") or {}):
            raise InputError(f"train:{key} needs black at 0 and white at 1: datasets:train must have no mean or std")
