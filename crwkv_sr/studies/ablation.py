"""Training and scoring every row of an ablation. Needs BasicSR."""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ..config import Options
from ..errors import InputError
from ..models.checkpoints import logger
from ..models.evaluation import evaluate, mean_scores
from ..training import identity, outputs
from ..training.loop import train
from ..training.preflight import Run, prepared, scores_images
from .ablation_tables import Ablation, Row, Trial, write_tables
from .variants import Location, Variant, plan

MAX_SEEDS = 100


def ablate(
    file: Location,
    vary: Iterable[str] = (),
    *,
    seeds: int = 1,
    base: Location | None = None,
    overrides: Iterable[str] = (),
    root: Path = Path(),
) -> Ablation:
    """Train each row with each seed, score its last weights on the validation sets, and write the tables.

    `file` holds training options, or an ablation's rows, whose base `base` can replace. Each entry of `vary`, as in
    "network_g:shift=uni,quad", adds a row for each value. A run's folder is named by its options, so a finished run is
    reused, by any table on the same base, and a stopped one continues; one of other data, starting weights or imported
    code is refused. A run that fails leaves its row without scores.
    """
    if not 1 <= seeds <= MAX_SEEDS:
        raise InputError(f"--seeds must be from 1 to {MAX_SEEDS}, not {seeds}")
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError("an ablation runs in one process; start it without torchrun, and set num_gpu for more GPUs")
    table = plan(file, vary, base=base, overrides=overrides, root=root)
    checked_data: list[Options] = []
    rows = [Row(v.label, v.changes, v.is_base, _checked_parameters(v, checked_data)) for v in table.variants]
    origin = next(variant.opt for variant in table.variants if variant.is_base)
    first = origin["manual_seed"] or 0
    pairs = [(variant, row, _identity(variant.opt)) for variant, row in zip(table.variants, rows, strict=True)]
    # The seeds are outermost, so that a table of fewer seeds is whole at any time.
    runs = [(_placed(v, seed % 2**32), row, made) for seed in range(first, first + seeds) for v, row, made in pairs]
    for opt, _, made_from in runs:
        _check_same(opt, made_from)
    for opt, row, made_from in runs:
        if _identity(opt) != made_from:
            raise InputError(f"the data, start or code of the row {row.label} changed while other rows were training")
        identity.record(made_from, _record_file(opt))
        row.trials.append(_trial(opt))
    parent = root.resolve() / Path(origin["path"].get("results_root") or "results").expanduser()
    result = Ablation(rows, parent / table.name)
    with outputs.claimed(result.folder, afresh=True):
        write_tables(result)
    return result


def _checked_parameters(variant: Variant, checked_data: list[Options]) -> int:
    """Build a row's model and try it on its data, so that the last row cannot fail days from now."""
    datasets = variant.opt["datasets"]
    is_new = datasets["train"] not in checked_data  # since a check reads every image
    checked_data.append(datasets["train"])
    try:
        with _quietly(variant.opt if is_new else _without_training_set(variant.opt)) as run:
            if not scores_images(run.model):
                raise InputError(f"{variant.opt['model_type']} does not score single images")
            return sum(parameter.numel() for parameter in run.model.net_g.parameters())
    except InputError as error:
        raise InputError(f"the row {variant.label}: {error}") from error


def _identity(opt: Options) -> identity.Identity:
    """What the name of a run's folder does not cover."""
    code = identity.of_code(identity.deciding(identity.flat(opt)))
    return identity.of_data(opt["datasets"]["train"]) | identity.of_start(opt["path"]) | code


def _record_file(opt: Options) -> Path:
    return Path(f"{opt['path']['experiments_root']}.json")


def _check_same(opt: Options, made_from: identity.Identity) -> None:
    folder = Path(opt["path"]["experiments_root"])
    if any(folder.glob("models/net_g_*.pth")):
        remedy = "Give the base a new `name`, or remove that run to have it trained again"
        identity.check_same(made_from, _record_file(opt), folder, remedy)


def _trial(opt: Options) -> Trial:
    seed = opt["manual_seed"]
    weights = Path(opt["path"]["models"], "net_g_latest.pth")  # written only when a run has finished
    try:
        if not weights.exists():
            train(_without_last_validation(opt), auto_resume=True)
        path = opt["path"] | {"pretrain_network_g": str(weights), "param_key_g": "params_ema"}
        with _quietly(_without_training_set(opt) | {"is_train": False, "path": path}) as run:
            scores = {
                (dataset.opt["name"], metric): score
                for dataset in run.datasets.values()
                for metric, score in mean_scores(evaluate(run.model.restore, dataset, run.opt)).items()
            }
    except InputError as error:  # such as a learning rate that diverges, which is a result too
        return Trial(seed, weights, {}, str(error))
    return Trial(seed, weights, scores)


def _placed(variant: Variant, seed: int) -> Options:
    """The options of one run, whose folder is experiments/BASE_ablation/RUN_seedN."""
    opt, name = variant.opt, f"{variant.run}_seed{seed}"
    own = opt["path"]["experiments_root"]
    folder = Path(f"{own}_ablation", name)
    inside = ("experiments_root", "log", "visualization", "models", "training_states")
    moved = {key: str(folder / Path(opt["path"][key]).relative_to(own)) for key in inside}
    return opt | {"name": name, "manual_seed": seed, "path": opt["path"] | moved}


def _without_last_validation(opt: Options) -> Options:
    """Where the only validation would be at the end, the table's scoring stands for it."""
    if opt["val"]["val_freq"] < opt["train"]["total_iter"]:
        return opt
    return {key: value for key, value in opt.items() if key != "val"} | {
        "datasets": {"train": opt["datasets"]["train"]}
    }


def _without_training_set(opt: Options) -> Options:
    return opt | {"datasets": {key: values for key, values in opt["datasets"].items() if key != "train"}}


@contextmanager
def _quietly(opt: Options) -> Iterator[Run]:
    """A prepared run that tells nothing but warnings."""
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        with prepared(opt) as run:
            yield run
    finally:
        logger.setLevel(level)
