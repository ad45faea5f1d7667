import errno
import os
import shutil
import signal
import sys
from pathlib import Path

import cv2
import filelock
import lmdb
import numpy as np
import pytest
import scipy.io
import torch
from PIL import Image
from test_dataset import cut_out, levels, picture, save
from torch.utils.data import DataLoader

from crwkv_sr.cli import main
from crwkv_sr.data import RestorationDataset, pixels, writing
from crwkv_sr.errors import InputError

FIXTURES = Path(__file__).parent / "fixtures"


def prepare(*arguments):
    return main(["prepare", *map(str, arguments)])


def packed(folder, scale=1, **extra):
    roots = {"dataroot_gt": str(folder / "gt.lmdb"), "dataroot_lq": f"{folder}/lq.lmdb/"}
    return RestorationDataset(roots | {"scale": scale} | extra)


def by_name(dataset):
    return {item["gt_path"].partition(".lmdb/")[2].removesuffix(".png"): item for item in dataset}


def test_awkward_files_read_the_same_from_folder_and_lmdb(tmp_path):
    source = tmp_path / "in"
    names = ["a", "a.1", "a.2", "100%25 写真", "sub/b"]
    for seed, name in enumerate(names):
        save(source / f"{name}.PNG", picture(31, 45, seed))
    cv2.imwrite(str(source / "deep.tif"), picture().astype(np.uint16) * 201)
    Image.fromarray(picture()).convert("LA").save(source / "grey.png")
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(picture()).save(source / "turned.jpg", exif=exif)
    (source / "Thumbs.db").write_bytes(b"stray")
    assert prepare(source, "-o", tmp_path, "--scale", 3) == 0
    items = by_name(packed(tmp_path, 3))
    assert set(items) == {*names, "deep", "grey", "turned"}
    assert items["turned"]["gt"].shape == (3, 60, 48)
    for direct in RestorationDataset({"dataroot_gt": str(source), "degradation": "bicubic", "scale": 3}):
        item = items[Path(direct["gt_path"]).relative_to(source).with_suffix("").as_posix()]
        assert torch.equal(item["gt"], direct["gt"])
        assert torch.equal(item["lq"], direct["lq"])


def test_stock_basicsr_reads_every_image_we_pack(tmp_path):
    stock = pytest.importorskip("basicsr.data.paired_image_dataset").PairedImageDataset
    for seed, name in enumerate(["a", "a.1", "é b"]):
        save(tmp_path / f"in/{name}.png", picture(seed=seed))
    assert prepare(tmp_path / "in", "-o", tmp_path, "--scale", 2) == 0
    roots = {"dataroot_gt": str(tmp_path / "gt.lmdb"), "dataroot_lq": str(tmp_path / "lq.lmdb")}
    items = list(stock(roots | {"io_backend": {"type": "lmdb"}, "scale": 2, "phase": "val"}))
    assert {levels(item["gt"]).tobytes() for item in items} == {picture(seed=seed).tobytes() for seed in range(3)}


def test_we_read_what_stock_basicsr_packs(tmp_path):
    stock = pytest.importorskip("basicsr.utils.lmdb_util")
    keys = ["a", "a.1", "b%20"]
    for seed, key in enumerate(keys):
        save(tmp_path / f"{key}.png", picture(seed=seed))
    stock.make_lmdb_from_imgs(str(tmp_path), str(tmp_path / "s.lmdb"), [f"{k}.png" for k in keys], keys, map_size=2**20)
    items = by_name(RestorationDataset({"dataroot_gt": str(tmp_path / "s.lmdb"), "degradation": "gaussian"}))
    for seed, key in enumerate(keys):
        np.testing.assert_array_equal(levels(items[key]["gt"]), picture(seed=seed))


@pytest.mark.parametrize(
    ("target", "partner", "scale"),
    [
        ("Data/000{0}_S6_L/000{0}_GT_SRGB_010.PNG", "Data/000{0}_S6_L/000{0}_NOISY_SRGB_010.PNG", 1),
        ("d800_iso1600_{}_mean.png", "d800_iso1600_{}_real.png", 1),
        ("gt/{}.png", "noisy/{}.bmp", 1),
        ("HR/{}.png", "LR_bicubic/X2/{}x2.png", 2),
        ("GTmod12/{}.png", "LRbicx4/{}.png", 4),
    ],
)
def test_paired_layouts_are_recognised(tmp_path, target, partner, scale):
    for seed in range(3):
        save(tmp_path / "in" / target.format(seed), picture(seed=seed))
        save(tmp_path / "in" / partner.format(seed), 255 - picture(seed=seed)[::scale, ::scale])
    assert prepare(tmp_path / "in", "-o", tmp_path, "--crop", 32, "--step", 24) == 0
    dataset = packed(tmp_path, scale)
    assert len(dataset) == 3 * 2 * 3
    np.testing.assert_array_equal(levels(dataset[5]["gt"]), picture()[-32:, -32:])
    for item in dataset:
        np.testing.assert_array_equal(levels(item["lq"]), 255 - levels(item["gt"])[::scale, ::scale])


def test_one_of_several_scales_is_chosen_by_the_flag(tmp_path, capsys):
    save(tmp_path / "in/HR/a.png", picture())
    for scale in (2, 3):
        save(tmp_path / f"in/LR_bicubic/X{scale}/ax{scale}.png", picture()[::scale, ::scale])
    assert prepare(tmp_path / "in", "-o", tmp_path) == 2
    assert "choose one with --scale" in capsys.readouterr().err
    assert prepare(tmp_path / "in", "-o", tmp_path, "--scale", 3) == 0
    assert prepare(tmp_path / "in/HR", "--lq", tmp_path / "in/LR_bicubic/X2", "-o", tmp_path / "two") == 0
    np.testing.assert_array_equal(levels(by_name(packed(tmp_path, 3))["a"]["lq"]), picture()[::3, ::3])
    np.testing.assert_array_equal(levels(packed(tmp_path / "two", 2)[0]["lq"]), picture()[::2, ::2])


def test_sidd_validation_blocks(tmp_path, capsys):
    blocks = np.random.default_rng(0).integers(0, 256, (2, 2, 3, 8, 12, 3), dtype=np.uint8)
    scipy.io.savemat(tmp_path / "ValidationGtBlocksSrgb.mat", {"ValidationGtBlocksSrgb": blocks[0]})
    assert prepare(tmp_path, "-o", tmp_path) == 2
    assert "ValidationNoisyBlocksSrgb.mat" in capsys.readouterr().err
    scipy.io.savemat(tmp_path / "ValidationNoisyBlocksSrgb.mat", {"ValidationNoisyBlocksSrgb": blocks[1]})
    assert prepare(tmp_path, "-o", tmp_path) == 0
    found = [[levels(item[side]) for item in packed(tmp_path)] for side in ("gt", "lq")]
    np.testing.assert_array_equal(found, blocks.reshape(2, 6, 8, 12, 3))


def test_nothing_is_replaced_unasked_or_by_a_failed_run(tmp_path, capsys):
    source, out = tmp_path / "in", tmp_path / "out"
    save(source / "a.png", picture())
    assert prepare(source, "-o", out, "--scale", 2) == 0
    assert prepare(source, "-o", out) == 2
    assert "--overwrite" in capsys.readouterr().err
    for name in ("bad.png", "worse.jpg"):
        (source / name).write_bytes(b"half")
    assert prepare(source, "-o", out, "--overwrite") == 2
    assert capsys.readouterr().err.count("damaged") == 2
    assert sorted(path.name for path in out.iterdir()) == ["gt.lmdb", "lq.lmdb"]
    assert len(packed(out, 2)) == 1
    save(tmp_path / "new/b.png", picture())
    assert prepare(tmp_path / "new", "-o", out, "--overwrite") == 0
    assert [path.name for path in out.iterdir()] == ["gt.lmdb"]
    assert set(by_name(RestorationDataset({"dataroot_gt": str(out / "gt.lmdb"), "degradation": "jpeg"}))) == {"b"}


def entries(folder):
    return sorted(path.name for path in folder.iterdir())


def test_a_second_prepare_is_kept_out(tmp_path, capsys):
    save(tmp_path / "in/a.png", picture())
    (tmp_path / "out/.prepare.part").mkdir(parents=True)
    with filelock.FileLock(tmp_path / "out/.prepare.lock"):
        assert prepare(tmp_path / "in", "-o", tmp_path / "out", "--overwrite") == 2
        assert entries(tmp_path / "out") == [".prepare.lock", ".prepare.part"]
    assert "still going" in capsys.readouterr().err


def test_it_clears_up_after_a_killed_predecessor_and_after_a_signal(tmp_path, monkeypatch):
    save(tmp_path / "in/a.png", picture())
    for leftover in (".prepare.part/gt.lmdb", ".x1y2z3.part/gt.lmdb", ".mine.part/notes"):
        (tmp_path / "out" / leftover).mkdir(parents=True)
    monkeypatch.setattr(writing.LmdbWriter, "finish", lambda _: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        prepare(tmp_path / "in", "-o", tmp_path / "out")
    assert entries(tmp_path / "out") == [".mine.part"]


@pytest.mark.parametrize("renames", range(4))
def test_a_swap_that_was_killed_is_finished(tmp_path, monkeypatch, renames):
    out, rename, calls = tmp_path / "out", Path.rename, iter(range(99))
    for name in ("old", "new"):
        save(tmp_path / name / f"{name}.png", picture())
    assert prepare(tmp_path / "old", "-o", out, "--scale", 2) == 0
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Path, "rename", lambda *paths: rename(*paths) if next(calls) < renames else sys.exit())
        prepare(tmp_path / "new", "-o", out, "--scale", 2, "--overwrite")
    assert prepare(tmp_path / "old", "-o", out) == 2
    assert (entries(out), set(by_name(packed(out, 2)))) == (["gt.lmdb", "lq.lmdb"], {"new"})


@pytest.mark.parametrize(
    ("error", "free"),
    [(lmdb.DiskError(f"mdb_txn_commit: {os.strerror(errno.ENOSPC)}"), 2**30), (lmdb.Error("Input/output error"), 0)],
)
def test_a_full_disk_is_named(tmp_path, monkeypatch, capsys, error, free):
    def fail(_):
        raise error

    save(tmp_path / "in/a.png", picture())
    usage = shutil.disk_usage(tmp_path)._replace(free=free)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    monkeypatch.setattr(writing.LmdbWriter, "finish", fail)
    assert prepare(tmp_path / "in", "-o", tmp_path / "out") == 1
    assert "the disk is full" in capsys.readouterr().err
    assert entries(tmp_path / "out") == []


def test_transparent_pixels_are_not_packed(tmp_path):
    save(tmp_path / "in/a.png", cut_out(picture()))
    assert prepare(tmp_path / "in", "-o", tmp_path, "--scale", 2) == 0
    np.testing.assert_array_equal(levels(packed(tmp_path, 2)[0]["gt"]), picture()[5:41, 11:59])


def test_the_map_grows_after_a_small_first_image(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "_BATCH_BYTES", 2**19)
    for seed, side in enumerate((4, 700, 700, 700)):
        save(tmp_path / f"in/{seed}.bmp", picture(side, side, seed))
    assert prepare(tmp_path / "in", "-o", tmp_path, "--scale", 2) == 0
    np.testing.assert_array_equal(levels(packed(tmp_path, 2)[3]["gt"]), picture(700, 700, 3))


def test_one_lmdb_serves_training_workers_and_validation(tmp_path):
    shutil.copytree(FIXTURES / "lmdb_v1", tmp_path / "data")
    (tmp_path / "link").symlink_to(tmp_path / "data")
    train, val = packed(tmp_path / "data", 2, phase="train", gt_size=8, cache_mb=0), packed(tmp_path / "link", 2)
    for _ in range(2):
        assert len(list(DataLoader(train, num_workers=1))) == len(list(val)) == 2


def test_the_first_lmdb_format_still_opens():
    ramp = np.arange(12 * 16 * 3).reshape(12, 16, 3)
    items = by_name(packed(FIXTURES / "lmdb_v1", 2))
    assert set(items) == {"ramp.é", "deep"}
    np.testing.assert_array_equal(levels(items["ramp.é"]["gt"]), ramp % 256)
    np.testing.assert_array_equal(levels(items["ramp.é"]["lq"]), pixels.bicubic_down((ramp % 256).astype(np.uint8), 2))
    np.testing.assert_allclose(items["deep"]["gt"].permute(1, 2, 0) * 65535, ramp * 100, atol=0.01)


def test_a_newer_or_damaged_lmdb_is_refused(tmp_path):
    for name in ("newer", "cut", "empty"):
        shutil.copytree(FIXTURES / "lmdb_v1", tmp_path / name)
    (tmp_path / "newer/gt.lmdb/crwkv_sr_version.txt").write_text("3\n")
    data = tmp_path / "cut/gt.lmdb/data.mdb"
    data.write_bytes(data.read_bytes()[:8192])
    shutil.rmtree(tmp_path / "empty/gt.lmdb")
    lmdb.open(str(tmp_path / "empty/gt.lmdb")).close()
    for name, message in (("newer", "upgrade"), ("cut", "not a readable LMDB"), ("empty", "holds no images")):
        with pytest.raises(InputError, match=message):
            packed(tmp_path / name, 2)


def test_an_lmdb_whose_download_stopped_is_refused(tmp_path):
    shutil.copytree(FIXTURES / "lmdb_v1", tmp_path / "data")
    data = tmp_path / "data/gt.lmdb/data.mdb"
    data.write_bytes(data.read_bytes()[:8192].ljust(data.stat().st_size, b"\0"))  # its room was reserved beforehand
    with pytest.raises(InputError, match=r"gt\.lmdb: a damaged LMDB"):
        packed(tmp_path / "data", 2)
