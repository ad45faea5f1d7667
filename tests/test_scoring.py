"""`crwkv-sr test`: which weights it scores, its table and its CSV."""

import csv
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from runs import OMNI, PAIRS, PSNR, TEST, refusal, score, state, train, weights, write_options, write_pairs
from safetensors.torch import save_file
from skimage.color import rgb2ycbcr
from skimage.metrics import peak_signal_noise_ratio

from crwkv_sr.training.options import read_options
from crwkv_sr.training.scoring import test

pytestmark = pytest.mark.usefixtures("workspace")

BASELINE = {"network_g": None, "path__pretrain_network_g": None, "val__baseline": True}


def psnr(**changes):
    return test(read_options(write_options(TEST, **changes), is_train=False))[-1].scores["psnr"]


def csv_rows():
    with Path("results/run/scores.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_a_test_scores_what_validation_scored_from_any_layout():
    assert train(val__val_freq=8) == 0
    validated, saved = state()["best"]["held"]["psnr"]["val"], weights()
    assert psnr() == psnr(model_type="SRModel") == validated
    assert psnr(path__param_key_g="params") != validated
    average = saved["params_ema"]
    for layout in ({"params": average}, {"params_ema": average}, {f"module.{k}": v for k, v in average.items()}):
        torch.save(layout, "other.pth")
        assert psnr(path__pretrain_network_g="other.pth") == validated
    save_file(average, "other.safetensors")
    assert psnr(path__pretrain_network_g="other.safetensors") == validated


def test_our_networks_are_rebuilt_from_their_weights(capsys):
    assert train(network_g=OMNI, train__total_iter=1) == 0
    assert psnr(network_g=None) == psnr(network_g=OMNI)
    bicubic = {"type": "RestorationDataset", "dataroot_gt": "gt", "degradation": "bicubic"}
    assert "scale" in refusal(score(network_g=None, scale=4, datasets__test=bicubic), capsys)


def test_a_network_that_is_random_in_whole_or_part_is_never_scored(capsys):
    assert "a test needs weights" in refusal(score(path__pretrain_network_g=None), capsys)
    assert train(train__total_iter=1) == 0
    assert "does not fit" in refusal(score(network_g__num_block=2, path__strict_load_g=False), capsys)
    assert not Path("results").exists()


def test_a_folder_of_another_scale_is_refused(capsys):
    assert "0000.png" in refusal(score(scale=1, **BASELINE), capsys)


def test_one_table_names_its_protocol_and_agrees_with_the_saved_images(capsys):
    assert train(train__total_iter=1) == 0
    write_pairs(Path("more"), ["a.png", "b.png"], 48)
    second = PAIRS | {"name": "more", "dataroot_gt": "more/gt", "dataroot_lq": "more/lq"}
    capsys.readouterr()
    assert score(datasets__test_2=second, val__baseline=True, val__save_img=True) == 0
    shown = capsys.readouterr().out
    table = re.findall(r"^(\w+) +(\w+) +(\d+) +([\d.]+)$", shown, re.MULTILINE)
    assert [row[:3] for row in table] == [
        (name, method, count) for name, count in (("held", "6"), ("more", "2")) for method in ("bicubic", "network")
    ]
    assert "psnr: calculate_psnr on Y (BT.601), 2 border pixels cropped" in shown

    def luma(path):
        return rgb2ycbcr(np.asarray(Image.open(path)))[2:-2, 2:-2, 0]

    expected = {
        f"{n}.png": peak_signal_noise_ratio(
            luma(f"more/gt/{n}.png"), luma(f"results/run/visualization/more/{n}_run.png"), data_range=255
        )
        for n in "ab"
    }
    listed = {
        row["image"]: float(row["psnr"]) for row in csv_rows() if (row["set"], row["method"]) == ("more", "network")
    }
    assert listed == pytest.approx(expected, abs=1e-3)
    assert float(table[-1][-1]) == pytest.approx(np.mean(list(expected.values())), abs=1e-3)


def test_file_names_stay_text_and_apart():
    names = ["=1+1.png", "@sum.png", 'a,"b".png', "größe.1.png", "größe.2.png", "x/0001.png", "y/0001.png"]
    for folder in ("gt/x", "gt/y", "lq/x", "lq/y"):
        Path("odd", folder).mkdir(parents=True)
    write_pairs(Path("odd"), names)
    odd = PAIRS | {"name": "2024", "dataroot_gt": "odd/gt", "dataroot_lq": "odd/lq"}
    assert score(datasets__test=odd, val__save_img=True, **BASELINE) == 0
    assert {row["image"] for row in csv_rows()} == {"'=1+1.png", "'@sum.png", *names[2:]}
    assert {row["set"] for row in csv_rows()} == {"'2024"}
    assert len(list(Path("results/run/visualization").rglob("*.png"))) == len(names)


def test_normalised_data_is_scored_in_its_own_range():
    normalised = psnr(datasets__test__mean=[0.5] * 3, datasets__test__std=[0.5] * 3, **BASELINE)
    assert normalised == pytest.approx(psnr(**BASELINE), abs=0.01)


def test_inputs_alone_are_restored_and_saved():
    assert train(train__total_iter=1) == 0
    inputs = {"name": "mine", "type": "SingleImageDataset", "dataroot_lq": "lq"}
    assert score(datasets__test=inputs, val={"save_img": True, "suffix": "x2"}) == 0
    assert Image.open("results/run/visualization/mine/0005_x2.png").size == (32, 32)


def test_a_border_that_leaves_nothing_is_refused(capsys):
    code = score(val__metrics={"psnr": PSNR | {"crop_border": 16}}, **BASELINE)
    assert "0000.png: crop_border leaves nothing" in refusal(code, capsys)
