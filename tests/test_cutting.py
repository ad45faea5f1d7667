"""The scripts that cut the bundled recipes' folders."""

import importlib
import re
from pathlib import Path

import cv2
import numpy as np
import pytest
import skimage.data

import crwkv_sr
from crwkv_sr import images
from crwkv_sr.errors import InputError

ROOT = Path(__file__).parents[1]


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return importlib.import_module


def test_every_folder_of_photos_that_a_recipe_reads_is_made(script, tmp_path):
    for name in "chelsea", "coffee", "text":  # the last is too small
        cv2.imwrite(tmp_path / f"{name}.png", getattr(skimage.data, name)()[:300, :300])
    script("cut_photos").cut([tmp_path], tmp_path / "out", 1)
    recipes = "".join(path.read_text() for path in ROOT.glob("options/train/bundled_*.yml"))
    made = {path.parent.relative_to(tmp_path / "out").as_posix() for path in images.find_images(tmp_path / "out")}
    assert made == set(re.findall(r"datasets/photos/([\w/]+)", recipes))
    (whole,), (held_out,) = (images.find_images(tmp_path / "out" / name) for name in ("whole", "held_out"))
    assert whole.read_bytes() != held_out.read_bytes()
    with pytest.raises(InputError, match="exists already"):
        script("cut_photos").cut([tmp_path], tmp_path / "out", 1)


def test_a_pair_is_brought_into_register_and_a_camera_can_be_left_out(script, tmp_path):
    scene = cv2.GaussianBlur(skimage.data.coffee()[:384, :384], (0, 0), 1) // 2 + 50
    moved = cv2.warpAffine(scene, np.array([[1, 0, 0.5], [0, 1, -0.75]]), (384, 384), borderMode=cv2.BORDER_REFLECT)
    noisy = (moved + np.random.default_rng(0).normal(4, 2, moved.shape)).round().astype(np.uint8)
    for name in "A_1", "A_2", "Sony_1":
        cv2.imwrite(tmp_path / f"{name}_mean.png", scene)
        cv2.imwrite(tmp_path / f"{name}_Real.png", noisy)
    cv2.imwrite(tmp_path / "B_mean.png", scene)
    script("cut_pairs").cut(tmp_path, "Sony", tmp_path / "out")
    assert len(images.find_images(tmp_path / "out")) == 2 * (2 + 4)  # both sides, and four squares of noise
    gt, lq, noise = (
        cv2.imread(tmp_path / "out" / name / "0000.png").astype(float) for name in ("gt", "noisy", "noise")
    )
    assert np.sqrt(np.square(lq - gt).mean()) == pytest.approx(2, abs=0.15)
    assert np.sqrt(np.square(noise - 128).mean()) == pytest.approx(2, abs=0.2)


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos").mkdir()
    cv2.imwrite(tmp_path / "photos/coffee.png", skimage.data.coffee() // 2 + 64)
    return tmp_path / "photos"


def test_grafted_pairs_differ_by_the_noise_that_was_given(script, photos, tmp_path):
    (tmp_path / "noise").mkdir()
    stripes = np.random.default_rng(0).normal(128, 4, (256, 1, 1)).round().astype(np.uint8)
    cv2.imwrite(tmp_path / "noise/0.png", np.tile(stripes, (1, 256, 3)))
    script("graft_noise").graft(tmp_path / "noise", [photos], tmp_path / "out", 4)
    pairs = list(zip(*(images.find_images(tmp_path / "out" / side) for side in ("gt", "noisy")), strict=True))
    assert len({gt.read_bytes() for gt, _ in pairs}) == 4
    for gt, noisy in pairs:
        added = cv2.imread(noisy).astype(float) - cv2.imread(gt)
        assert 1.5 < added.std() < 16
        assert max(added.mean(axis).std() for axis in (0, 1)) > 0.8 * added.std()  # still stripes


def test_taught_targets_are_the_models_own_results(script, photos, tmp_path):
    script("teach_pairs").teach("photo-x2", [photos], tmp_path / "out", 1)
    lq, gt = (cv2.imread(tmp_path / "out" / side / "0000.png", cv2.IMREAD_COLOR_RGB) for side in ("lq", "gt"))
    assert lq.shape == (48, 48, 3)
    assert np.array_equal(gt, crwkv_sr.restore("photo-x2", lq))
