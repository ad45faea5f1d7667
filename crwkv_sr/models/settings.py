"""The sections of an option file that a model reads. The model checks them itself, so BasicSR's train.py does too."""

from basicsr.models.sr_model import SRModel
from basicsr.utils.registry import ARCH_REGISTRY, LOSS_REGISTRY, METRIC_REGISTRY

from ..errors import InputError
from ..inference.tiling import OVERLAP, check_tiling
from .optimizers import OPTIMIZERS
from .rules import (
    REQUIRED,
    Options,
    Rule,
    blamed_on,
    check_call,
    check_section,
    entries,
    file_name,
    flag,
    keys_read_by,
    number,
    one_of,
    section,
    text,
    whole,
    with_numbers,
)
from .schedules import SCHEDULES

TRAIN = {
    "total_iter": whole(1, REQUIRED),
    "warmup_iter": whole(-1, -1),
    "ema_decay": number(0, below=1),
    "optim_g": section(REQUIRED),
    "scheduler": section(),
    "pixel_opt": section(),
    "perceptual_opt": section(),
}
STEP = {  # what RestorationModel's training step adds
    "fft_opt": section(),
    "amp": one_of("auto", "bfloat16", "float16", False, default=False),
    "compile": one_of("auto", True, False, default=False),
    "cuda_graph": flag(False),
    "channels_last": flag(False),
    "grad_clip": number(0),
    "accumulate": whole(1, 1),
    "mixup": number(0),
}
VAL = {
    "val_freq": whole(1),
    "save_img": flag(False),
    "suffix": file_name(),
    "pbar": flag(False),
    "metrics": section(),
    "tile": whole(0, 0),
    "tile_overlap": whole(0, OVERLAP),
    "self_ensemble": flag(False),
    "baseline": flag(False),
}
PATH = {"pretrain_network_g": text(), "strict_load_g": flag(True), "resume_state": text()}
# Other tools' checkpoints may use any key. An absent one falls back to ours, which would hide a misspelling.
_PARAM_KEY = Rule(
    "params or params_ema", lambda v: v in ("params", "params_ema") or (isinstance(v, str) and "para" not in v.lower())
)
_GAN_PACING = {"net_d_iters", "net_d_init_iters"}  # in every GAN file that BasicSR ships, read or not
_OTHER_PATHS = (
    *("param_key_g", "pretrain_network_d", "strict_load_d", "param_key_d", "ignore_resume_networks"),
    *("experiments_root", "results_root", "models", "training_states", "log", "visualization"),
)


def further_keys(model: type) -> set[str]:
    """The keys, in any section, that a model reads beyond SRModel's, such as a GAN's."""
    return set(keys_read_by(model) - keys_read_by(SRModel))


def check_settings(opt: Options, model: type, train_rules: dict[str, Rule]) -> None:
    """Check `path`, `val`, `train` and the networks for a class of model, and fill in their defaults."""
    its_own = further_keys(model)
    path = opt["path"] = section({}).apply(opt.get("path"), "path")
    check_section(path, "path:", PATH, _OTHER_PATHS)
    for key in ("param_key_g", "param_key_d"):
        _PARAM_KEY.apply(path.get(key), f"path:{key}")
    for key in [key for key in opt if key.startswith("network_") and opt[key] is not None]:
        opt[key] = with_numbers(section().apply(opt[key], key))
        check_call(opt[key], f"{key}:", entries(ARCH_REGISTRY))
    if opt.get("val") is not None or not opt["is_train"]:
        opt["val"] = section({}).apply(opt.get("val"), "val")
        _check_val(opt, its_own)
    if opt["is_train"]:
        opt["train"] = with_numbers(section(REQUIRED).apply(opt.get("train"), "train"))
        _check_train(opt["train"], train_rules, its_own)
        if opt.get("val") is not None and opt["val"]["val_freq"] is None:
            opt["val"]["val_freq"] = opt["train"]["total_iter"]


def _check_train(train: Options, rules: dict[str, Rule], others: set[str]) -> None:
    check_section(train, "train:", rules, others | (_GAN_PACING if "optim_d" in others else set()))
    for key, values in train.items():
        if values is None or (not key.startswith(("optim_", "scheduler")) and not key.endswith("_opt")):
            continue
        where = f"train:{key}"
        section().apply(values, where)
        if key == "scheduler":
            check_call(values, f"{where}:", SCHEDULES, given=("optimizer", "total_iter", "last_epoch"))
        elif key.startswith("optim_"):
            check_call(values, f"{where}:", OPTIMIZERS, given=("params",))
            number(REQUIRED).apply(values.get("lr"), f"{where}:lr")
        else:
            check_call(values, f"{where}:", entries(LOSS_REGISTRY))


def _check_val(opt: Options, others: set[str]) -> None:
    val = opt["val"]
    val.update(with_numbers({key: val[key] for key in ("val_freq", "metrics") if key in val}))
    val["suffix"] = val.get("suffix") or None
    check_section(val, "val:", VAL, others)
    with blamed_on("val:tile"):
        check_tiling(val["tile"], val["tile_overlap"])
    # BasicSR also registers forms for tensors, which would fail on the arrays that validation has.
    known = {name: metric for name, metric in entries(METRIC_REGISTRY).items() if not name.endswith("_pt")}
    for name, metric in (val["metrics"] or {}).items():
        where = f"val:metrics:{name}"
        if not isinstance(metric, dict):
            raise InputError(f"{where} must be a section with a type, such as calculate_psnr")
        if metric.get("crop_border") == "scale":
            metric["crop_border"] = opt.get("scale", 1)
        check_call(metric, f"{where}:", known, given=("img", "img2"), others=("better",))
        one_of("higher", "lower").apply(metric.get("better"), f"{where}:better")
        if "crop_border" in metric:
            metric["crop_border"] = whole(0, 0).apply(metric["crop_border"], f"{where}:crop_border")
        if metric["type"] == "calculate_niqe":
            metric.setdefault("better", "lower")
