import pytest
import torch
from safetensors.torch import load_file, save_file

import crwkv_sr
from crwkv_sr.archs import CRWKV, OmniRWKVSR
from crwkv_sr.checkpoints.locating import locate
from crwkv_sr.errors import InputError
from crwkv_sr.export.writing import export

spandrel = pytest.importorskip("spandrel")

from crwkv_sr.inference.spandrel_adapter import install  # noqa: E402


@pytest.mark.parametrize("suffix", [".pth", ".safetensors"])
@pytest.mark.parametrize(
    ("make", "purpose"),
    [
        (lambda: CRWKV(dim=16, num_blocks=(1, 0, 0, 1), num_refinement_blocks=0, shift="quad"), "Restoration"),
        (lambda: OmniRWKVSR(upscale=3, embed_dim=16, depths=(1,), bicubic_base=True), "SR"),
    ],
)
def test_model_loader_detects_and_runs_our_checkpoints(make, purpose, suffix, tmp_path):
    torch.manual_seed(0)
    net, path, x = make().requires_grad_(False), tmp_path / f"net{suffix}", torch.rand(1, 3, 13, 18)
    if suffix == ".pth":
        torch.save({"params": make().state_dict(), "params_ema": net.state_dict()}, path)
    else:
        save_file(net.state_dict(), path)
    install()
    model = spandrel.ModelLoader().load_from_file(path)
    assert (model.architecture.id, model.purpose, model.scale) == (type(net).__name__, purpose, net.upscale)
    expected = net(x).clamp(0, 1)
    torch.testing.assert_close(model(x), expected)
    for dtype in (torch.float16, torch.bfloat16):
        torch.testing.assert_close(model.to(dtype)(x.to(dtype)).float(), expected, atol=0.05, rtol=0)


def test_other_networks_are_left_alone():
    registry = spandrel.ArchRegistry()
    install(registry)
    with pytest.raises(spandrel.UnsupportedModelError):
        registry.load({"stem.weight": torch.zeros(3), "head.weight": torch.zeros(3), "body_conv.weight": torch.ones(1)})


def test_the_denoiser_does_its_own_tiles():
    install()
    denoiser, enlarger = (spandrel.ModelLoader().load_from_file(locate(name)) for name in ("denoise", "sr-x2"))
    assert (denoiser.tiling, enlarger.tiling) == (spandrel.ModelTiling.INTERNAL, spandrel.ModelTiling.SUPPORTED)


def test_what_load_refuses_or_normalises_is_refused_or_normalised(tmp_path):
    install()
    net, x, path = OmniRWKVSR(upscale=2, embed_dim=16, depths=(1,)), torch.rand(1, 3, 6, 7), tmp_path / "net.pth"
    torch.save({"params": net.state_dict(), "normalisation": {"mean": [0.5], "std": [1000.0]}}, path)
    expected = crwkv_sr.load(path)(x).clamp(0, 1)
    torch.testing.assert_close(spandrel.ModelLoader().load_from_file(path)(x), expected)
    export(crwkv_sr.load(path), tmp_path / "net.safetensors")  # ComfyUI reads a file by itself
    parted = spandrel.ModelLoader().load_from_state_dict(load_file(tmp_path / "net.safetensors"))
    torch.testing.assert_close(parted(x), expected)

    export(net, path, network={"type": "Absent"})
    with pytest.raises(InputError, match="Absent"):
        spandrel.ModelLoader().load_from_state_dict(torch.load(path)["params"])
    with pytest.raises(InputError, match="NaN"):
        spandrel.ModelLoader().load_from_state_dict(net.state_dict() | {"stem.bias": torch.full((16,), torch.nan)})
