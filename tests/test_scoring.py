"""`crwkv-sr test`: which weights it scores, its table and its CSV."""

import csv
import re
from pathlib import Path

import basicsr
import cv2
import numpy as np
import pytest
import torch
from basicsr.metrics import calculate_metric
from basicsr.utils.matlab_functions import imresize
from PIL import Image
from runs import OMNI, PAIRS, PLAIN_NET, PSNR, TEST, refusal, score, state, train, weights, write_options, write_pairs
from safetensors.torch import save_file
from skimage.color import rgb2ycbcr
from skimage.metrics import peak_signal_noise_ratio

from crwkv_sr.checkpoints.locating import short_names
from crwkv_sr.metrics import enlarge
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
    normalised = psnr(datasets__test__mean=[0.5] * 3, datasets__test__std=0.5, **BASELINE)
    assert normalised == pytest.approx(psnr(**BASELINE), abs=0.01)


def test_inputs_alone_are_restored_and_saved():
    assert train(train__total_iter=1) == 0
    inputs = {"name": "mine", "type": "SingleImageDataset", "dataroot_lq": "lq"}
    assert score(datasets__test=inputs, val={"save_img": True, "suffix": "x2"}) == 0
    assert Image.open("results/run/visualization/mine/0005_x2.png").size == (32, 32)


def test_a_border_that_leaves_nothing_is_refused(capsys):
    code = score(val__metrics={"psnr": PSNR | {"crop_border": 16}}, **BASELINE)
    assert "0000.png: crop_border leaves nothing" in refusal(code, capsys)


def test_several_checkpoints_stand_in_one_table_and_score_as_each_does_alone(capsys):
    assert train(train__total_iter=1) == train(name="omni", network_g=OMNI, train__total_iter=1) == 0
    plain, omni = (f"experiments/{name}/models/net_g_latest.pth" for name in ("run", "omni"))
    alone = [psnr(**BASELINE), psnr(), psnr(network_g=None, path__pretrain_network_g=omni)]
    assert score("-m", plain, omni, "-m", "sr-x2", val__baseline=True, val__save_img=True) == 0
    table = re.findall(r"^held +(\S+) +6 +([\d.]+)$", capsys.readouterr().out.rpartition("Output")[2], re.MULTILINE)
    assert [name for name, _ in table] == ["bicubic", "run", "omni", "sr-x2"]
    assert [float(value) for _, value in table[:3]] == pytest.approx(alone, abs=1e-4)
    assert len(csv_rows()) == 4 * 6 and len(list(Path("results/run/visualization").rglob("*.png"))) == 3 * 6


@pytest.mark.parametrize(
    ("paths", "names"),
    [
        (["x/a.pth", "x/b.pth", "x/a.pth"], ["a", "b"]),
        (["a.pth", "a.safetensors"], ["a.pth", "a.safetensors"]),
        (["x/y/a.pth", "y/x/a.pth"], ["x/y/a.pth", "y/x/a.pth"]),
        (["x/bicubic.pth"], ["x/bicubic.pth"]),
    ],
)
def test_every_checkpoint_has_a_name_of_its_own(paths, names):
    assert list(short_names(paths, ["bicubic"])) == names


def test_a_checkpoint_of_another_scale_is_named_before_anything_is_written(capsys):
    assert "sr-x4: " in refusal(score("-m", "sr-x2", "sr-x4"), capsys)
    assert "absent.pth: no such" in refusal(score("-m", "sr-x2", "absent.pth"), capsys)
    assert not Path("results").exists()


@pytest.mark.filterwarnings("ignore")
def test_a_network_that_spandrel_knows_scores_as_spandrel_runs_it(capsys):
    spandrel = pytest.importorskip("spandrel")
    from spandrel.architectures.SwinIR import SwinIR

    sizes = {"embed_dim": 12, "depths": [2], "num_heads": [2], "window_size": 8}
    torch.save(
        {"epoch": 3, "state_dict": SwinIR(upscale=2, upsampler="pixelshuffledirect", **sizes).state_dict()}, "s.pth"
    )
    write_pairs(Path("odd"), ["a.png"], 26)  # which needs padding
    odd = PAIRS | {"name": "odd", "dataroot_gt": "odd/gt", "dataroot_lq": "odd/lq"}
    assert score("-m", "s.pth", datasets__test=odd, val__save_img=True) == 0
    assert "SwinIR of" in capsys.readouterr().out
    small = torch.from_numpy(np.array(Image.open("odd/lq/a.png"))).permute(2, 0, 1)[None] / 255
    expected = (spandrel.ModelLoader().load_from_file("s.pth")(small)[0].permute(1, 2, 0) * 255).round()
    np.testing.assert_allclose(Image.open("results/run/visualization/odd/a_s.png"), expected, atol=1)
    listed = float(csv_rows()[0]["psnr"])
    assert psnr(network_g=None, path__pretrain_network_g="s.pth", datasets__test=odd) == listed

    assert "0..1" in refusal(score("-m", "s.pth", datasets__test__mean=0.5), capsys)
    torch.save({"params": {"weight": torch.ones(3)}}, "unknown.pth")
    assert "unknown.pth: these are not the weights" in refusal(score("-m", "unknown.pth"), capsys)


def test_unrounded_scores_are_of_the_output_as_it_is(capsys):
    assert train(train__total_iter=1) == 0
    metrics = {"psnr": {"type": "calculate_psnr"}}
    net = basicsr.build_network(PLAIN_NET)
    net.load_state_dict(weights()["params_ema"])
    expected = []
    for file in sorted(Path("gt").iterdir()):
        small, clean = (np.array(Image.open(Path(side, file.name)), np.float32) / 255 for side in ("lq", "gt"))
        output = net(torch.from_numpy(small).permute(2, 0, 1)[None])[0].permute(1, 2, 0).detach().numpy()
        expected.append(-10 * np.log10(np.mean((output - clean) ** 2)))
    assert psnr(val__metrics=metrics, val__round=False) == pytest.approx(np.mean(expected), abs=1e-4)
    assert "not rounded" in capsys.readouterr().out
    assert psnr(val__metrics=metrics) != pytest.approx(np.mean(expected), abs=1e-3)


@pytest.mark.parametrize("color", ["rgb", "grey"])
def test_the_faster_steps_give_basicsrs_own_scores(color):
    write_pairs(Path("tall"), ["a.png"], 150)
    metrics = {
        f"{kind}{on_y}": {"type": f"calculate_{kind}", "crop_border": 3, "test_y_channel": on_y}
        for kind in ("psnr", "ssim")
        for on_y in (False, True)
    }
    tall = PAIRS | {"dataroot_gt": "tall/gt", "dataroot_lq": "tall/lq", "color": color}
    changes = BASELINE | {"datasets__test": tall, "val__metrics": metrics, "val__save_img": True}
    (row,) = test(read_options(write_options(TEST, **changes), is_train=False))
    result, clean = cv2.imread("results/run/visualization/test/a_bicubic.png", -1), cv2.imread("tall/gt/a.png")
    images = {"img": result, "img2": clean if color == "rgb" else cv2.cvtColor(clean, cv2.COLOR_BGR2GRAY)}
    assert row.scores == pytest.approx({k: calculate_metric(images, m) for k, m in metrics.items()}, abs=1e-9)


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_the_baseline_is_matlabs_bicubic(scale):
    small = torch.rand(3, 9, 14, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(enlarge(small[None], scale)[0], imresize(small, scale))
