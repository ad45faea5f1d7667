import pytest
import torch
from safetensors.torch import save_file

from crwkv_sr.archs import CRWKV, OmniRWKVSR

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
