"""Other people's checkpoints through spandrel, and models on the Hugging Face Hub."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import crwkv_sr
from crwkv_sr.checkpoints.bundled import BUNDLED
from crwkv_sr.cli import main
from crwkv_sr.errors import InputError

spandrel = pytest.importorskip("spandrel")

PAGE = (Path(__file__).parents[1] / "docs/own-networks.md").read_text("utf-8")


@pytest.fixture(autouse=True)
def swinir(tmp_path, monkeypatch):
    from spandrel.architectures.SwinIR import SwinIR

    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    net = SwinIR(embed_dim=12, depths=[2], num_heads=[2], window_size=8, upscale=4, upsampler="pixelshuffledirect")
    torch.save({"state_dict": net.state_dict()}, "SwinIR_x4.pth")


def test_restore_gives_spandrels_result_and_keeps_to_its_limits():
    image = torch.rand(1, 3, 9, 21)  # under SwinIR's least size
    expected = spandrel.ModelLoader().load_from_file("SwinIR_x4.pth")(image)
    torch.testing.assert_close(crwkv_sr.restore("SwinIR_x4.pth", image), expected, atol=1e-5, rtol=0)
    with pytest.raises(InputError, match="float16"):
        crwkv_sr.restore("SwinIR_x4.pth", image, precision="float16")


def test_the_manuals_commands_restore_tune_and_export_it():
    pytest.importorskip("basicsr"), pytest.importorskip("onnxruntime")
    Path("photos").mkdir()
    for name, pixels in zip("ab", np.random.default_rng(0).integers(256, size=(2, 32, 40, 3)), strict=True):
        Image.fromarray(pixels.astype(np.uint8)).save(f"photos/{name}.png")
    for line in re.search(r"(?ms)^```sh\n(.*?)^```", PAGE)[1].splitlines():
        assert main([*shlex.split(line)[1:], *["--steps", "2"] * ("finetune " in line)]) == 0, line
    assert Image.open("large/a.png").size == (160, 128)
    start, tuned = (
        spandrel.ModelLoader().load_from_file(path) for path in ("SwinIR_x4.pth", "tuned/run/models/net_g_latest.pth")
    )
    assert tuned.architecture.id == "SwinIR"
    assert not torch.equal(start.model.conv_first.weight, tuned.model.conv_first.weight)


def test_onnx_pads_a_network_to_its_multiple_at_any_size():
    pytest.importorskip("onnxruntime")
    from spandrel.architectures.ESRGAN import ESRGAN

    torch.save(ESRGAN(in_nc=12, num_filters=8, num_blocks=1, shuffle_factor=2).state_dict(), "x2.pth")
    assert crwkv_sr.load("x2.pth").sizes.multiple > 1
    assert main(["export", "x2.pth", "-o", "x2.onnx"]) == 0  # which compares it with torch at two other sizes


def test_a_model_on_the_hub_comes_through_its_client(monkeypatch):
    asked = []

    def download(repo, name, revision):
        asked.append((repo, name, revision))
        if name == "absent.pth":
            raise RuntimeError("404 Client Error.\n\nEntry Not Found")
        return shutil.copy(BUNDLED["sr-x3"].path, Path("blob").absolute())

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert crwkv_sr.load("hf://lab/zoo@v2/x3/net.safetensors").upscale == 3
    assert main(["export", "hf://lab/zoo/net.safetensors", "-o", "a.pth"]) == 0
    assert asked == [("lab/zoo", "x3/net.safetensors", "v2"), ("lab/zoo", "net.safetensors", None)]
    for address, words in (("hf://lab/zoo/absent.pth", "Error. Entry Not Found"), ("hf://lab/zoo", "OWNER/REPO/FILE")):
        with pytest.raises(InputError, match=words):
            crwkv_sr.load(address)
