"""What only a real GPU shows: long chunks, huge tensors, and whole training steps."""

import copy
from functools import partial

import pytest
import torch
from scans import assert_agrees, needs_gpu, results

from crwkv_sr.archs import CRWKV, OmniRWKVSR
from crwkv_sr.ops import bi_wkv, reference, wkv6
from crwkv_sr.ops.reference import relative_error

pytestmark = needs_gpu
randn = partial(torch.randn, device="cuda")


def bi_wkv_arguments(batch, tokens, channels, dtype):
    w = torch.linspace(-5, 3, channels, device="cuda") / tokens
    return [w, randn(channels) / tokens, *(randn(batch, tokens, channels, dtype=dtype) for _ in range(2))]


def wkv6_arguments(batch, tokens, channels, dtype):
    r, k, v, w = (randn(batch, tokens, channels // 16, 16, dtype=dtype) for _ in range(4))
    return [r, k, v, w.sub_(4), randn(channels // 16, 16)]


OPERATORS = {
    "bi_wkv": (bi_wkv, reference.bi_wkv, bi_wkv_arguments, "wukv"),
    "wkv6": (wkv6, reference.wkv6, wkv6_arguments, "rkvwu"),
}


def need_memory(gigabytes):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gigabytes * 2**30:
        pytest.skip(f"needs {gigabytes} GB of free GPU memory")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", OPERATORS)
def test_the_tokens_of_a_2048_pixel_square(name, dtype):
    need_memory(24)
    torch.manual_seed(0)
    operator, definition, arguments, names = OPERATORS[name]
    positions = torch.tensor([70, 2**21 + 3, 2**22 - 1], device="cuda")
    gain = 1024 if name == "bi_wkv" else 1  # keeps gradients that are spread over all tokens within float16's range
    assert_agrees(
        lambda *xs: gain * operator(*xs)[:, positions],
        lambda *xs: gain * definition(*xs, positions=positions),
        arguments(1, 2**22, 16, dtype),
        names,
    )


@pytest.mark.parametrize("name", OPERATORS)
def test_more_than_2_to_the_31_elements(name):
    need_memory(64)
    torch.manual_seed(0)
    operator, _, arguments, _ = OPERATORS[name]
    inputs = arguments(33, 2**20, 64, torch.bfloat16)
    y, grads, gy = results(operator, inputs)
    last, last_grads, _ = results(operator, [x[-1:] if x.dim() > 2 else x for x in inputs], gy[-1:])
    assert torch.equal(y[-1:], last)
    assert all(torch.equal(a[-1:], b) for a, b in zip(grads, last_grads, strict=True) if a.dim() > 2)


NETWORKS = {
    "CRWKV": partial(CRWKV, dim=16, num_blocks=(1, 1, 1, 1), num_refinement_blocks=1),
    "OmniRWKVSR": partial(OmniRWKVSR, upscale=2, embed_dim=32, depths=(2,)),
}


@pytest.mark.parametrize("amp", [None, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", NETWORKS)
def test_a_training_step_matches_float64_on_the_cpu(name, amp, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)
    net, image = NETWORKS[name](), torch.rand(2, 3, 45, 30)

    def step(net, image):
        with torch.autocast("cuda", amp, enabled=amp is not None):
            output = net(image)
        grads = torch.autograd.grad(output.square().mean(), list(net.parameters()))
        return output, torch.cat([g.flatten() for g in grads])

    expected = step(copy.deepcopy(net).double(), image.double())
    for actual, wanted in zip(step(net.cuda(), image.cuda()), expected, strict=True):
        assert relative_error(actual, wanted) < (1e-4 if amp is None else 8 * torch.finfo(amp).eps)


def test_a_replayed_step_gives_the_gradients_of_an_ordinary_one():
    pytest.importorskip("basicsr")
    from crwkv_sr.models.graphs import Replayed

    net = NETWORKS["OmniRWKVSR"]().cuda()

    def step(lq, gt):
        net.zero_grad()
        loss = (net(lq) - gt).square().mean()
        loss.backward()
        return {"loss": loss.detach()}

    def outcome(function, lq, gt):
        return function(lq, gt)["loss"].clone(), torch.cat([p.grad.flatten() for p in net.parameters()])

    replayed = Replayed(step, list(net.parameters()))
    for side in (16, 24) * 4:
        batch = randn(2, 3, side, side), randn(2, 3, 2 * side, 2 * side)
        for actual, expected in zip(outcome(replayed, *batch), outcome(step, *batch), strict=True):
            assert relative_error(actual, expected) < 1e-3
