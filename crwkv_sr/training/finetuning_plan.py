"""Choosing a fine-tuning run's options from the network, the pictures and the device."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .. import ops
from ..archs.switches import Network
from ..checkpoints.loading import description_of
from ..config import Options, schema
from ..config.checking import checked
from ..data.source import Source
from ..errors import InputError, refusal
from ..importing import imported
from ..metrics import calculate_dists
from ..ops.backends import has_fast_bfloat16
from .finetuning_data import split


@dataclass(frozen=True)
class _Budget:
    steps: int
    side: int  # of an enlarger's input patch; a denoiser, which works at falling sizes, gets twice that
    batch: int
    held_out: int  # pictures at most
    held_side: int  # of their inputs, at most
    pieces_mb: int  # taken from pictures that exceed the cache
    workers: int


_CPU = _Budget(steps=500, side=48, batch=4, held_out=8, held_side=256, pieces_mb=192, workers=0)
_GPU = _Budget(steps=5000, side=64, batch=8, held_out=32, held_side=512, pieces_mb=1024, workers=4)
_FAINT = 4 / 255  # noise, as in a photo


@torch.no_grad()
def usual_degradation(network: Any) -> Any:
    """What its checkpoint says that it was trained for. Where that is silent, what the network does with noise."""
    if stated := description_of(network).degradation:
        return stated
    kind = "bicubic" if network.upscale > 1 else "camera" if network.in_channels in (1, 3) else "gaussian"
    if kind == "bicubic" and network.in_channels in (1, 3):
        # One that has learned only the bicubic reduction takes noise for detail, and sharpens it.
        noise = torch.randn(1, network.in_channels, 48, 48, generator=torch.Generator().manual_seed(0)) * _FAINT
        with ops.plain():
            kept = (network(0.5 + noise) - network(torch.full_like(noise, 0.5))).std() / _FAINT
        kind = "photo" if kept < 0.9 else "bicubic"  # ours keep about 0.4 and 1.3
    print(f"The model does not say what it was trained for. Its inputs are made by `{kind}`; --degradation chooses.")
    return kind


def surveyed(network: Any, data: Options) -> Source:
    if network.in_channels != network.out_channels:
        raise InputError(f"the network maps {network.in_channels} channels to {network.out_channels}, not to as many")
    ends = {"value_range": description_of(network).value_range}
    source = Source(checked(schema.Source, data) | ends, network.upscale, network.in_channels)
    if faults := source.survey(0, []):
        raise refusal(faults)
    return source


def plan(source: Source, network: Any, start: str, data: Options, out: Path, steps: int | None, sharp: bool) -> Options:
    """Write the held-out pictures and what is trained on to `out`, and return the options."""
    budget, scale = _GPU if torch.cuda.is_available() else _CPU, source.scale
    if sharp:
        _check_perceptual(source.channels, description_of(network).normalisation)
    sets = split(source, out, held_out=budget.held_out, held_side=budget.held_side, pieces_mb=budget.pieces_mb)

    wanted = budget.side * (1 if scale > 1 else 2)
    if sharp and budget is _CPU:  # VGG and the critic work on the output, and take most of the time
        wanted = min(wanted, 128 // scale)
    side = min(wanted, int(np.quantile(sets.sides, 0.25, method="lower")))  # so that most pictures take part
    batch = min(budget.batch * (wanted // side) ** 2, 16)
    steps = steps or budget.steps
    common: Options = {"type": "RestorationDataset", "color": "grey" if source.channels == 1 else "rgb"}
    about = description_of(network)
    common |= (about.normalisation or {}) | ({"value_range": about.value_range} if about.value_range else {})
    # Other people's networks are larger, and have met no step as long as Muon's.
    optimizer = {"type": "Muon", "lr": 1e-3} if isinstance(network, Network) else {"type": "Adam", "lr": 1e-4}
    given = {key: value for key, value in data.items() if value is not None}
    patches = sets.train | {"gt_size": side * scale, "skip_small": True}
    patches |= dict.fromkeys(("use_hflip", "use_rot"), bool(source.steps))  # a real blur or noise may have a direction
    patches |= {"batch_size_per_gpu": batch, "num_worker_per_gpu": budget.workers}
    opt: Options = {
        "name": "run",
        **({"imports": imported()} if imported() else {}),
        "model_type": "RestorationModel",
        "scale": scale,
        "num_gpu": "auto",
        "manual_seed": 0,
        "datasets": {
            "train": {"name": "pictures"} | common | given | patches,
            "val": {"name": "held_out"} | copy.deepcopy(common | given) | sets.val,
        },
        "path": {"pretrain_network_g": start, "param_key_g": "params_ema", "experiments_root": str(out)},
        "train": {
            "total_iter": steps,
            "warmup_iter": min(steps // 10, 50),
            "ema_decay": 0.99,
            "optim_g": optimizer,
            "scheduler": {"type": "HoldDecayLR", "hold": 0.5, "shape": "linear"},
            "pixel_opt": {"type": "L1Loss"},
            "grad_clip": 1.0,
            "amp": "auto" if torch.bfloat16 in getattr(network, "dtypes", [torch.bfloat16]) else False,
            "cuda_graph": isinstance(network, Network),
        },
        "val": {"val_freq": max(steps // 5, 10), "metrics": {"psnr": {"type": "calculate_psnr", "crop_border": 0}}},
        "logger": {"print_freq": max(steps // 10, 10), "save_checkpoint_freq": max(steps // 5, 50)},
    }
    return _against_a_critic(opt) if sharp else opt


def _check_perceptual(channels: int, normalisation: object) -> None:
    """Before anything is written: DISTS needs an extra, VGG-16 a download, and both colour or grey."""
    try:
        if normalisation:
            raise InputError("it would have to take plain 0..1, and it has a mean and std")
        calculate_dists(*np.zeros((2, 16, 16, channels)))
    except InputError as error:
        raise InputError(f"to keep the model sharp, {error}. With --no-sharp it is tuned for PSNR") from error


def _against_a_critic(opt: Options) -> Options:
    """The losses that trained `sharp-x4`. The critic is new, so it learns alone at first. DISTS picks the weights."""
    train, patches, period = opt["train"], opt["datasets"]["train"], max(opt["scale"], 2)
    train |= {
        "optim_g": train["optim_g"] | {"lr": min(train["optim_g"]["lr"], 3e-4)},
        "optim_d": {"type": "Adam", "lr": 3e-4, "betas": [0.5, 0.99]},
        "perceptual_opt": {"type": "FeatureLoss", "loss_weight": 0.15},
        "gan_opt": {"type": "GANLoss", "gan_type": "vanilla", "loss_weight": 0.12},
        "losses": {
            "tone": {"type": "ToneLoss", "period": period},
            "grid": {"type": "GridLoss", "period": period, "loss_weight": 4},
        },
        "net_d_init_iters": min(train["total_iter"] // 5, 200),
        "jitter": 8,
        "sharpen_gt": 0.3,
        "saturate": True,
    }
    if train["amp"] and not torch.cuda.is_available() and has_fast_bfloat16():
        train["amp"] = "bfloat16"
    opt["val"]["metrics"] = {"dists": {"type": "calculate_dists"}} | opt["val"]["metrics"]
    return opt | {"network_d": {"type": "FeatureCritic", "num_in_ch": 3 if patches["color"] == "rgb" else 1}}
