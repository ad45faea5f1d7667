"""The bundled models load, behave, and reach the scores in docs/benchmarks.md on the data at hand."""

import re
from pathlib import Path

import cv2
import numpy as np
import pytest
import skimage.data
from skimage.metrics import peak_signal_noise_ratio as psnr

import crwkv_sr
from crwkv_sr.checkpoints.loading import BUNDLED, locate

PAGE = (Path(__file__).parents[1] / "docs/benchmarks.md").read_text(encoding="utf-8")
ROWS = re.findall(r"(?m)^\| `(\w+)`(?: on `(\w+)`)? \| `([\w-]+)` \|[^|]+\| \*\*([\d.]+) / ([\d.]+)\*\*", PAGE)


def test_they_fit_in_12_megabytes_and_each_has_scores():
    assert sum(locate(name).stat().st_size for name in BUNDLED) < 12e6
    assert {model for _, _, model, _, _ in ROWS} <= set(BUNDLED)


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_enlarging_beats_bicubic(scale):
    from crwkv_sr.data import pixels

    photo = skimage.data.astronaut()[:240, 120:360]
    small = pixels.bicubic_down(photo, scale)
    plain = cv2.resize(small, (240, 240), interpolation=cv2.INTER_CUBIC)
    assert psnr(photo, crwkv_sr.restore(crwkv_sr.load(f"sr-x{scale}"), small)) > psnr(photo, plain) + 1


def test_denoise_removes_noise_and_leaves_a_clean_photo_alone():
    net, photo = crwkv_sr.load("denoise"), skimage.data.chelsea()
    noisy = (photo + np.random.default_rng(0).normal(0, 20, photo.shape)).clip(0, 255).astype(np.uint8)
    assert psnr(photo, crwkv_sr.restore(net, noisy)) > psnr(photo, noisy) + 6
    assert psnr(photo, crwkv_sr.restore(net, photo)) > 40


@pytest.mark.parametrize(("recipe", "subset", "model", "documented_psnr", "documented_ssim"), ROWS)
def test_the_documented_score(data_root, tmp_path, recipe, subset, model, documented_psnr, documented_ssim):
    pytest.importorskip("basicsr")
    from crwkv_sr.data import stores
    from crwkv_sr.training import scoring
    from crwkv_sr.training.options import read_options

    changes = [f"scale={crwkv_sr.load(model).upscale}", f"path:pretrain_network_g={model}", "val:baseline=false"]
    if subset:
        folders = {"gt": "gt", "lq": "noisy"} if model == "denoise" else {"gt": "HR"}
        changes += [f"datasets:test:dataroot_{key}={data_root / subset / name}" for key, name in folders.items()]
    opt = read_options(recipe, is_train=False, overrides=changes, root=tmp_path)
    if not (folder := stores.locate(opt["datasets"]["test"]["dataroot_gt"])).exists():
        pytest.skip(f"{folder} is absent (see datasets/README.md)")
    (row,) = scoring.test(opt)
    assert row.scores["psnr"] == pytest.approx(float(documented_psnr), abs=0.011)
    assert row.scores["ssim"] == pytest.approx(float(documented_ssim), abs=2e-4)
