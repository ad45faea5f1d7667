import dataclasses
import io

import numpy as np
import pytest
import scipy.ndimage
import skimage.color
import skimage.data
from PIL import Image

from crwkv_sr.data import RestorationDataset, pixels
from crwkv_sr.data.camera import CameraNoise
from crwkv_sr.data.degradations import Blur, GaussianNoise, Jpeg, Photo
from crwkv_sr.data.sensor import Sensor
from crwkv_sr.images import find_images, read_image

PHOTO = skimage.data.astronaut()[100:196, 180:276]
GREY = np.full((128, 128, 3), 110, np.uint8)


def rng(seed=0):
    return np.random.default_rng(seed)


def correlations(noise):
    """Of brightness and of two colour differences, between pixels 1, 2 and 3 apart."""
    red, green, blue = np.moveaxis(noise, 2, 0)
    planes = (red + green + blue, red - blue, 2 * green - red - blue)
    return np.array([[np.corrcoef(p[:, k:].ravel(), p[:, :-k].ravel())[0, 1] for k in (1, 2, 3)] for p in planes])


@pytest.mark.parametrize("scale", [2, 3, 4, 8])
def test_bicubic_is_basicsrs_but_for_rounding(scale):
    imresize = pytest.importorskip("basicsr.utils.matlab_functions").imresize
    deep = (PHOTO[:, :72] // 2 + 64).astype(np.uint16) * 257  # away from black and white, where ours clips midway
    np.testing.assert_allclose(pixels.bicubic_down(deep, scale), imresize(deep.astype(np.float32), 1 / scale), atol=2)


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_lanczos_is_pillows_away_from_the_edges(scale):
    mild = PHOTO // 2 + 64
    expected = np.asarray(Image.fromarray(mild).resize((96 // scale,) * 2, Image.LANCZOS))
    np.testing.assert_allclose(pixels.lanczos_down(mild, scale)[3:-3, 3:-3], expected[3:-3, 3:-3], atol=1)


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_photo_stays_aligned_with_its_target(scale):
    mean = np.mean([Photo(scale)(PHOTO, rng(seed)) for seed in range(40)], 0)
    shifts = [(dy, dx) for dy in (-1, 0, 1) for dx in (-1, 0, 1)]
    errors = {
        shift: np.abs(mean - pixels.bicubic_down(np.roll(PHOTO, shift, (0, 1)), scale)).mean() for shift in shifts
    }
    assert min(errors, key=errors.get) == (0, 0)


@pytest.mark.parametrize("fault", ["blur", "noise", "sharpen", "compress"])
def test_each_fault_of_photo_has_its_own_share(fault):
    def variants(**shares):
        step = Photo(2, **{"blur": 0, "noise": 0, "sharpen": 0, "compress": 0} | shares)
        return len({step(PHOTO, rng(seed)).tobytes() for seed in range(20)})

    assert variants() == 3  # the filters
    assert variants(**{fault: 1}) > 15


@pytest.mark.parametrize("shape", [(2, 2, 3), (2, 6, 1), (34, 18, 1), (16, 10, 3)])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_photo_takes_any_image_and_keeps_its_brightness(shape, dtype):
    top = np.iinfo(dtype).max
    for seed in range(40):
        small = Photo(2, blur=0.5, sharpen=0.5)(np.full(shape, top // 2, dtype), rng(seed))
        assert (small.shape, small.dtype) == ((shape[0] // 2, shape[1] // 2, shape[2]), dtype)
        assert small.mean() / top == pytest.approx(0.5, abs=0.1)


def test_gaussian_and_poisson_variances_add():
    noisy = GaussianNoise(sigma=10, poisson=255)(GREY, rng())
    assert noisy.mean() == pytest.approx(110, abs=0.3)
    assert noisy.var() == pytest.approx(10**2 + 110, rel=0.03)


def test_jpeg_loses_more_at_lower_quality_at_any_depth():
    errors = [np.abs(Jpeg(quality=q)(PHOTO, rng()) - PHOTO.astype(float)).mean() for q in (20, 70, 98)]
    assert 8 > errors[0] > errors[1] > errors[2] > 0
    np.testing.assert_array_equal(Jpeg()(PHOTO * np.uint16(257), rng()), Jpeg()(PHOTO, rng()) * np.uint16(257))


def saved(folder, **options):
    Image.fromarray(PHOTO).save(folder / "a.png")
    return RestorationDataset({"dataroot_gt": folder} | options)


def levels(tensor):
    return tensor.permute(1, 2, 0).numpy().squeeze() * 255


@pytest.mark.parametrize("color", ["rgb", "y8"])
def test_a_tests_jpeg_is_libjpegs_baseline_whatever_the_seed_and_the_augmentation(tmp_path, color):
    clean, file = PHOTO if color == "rgb" else (skimage.color.rgb2ycbcr(PHOTO)[..., 0] + 1e-9).round(), io.BytesIO()
    Image.fromarray(clean.astype(np.uint8)).save(file, "JPEG", quality=10)
    options = {"color": color, "degradation": {"type": "jpeg", "quality": 10}, "use_rot": True, "exposure": -2}
    for seed in range(3):
        item = saved(tmp_path, **options, seed=seed, zoom=2, grey=1, margins=1)[0]
        np.testing.assert_allclose([levels(item["gt"]), levels(item["lq"])], [clean, Image.open(file)], atol=1e-4)
    training = saved(tmp_path, degradation=options["degradation"], color=color, phase="train", gt_size=96)
    assert len({training[0, seed, 96]["lq"].numpy().tobytes() for seed in range(4)}) == 4


@pytest.mark.parametrize("training", [{}, {"phase": "train", "gt_size": 96, "uint8": True}])
def test_unclipped_noise_is_neither_clipped_nor_rounded(tmp_path, training):
    item = saved(tmp_path, degradation={"type": "gaussian", "sigma": 50, "clip": False}, **training)[0]
    noise = levels(item["lq"] - item["gt"])
    assert noise.std() == pytest.approx(50, rel=0.015) and item["lq"].min() < -0.2
    assert np.abs(noise - noise.round()).mean() == pytest.approx(0.25, abs=0.01)


def test_blur_is_gaussian_or_a_centred_streak_of_its_length():
    expected = scipy.ndimage.gaussian_filter(PHOTO.astype(float), (2, 2, 0), truncate=3)
    np.testing.assert_allclose(Blur(sigma=2)(PHOTO, rng()), expected, atol=0.51)
    point, places = np.zeros((31, 31, 1), np.float32), np.mgrid[-15:16, -15:16].reshape(2, -1)
    point[15, 15] = 1
    for seed in range(5):
        streak = Blur(sigma=0, motion=20)(point, rng(seed)).ravel().clip(0)
        np.testing.assert_allclose([streak.sum(), *places @ streak], [1, 0, 0], atol=1e-4)
        across, along = np.linalg.eigvalsh(np.cov(places, aweights=streak, bias=True))
        assert across < 0.3 and along == pytest.approx(20**2 / 12, rel=0.05)


def test_a_blurred_patch_is_a_piece_of_the_blurred_whole_image(tmp_path):
    dataset = saved(tmp_path, degradation={"type": "blur", "sigma": 3}, phase="train", gt_size=8)
    whole, windows = Blur(sigma=3)(PHOTO, rng()), np.lib.stride_tricks.sliding_window_view(PHOTO, (8, 8, 3))
    for item in (dataset[0, seed, 8] for seed in range(5)):
        y, x, _ = np.argwhere((windows == levels(item["gt"]).round()).all((3, 4, 5)))[0]
        np.testing.assert_allclose(levels(item["lq"]), whole[y : y + 8, x : x + 8], atol=1.01)


@pytest.mark.parametrize(
    "step", [CameraNoise(sigma=5), Photo(1), Jpeg(), GaussianNoise(sigma=3, poisson=4000)], ids=str
)
def test_floating_point_is_degraded_as_16_bits_are(step):
    mild = (PHOTO // 2 + 64) * np.uint16(257)
    for seed in range(4):
        assert np.abs(step(mild / np.float32(65535), rng(seed)) - step(mild, rng(seed)) / 65535).mean() < 0.01


def test_a_noiseless_sensor_returns_the_picture():
    for seed in range(20):
        assert np.abs(Sensor.draw(rng(seed)).noise(PHOTO, 1e-7, rng())).max() < 0.25 / 255


@pytest.mark.parametrize("processed", [0, 1])
def test_camera_noise_has_the_strength_asked_for_no_bias_and_is_correlated(processed):
    camera = CameraNoise(sigma=8, clean=0, white=0, processed=processed, jpeg=0)
    noises = [camera(GREY, rng(seed)) - 110.0 for seed in range(20)]
    assert np.median([noise.std() for noise in noises]) == pytest.approx(8, rel=0.15)
    assert max(abs(noise.mean()) for noise in noises) < 1
    brightness, colour, _ = np.mean([correlations(noise) for noise in noises], 0)
    assert brightness[0] > 0.25
    assert colour[2] > (0.4 if processed else 0.05)


def test_uneven_noise_varies_across_the_picture_at_the_same_overall_strength():
    def quarters(uneven):
        camera = CameraNoise(sigma=8, clean=0, white=0, processed=0, uneven=uneven)
        return np.array([(camera(GREY, rng(seed)) - 110.0).reshape(2, 64, 2, -1).var((1, 3)) for seed in range(20)])

    even, uneven = quarters(0), quarters(1)
    assert np.median(even.max((1, 2)) / even.min((1, 2))) < 1.2
    assert np.median(uneven.max((1, 2)) / uneven.min((1, 2))) > 1.6
    assert uneven.mean() == pytest.approx(even.mean(), rel=0.05)


def test_default_camera_noise_runs_from_none_to_very_strong():
    errors = np.array([np.std(CameraNoise()(PHOTO, rng(seed)) - PHOTO.astype(float)) for seed in range(150)])
    assert 2 <= np.sum(errors == 0) <= 20
    assert errors[errors > 0].min() < 2.5
    assert errors.max() > 35


@pytest.mark.parametrize("shape", [(1, 1, 3), (2, 5, 1), (7, 3, 3), (33, 18, 1)])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_camera_noise_takes_any_image(shape, dtype):
    for seed in range(30):
        image = np.full(shape, np.iinfo(dtype).max * (seed % 3) // 2, dtype)
        with np.errstate(all="raise", under="ignore"):
            noisy = CameraNoise(uneven=0.5)(image, rng(seed))
        assert (noisy.shape, noisy.dtype) == (shape, dtype)


def test_the_sensor_model_has_the_spatial_correlation_of_real_noise(data_root):
    if not (data_root / "SIDD_train_30").is_dir():
        pytest.skip("needs real SIDD training pairs in SIDD_train_30/gt and noisy")
    path = find_images(data_root / "SIDD_train_30/gt")[0]
    clean, noisy = read_image(path), read_image(path.parents[1] / "noisy" / path.name)
    sensors = [dataclasses.replace(Sensor.draw(rng(seed)), detail=1, directional=False) for seed in range(5)]
    ours = np.mean([correlations(sensor.noise(clean, 7 / 255, rng())) for sensor in sensors], 0)
    np.testing.assert_allclose(ours, correlations(noisy - clean.astype(float)), atol=0.05)
