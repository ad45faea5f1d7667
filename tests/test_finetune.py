"""`crwkv-sr finetune`."""

import os
import re
import signal
from pathlib import Path

import cv2
import numpy as np
import pytest
import skimage.data
import torch
import yaml
from PIL import Image, ImageFilter
from runs import OMNI, assert_identical, photo, refusal

import crwkv_sr
from crwkv_sr.archs import CRWKV, OmniRWKVSR
from crwkv_sr.checkpoints.loading import description_of
from crwkv_sr.checkpoints.reading import read
from crwkv_sr.cli import main
from crwkv_sr.export.writing import export
from crwkv_sr.models import RestorationModel
from crwkv_sr.training import finetuning_data
from crwkv_sr.training.finetuning import finetune
from crwkv_sr.training.finetuning_plan import usual_degradation


@pytest.fixture(autouse=True)
def start(workspace):
    torch.manual_seed(0)
    network = OmniRWKVSR(**{key: value for key, value in OMNI.items() if key != "type"})
    torch.save({"params": network.state_dict()}, "start.pth")


def tune(*flags, model="start.pth", gt="gt", out="out", steps=2):
    return main(["finetune", model, gt, "-o", out, "--steps", str(steps), *flags])


def loaded(path):
    return dict(crwkv_sr.load(path).state_dict())


def options(out="out"):
    return yaml.safe_load(Path(out, "finetune.yml").read_text("utf-8"))


def test_a_bundled_model_learns_an_unfamiliar_blur(capsys):
    def pair(pixels):
        return Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(2)).reduce(2), Image.fromarray(pixels)

    for index in range(6):
        for side, image in zip(("lq", "gt"), pair(skimage.data.astronaut()[index * 70 :][:96, 180:276]), strict=True):
            image.save(f"{side}/{index:04d}.png")
    assert tune("--lq", "lq", model="sr-x2", steps=15) == 0
    before, after = map(float, re.search(r"(\S+) dB before, (\S+) dB after", capsys.readouterr().out).groups())
    assert after > before
    lq, gt = map(np.array, pair(skimage.data.coffee()[40:136, 200:296]))
    old, new = (cv2.PSNR(crwkv_sr.restore(crwkv_sr.load(name), lq), gt) for name in ("sr-x2", "out/finetuned.pth"))
    assert new > old + 0.05


@pytest.mark.usefixtures("small_vgg")
def test_a_sharp_model_is_tuned_against_a_critic_and_judged_by_dists(capsys):
    pytest.importorskip("DISTS_pytorch")
    export(crwkv_sr.load("start.pth"), "sharp.pth", adversarial=True)
    assert tune(model="sharp.pth", steps=5) == 0
    assert "DISTS (lower is better) on 1 held out" in capsys.readouterr().out
    assert (options()["network_d"]["type"], next(iter(options()["val"]["metrics"]))) == ("FeatureCritic", "dists")
    assert description_of(crwkv_sr.load("out/finetuned.pth")).adversarial
    assert tune("--no-sharp", model="sharp.pth", out="faithful") == 0
    assert "network_d" not in options("faithful")


def test_weights_that_get_worse_are_not_handed_back(monkeypatch, capsys):
    def spoil(model, _):
        model.net_g_ema.head.bias.data += 1
        model.log_dict = {"l_pix": 0.0}

    monkeypatch.setattr(RestorationModel, "optimize_parameters", spoil)
    assert tune() == 0
    assert "no gain" in capsys.readouterr().out
    assert_identical(loaded("out/finetuned.pth"), loaded("start.pth"))


def test_ctrl_c_saves_the_same_command_continues_and_train_takes_over(monkeypatch, capsys):
    assert tune(out="unbroken", steps=4) == 0
    step = RestorationModel.optimize_parameters

    def interrupted(model, iteration):
        if iteration == 2:
            os.kill(os.getpid(), signal.SIGINT)
        step(model, iteration)

    monkeypatch.setattr(RestorationModel, "optimize_parameters", interrupted)
    with pytest.raises(SystemExit, match="130"):
        tune(steps=4)
    assert "the same command continues" in capsys.readouterr().out
    assert tune(steps=4) == 0
    assert_identical(loaded("out/finetuned.pth"), loaded("unbroken/finetuned.pth"))

    assert "4 steps already" in refusal(tune(steps=3), capsys)
    assert tune(steps=5) == 0
    assert main(["train", "-opt", "out/finetune.yml", "--auto_resume", "--force_yml", "train:total_iter=6"]) == 0
    assert "Resuming after iteration 5" in capsys.readouterr().out


def test_held_out_photos_are_never_trained_on_even_in_pieces():
    assert main(["prepare", "gt", "-o", "packed", "--crop", "24", "--step", "8"]) == 0
    assert tune(gt="packed/gt.lmdb") == 0
    trained = Path("out/trained_on.txt").read_text().split()
    (held,) = {f"{index:04d}" for index in range(6)} - {name[:4] for name in trained}
    whole = np.array(Image.open(f"gt/{held}.png"))
    pieces = {whole[y : y + 24, x : x + 24].tobytes() for y in (0, 8) for x in (0, 8)}
    assert {Image.open(path).tobytes() for path in Path("out/held_out/gt").iterdir()} == pieces


def test_pictures_beyond_the_cache_are_cut_into_aligned_pieces(monkeypatch):
    monkeypatch.setattr(finetuning_data, "CACHE_MB", 0)
    monkeypatch.setattr(finetuning_data, "_PIECE", 8)
    assert tune("--lq", "lq") == 0
    assert options()["datasets"]["train"]["dataroot_gt"] == str(Path("out/pieces/gt").resolve())
    pieces = list(Path("out/pieces/gt").iterdir())
    assert len({path.read_bytes() for path in pieces}) == 5 * 4
    for path in pieces:
        assert Image.open(path).reduce(2).tobytes() == Image.open(f"out/pieces/lq/{path.name}").tobytes()


def test_a_grey_denoiser_small_pictures_and_a_file_as_the_output():
    network = CRWKV(inp_channels=1, out_channels=1, dim=16, num_blocks=[1, 0, 0, 0], num_refinement_blocks=0)
    torch.save(network.state_dict(), "grey.pth")
    photo(0, 4).save("gt/icon.png")
    outcome = finetune("grey.pth", "gt", "mine.safetensors", degradation={"type": "gaussian", "sigma": 15}, steps=3)
    assert outcome.after > outcome.before
    assert crwkv_sr.load("mine.safetensors").in_channels == 1
    assert options("mine_run")["datasets"]["train"]["gt_size"] == 32


def test_nothing_of_the_users_is_overwritten_or_mixed_up(capsys):
    before = Path("start.pth").read_bytes()
    assert "exists" in refusal(tune(out="start.pth"), capsys)
    assert "among the pictures" in refusal(tune(out="gt/out"), capsys)
    assert "holds other files" in refusal(tune(out="lq"), capsys)
    assert "did you mean gaussian" in refusal(tune("--degradation", "gausian"), capsys)
    assert not Path("out").exists()
    Path("one").mkdir()
    photo(0).save("one/a.png")
    assert "two pictures" in refusal(tune(gt="one"), capsys)
    assert tune() == 0
    assert "MODEL changed" in refusal(tune(model="out/finetuned.pth"), capsys)
    assert "dataroot_lq added, degradation removed" in refusal(tune("--lq", "lq"), capsys)
    assert Path("start.pth").read_bytes() == before


def test_a_run_of_other_pictures_weights_or_options_is_refused_with_what_changed(capsys):
    assert tune() == 0
    kept = {name: Path(name).read_bytes() for name in ("gt/0001.png", "start.pth", "out/finetune.yml")}
    photo(9).save("gt/0001.png"), photo(8).save("gt/new.png")
    torch.save(OmniRWKVSR(upscale=2, embed_dim=16, depths=[1]).state_dict(), "start.pth")
    Path("out/finetune.yml").write_bytes(kept["out/finetune.yml"].replace(b"lr: 0.001", b"lr: 0.01"))
    message = refusal(tune(steps=4), capsys)
    assert "0001.png changed, new.png added" in message and "start.pth changed" in message
    assert "train:optim_g:lr changed" in message

    Path("gt/new.png").unlink()
    for name, content in kept.items():
        Path(name).write_bytes(content)
    assert tune(steps=3) == 0
    Path("out/made_from.json").unlink()
    assert "no record" in refusal(tune(steps=3), capsys)
    Path("out/made_from.json").touch()
    assert tune(steps=3) == 0


@pytest.mark.parametrize("name", [" {}.png", "two\nlines{}.png", os.fsdecode(b"caf\xe9{}.png")])
def test_any_name_of_a_picture_is_read_back(name):
    Path("odd").mkdir()
    for index in range(3):
        photo(index).save(Path("odd", name.format(index)), "PNG")
    assert tune(gt="odd", steps=1) == 0
    assert len(Path("out/trained_on.txt").read_text().splitlines()) == 2


@pytest.mark.parametrize(("name", "kind"), [("photo-x2", "photo"), ("sr-x2", "bicubic")])
def test_inputs_are_made_as_the_models_were_whatever_its_file_is_called(name, kind):
    net = crwkv_sr.load(name)
    export(net, "denoise.safetensors", degradation={"type": kind})
    assert usual_degradation(crwkv_sr.load("denoise.safetensors")) == {"type": kind}
    torch.save(net.state_dict(), "undescribed.pth")
    assert usual_degradation(crwkv_sr.load("undescribed.pth")) == kind


def test_the_result_keeps_the_degradation_and_the_normalisation():
    stated = {"degradation": {"type": "photo", "blur": 0.3}, "normalisation": {"mean": [0.5], "std": [0.25]}}
    export(crwkv_sr.load("start.pth"), "normal.pth", **stated)
    assert tune(model="normal.pth") == 0
    for weights in ("out/finetuned.pth", "out/run/models/net_g_latest.pth"):
        about = read(weights).description
        assert {key: getattr(about, key) for key in stated} == stated
