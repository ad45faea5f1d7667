import os
import pickle
import random
from itertools import combinations

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from crwkv_sr.data import RestorationDataset, pixels
from crwkv_sr.data.opacity import opaque_box
from crwkv_sr.data.pairing import pair_all
from crwkv_sr.data.stored import Stored
from crwkv_sr.errors import InputError


def picture(height=48, width=60, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)


def save(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(image).save(path)


@pytest.fixture
def pairs(tmp_path):
    """Options for three x2 pairs in which each input pixel is the top left one of its target's 2 x 2."""
    for seed, name in enumerate("abc"):
        save(tmp_path / f"gt/{name}.png", picture(seed=seed))
        save(tmp_path / f"lq/{name}.png", picture(seed=seed)[::2, ::2])
    return {"dataroot_gt": str(tmp_path / "gt"), "dataroot_lq": str(tmp_path / "lq"), "scale": 2}


@pytest.fixture
def clean(pairs):
    return {"dataroot_gt": pairs["dataroot_gt"], "degradation": "bicubic", "scale": 2, "phase": "train", "gt_size": 16}


def levels(tensor):
    return (tensor * 255).round().byte().permute(1, 2, 0).numpy()


@pytest.mark.parametrize("extra", [{}, {"color": "y"}, {"mean": [0.4, 0.5, 0.6], "std": [0.5, 0.5, 0.25]}])
def test_items_equal_those_of_stock_basicsr(pairs, extra):
    stock = pytest.importorskip("basicsr.data.paired_image_dataset").PairedImageDataset
    opt = pairs | extra | {"phase": "val"}
    theirs = {item["gt_path"]: item for item in stock(opt | {"io_backend": {"type": "disk"}})}
    for item in RestorationDataset(opt):
        expected = theirs.pop(item["gt_path"])
        assert item["lq_path"] == expected["lq_path"]
        torch.testing.assert_close((item["lq"], item["gt"]), (expected["lq"], expected["gt"]))
    assert not theirs


@pytest.mark.parametrize(
    ("target", "partner"),
    [
        ("{}", "{}x2"),
        ("{}_s001", "{}x4_s001"),
        ("Img{}", "img{}"),
        ("{}_mean", "{}_real"),
        ("{}_GT_SRGB_010", "{}_NOISY_SRGB_010"),
        ("img_{}_SRF_4_HR", "img_{}_SRF_4_LR"),
        ("{}_HR_x4", "{}_LRBI_x4"),
        ("box{}", "box{}x3"),
        ("caf\u00e9{}", "cafe\u0301{}"),
    ],
)
def test_usual_namings_pair_by_themselves(target, partner):
    expected = {target.format(n): partner.format(n) for n in ("1", "10", "2", "a.1")}
    assert pair_all(list(expected), sorted(expected.values(), reverse=True)) == expected


def test_pairs_are_never_guessed():
    assert pair_all(["d/a"], ["d/small-a"], "small-{}") == {"d/a": "d/small-a"}
    for targets, inputs, culprit in [("a b", "a c", "'b'"), ("a", "a b", "'b'"), ("a", "ax2 ax3", "'a'")]:
        with pytest.raises(InputError, match=culprit):
            pair_all(targets.split(), inputs.split())


def test_one_folder_may_hold_both_sides_but_is_not_taken_for_clean_images(tmp_path):
    save(tmp_path / "a_mean.png", picture(seed=0))
    save(tmp_path / "a_real.BMP", picture(seed=1))
    (item,) = RestorationDataset({"dataroot_gt": str(tmp_path), "dataroot_lq": str(tmp_path)})
    np.testing.assert_array_equal(levels(item["lq"]), picture(seed=1))
    with pytest.raises(InputError, match="holds inputs as well"):
        RestorationDataset({"dataroot_gt": str(tmp_path), "degradation": "camera"})


def test_a_meta_info_file_picks_images_and_the_data_root_follows_the_variable(pairs, tmp_path, monkeypatch):
    monkeypatch.setenv("CRWKV_SR_DATA", str(tmp_path))
    (tmp_path / "list.txt").write_bytes(b"\xef\xbb\xbfc.png (48,60,3)\r\n\r\na.png\r\n")
    dataset = RestorationDataset(pairs | {"dataroot_gt": "datasets/gt", "meta_info_file": "datasets/list.txt"})
    assert [os.path.basename(item["lq_path"]) for item in dataset] == ["c.png", "a.png"]


NAMES = ["a", "b", "b (1)", "c (1,2)", "d.1", "sub/e", "caf\u00e9", "nai\u0308ve"]


def listed(folder, content):
    for name in NAMES:
        save(folder / f"gt/{name}.png", picture(4, 4))
    (folder / "list.txt").write_bytes(content)
    opt = {"dataroot_gt": "gt", "degradation": "jpeg", "meta_info_file": "list.txt"}
    return RestorationDataset(opt).sources[0].names["dataroot_gt"]


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("b (1).png", "b (1)"),
        ("b (1)", "b (1)"),
        ("b (1).png (480,480,3) 1", "b (1)"),
        ("c (1,2).PNG", "c (1,2)"),
        ("c (1,2)", "c (1,2)"),
        ("b (480, 480, 3)", "b"),
        ("d.1", "d.1"),
        ("./a.png", "a"),
        (".\\sub\\e.png", "sub/e"),
        ("gt/sub/e.png", "sub/e"),
        ('"{}/gt/a.png"', "a"),
        ("cafe\u0301.png", "caf\u00e9"),
        ("na\u00efve.png", "nai\u0308ve"),
    ],
)
def test_a_listed_name_is_read_as_it_was_meant(tmp_path, monkeypatch, line, name):
    monkeypatch.chdir(tmp_path)
    for encoding in ("utf-8", "utf-16"):
        assert listed(tmp_path, f"{line.format(tmp_path)}\r\n".encode(encoding)) == [name]


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"a (2).png", "lists 'a .2..png'"), (b"a (2)", "lists"), (b"a (1,2).png", "lists"), (b"caf\xe9.png", "UTF-8")],
)
def test_a_listed_name_never_stands_for_another(tmp_path, monkeypatch, content, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        listed(tmp_path, content)


def cut_out(image):
    """Opaque in rows 5 to 40 and from column 11 on, and magenta elsewhere."""
    rgba = np.full((*image.shape[:2], 4), (255, 0, 255, 0), np.uint8)
    rgba[5:41, 11:] = np.dstack([image, np.full(image.shape[:2], 255, np.uint8)])[5:41, 11:]
    return rgba


@pytest.mark.parametrize("cache_mb", [0, 1])
@pytest.mark.parametrize("paired", [False, True])
def test_transparent_pixels_never_become_targets(tmp_path, paired, cache_mb):
    dark = (picture()[::2, ::2] // 2).repeat(2, 0).repeat(2, 1)
    save(tmp_path / "gt/a.png", cut_out(dark))
    save(tmp_path / "lq/a.png", cut_out(dark)[::2, ::2, :3])
    inputs = {"degradation": "bicubic", "zoom": [0.5, 1, 2], "collage": 0.3}
    opt = {"dataroot_gt": tmp_path / "gt", "scale": 2, "gt_size": 16, "cache_mb": cache_mb}
    opt |= {"dataroot_lq": tmp_path / "lq"} if paired else inputs
    dataset = RestorationDataset(opt | {"phase": "train"})
    for item in [*(dataset[0, seed, 16] for seed in range(40)), *RestorationDataset(opt)]:
        assert max(item["gt"].max(), item["lq"].max()) < 0.75
        assert not paired or torch.equal(item["lq"], item["gt"][:, ::2, ::2])


def test_an_image_with_too_little_opaque_is_named_or_skipped(clean, tmp_path):
    save(tmp_path / "gt/a.png", cut_out(picture(20, 20)))
    save(tmp_path / "gt/b.png", np.zeros((48, 48, 4), np.uint8))
    with pytest.raises(InputError, match=r"opaque part of \S+a.png is 9 x 15.*\n.*opaque part of \S+b.png is 0 x 0"):
        RestorationDataset(clean)
    dataset = RestorationDataset(clean | {"skip_small": True, "zoom": [0.5, 1]})
    assert {os.path.basename(dataset[index, 0, 16]["gt_path"]) for index in range(3)} == {"c.png"}


def test_the_opaque_rectangle_is_the_largest():
    for seed in range(30):
        mask = np.random.default_rng(seed).random((6, 7)) < 0.8
        top, left, height, width = opaque_box([Stored(mask[..., None], alpha=mask * np.uint8(255))], 1)
        spans = [(y, Y, x, X) for y, Y in combinations(range(7), 2) for x, X in combinations(range(8), 2)]
        assert mask[top : top + height, left : left + width].all()
        assert height * width == max((Y - y) * (X - x) for y, Y, x, X in spans if mask[y:Y, x:X].all())


def test_inputs_alone_can_be_read(pairs):
    assert set(RestorationDataset({"dataroot_lq": pairs["dataroot_lq"]})[0]) == {"lq", "lq_path"}


def test_sixteen_bits_and_grey_are_kept(tmp_path):
    deep = np.arange(1024, dtype=np.uint16).reshape(32, 32) * 63
    cv2.imwrite(str(tmp_path / "deep.png"), deep)
    opt = {"dataroot_gt": str(tmp_path), "degradation": "camera", "color": "grey"}
    for extra in ({}, {"phase": "train", "gt_size": 32, "uint8": True}):
        item = RestorationDataset(opt | extra)[0]
        torch.testing.assert_close(item["gt"], torch.tensor(deep / 65535).float()[None], atol=1e-7, rtol=0)
        assert item["lq"].shape == (1, 32, 32)


def test_a_target_is_cropped_by_less_than_the_scale_only(pairs, tmp_path):
    save(tmp_path / "gt/a.png", picture(49, 61))
    assert RestorationDataset(pairs)[0]["gt"].shape == (3, 48, 60)
    save(tmp_path / "gt/a.png", picture(96, 120))
    with pytest.raises(InputError, match=r"dataroot_lq: .*a\.png is 30 x 24, but its target is 120 x 96"):
        RestorationDataset(pairs)


@pytest.mark.parametrize("cache_mb", [0, 1])
def test_every_bad_file_is_named_before_training(clean, tmp_path, cache_mb):
    (tmp_path / "gt/Thumbs.db").write_bytes(b"stray")
    (tmp_path / "gt/b.png").write_bytes((tmp_path / "gt/b.png").read_bytes()[:4000])
    save(tmp_path / "gt/tiny.png", picture(8, 8))
    with pytest.raises(InputError) as error:
        RestorationDataset(clean | {"cache_mb": cache_mb})
    damaged, small = str(error.value).splitlines()
    assert "b.png: truncated" in damaged
    assert "tiny.png is 8 x 8, smaller than gt_size 16" in small


def test_names_that_differ_only_in_suffix_are_refused(clean, tmp_path):
    save(tmp_path / "gt/a.bmp", picture())
    with pytest.raises(InputError, match=r"a\.bmp and .*a\.png"):
        RestorationDataset(clean)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gt_size": 15}, "not a multiple"),
        ({"gt_size": None}, "gt_size is missing"),
        ({"gt_size": 64, "skip_small": True}, "smaller than gt_size 64"),
        ({"degradation": None}, "either dataroot_lq or a degradation"),
        ({"degradation": "camera"}, "exactly one 'bicubic'"),
        ({"degradation": "bicubik"}, "did you mean bicubic"),
        ({"degradation": ["bicubic", {"type": "gaussian", "sigm": 5}]}, "did you mean sigma"),
        ({"degradation": ["bicubic", {"type": "camera", "sigma": [9, 1]}]}, "degradation:sigma"),
        ({"dataroot_gt": "absent"}, "dataroot_gt: absent: no such folder"),
        ({"dataroot_gt": None, "sources": [{"datarot_gt": "x"}]}, "did you mean dataroot_gt"),
        ({"use_rot": "maybe"}, "true or false"),
    ],
)
def test_bad_options_are_named(clean, change, message):
    with pytest.raises(InputError, match=message):
        RestorationDataset(clean | change)


def test_paired_patches_stay_aligned_under_augmentation(pairs, tmp_path):
    for seed, name in enumerate("abc"):
        save(tmp_path / f"gt/{name}.png", picture(seed=seed)[::2, ::2].repeat(2, 0).repeat(2, 1))
    switches = dict.fromkeys(("use_hflip", "use_rot", "shuffle_channels"), True)
    dataset = RestorationDataset(pairs | switches | {"phase": "train", "gt_size": [16, 48], "cache_mb": 0.02})
    for seed in range(30):
        size = (16, 48)[seed % 2]
        item = dataset[seed % 3, seed, size]
        assert item["gt"].shape == (3, size, size)
        assert torch.equal(item["lq"], item["gt"][:, ::2, ::2])


def test_all_eight_turns_occur(tmp_path):
    save(tmp_path / "a.png", picture(8, 8))
    opt = {"dataroot_gt": str(tmp_path), "degradation": "gaussian", "phase": "train", "gt_size": 8}
    dataset = RestorationDataset(opt | {"use_hflip": True, "use_rot": True})
    assert len({levels(dataset[0, seed, 8]["gt"]).tobytes() for seed in range(80)}) == 8


def test_a_bicubic_patch_is_a_piece_of_the_reduced_whole_image(clean):
    dataset, whole = RestorationDataset(clean), picture()
    small, compared = pixels.bicubic_down(whole, 2), 0
    for seed in range(60):
        item = dataset[0, seed, 16]
        y, x = np.argwhere((whole == levels(item["gt"])[0, 0]).all(2))[0]
        if y % 2 == x % 2 == 0:
            np.testing.assert_array_equal(levels(item["lq"]), small[y // 2 : y // 2 + 8, x // 2 : x // 2 + 8])
            compared += 1
    assert compared > 5


def test_a_sample_depends_on_its_index_alone(clean):
    opt = clean | {"degradation": ["bicubic", "camera"], "zoom": [0.7, 1, 1.7], "exposure": [0, -2], "by_area": True}
    opt["collage"] = 0.5
    cached = RestorationDataset(opt)
    others = [RestorationDataset(opt | {"cache_mb": 0}), pickle.loads(pickle.dumps(cached))]
    compact = RestorationDataset(opt | {"uint8": True})
    for seed in range(20):
        lq = cached[1, seed, 40]["lq"]
        assert lq.shape == (3, 20, 20)
        assert all(torch.equal(lq, other[1, seed, 40]["lq"]) for other in others)
        assert torch.equal(lq, compact[1, seed, 40]["lq"] / 255)


@pytest.mark.parametrize(("size", "pieces"), [(16, 4), (240, 9)])
def test_a_collage_joins_pieces_of_several_images_of_any_depth(tmp_path, size, pieces):
    for level in range(40):
        flat = np.full((240, 240, 3), level, np.uint8)
        cv2.imwrite(tmp_path / f"{level}.png", flat * np.uint16(257) if level % 2 else flat)
    opt = {"dataroot_gt": str(tmp_path), "degradation": "bicubic", "scale": 2, "phase": "train", "gt_size": size}
    items = [RestorationDataset(opt | {"collage": 1})[0, seed, size] for seed in range(5)]
    assert {(item["lq"].shape[1:], item["gt"].shape[1:]) for item in items} == {((size // 2,) * 2, (size,) * 2)}
    assert max(len(item["gt"].unique()) for item in items) == pieces
    assert all(torch.allclose(255 * item["gt"], (255 * item["gt"]).round(), atol=1e-3) for item in items)


@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_a_collage_of_next_to_no_pixels_has_its_size(clean, size):
    dataset = RestorationDataset(clean | {"degradation": "gaussian", "scale": 1, "collage": 1, "zoom": [0.5, 1, 3]})
    assert {dataset[0, seed, size]["gt"].shape for seed in range(20)} == {(3, size, size)}


def test_a_share_of_the_patches_is_grey_on_both_sides(clean):
    dataset = RestorationDataset(clean | {"degradation": "gaussian", "scale": 1, "grey": 0.3})
    items = [dataset[0, seed, 16] for seed in range(100)]
    lq, gt = ([bool((item[key] == item[key][0]).all()) for item in items] for key in ("lq", "gt"))
    assert lq == gt
    assert 18 < sum(lq) < 42


def test_real_pairs_are_never_collaged(pairs, clean):
    with pytest.raises(InputError, match="need a degradation"):
        RestorationDataset(pairs | {"phase": "train", "gt_size": 16, "collage": 0.5})
    sources = [{"dataroot_gt": clean.pop("dataroot_gt")}, {key: pairs[key] for key in ("dataroot_gt", "dataroot_lq")}]
    mixed = RestorationDataset(clean | {"sources": sources, "collage": 0.5})
    assert [patches.collage for patches in mixed.patches] == [0.5, 0]


def test_the_cache_keeps_to_its_budget(clean):
    (source,) = RestorationDataset(clean | {"cache_mb": 0.02}).sources
    assert source.cached_bytes == 2 * picture().nbytes


def reseed(worker):
    random.seed(worker)
    np.random.seed(worker)


def test_stock_workers_draw_new_patches_in_every_epoch(clean):
    cv2.GaussianBlur(picture(600, 600), (9, 9), 2)  # OpenCV's threads exist when the workers fork
    dataset = RestorationDataset(clean | {"use_rot": True})

    def run():
        seeded = torch.Generator().manual_seed(0)
        loader = DataLoader(dataset, num_workers=1, worker_init_fn=reseed, generator=seeded)
        return [item["gt"].numpy().tobytes() for _ in range(3) for item in loader]

    first = run()
    assert len(set(first)) == 9
    assert first == run()


def test_sources_mix_by_weight_and_small_images_sit_out(pairs, tmp_path):
    save(tmp_path / "other/large.png", picture())
    save(tmp_path / "other/small.png", picture(20, 20))
    sources = [{"dataroot_gt": str(tmp_path / "other"), "weight": 3}, {k: pairs[k] for k in pairs if k != "scale"}]
    opt = {"sources": sources, "degradation": "bicubic", "skip_small": True, "scale": 2, "phase": "train"}
    dataset = RestorationDataset(opt | {"gt_size": [16, 32]})
    drawn = {n: [os.path.basename(dataset[0, seed, n]["gt_path"]) for seed in range(400)] for n in (16, 32)}
    assert set(drawn[16]) - set(drawn[32]) == {"small.png"}
    assert drawn[32].count("large.png") == pytest.approx(300, abs=30)


def test_test_noise_follows_the_images_name_and_the_seed(pairs, tmp_path):
    opt = {"dataroot_gt": pairs["dataroot_gt"], "degradation": "gaussian", "phase": "test"}
    before = RestorationDataset(opt)[2]["lq"]
    (tmp_path / "gt/a.png").unlink()
    assert torch.equal(before, RestorationDataset(opt)[1]["lq"])
    assert not torch.equal(before, RestorationDataset(opt | {"seed": 1})[1]["lq"])
