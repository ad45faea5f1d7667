"""The Triton kernels compile for five GPUs, none of which need be present, and under the lowest Triton as well."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

# Each card's shared memory in KB, and its share of the work. Only matrix products differ much among NVIDIA's cards, and
# sm_80 and sm_89 get the same code for them, so those two split the types. sm_75 leaves them all to torch.
TARGETS = {
    "sm_75": (64, ["--only", "between"]),
    "sm_80": (163, ["--only", "products", "--dtype", "float32"]),
    "sm_89": (99, ["--only", "products", "--dtype", "bfloat16"]),
    "sm_90": (227, []),
    "gfx942": (64, []),
}
LOWEST = os.environ.get("CRWKV_SR_LOWEST_TRITON")  # a folder that holds it, as .ci/run makes one
MOST_SPILLED = 64  # bytes of a thread
# These hold whole rows, and put more aside before and after their loops. The first two were the quickest on an H200 so.
MOST_SPILLED_OUTSIDE_LOOPS = {"_channel_mix": 1400, "_project_backward": 192, "_channel_mix_backward": 192}
BETWEEN_PRODUCTS = "_blend _blend_backward _gate _gate_backward _activate _add_gated _add_gated_backward"


def kernel_names(argument=""):
    """Of the kernels in the source that take this argument, as against the functions that they call."""
    source = "".join(path.read_text() for path in (Path(__file__).parents[1] / "kernels" / "gpu").rglob("*.py"))
    return set(re.findall(rf"@triton.jit\(do_not_specialize.*\ndef (\w+)\([^)]*{argument}", source))


def spills_too_much(kernel):
    allowed = MOST_SPILLED_OUTSIDE_LOOPS if kernel.get("spills in loops") == 0 else {}
    return kernel["spilled"] > allowed.get(kernel["name"], MOST_SPILLED)


def compiled(target, **environment):
    kilobytes, flags = TARGETS[target]
    program = [sys.executable, Path(__file__).with_name("compile_kernels.py"), target, *flags]
    output = subprocess.check_output(program, env=os.environ | {"TRITON_INTERPRET": "0", **environment}, text=True)
    kernels = [json.loads(line) for line in output.splitlines()]
    expected = kernel_names("PRECISION" if flags else "")
    expected |= {"_summarise", "_outputs", "_gradients"} if "bfloat16" in flags else set()
    assert {kernel["name"] for kernel in kernels} == (set(BETWEEN_PRODUCTS.split()) if "between" in flags else expected)
    assert [k for k in kernels if spills_too_much(k) or k["shared"] > kilobytes << 10] == []
    assert [k for k in kernels if k["tf32"] and k.get("PRECISION") != "tf32x3"] == []
    return kernels


@pytest.mark.parametrize("target", TARGETS)
def test_every_tile_fits_and_hardly_spills(target):
    compiled(target)


@pytest.mark.skipif(not LOWEST, reason="set CRWKV_SR_LOWEST_TRITON to a folder that holds Triton 3.6")
def test_every_kernel_compiles_under_the_lowest_triton():
    kernels = compiled("sm_90", PYTHONPATH=os.pathsep.join(filter(None, [LOWEST, os.environ.get("PYTHONPATH")])))
    assert {kernel["triton"] for kernel in kernels} == {"3.6.0"}
