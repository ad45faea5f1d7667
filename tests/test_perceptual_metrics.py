"""LPIPS and DISTS, with a small stand-in for VGG-16."""

import sys
from importlib.resources import files

import numpy as np
import pytest
import torch
from runs import photo, refusal, state, train

from crwkv_sr.errors import InputError
from crwkv_sr.metrics import calculate_dists, calculate_lpips, perceptual

pytest.importorskip("lpips")
pytest.importorskip("DISTS_pytorch")

pytestmark = pytest.mark.usefixtures("workspace", "small_vgg")
CPU = torch.device("cpu")


def test_the_authors_modules_get_rgb_in_their_own_range_and_have_their_own_weights():
    pictures = [np.array(photo(seed)) for seed in (0, 1)]
    a, b = (torch.from_numpy(picture).permute(2, 0, 1)[None, :, 2:-2, 2:-2] / 255 for picture in pictures)
    bgr, lpips, dists = [x[..., ::-1] for x in pictures], perceptual._lpips("vgg", CPU).func, perceptual._dists(CPU)
    assert calculate_lpips(*bgr, crop_border=2) == pytest.approx(lpips(2 * a - 1, 2 * b - 1).item(), rel=1e-4)
    assert calculate_dists(*bgr, crop_border=2) == pytest.approx(dists(a, b).item(), rel=1e-4)
    assert dists.alpha.equal(torch.load(str(files("DISTS_pytorch") / "weights.pt"), "cpu")["alpha"])


@pytest.mark.parametrize("metric", [calculate_lpips, calculate_dists])
def test_distance_grows_from_zero_in_grey_too_and_draws_no_random_numbers(metric):
    grey, before = np.array(photo(0).convert("L")).astype(float), torch.get_rng_state()
    noise = np.random.default_rng(0).normal(size=grey.shape)
    same, near, far = (metric(grey + sigma * noise, grey) for sigma in (0, 5, 40))
    assert same == pytest.approx(0, abs=1e-4) and same < near < far
    assert torch.get_rng_state().equal(before)
    with pytest.raises(InputError, match="colour or grey"):
        metric(*np.zeros((2, 32, 32, 4)))


@pytest.mark.parametrize("metric", ["calculate_lpips", "calculate_dists"])
def test_the_best_checkpoint_is_the_one_of_least_distance(metric, monkeypatch):
    distances = iter([0.5, 0.3, 0.4, 0.6])
    monkeypatch.setattr("crwkv_sr.models.scoring_model.evaluate", lambda *_, **__: [("a", {"d": next(distances)})])
    assert train(val__val_freq=2, val__metrics={"d": {"type": metric}}) == 0
    assert [state()["best"]["held"]["d"][key] for key in ("better", "val", "iter")] == ["lower", 0.3, 4]


def test_a_missing_package_is_named_before_the_run(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "lpips", None)
    assert "crwkv_sr[perceptual]" in refusal(train(val__metrics={"lpips": {"type": "calculate_lpips"}}), capsys)
