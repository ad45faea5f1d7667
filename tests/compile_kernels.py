"""Compiles the Triton kernels for a GPU that is not there, and prints one JSON line for each.

Run as a program, outside Triton's interpreter: `python tests/compile_kernels.py sm_90`. The operators' own launch code
runs on meta tensors, so what is compiled is exactly what they would launch.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_89": GPUTarget("cuda", 89, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


class AbsentGpu:
    def __init__(self, name):
        self.name = name

    def get_current_target(self):
        return TARGETS[self.name]

    def get_current_device(self):
        return self.name

    def get_current_stream(self, device):
        return 0


def compile_instead_of_launching(target):
    """Returns the dictionary that will collect the compiled kernels."""
    kernels = {}

    def launcher(function, grid):
        def launch(*args, **kwargs):
            kernel = function.run(*args, grid=grid, warmup=True, **kwargs)
            kernels[kernel.hash] = kernel

        return launch

    torch.version.hip = "6.4" if TARGETS[target].backend == "hip" else None
    triton.runtime.driver.set_active(AbsentGpu(target))
    triton.JITFunction.__getitem__ = launcher
    return kernels


def cuobjdump(kernel, flag):
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, flag, file.name], text=True)


def report(kernel):
    if "cubin" in kernel.asm:
        code = kernel.asm["ptx"]
        registers, spilled = re.search(r"REG:(\d+) STACK:(\d+)", cuobjdump(kernel, "-res-usage")).groups()
    else:
        code = kernel.asm["amdgcn"]
        registers, spilled = (
            re.search(rf"\.{field}:\s+(\d+)", code)[1] for field in ("vgpr_count", "vgpr_spill_count")
        )
    matrix_units = bool(re.search(r"tf32|xf32|mma\.|v_mfma", code))
    return {"name": kernel.name, "registers": int(registers), "spilled": int(spilled), "tf32": matrix_units}


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def launch_bi_wkv(batch, tokens, channels, dtype):
    from crwkv_sr.kernels.gpu import bi_wkv

    w, k = meta(channels), meta(batch, tokens, channels, dtype=dtype)
    bi_wkv.forward(w, w, k, k, bi_wkv.new_carries(k))
    bi_wkv.backward(w, w, k, k, k, bi_wkv.new_carries(k))


def launch_wkv6(batch, tokens, head, dtype, bidirectional):
    from crwkv_sr.kernels.gpu import wkv6

    u, r = meta(6, head), meta(batch, tokens, 6, head, dtype=dtype)
    wkv6.forward(r, r, r, r, u, bidirectional, 1)
    wkv6.backward(r, r, r, r, u, r, bidirectional, 1)


def launch_depthwise(size, dtype):
    from crwkv_sr.kernels.gpu import depthwise

    x = meta(1, 48, 48, 96, dtype=dtype)
    depthwise.forward(x, meta(96, size, size))
    depthwise.kernel_gradient(x, x, size)


def launch_everything():
    """Every tile, chunk length, level of the scan and direction; the types and head sizes are dealt among them."""
    float32, bfloat16, float16 = torch.float32, torch.bfloat16, torch.float16
    launch_bi_wkv(1, 2**20, 48, float32)
    launch_bi_wkv(4, 1, 1, bfloat16)
    launch_wkv6(1, 2**20, 16, float32, bidirectional=True)
    launch_wkv6(16, 2304, 16, bfloat16, bidirectional=True)
    launch_wkv6(1, 2304, 5, float16, bidirectional=False)
    launch_wkv6(1, 2304, 32, float32, bidirectional=False)
    launch_wkv6(1, 2304, 64, float32, bidirectional=False)
    for size, dtype in ((3, float16), (5, float32), (7, bfloat16)):
        launch_depthwise(size, dtype)


if __name__ == "__main__":
    compiled = compile_instead_of_launching(sys.argv[1])
    launch_everything()
    for one in compiled.values():
        print(json.dumps(report(one)))
