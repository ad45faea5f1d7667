"""RestorationModel's step, its averaged weights and its loading of weights."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from basicsr.utils.registry import ARCH_REGISTRY, LOSS_REGISTRY
from runs import CRWKV, OMNI, PLAIN_NET, assert_identical, batch, build_model, photo, weights
from safetensors.torch import save_file
from torch import nn

from crwkv_sr.errors import InputError
from crwkv_sr.inference.tiling import self_ensemble, tiled
from crwkv_sr.models import RestorationModel
from crwkv_sr.models.compiling import compile_in_place
from crwkv_sr.training.options import read_options

RECIPES = [f"{net}_{kind}" for net in ("crwkv", "omnirwkvsr") for kind in ("paper", "small", "short")]
SGD = {"type": "SGD", "lr": 1.0}

pytestmark = pytest.mark.usefixtures("workspace")


def stepped(data=None, steps=1, **changes):
    model = build_model(**changes)
    model.feed_data(data or batch())
    for iteration in range(1, steps + 1):
        model.optimize_parameters(iteration)
    return model


def flat(net):
    return torch.cat([parameter.detach().flatten() for parameter in net.parameters()])


def update(data=None, **changes):
    """The change in the weights under one step of SGD at rate 1: the gradient."""
    return flat(stepped(data, train__optim_g=SGD, **changes).net_g) - flat(build_model(**changes).net_g)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_accumulation_gives_the_whole_batchs_gradient(reduction):
    loss = {"type": "L1Loss", "reduction": reduction}
    whole, pieces = (update(batch(5), train__pixel_opt=loss, train__accumulate=count) for count in (1, 3))
    assert (whole - pieces).norm() < 1e-4 * whole.norm()


def test_clipping_bounds_the_gradient():
    assert update().norm() > 0.002
    assert update(train__grad_clip=0.001).norm() == pytest.approx(0.001, rel=1e-2)


def test_channels_last_changes_the_layout_alone():
    assert not build_model(train__channels_last=True).net_g.conv_first.weight.is_contiguous()
    torch.testing.assert_close(update(train__channels_last=True), update())


def test_bytes_are_scaled_to_one():
    as_bytes = {key: (images * 255).byte() for key, images in batch().items()}
    assert_identical(update(as_bytes), update({key: images / 255 for key, images in as_bytes.items()}))


def test_mixup_blends_inputs_and_targets_alike():
    np.random.seed(0)
    share = np.random.beta(1.2, 1.2)
    mixed = {key: (1 - share) * images + share * images.roll(1, 0) for key, images in batch().items()}
    np.random.seed(0)
    torch.testing.assert_close(update(train__mixup=1.2, train__mixup_share=1), update(mixed))
    assert (update(mixed) - update()).abs().max() > 1e-3


def test_mixup_blends_half_of_the_batches():
    model, blended = stepped(train__mixup=1.2), []
    model.forward_backward = lambda lq, *_: blended.append(lq is not model.lq) or ([], torch.zeros(0))
    np.random.seed(0)
    for iteration in range(2, 202):
        model.optimize_parameters(iteration)
    assert 85 < sum(blended) < 115


@pytest.mark.parametrize(("name", "scale"), [("sr-x2", 2), ("denoise", 1)])
def test_the_bundled_models_train_in_float16(name, scale):
    gt = torch.from_numpy(np.array(photo(0))).permute(2, 0, 1)[None] / 255
    data = {"gt": gt, "lq": nn.functional.avg_pool2d(gt, scale) + 0.05 * torch.randn(1, 3, 32 // scale, 32 // scale)}
    changes = {"network_g": None, "path__pretrain_network_g": name, "scale": scale, "train__ema_decay": 0}
    half = build_model(train__amp="float16", train__optim_g=SGD, **changes)
    before = flat(half.net_g)
    half.feed_data(data)
    for iteration in range(1, 9):  # the scaler may skip the first steps
        half.optimize_parameters(iteration)
        if not flat(half.net_g).equal(before):
            break
    assert torch.cosine_similarity(flat(half.net_g) - before, update(data, **changes), 0) > 0.95


def test_a_second_loss_adds_its_gradient():
    fft = {"type": "FFTLoss", "loss_weight": 0.5}
    torch.testing.assert_close(update(train__fft_opt=fft), update() + update(train__fft_opt=fft, train__pixel_opt=None))


@pytest.mark.parametrize(
    ("amp", "dtype"), [("bfloat16", torch.bfloat16), ("float16", torch.float16), ("auto", torch.float32)]
)
def test_autocast_covers_training_but_not_validation(amp, dtype):
    model, seen = build_model(train__amp=amp, train__ema_decay=0, train__optim_g=SGD), []
    before = flat(model.net_g)
    model.net_g.conv_first.register_forward_hook(lambda _, __, output: seen.append(output.dtype))
    model.feed_data(batch())
    model.optimize_parameters(1)
    model.restore(batch()["lq"])
    assert seen == [dtype, torch.float32]
    assert torch.cosine_similarity(flat(model.net_g) - before, update(), 0) > 0.99


def test_the_threads_of_data_parallel_get_the_type_that_was_asked_for(monkeypatch):
    class Threaded(nn.DataParallel):
        """As on several GPUs: a thread gets autocast's state, but the device's default type (here bfloat16)."""

        def forward(self, lq):
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(
                    torch.autocast("cpu", enabled=torch.is_autocast_enabled("cpu"))(self.module), lq
                ).result()

    monkeypatch.setattr(RestorationModel, "model_to_device", lambda _, net: Threaded(net))
    model, seen = build_model(train__amp="float16", train__ema_decay=0), []
    model.net_g.module.conv_first.register_forward_hook(lambda _, __, output: seen.append(output.dtype))
    model.feed_data(batch())
    model.optimize_parameters(1)
    model.restore(batch()["lq"])
    assert (seen, torch.get_autocast_dtype("cpu")) == ([torch.float16, torch.float32], torch.bfloat16)


def test_compile_auto_does_without_a_compiler_that_fails():
    def broken(*_):
        raise RuntimeError("no Triton")

    torch.compiler.reset()
    lenient = build_model()
    with torch.compiler.set_stance(force_backend=broken):
        compile_in_place(lenient.net_g, lenient.device, required=False)
        lenient.feed_data(batch())
        lenient.optimize_parameters(1)
        with pytest.raises(InputError, match="train:compile cannot work here"):
            compile_in_place(lenient.net_g, lenient.device, required=True)
    assert_identical(flat(lenient.net_g), flat(stepped().net_g))


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_recipes_mix_precision_replay_graphs_and_compile_nothing(recipe):
    train = read_options(recipe, is_train=True)["train"]
    assert (train["amp"], train["cuda_graph"], train["compile"]) == ("auto", True, False)


def test_a_float16_overflow_skips_the_step_and_the_scale_is_resumed():
    model = build_model(train__amp="float16")
    model.scaler.load_state_dict(model.scaler.state_dict() | {"scale": 2.0**60})
    before = flat(model.net_g)
    model.feed_data(batch())
    model.optimize_parameters(1)
    assert_identical(flat(model.net_g), before)
    resumed = build_model(train__amp="float16")
    resumed.resume_training(model.training_state())
    assert resumed.scaler.get_scale() == 2.0**59


@pytest.mark.parametrize("network", [OMNI | {"depths": [2, 1]}, PLAIN_NET])
def test_compiling_shares_one_graph_keeps_the_keys_and_spares_validation(network):
    compiled = []

    def backend(graph, _inputs):
        compiled.append(graph)
        return graph

    torch.compiler.reset()
    changes = {"network_g": network, "train__ema_decay": 0, "train__optim_g": SGD}
    with torch.compiler.set_stance(force_backend=backend):
        model = stepped(train__compile=True, **changes)
        model.restore(torch.rand(1, 3, 9, 11))
    assert len(compiled) == 1
    torch.testing.assert_close(model.net_g.state_dict(), stepped(**changes).net_g.state_dict(), rtol=1e-3, atol=1e-4)


def test_the_average_follows_its_formula():
    model = build_model()
    expected = flat(model.net_g)
    model.feed_data(batch())
    for iteration, decay in [(1, 2 / 11), (2, 3 / 12), (1000, 0.9)]:
        model.optimize_parameters(iteration)
        expected = decay * expected + (1 - decay) * flat(model.net_g)
    torch.testing.assert_close(flat(model.net_g_ema), expected)


@pytest.mark.parametrize(("network", "scale"), [(OMNI, 2), (CRWKV, 1)])
def test_validation_never_sees_stale_weights(network, scale):
    model, data = build_model(network_g=network, scale=scale), batch()
    first = model.restore(data["lq"])
    model.feed_data(data if scale == 2 else data | {"lq": data["gt"].flip(3)})
    model.optimize_parameters(1)
    fresh = build_model(network_g=network, scale=scale)
    fresh.net_g_ema.load_state_dict(model.net_g_ema.state_dict())
    assert not model.restore(data["lq"]).equal(first)
    assert_identical(model.restore(data["lq"]), fresh.restore(data["lq"]))


def test_the_average_has_the_running_statistics(monkeypatch):
    class Normalised(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Conv2d(3, 12, 1), nn.BatchNorm2d(12), nn.PixelShuffle(2))

    monkeypatch.setitem(ARCH_REGISTRY._obj_map, "Normalised", Normalised)
    model = stepped(network_g={"type": "Normalised"})
    assert model.net_g[1].running_mean.ne(0).all()
    assert_identical(model.net_g_ema[1].running_mean, model.net_g[1].running_mean)


def test_weights_that_are_not_finite_are_not_saved():
    model = stepped()
    model.net_g.conv_first.bias.data[0] = torch.nan
    with pytest.raises(InputError, match=r"not saving .* holds NaN"):
        model.save(0, 2)
    assert not Path("experiments").exists()


def test_a_nan_gradient_under_a_finite_loss_stops_too(monkeypatch):
    class Kink(nn.Module):
        def forward(self, output, _):
            return (output * 0).sqrt().mean()

    monkeypatch.setitem(LOSS_REGISTRY._obj_map, "Kink", Kink)
    with pytest.raises(InputError, match="grad_norm is nan at iteration 1"):
        stepped(train__pixel_opt={"type": "Kink"})


def test_tiles_and_self_ensemble_apply_to_validation():
    model, lq = build_model(val__tile=16, val__tile_overlap=4, val__self_ensemble=True), torch.rand(1, 3, 20, 30)
    with torch.no_grad():
        expected = tiled(lambda tile: self_ensemble(model.net_g_ema, tile), lq, tile=16, overlap=4)
        assert not expected.equal(model.net_g_ema(lq))
    assert_identical(model.restore(lq), expected)


def test_x4_starts_from_the_body_of_x2():
    small = stepped(network_g=OMNI).net_g.state_dict()
    save_file(small, "x2.safetensors")
    changes = {"network_g": OMNI | {"upscale": 4}, "scale": 4, "path__pretrain_network_g": "x2.safetensors"}
    with pytest.raises(InputError, match=r"x2.safetensors does not fit .* head.bias, head.weight"):
        build_model(**changes)
    large = build_model(path__strict_load_g=False, **changes)
    for net in (large.net_g, large.net_g_ema):
        assert [key for key, value in net.state_dict().items() if not value.equal(small[key])] == [
            "head.weight",
            "head.bias",
        ]


def test_training_needs_no_network_section_beside_our_weights():
    stepped(network_g=OMNI).save(-1, -1)
    model = build_model(network_g=None, path__pretrain_network_g="experiments/run/models/net_g_latest.pth")
    assert model.net_g.training
    assert_identical(model.net_g.state_dict(), weights()["params"])
