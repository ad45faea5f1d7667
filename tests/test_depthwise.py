import pytest
import torch
from scans import DEVICES, assert_agrees

from crwkv_sr.ops import available_backends, fused
from crwkv_sr.ops.depthwise import depthwise

DEVICE = DEVICES[-1]
pytestmark = pytest.mark.skipif("triton" not in available_backends(DEVICE), reason="needs Triton")


@pytest.mark.parametrize(
    ("shape", "size", "dtype"),
    [((1, 1, 1, 1), 7, torch.float32), ((2, 67, 3, 5), 3, torch.float32), ((1, 9, 8, 20), 7, torch.bfloat16)],
    ids=str,
)
def test_the_triton_kernels_agree_with_a_convolution(shape, size, dtype):
    torch.manual_seed(0)
    x, kernel = torch.randn(shape, dtype=dtype, device=DEVICE), torch.randn(shape[3], size, size, device=DEVICE)
    assert_agrees(depthwise, fused.depthwise, [x, kernel], ["x", "kernel"])


@pytest.mark.parametrize("learned", [False, True])
def test_opcheck(learned):
    x, kernel = torch.randn(1, 2, 3, 4, device=DEVICE), torch.randn(4, 3, 3, device=DEVICE)
    report = torch.library.opcheck(depthwise, (x.requires_grad_(), kernel.requires_grad_(learned)))
    assert set(report.values()) == {"SUCCESS"}
