"""From an option file and command-line flags to checked options, with every default and output path filled in."""

import os
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from typing import Any

from basicsr.utils.registry import DATASET_REGISTRY, MODEL_REGISTRY

from ..config import Options, restormer, safe_yaml, schema
from ..config.checking import checked
from ..config.messages import blamed_on, look_up, suggest
from ..config.types import several
from ..data import RestorationDataset
from ..errors import InputError
from ..importing import beside, import_code
from ..models.settings import check_settings, other_reader
from ..models.stock import model_class

DEBUG_FREQUENCY = 8
OWN_DATASETS = ("PairedImageDataset", "SingleImageDataset")  # RestorationDataset reads their folders


def find_options(path_or_name: str | os.PathLike[str], kinds: Iterable[str] = ("train", "test")) -> Path:
    """A file, or else the shipped recipe of that name, which may be given as its path in a checkout."""
    path = Path(path_or_name).expanduser()
    if path.exists() and not path.is_dir():
        return path
    shipped = Path(next(iter(import_module("crwkv_sr.options").__path__)))
    recipes = {recipe.stem: recipe for kind in kinds for recipe in (shipped / kind).rglob("*.yml")}
    name = path.name.removesuffix(".yml")
    if path.parent not in (Path(), *(Path("options", kind) for kind in ("train", "test", "ablations"))):
        raise InputError(f"{path}: no such option file")
    if name not in recipes:
        raise InputError(f"{path}: no such option file or shipped recipe; {suggest(name, recipes)}")
    return recipes[name]


def read_options(
    path_or_name: str | os.PathLike[str],
    *,
    is_train: bool | None,
    overrides: Iterable[str] = (),
    root: Path = Path(),
    debug: bool = False,
) -> Options:
    """Options for `train` or `test`; with `is_train=None`, for whichever they suit. Output goes under `root`.

    `overrides` are written as for `--force_yml`: "train:optim_g:lr=1e-4".
    """
    file = find_options(path_or_name, {True: ["train"], False: ["test"], None: ["train", "test"]}[is_train])
    with file.open("rb") as stream:
        opt = safe_yaml.parse(stream.read(safe_yaml.MAX_BYTES + 1), str(file))
    if not isinstance(opt, dict):
        raise InputError(f"{file}: not an option file: it holds no keys")
    _override(opt, overrides)
    if opt.get("imports"):  # each beside the option file, or else from the working directory
        opt["imports"] = [beside(str(name), file.parent) for name in several(opt["imports"], "imports")]
        with blamed_on(str(file)):
            import_code(opt["imports"])
    if opt.get("model_type") == restormer.MODEL and restormer.MODEL not in MODEL_REGISTRY:
        with blamed_on(f"{file}, in the form of Restormer's framework"):
            restormer.translate(opt)
    if is_train is None:
        is_train = "train" in opt or (isinstance(opt.get("datasets"), dict) and "train" in opt["datasets"])
    try:
        _check(opt, is_train)
        if debug:
            _shorten_for_debugging(opt)
        _place(opt, root.resolve())
    except InputError as error:
        raise InputError(f"{file}: {error}") from error
    return opt


def _override(opt: Options, overrides: Iterable[str]) -> None:
    seen = set()
    for entry in overrides:
        spelling, equals, value = (part.strip() for part in entry.partition("="))
        keys = tuple(key.strip() for key in spelling.split(":"))
        if not equals or not all(keys):
            raise InputError(f"--force_yml {entry}: write it as section:key=value")
        if keys in seen:
            raise InputError(f"--force_yml gives {spelling} twice")
        seen.add(keys)
        values: Any = opt
        for key in keys[:-1]:
            if values.get(key) is None:
                values[key] = {}
            values = values[key]
            if not isinstance(values, dict):
                raise InputError(f"--force_yml {entry}: {key} is not a section")
        if keys[-1] == "filename_tmpl":  # its braces are not YAML's
            values[keys[-1]] = value
        elif value.lower() == "none" and keys[-1] != "shift_in":  # BasicSR's null, but one of that switch's choices
            values[keys[-1]] = None
        else:
            values[keys[-1]] = safe_yaml.parse(value, f"--force_yml {spelling}", keys[-1])


def dataset_class(values: Options, where: str) -> Any:
    backend = values.get("io_backend")
    if values.get("type") in OWN_DATASETS and not (isinstance(backend, dict) and backend.get("type") == "memcached"):
        return RestorationDataset
    return look_up(values.get("type"), f"{where}type", dict(iter(DATASET_REGISTRY)))


def _check(opt: Options, is_train: bool) -> None:
    if not is_train:
        _move_old_test_keys(opt)
    reader = other_reader(model_class(opt)) if "model_type" in opt else None
    opt |= checked(schema.OptionFile, opt, shared_with=reader) | {"is_train": is_train}
    _check_datasets(opt)
    check_settings(opt, model_class(opt))
    if is_train and len(opt["datasets"]) > 1 and opt.get("val") is None:
        raise InputError("val is missing: without it the validation sets would not be used")


def _move_old_test_keys(opt: Options) -> None:
    """BasicSR's RCAN and TOF files still have at the top what now belongs under `val`."""
    val = opt["val"] = opt.get("val") or {}
    if not isinstance(val, dict):
        return
    for key in ("save_img", "suffix"):
        if key in opt and val.setdefault(key, opt[key]) == opt[key]:
            del opt[key]
    if not val.get("metrics"):
        opt.pop("crop_border", None)


def _check_datasets(opt: Options) -> None:
    datasets = opt["datasets"] = {key: values for key, values in opt["datasets"].items() if values is not None}
    if not datasets or opt["is_train"] != ("train" in datasets):
        wanted = "a set called train" if opt["is_train"] else "sets called test or test_NAME, and none called train"
        raise InputError(f"datasets must have {wanted}; it has {', '.join(datasets) or 'none'}")
    names = set()
    for key, values in datasets.items():
        where = f"datasets:{key}:"
        phase = key.partition("_")[0]
        if key != "train" and phase not in (("val",) if opt["is_train"] else ("test", "val")):
            kind = "val" if opt["is_train"] else "test"
            raise InputError(f"datasets:{key} must be called {kind} or {kind}_NAME")
        cls = dataset_class(values, where)
        values |= {name: usual for name, usual in (("name", key), ("scale", opt["scale"])) if values.get(name) is None}
        if issubclass(cls, RestorationDataset):
            checked(schema.Dataset, values, where, shared_with=None if cls is RestorationDataset else cls.__name__)
        values |= checked(schema.Loader, values, where, shared_with=cls.__name__)
        if key == "train" and values.get("batch_size_per_gpu") is None:
            raise InputError(f"{where}batch_size_per_gpu is missing")
        if values["scale"] != opt["scale"]:
            raise InputError(f"{where}scale is {values['scale']}, but scale is {opt['scale']}")
        values["phase"] = phase
        if key != "train":
            if values["name"] in names:
                raise InputError(f"{where}name: another set is called {values['name']}, and their results would mix")
            names.add(values["name"])


def _shorten_for_debugging(opt: Options) -> None:
    if not opt["name"].startswith("debug"):
        opt["name"] = f"debug_{opt['name']}"
    opt["logger"] |= {"print_freq": 1, "save_checkpoint_freq": DEBUG_FREQUENCY, "use_tb_logger": False}
    opt["logger"]["wandb"]["project"] = None
    if opt.get("val") is not None:
        opt["val"]["val_freq"] = DEBUG_FREQUENCY


def _place(opt: Options, root: Path) -> None:
    path = opt["path"]
    for key in ("models", "training_states", "log", "visualization"):
        if key in path:
            raise InputError(f"path:{key} cannot be chosen; path:experiments_root and path:results_root can")
    kind = "experiments" if opt["is_train"] else "results"
    parent = path.get(f"{kind}_root")
    folder = root / Path(kind if parent is None else parent).expanduser() / opt["name"]
    path |= {f"{kind}_root": str(folder), "log": str(folder), "visualization": str(folder / "visualization")}
    if opt["is_train"]:
        path |= {"models": str(folder / "models"), "training_states": str(folder / "training_states")}
    opt["root_path"] = str(root)
