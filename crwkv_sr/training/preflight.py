"""Building a run's datasets and model, and finding whatever would stop it, before anything is written."""

import copy
import importlib.util
import inspect
import random
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from basicsr.models.video_base_model import VideoBaseModel
from basicsr.utils import set_random_seed
from basicsr.utils.registry import METRIC_REGISTRY

from .. import ops
from ..checkpoints.reading import read
from ..config import Options
from ..config.messages import blamed_on
from ..config.types import several
from ..data import RestorationDataset, locate
from ..errors import InputError, out_of_memory
from ..models import RestorationModel, ScoringModel
from ..models.cases import check_fit
from ..models.checkpoints import logger
from ..models.evaluation import evaluate, try_metrics
from ..models.stock import model_class
from .options import dataset_class
from .outputs import Log, logging_for
from .processes import from_first, joined
from .resuming import resume
from .streams import forgiving_streams

_TRIAL_SIZE = 64


@dataclass
class Run:
    opt: Options
    datasets: dict[str, Any]  # under their keys in the option file
    model: Any  # None where a test scores the baseline alone
    done: int  # iterations, by the run that this one resumes
    log: Log


@contextmanager
def prepared(opt: Options, *, launcher: str = "none", auto_resume: bool = False) -> Iterator[Run]:
    """A run that has passed every check, with its processes joined and its logging set up."""
    opt = copy.deepcopy(opt)
    with forgiving_streams(), joined(opt, launcher), logging_for(opt) as log:
        _check_loggers(opt)
        state = resume(opt, auto_resume) if opt["is_train"] else None
        if opt["manual_seed"] is None:
            opt["manual_seed"] = from_first(random.SystemRandom().randrange(2**31))
        set_random_seed(opt["manual_seed"])
        _share_value_range(opt)
        model = _build_model(opt)
        if state is not None:
            model.resume_training(state)
        datasets = {key: _build_dataset(key, opt) for key in opt["datasets"]}  # last: this reads every image
        for key, dataset in datasets.items():
            if isinstance(dataset, RestorationDataset):
                _try_out(model, dataset, key, opt)
        done, state = state["iter"] if state else 0, None  # frees its copy of the optimiser's moments
        yield Run(opt, datasets, model, done, log)


def _check_loggers(opt: Options) -> None:
    settings = opt["logger"]
    needs = {"tensorboard": settings["use_tb_logger"], "wandb": settings["wandb"]["project"]}
    for package, needed in needs.items():
        if opt["is_train"] and needed and importlib.util.find_spec(package) is None:
            raise InputError(f"logger asks for {package}, which is not installed")
    if needs["wandb"] and not needs["tensorboard"]:
        raise InputError("logger:wandb needs logger:use_tb_logger, whose logs it mirrors")


def _share_value_range(opt: Options) -> None:
    """The training set's range, or else that of the starting weights, holds for each of our sets that has none."""
    if "train" not in opt["datasets"]:
        return
    ends, start = opt["datasets"]["train"].get("value_range"), opt["path"]["pretrain_network_g"]
    if ends is None and start is not None:
        ends = read(start).description.value_range
    for key, values in opt["datasets"].items():
        if ends and values.get("value_range") is None and issubclass(dataset_class(values, key), RestorationDataset):
            values["value_range"] = list(ends)


def _build_dataset(key: str, opt: Options) -> Any:
    values = copy.deepcopy(opt["datasets"][key])
    cls = dataset_class(values, f"datasets:{key}:")
    with blamed_on(f"datasets:{key}"):
        if issubclass(cls, RestorationDataset):
            values["uint8"] = key == "train" and model_class(opt).feed_data is RestorationModel.feed_data
        else:
            values |= {name: str(locate(root)) for name, root in values.items() if name.startswith("dataroot") and root}
        dataset = cls(values)
        if len(dataset) == 0:
            raise InputError("there are no images")
    logger.info(f"datasets:{key} ({values['name']}): {len(dataset)} images")
    return dataset


def _build_model(opt: Options) -> Any:
    no_network = opt["path"]["pretrain_network_g"] is None and opt.get("network_g") is None
    if not opt["is_train"] and no_network and opt["val"]["baseline"]:
        return None
    cls = model_class(opt)
    with nullcontext() if issubclass(cls, RestorationModel) else blamed_on(opt["model_type"]):
        model = cls(copy.deepcopy(opt))
    opt["num_gpu"] = model.opt["num_gpu"]
    return model


def further_model(run: Run, changes: Options) -> Any:
    """The model of a run's options with `changes`, checked against its datasets."""
    opt = run.opt | changes
    model = _build_model(opt)
    for key, dataset in run.datasets.items():
        if isinstance(dataset, RestorationDataset):
            _try_out(model, dataset, key, opt)
    return model


def rehearse(run: Run) -> None:
    """Run a validation that records and writes nothing. Only that shows every fault of size, memory or foreign data."""
    if run.opt["is_train"] and scores_images(run.model):
        for key, dataset in run.datasets.items():
            if key != "train":
                evaluate(run.model.restore, dataset, run.opt)


def scores_images(model: Any) -> bool:
    """Video and generative models score and report in ways of their own."""
    return isinstance(model, ScoringModel) and not isinstance(model, VideoBaseModel)


def _try_out(model: Any, dataset: RestorationDataset, key: str, opt: Options) -> None:
    """Try the metrics on the smallest image and the network on a corner of it, to see that all three go together."""
    where, sample = f"datasets:{key}", dataset[int(dataset.sources[0].sizes.min(1).argmin())]
    if "gt" not in sample:
        metrics = {} if key == "train" else opt["val"]["metrics"] or {}
        wanting = [
            m for m in metrics if "img2" in inspect.signature(METRIC_REGISTRY.get(metrics[m]["type"])).parameters
        ]
        if key == "train" or wanting:
            raise InputError(
                f"{where}:dataroot_gt is missing, which {f'val:metrics:{wanting[0]}' if wanting else 'training'} needs"
            )
    if key != "train":
        try_metrics(sample, dataset, opt)
    if not isinstance(model, RestorationModel):
        return
    lq = sample["lq"][None, :, :_TRIAL_SIZE, :_TRIAL_SIZE].float()
    try:
        with ops.plain():  # compiles no kernel for a size that will not come again
            output = model.restore(lq)[0]
    except (RuntimeError, ValueError) as error:
        if out_of_memory(error):
            raise
        raise InputError(f"{where}: the network cannot take its images, {list(lq.shape)}: {error}") from error
    side = _TRIAL_SIZE * opt["scale"]
    check_fit(output, sample["gt"][:, :side, :side] if "gt" in sample else output, where)
    if key == "train" and hasattr(model, "objective") and (sides := opt["datasets"][key].get("gt_size")):
        model.objective.try_out(len(output), map(int, several(sides, "gt_size")))
