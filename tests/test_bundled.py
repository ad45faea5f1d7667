"""The bundled models load, behave, and reach the scores in docs/benchmarks.md on the data at hand."""

import io
import re
from pathlib import Path

import cv2
import numpy as np
import pytest
import skimage.data
import yaml
from PIL import Image, ImageDraw, ImageFont
from skimage.metrics import peak_signal_noise_ratio as psnr

import crwkv_sr
from crwkv_sr.checkpoints.bundled import BUNDLED
from crwkv_sr.checkpoints.loading import description_of
from crwkv_sr.data import pixels

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/benchmarks.md").read_text(encoding="utf-8")
ROWS = re.findall(r"(?m)^\| `(\w+)`(?: on `(\w+)`)? \| `([\w-]+)` \|[^|]+\| \*\*([\d.]+) / ([\d.]+)\*\*", PAGE)


def named(*roles):
    return [name for name, model in BUNDLED.items() if model.role in roles]


def noisy(photo, sigma):
    return (photo + np.random.default_rng(0).normal(0, sigma, photo.shape)).round().clip(0, 255).astype(np.uint8)


def resized(photo, factor):
    size = round(photo.shape[1] * factor), round(photo.shape[0] * factor)
    return np.array(Image.fromarray(photo).resize(size, Image.Resampling.LANCZOS))


def from_the_web(photo, scale):
    Image.fromarray(resized(photo, 1 / scale)).save(file := io.BytesIO(), "JPEG", quality=75)
    return np.array(Image.open(file))


def test_they_fit_in_12_megabytes_and_each_has_scores():
    assert sum(model.path.stat().st_size for model in BUNDLED.values()) < 12e6
    assert {model for _, _, model, _, _ in ROWS} == set(named("bicubic", "denoise"))
    assert set(re.findall(r"(?m)^\| `([\w-]+)` \| [+\d]", PAGE)) >= set(named("photo", "sharp"))


@pytest.mark.parametrize("name", BUNDLED)
def test_each_says_what_it_is_and_has_a_recipe(name):
    net = crwkv_sr.load(name)
    assert description_of(net).degradation and net.upscale == BUNDLED[name].scale
    card = (ROOT / "docs/model-card.md").read_text(encoding="utf-8")
    assert f"`{name}`" in card
    recipe = "sr-x2" if name in ("sr-x3", "sr-x4") else name  # the card gives the changes for those
    opt = yaml.safe_load((ROOT / f"options/train/bundled_{recipe.replace('-', '_')}.yml").read_bytes())
    settings = opt["network_g"] | ({"upscale": net.upscale} if net.upscale > 1 else {})
    getattr(crwkv_sr.archs, settings.pop("type"))(**settings).load_state_dict(net.state_dict())


@pytest.mark.parametrize("name", named("bicubic"))
def test_enlarging_beats_bicubic(name):
    photo = skimage.data.astronaut()[:240, 120:360]
    small = pixels.bicubic_down(photo, BUNDLED[name].scale)
    plain = cv2.resize(small, (240, 240), interpolation=cv2.INTER_CUBIC)
    assert psnr(photo, crwkv_sr.restore(name, small)) > psnr(photo, plain) + 1


@pytest.mark.parametrize("name", named("photo"))
def test_a_photo_model_beats_lanczos_on_a_jpeg(name):
    photo, scale = skimage.data.astronaut()[:240, 120:360], BUNDLED[name].scale
    small = from_the_web(photo, scale)
    assert psnr(photo, crwkv_sr.restore(name, small)) > psnr(photo, resized(small, scale)) + 0.7


def test_the_sharp_model_draws_about_as_much_fur_as_there_was_and_stays_near_the_truth():
    photo = skimage.data.chelsea()[:256, 100:356]
    small = from_the_web(photo, 4)
    sharp, faithful = (crwkv_sr.restore(name, small) for name in ("sharp-x4", "photo-x4"))
    truth, drawn, smooth = (cv2.Laplacian(x.mean(2), -1).std() for x in (photo, sharp, faithful))
    assert 2 * smooth < drawn < 1.3 * truth
    assert psnr(photo, sharp) > psnr(photo, faithful) - 2


@pytest.mark.parametrize("name", BUNDLED)
@pytest.mark.parametrize("paper", [(255, 255, 255), (0, 0, 0), (200, 220, 40)])
def test_a_plain_background_comes_back_exactly(name, paper):
    picture = np.full((64, 64, 3), paper, np.uint8)
    picture[:32, 16:48] = skimage.data.coffee()[100:132, 200:232]
    assert (crwkv_sr.restore(name, picture)[36 * BUNDLED[name].scale :] == paper).all()


@pytest.mark.parametrize("name", named("photo", "sharp"))
def test_a_pixel_font_keeps_its_strokes_and_gets_no_colour(name):
    screen, scale = Image.new("RGB", (120, 64), (192, 192, 192)), BUNDLED[name].scale
    pen = ImageDraw.Draw(screen)
    pen.rectangle((0, 0, 120, 10), (0, 0, 128))
    for top in 20, 33, 46:  # in a font that no model has trained on
        pen.text((4, top), "File  Edit  View  0123", (0, 0, 0), ImageFont.load_default_imagefont())
    text = crwkv_sr.restore(name, np.array(screen))[16 * scale :]
    assert np.ptp(text, axis=2).max() <= 1
    seen = cv2.resize(text, None, fx=1 / scale, fy=1 / scale, interpolation=cv2.INTER_AREA)
    assert np.abs(seen.astype(int) - np.array(screen)[16:]).max() < 50  # untrained on screens: over 70


def test_denoise_is_tuned_on_all_kinds_of_camera_noise():
    assert description_of(crwkv_sr.load("denoise")).degradation == "camera"


def test_denoise_removes_noise_and_leaves_a_clean_photo_alone():
    photo = skimage.data.chelsea()
    assert psnr(photo, crwkv_sr.restore("denoise", noisy(photo, 20))) > psnr(photo, noisy(photo, 20)) + 6
    assert psnr(photo, crwkv_sr.restore("denoise", photo)) > 40


def test_denoise_takes_no_frame_or_transparency_for_proof_that_a_photo_is_clean(data_root):
    """On real noise, where a frame can cost a denoiser several dB. Synthetic noise does not show the fault."""
    if not (folder := data_root / "SIDD_val_40").exists():
        pytest.skip(f"{folder} is absent (see datasets/README.md)")
    net, around, scores = crwkv_sr.load("denoise"), ((64, 64), (64, 64), (0, 0)), []
    for files in zip(*(sorted(folder.glob(f"{side}/*"))[2::5] for side in ("noisy", "gt")), strict=True):
        given, photo = (np.array(Image.open(file).convert("RGB")) for file in files)
        padded = np.pad(given, around, constant_values=255), np.pad(np.insert(given, 3, 255, 2), around)
        results = crwkv_sr.restore(net, given), *(crwkv_sr.restore(net, x)[64:-64, 64:-64, :3] for x in padded)
        scores.append([psnr(photo[16:-16, 16:-16], x[16:-16, 16:-16]) for x in results])  # less its own edge
    alone, *others = np.mean(scores, 0)
    assert min(others) > alone - 0.25


@pytest.mark.parametrize("period", [2, 3, 5])
def test_denoise_keeps_a_printed_tone(period):
    tone = np.full((96, 96), 255, np.uint8)
    tone[::period, ::period] = 0
    assert psnr(tone, crwkv_sr.restore("denoise", tone), data_range=255) > 30


@pytest.mark.parametrize(("contrast", "share"), [(16, 0.35), (24, 0.65), (32, 0.75)])
def test_denoise_keeps_a_thin_line_that_is_about_as_strong_as_the_noise(contrast, share):
    photo, lines = skimage.data.rocket()[:256, :256], np.zeros((256, 256), np.uint8)
    for start in range(10, 256, 50):
        cv2.line(lines, (start, 0), (256 - start // 2, 255), contrast)
    plain, lined = (crwkv_sr.restore("denoise", noisy(x, 25)) for x in (photo, photo + lines[..., None].astype(int)))
    assert (lined.astype(float) - plain)[lines > 0].mean() > share * contrast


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
