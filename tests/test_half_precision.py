"""Half precision on the bundled weights, whose values go far beyond those of a new network."""

from contextlib import nullcontext

import pytest
import torch
from scans import DEVICES, needs_triton, results
from skimage import data

import crwkv_sr
from crwkv_sr import ops
from crwkv_sr.checkpoints.bundled import BUNDLED
from crwkv_sr.layers import FrequencyMix, spatial_mix
from crwkv_sr.layers.branch import add_branch
from crwkv_sr.ops.reference import relative_error

pytestmark = [
    pytest.mark.filterwarnings("error:slower code stands in"),
    pytest.mark.filterwarnings("ignore:overflow encountered in matmul"),  # in the half of a product that WKV6 masks
]
DEVICE = DEVICES[-1]


def pictures(height, width):
    """A photo, a flat picture, and a flat one with one bright pixel, which the SR network scales up the most."""
    photo = torch.from_numpy(data.astronaut()[100 : 100 + height, 190 : 190 + width]).permute(2, 0, 1) / 255
    flat, star = torch.full_like(photo, 0.9), torch.zeros_like(photo)
    star[:, height // 2, width // 2] = 1
    return torch.stack([photo, flat, star])


@torch.no_grad()
def decibels(model, images, dtype, converted, route, device="cpu"):
    """Of the worst picture, against float32 on the CPU. A NaN comes through."""
    network = crwkv_sr.load(model)
    expected, stored = network(images), dtype if converted else torch.float32
    with route, torch.autocast(device, dtype, enabled=not converted):
        found = network.to(device, stored)(images.to(device, stored))
    return -10 * (found.cpu().float() - expected).square().mean((1, 2, 3)).max().log10().item()


each_way = pytest.mark.parametrize("converted", [False, True], ids=["autocast", "half"])


@each_way
@pytest.mark.parametrize("route", [nullcontext, ops.unfused], ids=["fused", "unfused"])
@pytest.mark.parametrize("model", BUNDLED)
def test_float16_is_within_50_db_of_float32(model, route, converted):
    assert decibels(model, pictures(16, 24), torch.float16, converted, route()) > 50


@each_way
@pytest.mark.parametrize("model", ["sr-x2", "denoise"])
def test_float16_on_long_scans(model, converted):
    """Unfused, where every map is stored in float16. A GPU takes a large picture; a CPU is slow in this type."""
    images = pictures(64, 64).repeat(1, 1, *[16 if DEVICE == "cuda" else 1] * 2)
    assert decibels(model, images, torch.float16, converted, ops.unfused(), DEVICE) > 50


@each_way
@pytest.mark.parametrize("route", [nullcontext, ops.unfused], ids=["fused", "unfused"])
@torch.no_grad()
def test_the_spectrum_of_a_large_flat_map_stays_in_float16s_range(route, converted):
    torch.manual_seed(0)
    branch, x = FrequencyMix(dim=16), torch.randn(16).expand(1, 128, 128, 16)
    norm, scale = type(branch.norm)(16), torch.ones(16)
    norm.weight *= 500  # the spectrum of a map 500 times as wide and high
    branch.filter.weight /= 500
    assert norm(x).max() * 128 > torch.finfo(torch.float16).max
    expected, stored = add_branch(x, norm, branch, scale), torch.float16 if converted else torch.float32
    with route(), torch.autocast("cpu", torch.float16, enabled=not converted):
        found = add_branch(x.to(stored), norm.to(stored), branch.to(stored), scale.to(stored))
    assert relative_error(found, expected) < 5e-3


@needs_triton
@pytest.mark.parametrize(("dtype", "converted"), [(torch.float16, True), (torch.bfloat16, False)], ids=str)
def test_the_triton_kernels_are_within_50_db_of_float32(dtype, converted):
    images = pictures(64, 64).repeat(1, 1, 16, 16) if DEVICE == "cuda" else pictures(4, 8)
    for model in BUNDLED if DEVICE == "cuda" else ["sr-x2"]:
        assert decibels(model, images, dtype, converted, ops.using("triton"), DEVICE) > 50


@needs_triton
def test_wkv6_on_the_matrix_units_with_the_values_of_a_trained_network(monkeypatch):
    """The scans with the strongest decay and the largest output, under the gradients of a mean loss."""
    from crwkv_sr.kernels.gpu import wkv6 as kernels

    scans = []

    def watched(*inputs, bidirectional, width):
        y = ops.wkv6(*inputs, bidirectional=bidirectional, width=width)
        y.retain_grad()
        scans.append((y, inputs, width))
        return y

    monkeypatch.setattr(spatial_mix, "wkv6", watched)
    with ops.unfused():
        output = crwkv_sr.load("sr-x2")(pictures(10, 15)[:1])
    (output.abs().sum() / 2e6).backward()  # as a mean over the paper's batch
    strongest, largest = max(scans, key=lambda s: s[1][3].max()), max(scans, key=lambda s: s[0].abs().max())
    for y, inputs, width in [strongest] if strongest is largest else [strongest, largest]:
        inputs = [*(x.to(DEVICE, torch.bfloat16) for x in inputs[:4]), inputs[4].to(DEVICE)]
        gy = y.grad.to(DEVICE, torch.bfloat16)
        if not kernels._by_matrices(inputs[0], False):
            pytest.skip("this card has no matrix units")
        found, found_gradients, _ = results(lambda *x, w=width: ops.wkv6(*x, width=w, backend="triton"), inputs, gy)
        exact, gradients, _ = results(lambda *x, w=width: ops.wkv6(*x, width=w), [x.double() for x in inputs], gy)
        errors = map(relative_error, (found, *found_gradients), (exact, *gradients))
        assert all(error < 2 * torch.finfo(torch.bfloat16).eps for error in errors)
