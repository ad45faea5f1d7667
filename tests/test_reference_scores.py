"""The shipped test recipes reproduce the known scores of bicubic and of noisy input, where the data is found."""

import numpy as np
import pytest
import skimage.data

from crwkv_sr.data import pixels
from crwkv_sr.images import find_images, read_image

pytest.importorskip("basicsr")

from crwkv_sr.training import scoring
from crwkv_sr.training.options import read_options

BICUBIC = [  # recipe, folder, Y-PSNR at x2, x3 and x4
    ("set5", "Set5", (33.68, 30.41, 28.43)),
    ("set14", "Set14", (30.33, 27.63, 26.09)),
    ("urban100", "Urban100", (26.88, 24.46, 23.14)),
    ("urban100", "Urban100_10", (27.31, 24.97, 23.69)),  # every tenth image
]
NOISY = [  # recipe, folder, its targets and inputs, RGB PSNR
    ("sidd", "SIDD_val", "gt.lmdb", "lq.lmdb", 23.66),
    ("sidd", "SIDD_val_40", "gt", "noisy", 24.10),  # the first block of each image
    ("cc15", "CC15", "gt", "noisy", 33.41),
]
JPEG = [("classic5", "classic5", (27.82, 30.12, 31.48, 32.43)), ("live1", "LIVE1", (27.77, 30.07, 31.41, 32.35))]


def found(path):
    if not path.is_dir():
        pytest.skip(f"{path} is absent (see datasets/README.md)")
    return path


def baseline_psnr(recipe, root, *overrides):
    opt = read_options(recipe, is_train=False, overrides=["path:pretrain_network_g=~", *overrides], root=root)
    opt["val"]["metrics"] = {"psnr": opt["val"]["metrics"]["psnr"]}  # SSIM would take most of the time
    (row,) = scoring.test(opt)
    return row.scores["psnr"]


@pytest.mark.parametrize("scale", [2, 3, 4])
@pytest.mark.parametrize(("recipe", "folder", "scores"), BICUBIC, ids=[row[1] for row in BICUBIC])
def test_bicubic(data_root, tmp_path, recipe, folder, scores, scale):
    images = found(data_root / folder / "HR")
    score = baseline_psnr(recipe, tmp_path, f"scale={scale}", f"datasets:test:dataroot_gt={images}")
    assert score == pytest.approx(scores[scale - 2], abs=0.02)


@pytest.mark.parametrize(("recipe", "folder", "gt", "lq", "score"), NOISY, ids=[row[1] for row in NOISY])
def test_noisy_input(data_root, tmp_path, recipe, folder, gt, lq, score):
    roots = [f"datasets:test:dataroot_{k}={found(data_root / folder / v)}" for k, v in (("gt", gt), ("lq", lq))]
    assert baseline_psnr(recipe, tmp_path, *roots) == pytest.approx(score, abs=0.02)


@pytest.mark.parametrize("recipe", ["set12", "bsd68", "cbsd68", "kodak24", "mcmaster"])
def test_unclipped_noise_scores_the_same_on_any_set(tmp_path, recipe):
    (tmp_path / "set").mkdir()
    (tmp_path / "set/a.png").write_bytes(pixels.png(skimage.data.astronaut()))
    for sigma, score in ((15, 24.61), (25, 20.17), (50, 14.15)):
        changes = f"datasets:test:dataroot_gt={tmp_path / 'set'}", f"datasets:test:degradation:sigma={sigma}"
        assert baseline_psnr(recipe, tmp_path, *changes) == pytest.approx(score, abs=0.03)


@pytest.mark.parametrize(("recipe", "folder", "scores"), JPEG, ids=[row[1] for row in JPEG])
def test_jpeg_input(data_root, tmp_path, recipe, folder, scores):
    root = f"datasets:test:dataroot_gt={found(data_root / folder)}"
    measured = [
        baseline_psnr(recipe, tmp_path, root, f"datasets:test:degradation:quality={q}") for q in (10, 20, 30, 40)
    ]
    assert measured == pytest.approx(scores, abs=0.02)


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_our_bicubic_gives_the_standard_set5_inputs_bit_for_bit(data_root, scale):
    for path in find_images(found(data_root / f"Set5/LR_bicubic/X{scale}")):
        target = read_image(data_root / "Set5/HR" / path.name.replace(f"x{scale}.", "."))
        ours = pixels.bicubic_down(pixels.crop_to_multiple(target, scale), scale)
        np.testing.assert_array_equal(ours, read_image(path))
