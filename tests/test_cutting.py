"""The scripts that cut the bundled recipes' folders."""

import importlib
import re
from pathlib import Path

import cv2
import numpy as np
import pytest
import skimage.data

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
    assert len(images.find_images(tmp_path / "out")) == 6
    gt, lq, louder = (
        cv2.imread(tmp_path / "out" / name / "0000.png").astype(float) for name in ("gt", "noisy", "louder")
    )
    assert np.sqrt(np.square(lq - gt).mean()) == pytest.approx(2, abs=0.15)
    assert 1.15 < (louder - gt).std() / (lq - gt).std() < 2.05
