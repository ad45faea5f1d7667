"""A tiny training run, for the tests of the launcher and the models. Paths are relative to the working directory."""

import copy
from functools import cache
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from torch import nn

from crwkv_sr.cli import main
from crwkv_sr.models.stock import model_class
from crwkv_sr.training.options import read_options

PLAIN_NET = {"type": "MSRResNet", "num_feat": 4, "num_block": 1, "upscale": 2}
OMNI = {"type": "OmniRWKVSR", "upscale": 2, "embed_dim": 16, "depths": [1], "bicubic_base": True}
CRWKV = {"type": "CRWKV", "dim": 16, "num_blocks": [1, 0, 0, 1], "num_refinement_blocks": 0, "head_scale": 0.1}
PAIRS = {"type": "PairedImageDataset", "dataroot_gt": "gt", "dataroot_lq": "lq", "io_backend": {"type": "disk"}}
PATCHES = {"gt_size": 16, "use_hflip": True, "use_rot": True, "batch_size_per_gpu": 4, "num_worker_per_gpu": 0}
PSNR = {"type": "calculate_psnr", "crop_border": 2, "test_y_channel": True}
GAN = {
    "model_type": "ESRGANModel",
    "network_d": {"type": "UNetDiscriminatorSN", "num_in_ch": 3, "num_feat": 2},
    "train__optim_d": {"type": "Adam", "lr": 0.001, "betas": [0, 0.99]},
    "train__gan_opt": {"type": "GANLoss", "gan_type": "vanilla", "loss_weight": 0.1},
}
# Every option of adversarial training. It needs the fixture `small_vgg`.
CRITIC = {
    "network_d": {"type": "FeatureCritic", "num_feat": 2},
    "train__optim_d": GAN["train__optim_d"],
    "train__gan_opt": GAN["train__gan_opt"],
    "train__perceptual_opt": {"type": "FeatureLoss", "loss_weight": 0.15},
    "train__losses": {"tone": {"type": "ToneLoss", "period": 2}, "grid": {"type": "GridLoss", "period": 2}},
    "train__gan_warmup_iter": 20,
    "train__jitter": 4,
    "train__sharpen_gt": 0.3,
    "train__saturate": True,
}

_COMMON = {"name": "run", "model_type": "RestorationModel", "scale": 2, "num_gpu": 0, "manual_seed": 3}
TRAIN = _COMMON | {
    "datasets": {"train": PAIRS | PATCHES | {"name": "photos"}, "val": PAIRS | {"name": "held"}},
    "network_g": PLAIN_NET,
    "path": {"pretrain_network_g": None},
    "train": {
        "total_iter": 8,
        "ema_decay": 0.9,
        "optim_g": {"type": "Adam", "lr": 0.002},
        "scheduler": {"type": "MultiStepLR", "milestones": [6], "gamma": 0.5},
        "pixel_opt": {"type": "L1Loss"},
    },
    "val": {"val_freq": 4, "save_img": False, "metrics": {"psnr": PSNR}},
    "logger": {"print_freq": 2, "save_checkpoint_freq": 4, "use_tb_logger": False},
}
TEST = _COMMON | {
    "datasets": {"test": PAIRS | {"name": "held"}},
    "network_g": PLAIN_NET,
    "path": {"pretrain_network_g": "experiments/run/models/net_g_latest.pth"},
    "val": {"save_img": False, "metrics": {"psnr": PSNR}},
}


def photo(seed, size=32):
    coarse = np.random.default_rng(seed).integers(256, size=(6, 6, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((size, size), Image.Resampling.BICUBIC)


def write_pairs(folder, names=tuple(f"{i:04d}.png" for i in range(6)), size=32):
    for side, factor in (("gt", 1), ("lq", 2)):
        (folder / side).mkdir(parents=True, exist_ok=True)
        for seed, name in enumerate(names):
            photo(seed, size).reduce(factor).save(folder / side / name)


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """A working directory that holds the folders gt/ and lq/, with six pairs at x2."""
    write_pairs(tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def small_vgg(monkeypatch):
    """In place of the hub's VGG-16: its stages at their widths, with random 1 x 1 kernels and thin inner layers."""

    def layers():
        found, width = [], 3
        for count, last in (2, 64), (2, 128), (3, 256), (3, 512), (3, 512):
            for outputs in [4] * (count - 1) + [last]:
                found, width = [*found, nn.Conv2d(width, outputs, 1), nn.ReLU(inplace=True)], outputs
            found.append(nn.MaxPool2d(2))
        return nn.Sequential(*found).requires_grad_(False)

    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        made = layers()
    for module in ("losses.vgg", "metrics.perceptual"):
        monkeypatch.setattr(f"crwkv_sr.{module}.vgg16_layers", lambda: copy.deepcopy(made))
    monkeypatch.setattr("crwkv_sr.losses.perceptual.vgg16_weights", dict)
    for cached in ("losses.vgg._stages", "metrics.perceptual._lpips", "metrics.perceptual._dists"):
        monkeypatch.setattr(f"crwkv_sr.{cached}", cache(resolve_name(f"crwkv_sr.{cached}").__wrapped__))
    return made


def write_options(base=TRAIN, file="run.yml", **changes):
    """Write `base` with `changes`, in whose keys a double underscore leads into a section."""
    opt = _unshared(base)
    for keys, value in changes.items():
        *sections, key = keys.split("__")
        values = opt
        for section in sections:
            values = values.setdefault(section, {})
        values[key] = copy.deepcopy(value)
    Path(file).write_text(yaml.safe_dump(_unshared(opt), sort_keys=False))
    return str(file)


def _unshared(value):
    return {key: _unshared(item) for key, item in value.items()} if isinstance(value, dict) else copy.deepcopy(value)


def train(*flags, **changes):
    return main(["train", "-opt", write_options(TRAIN, **changes), *flags])


def score(*flags, **changes):
    return main(["test", "-opt", write_options(TEST, "score.yml", **changes), *flags])


def build_model(**changes):
    opt = read_options(write_options(**changes), is_train=True) | {"dist": False, "rank": 0, "world_size": 1}
    torch.manual_seed(0)
    return model_class(opt)(opt)


def batch(size=4, side=16, seed=1):
    generator = torch.Generator().manual_seed(seed)
    gt = torch.rand(size, 3, side, side, generator=generator)
    return {"gt": gt, "lq": torch.nn.functional.avg_pool2d(gt, 2)}


def weights(name="run", iteration="latest", label="g"):
    saved = torch.load(f"experiments/{name}/models/net_{label}_{iteration}.pth", weights_only=True)
    return {key: value for key, value in saved.items() if key.startswith("params")}


def state(name="run", iteration=8):
    return torch.load(f"experiments/{name}/training_states/{iteration}.state", weights_only=True)


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def refusal(code, capsys):
    """The message of a command that was refused as bad input."""
    message = capsys.readouterr().err
    assert code == 2, message
    assert "Traceback" not in message
    return message.partition("error: ")[2]
