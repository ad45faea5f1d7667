"""Training against a critic, and the losses that go with it."""

import copy
import shutil
from pathlib import Path
from types import SimpleNamespace

import basicsr
import pytest
import torch
from basicsr.models.srgan_model import SRGANModel
from basicsr.utils.registry import ARCH_REGISTRY
from runs import CRITIC, GAN, TRAIN, assert_identical, batch, build_model, refusal, train, weights, write_options
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional as F

from crwkv_sr.errors import InputError
from crwkv_sr.losses import FeatureCritic, FeatureLoss, GridLoss, ToneLoss, vgg
from crwkv_sr.models.objective import jittered, saturated, sharpened

STOCK = {key: value for key, value in GAN.items() if key != "model_type"}
PATCHES = {"datasets__train__gt_size": 24, "datasets__train__batch_size_per_gpu": 2}
AMPS = (False, "bfloat16", "float16")
SGD = {"type": "SGD", "lr": 0.1}

pytestmark = pytest.mark.usefixtures("workspace", "small_vgg")


def flat(net):
    return torch.cat([parameter.detach().flatten() for parameter in net.parameters()])


def stepped(steps=1, side=24, **changes):
    model = build_model(**changes)
    model.feed_data(batch(side=side))
    for iteration in range(1, steps + 1):
        model.optimize_parameters(iteration)
    return model


class Judge(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Conv2d(4, 1, 3))


@pytest.mark.parametrize("kind", ["vanilla", "lsgan", "hinge", "wgan_softplus"])
def test_the_steps_are_those_of_basicsrs_srgan(kind, monkeypatch):
    monkeypatch.setitem(ARCH_REGISTRY._obj_map, "Judge", Judge)
    changes = STOCK | {"network_d": {"type": "Judge"}, "train__gan_opt__gan_type": kind, "train__ema_decay": 0}
    changes |= {"train__optim_g": SGD, "train__optim_d": SGD, "train__net_d_iters": 2, "train__net_d_init_iters": 2}
    ours, stock = stepped(6, train__accumulate=2, **changes), stepped(6, model_type="SRGANModel", **changes)
    assert isinstance(stock, SRGANModel)
    for name in ("net_g", "net_d"):
        start = flat(getattr(build_model(**changes), name))
        moved, expected = (flat(getattr(model, name)) - start for model in (ours, stock))
        assert 0 < (moved - expected).norm() + 1e-12 < 1e-3 * expected.norm()
    for name in ("l_g_gan", "l_d_real", "l_d_fake", "out_d_real", "out_d_fake"):
        assert ours.log_dict[name] == pytest.approx(stock.log_dict[name], abs=1e-5)


@pytest.mark.parametrize(
    ("changes", "side"),
    [
        (CRITIC, 27 * 2),
        (STOCK, 24),
        (STOCK | {"network_d": {"type": "VGGStyleDiscriminator", "num_in_ch": 3, "num_feat": 1}}, 128),
    ],
)
def test_both_networks_learn_in_bfloat16(changes, side):
    model, start = stepped(side=side, train__amp="bfloat16", **changes), build_model(**changes)
    assert not flat(model.net_g).equal(flat(start.net_g))
    assert not flat(model.net_d).equal(flat(start.net_d))


def test_basicsrs_perceptual_loss_and_a_critic_at_two_scales_train_in_either_half_precision(small_vgg, monkeypatch):
    class TwoScales(Judge):
        def forward(self, images):
            return [Judge.forward(self, images), [Judge.forward(self, images[..., ::2, ::2])]]

    monkeypatch.setitem(ARCH_REGISTRY._obj_map, "TwoScales", TwoScales)
    monkeypatch.setattr("torchvision.models.vgg.vgg16", lambda **_: SimpleNamespace(features=small_vgg))
    loss = {"type": "PerceptualLoss", "vgg_type": "vgg16", "layer_weights": {"conv2_2": 1}, "style_weight": 1}
    changes = STOCK | {"network_d": {"type": "TwoScales"}, "train__gan_opt__type": "MultiScaleGANLoss"}
    logs = [stepped(train__perceptual_opt=loss, train__amp=amp, **changes).log_dict for amp in AMPS]
    for name in ("l_percep", "l_style", "l_g_gan", "l_d_real", "l_d_fake"):
        assert [log[name] for log in logs] == pytest.approx([logs[0][name]] * 3, rel=0.1)


def test_the_critics_pull_rises_over_its_warm_up():
    changes = STOCK | {"train__optim_g__lr": 0, "train__optim_d__lr": 0, "train__net_d_init_iters": 1}
    for steps, share in (1, 0), (2, 0.25), (6, 1):
        ramped, full = (stepped(steps, train__gan_warmup_iter=n, **changes).log_dict["l_g_gan"] for n in (4, 0))
        assert ramped == pytest.approx(share * full)


def test_the_loss_and_the_critic_share_one_pass_through_vgg():
    passes = []
    vgg._stages(torch.device("cpu"), torch.float32)[0].register_forward_hook(lambda *_: passes.append(1))
    stepped(**CRITIC)
    assert len(passes) == 2  # the output and the target


def test_a_stopped_run_resumes_to_the_unbroken_runs_weights():
    changes = CRITIC | PATCHES | {"train__optim_g__type": "Muon", "train__amp": "bfloat16", "train__total_iter": 10}
    assert train(name="unbroken", **changes) == 0
    shutil.copytree("experiments/unbroken", "experiments/run")
    for iteration in (8, 10):
        Path(f"experiments/run/training_states/{iteration}.state").unlink()
    Path("experiments/run/models/net_d_latest.pth").unlink()
    assert train("--auto_resume", **changes) == 0
    for label in "gd":
        assert_identical(weights(label=label)["params"], weights("unbroken", label=label)["params"])
    assert_identical(weights()["params_ema"], weights("unbroken")["params_ema"])


@pytest.mark.parametrize("model", ["RestorationModel", "ESRGANModel"])
def test_the_critic_and_the_loss_work_under_basicsrs_own_pipeline(model, monkeypatch):
    changes = {"datasets": {"train": TRAIN["datasets"]["train"]}, "val": None} | STOCK | PATCHES
    changes |= {key: CRITIC[key] for key in ("network_d", "train__perceptual_opt")}
    file = write_options(model_type=model, **changes, train__optim_d__betas=[0.5, 0.99])
    monkeypatch.setattr("sys.argv", ["basicsr", "-opt", file])
    basicsr.train_pipeline(str(Path.cwd()))
    early, late = (weights(iteration=iteration, label="d")["params"]["stem.0.bias"] for iteration in (4, 8))
    assert not early.equal(late)


def test_a_critic_cannot_join_a_run_halfway_but_can_start_from_weights(capsys):
    assert train(train__total_iter=4) == 0
    assert "cannot resume with Adam, Adam" in refusal(train("--auto_resume", **STOCK), capsys)
    critic = stepped(**STOCK).net_d.state_dict()
    save_file(critic, "critic.safetensors")
    assert_identical(build_model(path__pretrain_network_d="critic.safetensors", **STOCK).net_d.state_dict(), critic)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (STOCK | {"train__optim_d": None}, "train:optim_d is missing"),
        (STOCK | {"network_d": None}, "network_d is missing"),
        ({"train__net_d_init_iters": 5}, "network_d is missing"),
        (STOCK | {"network_d__num_faet": 2}, "network_d:num_faet is not an option; did you mean num_feat"),
        (STOCK | {"network_d__type": "VGGStyleDiscriminator"}, "network_d: Input size"),
        (STOCK | {"train__gan_opt": {"type": "L1Loss"}}, "train:gan_opt"),
        ({"train__losses": {"tone": {"type": "ToneLoss", "peroid": 2}}}, "train:losses:tone:peroid is not an option"),
        ({"train__losses": {"pix": {"type": "MSELoss"}}}, "train:losses:pix needs another name"),
        ({"train__jitter": 16}, "train:jitter leaves nothing"),
        (CRITIC, "VGG-16 takes RGB or grey of 16 pixels or more"),
        ({"train__saturate": True, "datasets__train__mean": 0.5}, "train:saturate needs black at 0"),
    ],
)
def test_options_that_do_not_go_together_are_refused(changes, words, capsys):
    assert words in refusal(train(**changes), capsys)
    assert not Path("experiments").exists()


def test_vgg_comes_from_the_hub_and_a_failed_download_is_told(monkeypatch):
    def unreachable(*_):
        raise OSError("offline")

    save_file({"features.0.bias": torch.ones(2), "head.fc.bias": torch.ones(3)}, "vgg.safetensors")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_: "vgg.safetensors")
    assert_identical(vgg.vgg16_weights.__wrapped__(), {"0.bias": torch.ones(2)})
    monkeypatch.setattr("huggingface_hub.hf_hub_download", unreachable)
    with pytest.raises(InputError, match=r"cannot fetch VGG-16 \(timm/vgg16.tv_in1k\).*offline"):
        vgg.vgg16_weights.__wrapped__()


def test_the_feature_loss_follows_its_formula(small_vgg):
    a, b = torch.rand(2, 2, 1, 16, 20)

    def unit(images, end):
        x = copy.deepcopy(small_vgg)[:end]((images.repeat(1, 3, 1, 1) - 0.45) / 0.226)
        return x / (x.norm(dim=1, keepdim=True) + 0.01)

    expected = sum((unit(a, end) - unit(b, end)).square().sum(1).mean() for end in (4, 9, 16, 23, 30))
    torch.testing.assert_close(FeatureLoss(loss_weight=2)(a, b), (2 * expected, None))


def test_the_critic_takes_any_size_and_grey_and_saves_no_vgg():
    critic = FeatureCritic(num_in_ch=1, num_feat=2)
    assert critic(torch.rand(2, 1, 19, 26)).shape == (2, 5, 9, 13)
    assert {key.partition(".")[0] for key in critic.state_dict()} == {"stem", "downs", "ups", "pixels", "heads"}


def test_tone_and_grid_each_see_their_own_flaw_alone():
    target = torch.rand(1, 3, 34, 34)
    brighter, chequered = target + 0.1, target + torch.tensor([[0.1, -0.1], [-0.1, 0.1]]).repeat(17, 17)
    found = [loss(flawed, target).item() for loss in (ToneLoss(), GridLoss()) for flawed in (brighter, chequered)]
    assert found == pytest.approx([0.1, 0, 0, 0.1], abs=4e-4)


def test_sharpening_steepens_an_edge_and_keeps_flat_areas_and_the_range():
    images = torch.tensor([0.0, 0.3, 0.7, 1.0]).repeat_interleave(8).expand(1, 3, 8, 32)
    row = sharpened(images, 0.3)[0, 0, 0]
    assert row[16] - row[15] == pytest.approx(0.4 * (1 + 0.3 * (1 - 0.3086)), abs=1e-3)  # the bell's middle weight
    torch.testing.assert_close(row[[0, 7, 11, 20, 24, 31]], torch.tensor([0, 0, 0.3, 0.7, 1, 1]))
    torch.testing.assert_close(sharpened(torch.full((1, 1, 8, 8), 4.0), 0.3), torch.full((1, 1, 8, 8), 4.0))


def test_beyond_pure_white_and_black_there_is_no_loss():
    target = torch.tensor([1, 1, 0, 0, 254 / 255, 1 / 65535, 2])
    output = torch.tensor([1.2, 0.9, -0.2, 0.1, 1.2, -0.2, 3], requires_grad=True)
    F.l1_loss(saturated(output, target), target, reduction="sum").backward()
    assert output.grad.tolist() == [0, -1, 0, 1, 1, -1, 1]
    model = build_model(train__saturate=True)
    assert model.objective(torch.full((1, 3, 4, 4), 1.5), torch.ones(1, 3, 4, 4), 1).generator["l_pix"] == 0


def test_jitter_cuts_both_images_alike_from_every_corner():
    images, corners = torch.arange(80.0).view(1, 1, 8, 10), set()
    torch.manual_seed(0)
    for _ in range(40):
        output, target = jittered(images, images + 1, 2)
        top, left = divmod(int(output[0, 0, 0, 0]), 10)
        assert_identical((output, target), (images[..., top : top + 6, left : left + 8], output + 1))
        corners.add((top, left))
    assert corners == {(0, 0), (0, 1), (1, 0), (1, 1)}
