"""What only the CPU kernels do: Winograd's convolution, runs that follow the thread count, and blocks of pixels."""

import os
import subprocess
import sys

import pytest
import torch
from crwkv_sr.kernels.cpu import conv, enlarge
from crwkv_sr.kernels.cpu.runtime.processor import AVX512, FAST_BFLOAT16
from crwkv_sr.kernels.cpu.steps import project_scan, winograd
from networks import SMALL_OMNI, perturbed
from torch.nn import functional as F

from crwkv_sr import ops
from crwkv_sr.archs import OmniRWKVSR
from crwkv_sr.ops.reference import relative_error


@pytest.mark.parametrize(
    ("H", "W", "C", "D"), [(64, 64, 48, 48), (63, 67, 32, 35), (1, 4097, 32, 80), (129, 33, 64, 32)]
)
def test_winograds_convolution_is_the_plain_one(H, W, C, D):
    torch.manual_seed(0)
    inputs = x, weight, bias = torch.randn(2, H, W, C), torch.randn(D, C, 3, 3), torch.randn(D)
    assert winograd.pays(x, weight)
    wide, gy = x.double().requires_grad_(), torch.randn(2, H, W, D)
    expected = F.conv2d(wide.permute(0, 3, 1, 2), weight.double(), bias.double(), padding=1).permute(0, 2, 3, 1)
    assert relative_error(conv.forward(inputs, False, torch.float32)[0], expected) < 1e-6
    with torch.autocast("cpu"):
        assert relative_error(conv.forward(inputs, False, torch.bfloat16)[0], expected) < (
            5e-3 if FAST_BFLOAT16 else 1e-6
        )
    gx, _ = conv.backward(inputs, [], gy, [True] * 3)
    assert relative_error(gx, torch.autograd.grad(expected, wide, gy.double())[0]) < 1e-6


@pytest.mark.parametrize("scale", [1, 2, 3, 4, 5, 8, 17])
@pytest.mark.parametrize("W", [1, 21])
def test_enlarging_by_any_scale(scale, W):
    torch.manual_seed(0)
    detail, image, gain = torch.randn(2, 3, W, 3 * scale**2), torch.rand(2, 3, 3, W), torch.rand(2)
    base = F.interpolate(image.double(), scale_factor=scale, mode="bicubic")
    expected = base + gain.view(-1, 1, 1, 1) * F.pixel_shuffle(detail.permute(0, 3, 1, 2), scale)
    assert relative_error(enlarge.forward((detail, image, gain), False)[0], expected) < 1e-6


@pytest.mark.parametrize(("threads", "B", "runs"), [(1, 1, 1), (2, 1, 1), (3, 1, 3), (8, 1, 4), (8, 2, 2), (4, 16, 1)])
def test_scans_are_cut_only_to_give_each_thread_an_even_share(threads, B, runs, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    assert project_scan._run_length(B, 192 * 128, half=False) * runs == 192 * 128


@torch.inference_mode()
def test_the_longest_run_keeps_the_precision_of_short_ones(monkeypatch):
    """A flat map and weak decays are the worst case, as every token then rounds the same way."""
    block = perturbed(OmniRWKVSR, {**SMALL_OMNI, "embed_dim": 16}).groups[0][0]
    for scan in block.spatial.scans:
        scan.decay.copy_(torch.linspace(-16, -6, 16))
    x = torch.randn(16).expand(1, 256, project_scan.LONGEST_RUN // 256, 16).contiguous()
    monkeypatch.setattr(project_scan, "_run_length", lambda B, T, half: T)
    with ops.using("numba"):
        long = block(x) - x
        monkeypatch.setattr(project_scan, "_run_length", lambda B, T, half: 1024)
        assert relative_error(long, block(x) - x) < 1e-4


NARROW = """
import torch
from crwkv_sr import ops
from crwkv_sr.archs import OmniRWKVSR
torch.manual_seed(0)
block, x = OmniRWKVSR(embed_dim=32, depths=[1], residual_scale=1).groups[0][0], torch.randn(1, 150, 5, 32)
with torch.inference_mode():
    found = block.spatial.fused(x, block.norm1, block.scale1)
    with ops.plain():
        torch.testing.assert_close(found, x + block.spatial(block.norm1(x)), atol=1e-4, rtol=1e-4)
"""


@pytest.mark.skipif(not AVX512, reason="here the other tests run on narrow vectors")
def test_long_columns_on_a_processor_with_narrower_vectors():
    older = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}
    subprocess.run([sys.executable, "-c", NARROW], env=os.environ | older, check=True, timeout=600)
