"""Every key of an option file, but the arguments of networks, losses and the like, which their signatures give.

docs/training.md and docs/data.md say what the keys mean.
"""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from . import Options
from .checking import Section, if_given
from .types import Amount, Count, Several, Share, Size, Within


def _matching(pattern: str, words: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"must be {words}")
        return text

    return AfterValidator(check)


def _built(kind: str) -> Any:
    """Marks a section with a `type` of this kind, and that type's arguments."""
    return Field(json_schema_extra={"built": kind})


Text = Annotated[str, _matching(r"[^\0]*", "text")]
# A name becomes part of a path, and so must not lead out of its folder.
Name = Annotated[
    str,
    _matching(r"(?!\.)[^/\\\0-\x1f]{1,128}", "a plain name of up to 128 characters, with no slash and no leading dot"),
]
Suffix = Annotated[Name | None, BeforeValidator(lambda text: text or None)]
# Other tools' checkpoints may use any key. An absent one falls back to ours, which would hide a misspelling.
ParamKey = Annotated[str, _matching(r"params|params_ema|(?i:(?!.*para).*)", "params or params_ema")]
Scale = Annotated[int, Within(1, 64)]
Loss = Annotated[Options | None, _built("loss")]


class Source(Section):
    dataroot_gt: Path | None = None
    dataroot_lq: Path | None = None
    degradation: Annotated[Any, _built("degradation")] = None
    filename_tmpl: str = "{}"
    meta_info_file: Path | None = None
    use_hflip: bool = False
    use_rot: bool = False
    shuffle_channels: bool = False
    grey: Share = 0
    zoom: Several[Annotated[float, Within(0.1, 16)]] = 1
    exposure: Several[Annotated[float, Within(-10, 4)]] = 0
    collage: Share = 0
    margins: Share = 0
    skip_small: bool = False
    by_area: bool = False


class MixedSource(Source):
    weight: Annotated[float, Within(1e-6, 1e6)] = 1


class Loader(Section):
    """What the launcher reads of any dataset."""

    type: str = if_given()
    name: Name = if_given()
    phase: str = if_given()
    scale: Scale = 1
    batch_size_per_gpu: Annotated[int, Within(1, 2**20)] = if_given()
    num_worker_per_gpu: Count = 0
    # The launcher's loader always prefetches, pins and runs on across epochs, which is what these ask of BasicSR's.
    dataset_enlarge_ratio: Any = if_given()
    prefetch_mode: Any = if_given()
    num_prefetch_queue: Any = if_given()
    pin_memory: Any = if_given()
    persistent_workers: Any = if_given()


class Dataset(Source, Loader):
    """RestorationDataset."""

    name: Any = if_given()  # BasicSR's own scripts take any
    sources: Several[MixedSource] | None = None
    gt_size: Several[Annotated[int, Within(1, 16384)]] | None = None
    color: Annotated[Literal["rgb", "grey", "gray", "y", "y8"], BeforeValidator(lambda name: str(name).lower())] = "rgb"
    value_range: Annotated[list[Annotated[float, Within(-1e38, 1e38)]], Field(min_length=2, max_length=2)] | None = None
    mean: Several[Annotated[float, Within(-255, 255)]] = 0
    std: Several[Annotated[float, Within(1e-6, 255)]] = 1
    seed: Annotated[int, Within(0, 2**63 - 1)] = 0
    cache_mb: Annotated[float, Within(0, 2**24)] = 1024
    uint8: bool = False
    io_backend: Any = None


class Paths(Section):
    pretrain_network_g: Text | None = None
    strict_load_g: bool = True
    param_key_g: ParamKey = if_given()
    resume_state: Text | None = None
    ignore_resume_networks: Several[str] = if_given()
    experiments_root: Text = if_given()
    results_root: Text = if_given()
    pretrain_network_d: Any = if_given()
    strict_load_d: bool = if_given()
    param_key_d: ParamKey = if_given()
    # BasicSR and the launcher fill these in.
    models: Any = if_given()
    training_states: Any = if_given()
    log: Any = if_given()
    visualization: Any = if_given()


class Optimizer(Section):
    lr: Amount


class Train(Section):
    total_iter: Size
    warmup_iter: Annotated[int, Within(-1)] = -1
    ema_decay: Annotated[float, Within(0, None, under=1)] = 0
    optim_g: Annotated[Options | None, _built("optimizer")] = None
    scheduler: Annotated[Options | None, _built("scheduler")] = None
    pixel_opt: Loss = None
    perceptual_opt: Loss = None
    gan_opt: Loss = None
    optim_d: Annotated[Options | None, _built("optimizer")] = None
    net_d_iters: Size = 1
    net_d_init_iters: Count = 0


class TrainStep(Train):
    """What RestorationModel's step adds."""

    optim_g: Annotated[Options, _built("optimizer")]
    fft_opt: Loss = None
    losses: dict[Name, Loss] | None = None
    gan_warmup_iter: Count = 0
    jitter: Count = 0
    sharpen_gt: Amount = 0
    saturate: bool = False
    amp: Literal["auto", "bfloat16", "float16", False] = False
    compile: Literal["auto"] | bool = False
    cuda_graph: Literal["auto"] | bool = "auto"
    channels_last: bool = False
    grad_clip: Amount = 0
    accumulate: Size = 1
    mixup: Amount = 0
    mixup_share: Share = 0.5


class Metric(Section):
    better: Literal["higher", "lower"] = if_given()
    crop_border: Literal["scale"] | Count = if_given()


class Val(Section):
    val_freq: Size | None = None
    metrics: dict[Any, Annotated[Options, _built("metric")]] | None = None
    save_best: bool = True
    tile: Count = 0
    tile_overlap: Count = 16
    self_ensemble: bool = False
    baseline: bool = False
    round: bool = True
    save_img: bool = False
    suffix: Suffix = None
    pbar: bool = False


class Model(Section):
    """What a model checks by itself, so that BasicSR's own train.py does too."""

    imports: Several[Text] = if_given()
    network_g: Annotated[Options, _built("network")] = if_given()
    network_d: Annotated[Options, _built("network")] = if_given()
    path: Paths = Field({}, validate_default=True)
    train: Annotated[Options, _built("train")] = if_given()
    val: Val = if_given()


class Wandb(Section):
    project: Text | None = None
    resume_id: Text | None = None


class Logger(Section):
    print_freq: Size = 100
    save_checkpoint_freq: Size = 1000
    use_tb_logger: bool = False
    wandb: Wandb = Field({}, validate_default=True)


class Processes(Section):
    backend: Literal["nccl", "gloo"] | None = None
    port: Annotated[int, Within(1, 65535)] | None = None


class OptionFile(Model):
    name: Name
    model_type: str
    scale: Scale = 1
    num_gpu: Literal["auto"] | Count = "auto"
    manual_seed: Annotated[int, Within(0, 2**32 - 1)] | None = None
    find_unused_parameters: bool = False
    datasets: dict[str, Annotated[Options | None, _built("dataset")]]
    logger: Logger = Field({}, validate_default=True)
    dist_params: Processes = Field({}, validate_default=True)
