import numpy as np
import pytest
import torch
import yaml

from crwkv_sr import ops
from crwkv_sr.archs import CRWKV, OmniRWKVSR
from crwkv_sr.checkpoints.loading import load
from crwkv_sr.cli import main
from crwkv_sr.ops import reference

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

from crwkv_sr.export import onnx_forms  # noqa: E402
from crwkv_sr.export.onnx_model import to_onnx, trace  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")  # as the command line does

SMALL = {
    CRWKV: {"dim": 16, "num_blocks": (1, 1, 0, 1), "num_refinement_blocks": 1},
    OmniRWKVSR: {"upscale": 2, "embed_dim": 16, "depths": (1, 1), "head_size": 8, "residual_scale": 1},
}
VARIANTS = [
    (CRWKV, {}),
    (CRWKV, {"shift": "cts+", "shift_in": "crm", "num_fmix_blocks": (1, 0, 0, 0)}),
    (CRWKV, {"shift": "cts-release", "shift_in": "cmix", "inp_channels": 1, "out_channels": 1}),
    (CRWKV, {"shift_in": "none", "out_channels": 1}),
    (OmniRWKVSR, {}),
    (OmniRWKVSR, {"upscale": 3, "bicubic_base": True, "bidirectional": True, "dilation": 2}),
    (OmniRWKVSR, {"upscale": 4, "in_chans": 1, "shift": "quad", "scans": 1, "head_size": 16}),
    (OmniRWKVSR, {"upscale": 1, "shift": "omni", "channel_mix": "mlp", "bicubic_base": True}),
]


def network(kind, **switches):
    """Every parameter is moved off its start value, so that one left out of the export shows."""
    torch.manual_seed(0)
    net = kind(**SMALL[kind] | switches).eval().requires_grad_(False)
    for parameter in net.parameters():
        parameter += torch.randn_like(parameter) * (0.02 if parameter.dim() == 4 else 0.1)
    return net


def runner(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda x: torch.from_numpy(session.run(None, {"image": x.numpy()})[0])


def run_operator(function, *tensors):
    """Traced on another number of tokens than it is run on."""
    stacked = torch.stack(tensors)
    return runner(trace(lambda x: function(*x.unbind()), stacked[:, :, [0] * 37], {2: "tokens"}))(stacked)


@pytest.mark.parametrize(("kind", "switches"), VARIANTS)
def test_onnx_matches_torch_at_any_size_and_batch(kind, switches):
    net = network(kind, **switches)
    model = to_onnx(net)
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""} and not model.functions
    run = runner(model)
    for batch, *size in [(1, 1, 1), (3, 1, 19), (1, 9, 1), (4, 16, 32), (1, 37, 21)]:
        x = torch.rand(batch, net.in_channels, *size)
        with ops.plain():
            torch.testing.assert_close(run(x), net(x), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", SMALL)
def test_onnx_matches_torch_on_a_large_image(kind):
    net, x = network(kind), torch.rand(1, 3, 259, 300)
    torch.testing.assert_close(runner(to_onnx(net))(x), net(x), atol=1e-3, rtol=0)


def test_onnx_finds_the_mean_of_a_bright_flat_picture_of_four_megapixels():
    net = network(OmniRWKVSR, upscale=1, in_chans=1, embed_dim=1, head_size=1, depths=[0])
    x = torch.full((1, 1, 2000, 2000), 0.7)
    with ops.plain():
        torch.testing.assert_close(runner(to_onnx(net))(x), net(x), atol=1e-4, rtol=0)


@pytest.mark.parametrize("strongest", [5, 40, 300])
def test_onnx_bi_wkv_holds_for_a_million_tokens_strong_decay_and_extreme_keys(strongest):
    torch.manual_seed(0)
    tokens, at = 2**20 - 3, torch.tensor([0, 500_001, 2**20 - 4])
    decay, bonus = torch.tensor([-strongest, strongest, 0.1]), torch.randn(3)
    k, v = torch.randn(1, tokens, 3) * torch.tensor([30, 30, 0.01]), torch.rand(1, tokens, 3)
    y = run_operator(lambda k, v: ops.bi_wkv(decay / k.shape[1], bonus / k.shape[1], k, v), k, v)
    expected = reference.bi_wkv(decay / tokens, bonus / tokens, k, v, positions=at)
    assert y.isfinite().all() and reference.relative_error(y[:, at], expected) < 1e-4


@pytest.mark.parametrize("strongest", [40, 300])
@pytest.mark.parametrize("tokens", [1, 2, 31, 33, 64])
def test_onnx_bi_wkv_holds_for_strong_decay_on_a_few_tokens(tokens, strongest):
    torch.manual_seed(0)
    decay, bonus, (k, v) = torch.tensor([-strongest, strongest, 0.1]), torch.randn(3), 5 * torch.randn(2, 2, tokens, 3)
    y = run_operator(lambda k, v: ops.bi_wkv(decay / k.shape[1], bonus / k.shape[1], k, v), k, v)
    assert reference.relative_error(y, reference.bi_wkv(decay / tokens, bonus / tokens, k, v)) < 1e-4


@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize(("mean", "spread"), [(-12, 1), (0, 5), (100, 1)])
def test_onnx_wkv6_holds_at_any_decay(mean, spread, bidirectional):
    torch.manual_seed(0)
    (r, k, v, w), u = torch.randn(4, 2, 150, 2, 4), torch.randn(2, 4)
    inputs = 30 * r, 30 * k, 30 * v, mean + spread * w
    y = run_operator(lambda *xs: ops.wkv6(*xs, u, bidirectional=bidirectional), *inputs)
    assert reference.relative_error(y, reference.wkv6(*inputs, u, bidirectional=bidirectional)) < 2e-4


@pytest.fixture
def checkpoint(tmp_path):
    torch.save({"params_ema": network(OmniRWKVSR, bidirectional=True).state_dict()}, tmp_path / "net.pth")
    return str(tmp_path / "net.pth")


def test_export_writes_each_format(checkpoint, tmp_path):
    for name in ("new/a.safetensors", "new/a.pth", "new/a.onnx"):
        assert main(["export", checkpoint, "-o", str(tmp_path / name)]) == 0
    x = torch.rand(1, 3, 10, 13)
    with torch.no_grad(), ops.plain():
        expected = load(checkpoint)(x)
        assert torch.equal(load(tmp_path / "new/a.safetensors")(x), expected)
        assert torch.equal(load(tmp_path / "new/a.pth")(x), expected)
    np.testing.assert_allclose(runner(onnx.load(tmp_path / "new/a.onnx"))(x), expected, atol=1e-4)


@pytest.mark.parametrize(("kind", "switches"), VARIANTS)
def test_stock_basicsr_loads_a_pth_with_the_options_that_are_printed(kind, switches, tmp_path, capsys):
    models = pytest.importorskip("basicsr.models")
    net, target = network(kind, **switches), str(tmp_path / "a.pth")
    torch.save(net.state_dict(), tmp_path / "bare.pth")
    assert main(["export", str(tmp_path / "bare.pth"), "-o", target]) == 0
    options = yaml.safe_load(capsys.readouterr().out)
    assert options["scale"] == net.upscale
    stock = {"model_type": "SRModel", "num_gpu": 0, "dist": False, "is_train": False}
    loaded = models.build_model(options | stock | {"path": {"pretrain_network_g": target}}).net_g
    x = torch.rand(1, net.in_channels, 10, 13)
    with torch.no_grad(), ops.plain():
        assert torch.equal(loaded(x), net(x))


def test_export_overwrites_only_on_request_and_never_its_model(checkpoint, tmp_path, capsys):
    target = tmp_path / "a.safetensors"
    target.write_text("mine")
    assert main(["export", checkpoint, "-o", str(target)]) == 2
    assert target.read_text() == "mine"
    assert main(["export", checkpoint, "-o", str(target), "--overwrite"]) == 0
    assert main(["export", str(target), "-o", str(target), "--overwrite"]) == 2
    assert main(["export", checkpoint, "-o", str(tmp_path / "a.engine")]) == 2
    exists, itself, suffix = capsys.readouterr().err.splitlines()
    assert "--overwrite" in exists and "the model itself" in itself and ".onnx" in suffix


def test_an_onnx_model_that_disagrees_with_torch_is_not_written(checkpoint, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(onnx_forms, "_MAX_RATE", 0.0)
    assert main(["export", checkpoint, "-o", str(tmp_path / "a.onnx")]) == 2
    assert "differs from torch" in capsys.readouterr().err and not (tmp_path / "a.onnx").exists()
