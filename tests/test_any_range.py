"""Training, packing and scoring on signed, offset and holed pictures of any number of bands."""

from pathlib import Path

import numpy as np
import pytest
import skimage.data
import tifffile
import torch

pytest.importorskip("basicsr")

from runs import CRWKV, TEST, refusal, score, state, train, write_options

import crwkv_sr
from crwkv_sr.cli import main
from crwkv_sr.data import RestorationDataset
from crwkv_sr.errors import InputError
from crwkv_sr.training import scoring
from crwkv_sr.training.options import read_options

PHOTO = skimage.data.astronaut() / 255
PAIRS = {"type": "RestorationDataset", "dataroot_gt": "gt", "dataroot_lq": "lq"}
CLEAN = {"type": "RestorationDataset", "dataroot_gt": "gt", "degradation": {"type": "gaussian", "sigma": 20}}
PATCHES = {"phase": "train", "gt_size": 16, "use_hflip": True, "use_rot": True}
METRICS = {"psnr": {"type": "calculate_psnr", "crop_border": 0}, "ssim": {"type": "calculate_ssim", "crop_border": 0}}
BASELINE = {"network_g": None, "path__pretrain_network_g": None, "val__baseline": True}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(path, pixels, nodata=None):
    Path(path).parent.mkdir(exist_ok=True)
    if path.endswith(".npy"):
        return np.save(path, pixels)
    tags = [] if nodata is None else [(42113, "s", 0, str(nodata))]
    layout = {1: {}, 3: {"photometric": "rgb"}}.get(pixels.shape[2], {"photometric": "minisblack", "planarconfig": 1})
    return tifffile.imwrite(path, pixels.squeeze(), extratags=tags, **layout)


def scene(index, bands):
    mixing = np.random.default_rng(0).dirichlet(np.ones(3), bands).T
    return PHOTO[40 * index : 40 * index + 96 : 2, 160:256:2] @ mixing


def write_pairs(bands=8, gain=3000, offset=-1200, kind="i2", suffix="tif", gap=None, nodata=None):
    pairs = []
    for index in range(3):
        clean = scene(index, bands) * 0.8 + 0.1
        noisy = (clean + np.random.default_rng(index).normal(0, 0.04, clean.shape)).clip(0, 1)
        pairs.append([(side * gain + offset).astype(kind) for side in (noisy, clean)])
        for folder, side in zip(("lq", "gt"), pairs[-1], strict=True):
            if gap is not None:
                side[:20, :24] = gap
            save(f"{folder}/{index}.{suffix}", side, nodata)
    return pairs


def psnr(result, clean, peak):
    return 10 * np.log10(peak**2 / np.nanmean(np.square(result.astype(float) - clean)))


def scores(dataset=PAIRS, **changes):
    options = write_options(TEST, "score.yml", scale=1, datasets__test=dataset, val__metrics=METRICS, **changes)
    return [row.scores["psnr"] for row in scoring.test(read_options(options, is_train=False))]


@pytest.mark.parametrize("suffix", ["tif", "npy"])
@pytest.mark.parametrize("bands", [2, 4, 8, 130])
def test_every_band_is_trained_on_and_scored(bands, suffix):
    pairs = write_pairs(bands, suffix=suffix)
    more = {"degradation": ["blur", "bicubic", "gaussian"], "scale": 2, "zoom": [0.5, 1, 2], "collage": 0.5}
    for options in (PAIRS, CLEAN | more | {"shuffle_channels": True, "margins": 0.3}):
        dataset = RestorationDataset(options | PATCHES | {"uint8": True})
        for item in (dataset[seed % 3, seed, 16] for seed in range(6)):
            assert (item["gt"].shape, item["lq"].dtype) == ((bands, 16, 16), torch.float32)
            assert -0.3 < item["gt"].min() < item["gt"].max() < 1.3
    expected = np.mean([psnr(*pair, 4000) for pair in pairs])
    assert scores(PAIRS | {"value_range": [-1500, 2500]}, **BASELINE) == [pytest.approx(expected, abs=1e-3)]


@pytest.mark.parametrize(
    "data",
    [
        {"bands": 8},
        {"bands": 3, "gain": 4095, "offset": 0, "kind": "u2"},
        {"bands": 1, "gain": 30, "offset": -35, "kind": "f4", "gap": np.nan, "suffix": "npy"},
    ],
    ids=["signed bands", "12 bits", "holed decibels"],
)
@pytest.mark.usefixtures("in_float32")
def test_restore_gains_what_validation_reported(data):
    pairs, color = write_pairs(**data), {"color": "grey" if data["bands"] == 1 else "rgb"}
    sets = {"train": PAIRS | color | {"gt_size": 16, "batch_size_per_gpu": 2}, "val": PAIRS | color | {"name": "held"}}
    network = CRWKV | {"inp_channels": data["bands"], "out_channels": data["bands"]}
    assert train(scale=1, datasets=sets, network_g=network, val__metrics=METRICS, train__total_iter=4) == 0
    reported = state(iteration=4)["best"]["held"]["psnr"]["val"] - scores(PAIRS | color, **BASELINE)[0]
    net = crwkv_sr.load("experiments/run/models/net_g_best.pth")
    gained = np.mean([psnr(crwkv_sr.restore(net, lq), gt, 1) - psnr(lq, gt, 1) for lq, gt in pairs])
    assert abs(gained) > 0.02 and gained == pytest.approx(reported, abs=2e-3)


@pytest.mark.usefixtures("in_float32")
def test_a_checkpoint_keeps_its_range_for_testing_and_restoring():
    pairs = write_pairs(2)
    window = {"value_range": [-2000, 6000]}
    sets = {
        "train": PAIRS | window | {"gt_size": 16, "batch_size_per_gpu": 2},
        "val": PAIRS | {"name": "held"},
    }
    network = CRWKV | {"inp_channels": 2, "out_channels": 2}
    assert train(scale=1, datasets=sets, network_g=network, val__metrics=METRICS, train__total_iter=4) == 0
    net = crwkv_sr.load("experiments/run/models/net_g_latest.pth")
    restored = np.mean([psnr(crwkv_sr.restore(net, lq), gt, 8000) for lq, gt in pairs])
    assert scores(network_g=None) == [pytest.approx(restored, abs=2e-3)]
    assert state(iteration=4)["best"]["held"]["psnr"]["val"] == pytest.approx(restored, abs=2e-3)
    kept, same, other = (
        crwkv_sr.restore(net, pairs[0][0], value_range=r) for r in (None, (-2000, 6000), (-2000, 2000))
    )
    assert np.array_equal(kept, same) and not np.array_equal(kept, other)


@pytest.mark.parametrize(("kind", "gap", "nodata"), [("f4", np.nan, None), ("i2", 5, 5), ("i2", -32768, None)])
@pytest.mark.parametrize("cache_mb", [0, 8])
def test_missing_values_are_neither_trained_on_nor_scored(kind, gap, nodata, cache_mb):
    pairs = write_pairs(5, offset=100, kind=kind, gap=gap, nodata=nodata)
    window = {"value_range": [0, 4000], "cache_mb": cache_mb}
    for options in (PAIRS, CLEAN):
        item = RestorationDataset(options | window | PATCHES | {"gt_size": 48})[0, 0, 48]
        assert item["gt"].min() > 0.09 and item["lq"].isfinite().all()
    expected = np.mean([psnr(lq, np.where(gt == gap, np.nan, gt), 4000) for lq, gt in pairs])
    assert scores(PAIRS | window, **BASELINE) == [pytest.approx(expected, abs=1e-3)]
    assert scores(CLEAN | window, val__save_img=True, **BASELINE) == [pytest.approx(20 * np.log10(255 / 20), abs=0.1)]
    saved = tifffile.imread("results/run/visualization/test/0_input.tif")
    np.testing.assert_array_equal(saved[:20, :24], pairs[0][1][:20, :24])


@pytest.mark.parametrize(
    ("lq_form", "gt_form"),
    [((255, "u1"), (65535, "u2")), ((1, "f4"), (255, "u1")), ((255, "f4"), (255, "u1")), ((4095, "f4"), (4095, "i2"))],
)
def test_the_sides_of_a_pair_may_differ_in_type(lq_form, gt_form):
    for folder, (white, kind) in (("lq", lq_form), ("gt", gt_form)):
        save(f"{folder}/a.tif", (PHOTO[100:148, 200:248] * white).astype(kind))
    item = RestorationDataset(PAIRS | PATCHES)[0, 0, 16]
    torch.testing.assert_close(item["lq"], item["gt"], atol=5e-3, rtol=0)
    assert scores(**BASELINE)[0] > 45


@pytest.mark.parametrize("bands", [1, 5])
@pytest.mark.usefixtures("in_float32")
def test_a_colour_network_is_scored_band_by_band_as_it_restores(bands, capsys):
    pairs, window = write_pairs(bands), [-1200, 1800]
    dataset = PAIRS | {"value_range": window, "color": "grey" if bands == 1 else "rgb"}
    (scored,) = scores(dataset, network_g=None, path__pretrain_network_g="denoise")
    assert "each band as a grey picture" in capsys.readouterr().out
    restored = [psnr(crwkv_sr.restore("denoise", lq, value_range=window), gt, 3000) for lq, gt in pairs]
    assert scored == pytest.approx(np.mean(restored), abs=2e-3)


@pytest.mark.parametrize(("gain", "offset", "kind"), [(65535, 0, "u2"), (4095, 0, "u2"), (3000, -1200, "i2")])
def test_a_patch_is_the_same_from_the_cache_and_beyond_it(gain, offset, kind):
    write_pairs(3, gain, offset, kind)
    for options in (PAIRS | PATCHES, CLEAN | PATCHES):
        cached, read = (RestorationDataset(options | {"cache_mb": size})[1, 0, 16] for size in (8, 0))
        assert (
            torch.equal(cached["lq"], read["lq"]) and torch.equal(cached["gt"], read["gt"]) and read["gt"].max() > 0.3
        )


@pytest.mark.usefixtures("in_float32")
def test_a_degraded_set_scores_as_its_saved_inputs_restore():
    pairs, path = write_pairs(3), Path("results/run/visualization/test")
    scores(CLEAN, val__save_img=True, **BASELINE)
    inputs = [tifffile.imread(path / f"{index}_input.tif") for index in range(3)]
    gains = [
        psnr(crwkv_sr.restore("denoise", x), gt, 1) - psnr(x, gt, 1) for x, (_, gt) in zip(inputs, pairs, strict=True)
    ]
    before, after = scores(CLEAN, network_g=None, path__pretrain_network_g="denoise", val__baseline=True)
    assert after - before == pytest.approx(np.mean(gains), abs=2e-3) and min(gains) > 2


@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 0, 1)])
@pytest.mark.parametrize(("gain", "offset", "kind"), [(255, 0, "u1"), (3000, -1200, "i2")])
def test_bands_that_were_saved_as_pages_are_bands(axes, gain, offset, kind):
    bands = (scene(0, 8) * gain + offset).astype(kind)
    Path("gt").mkdir()
    tifffile.imwrite("gt/a.tif", bands.transpose(axes))
    np.testing.assert_array_equal(RestorationDataset(CLEAN).as_files(0)[1].pixels, bands)
    assert RestorationDataset(CLEAN | PATCHES | {"cache_mb": 0})[0]["gt"].shape == (8, 16, 16)


def test_a_fourth_band_that_a_tiff_calls_alpha_is_not_dropped():
    Path("gt").mkdir()
    tifffile.imwrite("gt/a.tif", (scene(0, 4) * 30000 + 33000).astype("u2"), photometric="rgb")
    assert RestorationDataset(CLEAN)[0]["gt"].shape == (4, 48, 48)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"color": "grey"}, "0.tif has 8 bands, but the set is read as grey"),
        ({"degradation": "camera"}, "takes grey or RGB, not 8 bands"),
        ({"grey": 0.5}, "not 8 bands"),
        ({"value_range": [5, 5]}, "the lower one first"),
        ({}, "z.npy has 6 bands, but the set is read as 8 bands"),
    ],
)
def test_what_would_drop_a_band_is_refused(change, message):
    write_pairs()
    save("gt/z.npy", scene(0, 6))
    with pytest.raises(InputError, match=message):
        RestorationDataset(CLEAN | PATCHES | change)


def test_a_target_far_brighter_than_its_input_needs_a_range(capsys):
    save("gt/a.tif", (scene(0, 3) * 65535).astype("u2"))
    save("lq/a.tif", (scene(0, 3) * 4000).astype("u2"))
    assert "give a value_range" in refusal(score(scale=1, datasets__test=PAIRS, **BASELINE), capsys)
    assert RestorationDataset(PAIRS | {"value_range": [0, 65535]})[0]["lq"].max() < 0.07


def test_an_lmdb_holds_signed_bands_and_their_gaps():
    pairs = write_pairs(gap=7, nodata=7)
    assert (
        main(["prepare", "gt", "--lq", "lq", "-o", "pairs"]) == main(["prepare", "gt", "--scale", "2", "-o", "x2"]) == 0
    )
    assert Path("pairs/gt.lmdb/crwkv_sr_version.txt").read_text() == "2\n"
    lq, gt = RestorationDataset({"dataroot_gt": "pairs/gt.lmdb", "dataroot_lq": "pairs/lq.lmdb"}).as_files(0)
    assert lq.nodata == 7 and np.array_equal([lq.pixels, gt.pixels], pairs[0])
    small = RestorationDataset({"dataroot_lq": "x2/lq.lmdb"}).as_files(0)[0].pixels
    assert (small[:10, :12] == 7).all() and small.dtype == np.int16
    assert np.abs(small[10:] - pairs[0][1][20:].reshape(14, 2, 24, 2, 8).mean((1, 3))).mean() < 40
