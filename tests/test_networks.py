"""One contract for both networks and all their switches."""

from functools import partial

import pytest
import torch
from networks import operators_called
from torch import nn
from torch.nn import functional as F

from crwkv_sr import ops
from crwkv_sr.archs import CRWKV, OmniRWKVSR
from crwkv_sr.checkpoints.loading import network_of
from crwkv_sr.checkpoints.reading import Checkpoint
from crwkv_sr.errors import InputError
from crwkv_sr.layers import ChannelMix, OmniShift, TokenShift

crwkv = partial(CRWKV, dim=16, num_blocks=(1, 1, 0, 1), num_refinement_blocks=1, hidden_ratio=1)
omni = partial(OmniRWKVSR, upscale=2, embed_dim=16, depths=(1, 2))
SWITCHES = [
    (crwkv, {}),
    *((crwkv, {"shift": shift}) for shift in ("uni", "bi", "quad", "cts+", "cts-release")),
    *((crwkv, {"shift_in": part}) for part in ("crm", "cmix", "none")),
    (crwkv, {"num_blocks": (2, 1, 0, 2), "num_fmix_blocks": (1, 0, 0, 1)}),
    (crwkv, {"inp_channels": 1, "out_channels": 1, "dim": 6, "hidden_ratio": 1.5}),
    (omni, {}),
    *((omni, {"shift": shift}) for shift in ("omni", "quad")),
    (omni, {"channel_mix": "mlp", "upscale": 3}),
    (omni, {"scans": 1, "upscale": 4}),
    (omni, {"bidirectional": True}),
    (omni, {"dilation": 2}),
    (omni, {"bicubic_base": True}),
    (omni, {"in_chans": 1, "embed_dim": 12, "head_size": 4}),
]


@pytest.fixture(params=SWITCHES, ids=lambda case: f"{case[0].func.__name__}{case[1]}")
def net(request):
    torch.manual_seed(0)
    build, switches = request.param
    return build(**switches)


def test_parameter_counts():
    with torch.device("meta"):
        counts = [sum(p.numel() for p in net.parameters()) for net in (CRWKV(), OmniRWKVSR())]
    assert counts == [21_083_763, 2_961_840]


@pytest.mark.parametrize(("height", "width"), [(1, 1), (1, 9), (13, 2)])
def test_any_size(net, height, width):
    output = net(torch.rand(2, net.in_channels, height, width))
    assert output.shape == (2, net.out_channels, height * net.upscale, width * net.upscale)
    assert output.isfinite().all()


def test_an_empty_batch(net):
    assert net(torch.rand(0, net.in_channels, 9, 10)).shape == (0, net.out_channels, 9 * net.upscale, 10 * net.upscale)


def test_every_parameter_gets_a_gradient_even_from_a_flat_image(net):
    net(torch.full((1, net.in_channels, 9, 10), 0.5)).square().mean().backward()
    assert [name for name, p in net.named_parameters() if p.grad is None or not p.grad.isfinite().all()] == []


def test_images_of_a_batch_do_not_mix(net):
    images = torch.rand(2, net.in_channels, 9, 10)
    torch.testing.assert_close(net(images)[1:], net(images[1:]), rtol=1e-4, atol=1e-4)


def test_the_weights_alone_rebuild_the_network(net):
    image = torch.rand(1, net.in_channels, 17, 10)
    assert torch.equal(network_of(Checkpoint.of(net.state_dict()))(image), net(image))


@pytest.mark.parametrize(("build", "switch"), [(crwkv, {"shift": "quad"}), (omni, {"bidirectional": True})])
def test_weights_trained_with_another_switch_do_not_load_silently(build, switch):
    with pytest.raises(RuntimeError, match=f"switches.{next(iter(switch))}="):
        build().load_state_dict(build(**switch).state_dict())


@pytest.mark.parametrize("build", [crwkv, omni])
def test_checkpointing_keeps_less_and_gives_the_same_gradients(build):
    def step(checkpointing):
        torch.manual_seed(0)
        net, kept = build(gradient_checkpointing=checkpointing), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
            loss = net(torch.rand(1, 3, 48, 48)).square().mean()
        return sum(kept), torch.autograd.grad(loss, list(net.parameters()))

    (few, recomputed), (many, stored) = step(True), step(False)
    assert few < 0.7 * many
    torch.testing.assert_close(recomputed, stored)


@pytest.mark.parametrize("build", [crwkv, omni])
def test_bfloat16_stays_near_float32(build):
    torch.manual_seed(0)
    net, image = build(), torch.rand(1, 3, 12, 20)
    expected = net(image)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = net(image)
    assert mixed.dtype == torch.float32
    for output in (mixed, net.bfloat16()(image.bfloat16())):
        assert (output - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize(
    ("build", "arguments"),
    [
        (crwkv, {"dim": 15}),
        (crwkv, {"num_blocks": (1, 1)}),
        (crwkv, {"num_fmix_blocks": (2, 0, 0, 0)}),
        (crwkv, {"shift": "ctx"}),
        (omni, {"head_size": 5}),
        (omni, {"upscale": 2.5}),
        (omni, {"depths": 4}),
        (omni, {"bidirectional": "no"}),
    ],
)
def test_a_bad_argument_is_named(build, arguments):
    with pytest.raises(InputError, match=next(iter(arguments))):
        build(**arguments)


@pytest.mark.parametrize("build", [crwkv, omni])
def test_a_wrong_number_of_channels_is_named(build):
    with pytest.raises(InputError, match=r"\[B, 3, H, W\]"):
        build()(torch.rand(1, 4, 8, 8))


def test_the_context_guided_shift_reads_the_papers_offsets():
    places = torch.arange(25.0).view(1, 5, 5, 1).expand(1, 5, 5, 16)
    sources = [divmod(int(place), 5) for place in TokenShift(dim=16, pattern="cts")(places)[0, 2, 2]]
    near = [(0, -1), (0, -1), (0, 1), (0, 1), (-1, 0), (-1, 0), (1, 0), (1, 0)]
    far = [(0, -2), (0, 2), (-2, 0), (2, 0), (-1, -1), (1, 1), (-1, 1), (1, -1)]
    assert [(y - 2, x - 2) for y, x in sources] == near + far


@pytest.mark.parametrize("dilation", [1, 2])
def test_the_folded_kernel_is_the_sum_of_the_six_terms(dilation):
    torch.manual_seed(0)
    shift, x = OmniShift(dim=8, pattern="omni-quad", dilation=dilation), torch.randn(1, 9, 11, 8)
    shift.weights.data.normal_()
    convolved = [
        F.conv2d(x.permute(0, 3, 1, 2), kernel[:, None], padding="same", dilation=dilation, groups=8).permute(
            0, 2, 3, 1
        )
        for kernel in shift.kernels
    ]
    terms = [x, *convolved, TokenShift(dim=8, pattern="quad")(x)]
    torch.testing.assert_close(shift(x), sum(a * term for a, term in zip(shift.weights, terms, strict=True)))


@pytest.mark.parametrize("build", [crwkv, omni])
@pytest.mark.parametrize("half", ["spatial_mix", "channel_mix"])
def test_any_module_can_be_either_half_of_a_block(build, half):
    variant = type(
        "Variant", (build.func,), {half: lambda _, dim, depth: nn.Sequential(nn.Linear(dim, dim), nn.Dropout())}
    )

    def gradients(checkpointing):
        torch.manual_seed(0)
        net = variant(**build.keywords, gradient_checkpointing=checkpointing)
        assert any(isinstance(module, nn.Dropout) for module in net.modules())
        return torch.autograd.grad(net(torch.rand(1, 3, 9, 10)).square().mean(), list(net.parameters()))

    torch.testing.assert_close(gradients(True), gradients(False))


@pytest.mark.parametrize("method", ["forward", "__call__"])
@pytest.mark.parametrize("where", ["subclass", "class"])
def test_a_kernel_stands_in_only_for_the_forward_that_it_was_written_for(monkeypatch, method, where):
    net, image, written = omni(depths=(1,), residual_scale=1), torch.rand(1, 3, 8, 8), getattr(ChannelMix, method)
    subclass = net.groups[0][0].channel.__class__ = type("Mix", (ChannelMix,), {"__module__": ChannelMix.__module__})
    assert ("channel_mix", "numba") in operators_called(lambda: net(image))
    before = net(image)
    monkeypatch.setattr(subclass if where == "subclass" else ChannelMix, method, lambda self, x: -written(self, x))
    with ops.plain():
        expected = net(image)
    assert (expected - before).abs().max() > 1e-3
    torch.testing.assert_close(net(image), expected)
