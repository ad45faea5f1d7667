"""Each network learns: a short, seeded run of its small recipe beats the baseline on a photo it has not seen."""

import re

import pytest
import skimage.data
from PIL import Image

from crwkv_sr.cli import main
from crwkv_sr.images import read_image

pytest.importorskip("basicsr")

from crwkv_sr import demo


@pytest.fixture
def small_photos(tmp_path, monkeypatch):
    """The demo's own photos, with the held-out ones cut down to what its picture shows."""
    for name in ("astronaut", "coffee"):
        Image.fromarray(getattr(skimage.data, name)()[20:220, 160:360]).save(tmp_path / f"{name}.png")
    monkeypatch.setitem(demo.PHOTOS, "held_out", sorted(tmp_path.glob("*.png")))


def test_the_demo_never_trains_on_its_test_photos():
    assert set(demo.PHOTOS["train"]).isdisjoint(demo.PHOTOS["held_out"])
    assert all(path.is_file() for paths in demo.PHOTOS.values() for path in paths)


@pytest.mark.parametrize(("task", "iterations", "gain"), [("sr", 30, 0.6), ("denoise", 70, 2)])
def test_the_demo_learns(small_photos, tmp_path, capsys, task, iterations, gain):
    assert main(["demo", "--task", task, "--iterations", str(iterations), "-o", str(tmp_path)]) == 0
    assert float(re.search(r"(\S+) dB against", capsys.readouterr().out)[1]) > gain
    assert read_image(tmp_path / f"results/demo_{task}/comparison.png").shape == (2 * 414, 3 * 388, 3)
