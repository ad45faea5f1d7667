"""What only a real GPU shows: huge tensors, every width and tile, tuning, CUDA graphs, and a second card.

The other files' Triton tests also move from the interpreter to the GPU where there is one.
"""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from networks import operators_called
from scans import assert_agrees, needs_gpu, results
from skimage import data

import crwkv_sr
from crwkv_sr.archs import CRWKV, OmniRWKVSR
from crwkv_sr.bench import check
from crwkv_sr.ops import bi_wkv, fused, reference, wkv6
from crwkv_sr.ops.reference import relative_error

pytestmark = [needs_gpu, pytest.mark.filterwarnings("error:slower code stands in")]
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
def test_more_than_2_to_the_31_elements(name, monkeypatch):
    monkeypatch.setattr("crwkv_sr.kernels.gpu.runtime.launch.MOST_TILES", 1)  # so that both sizes take the same one
    need_memory(64)
    torch.manual_seed(0)
    operator, _, arguments, _ = OPERATORS[name]
    inputs = arguments(33, 2**20, 64, torch.bfloat16)
    y, grads, gy = results(operator, inputs)
    last, last_grads, _ = results(operator, [x[-1:] if x.dim() > 2 else x for x in inputs], gy[-1:])
    assert torch.equal(y[-1:], last)
    assert all(torch.equal(a[-1:], b) for a, b in zip(grads, last_grads, strict=True) if a.dim() > 2)


@pytest.mark.parametrize(("name", "width"), [("crm", 64), ("vrsm", 64), ("channel_mix", 64), ("channel_mix", 256)])
@torch.no_grad()
def test_a_half_block_on_more_than_2_to_the_31_elements(name, width):
    need_memory(76 if name == "vrsm" else 60 if width > 64 else 48)
    operator = getattr(fused, name)
    sizes = {**check.sizes_at(width), "B": 1, "H": 1, "W": 1}
    trial = check.operator_trial(operator, "triton", torch.device("cuda"), sizes, torch.bfloat16, name == "crm")
    example = operator.example(sizes, *trial.flags)
    operands = [x.to("cuda", torch.float32) if torch.is_tensor(x) else x for x in example.arguments[1:]]
    x = randn(33, 1024, 2**16 // width, width, dtype=torch.bfloat16)
    last = operator.forward(x, *operands, "triton")[-1:].clone()
    assert relative_error(last, operator.forward(x[-1:], *operands, "triton")) < 1e-2


def test_every_operator_at_every_width_in_every_type_with_every_tile():
    assert check.check([torch.device("cuda")])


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


def gradients_of(net, lq, gt, amp=None):
    net.zero_grad()
    with torch.autocast("cuda", amp, enabled=amp is not None, cache_enabled=False):
        loss = (net(lq) - gt).square().mean()
    loss.backward()
    return {"loss": loss.detach()}


def batch_for(net, side):
    return randn(2, 3, side, side), randn(2, 3, net.upscale * side, net.upscale * side)


@pytest.mark.parametrize("name", NETWORKS)
def test_a_step_is_fused_by_default_and_never_waits_for_the_card(name):
    net = NETWORKS[name]().cuda()
    step = partial(gradients_of, net, *batch_for(net, 128))
    called = operators_called(step)
    assert {backend for _, backend in called} == {"triton"} and ("channel_mix", "triton") in called
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("name", NETWORKS)
@torch.no_grad()
def test_a_graph_recorded_before_any_tuning_replays(name, monkeypatch):
    from crwkv_sr.kernels.gpu.runtime import launch

    net, graph = NETWORKS[name]().cuda(), torch.cuda.CUDAGraph()
    image = batch_for(net, 128)[0]
    net(image)
    monkeypatch.setattr(launch, "_chosen", {})
    with torch.cuda.graph(graph):
        output = net(image)
    assert launch._chosen == {}
    image.normal_()
    graph.replay()
    assert relative_error(output, net(image)) < 1e-3


@pytest.mark.parametrize("name", NETWORKS)
@torch.no_grad()
def test_a_replayed_graph_reads_the_weights_afresh(name):
    net, graph = NETWORKS[name]().cuda(), torch.cuda.CUDAGraph()
    image = batch_for(net, 32)[0]
    with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
        before = net(image)
        with torch.cuda.graph(graph):
            output = net(image)
        for key, parameter in net.named_parameters():
            if ".spatial." in key or ".channel." in key:
                parameter.data.mul_(1.5)
        graph.replay()
        assert relative_error(output, net(image)) < 1e-3 < relative_error(output, before)


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_under_the_compilers_own_graphs(name):
    net = NETWORKS[name]().cuda()
    compiled = torch.compile(net, fullgraph=True, mode="reduce-overhead")

    def outcome(function, batch):
        gradients_of(function, *batch)
        return torch.cat([p.grad.flatten() for p in net.parameters()])

    for _ in range(3):
        batch = batch_for(net, 128)
        assert relative_error(outcome(compiled, batch), outcome(net, batch)) < 1e-2


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("name", NETWORKS)
def test_a_card_that_is_not_the_current_one(name):
    net = NETWORKS[name]().cuda()
    image = batch_for(net, 128)[0]
    expected = net(image)
    assert relative_error(torch.nn.DataParallel(net, [0, 1])(image), expected) < 1e-3
    assert relative_error(net.to("cuda:1")(image.to("cuda:1")).to("cuda:0"), expected) < 1e-3


@pytest.mark.parametrize("model", ["sr-x4", "denoise"])
def test_restoring_a_photo_in_tiles_gives_the_cpus_pixels(model):
    on_gpu = crwkv_sr.restore(model, data.coffee(), tile=256, device="cuda")
    on_cpu = crwkv_sr.restore(model, data.coffee(), tile=256, device="cpu", precision="float32")
    assert np.mean((on_gpu.astype(float) - on_cpu) ** 2) < 255**2 * 1e-5  # 50 dB
