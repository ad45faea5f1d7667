"""Compiles the Triton kernels for a GPU that is not there, and prints one JSON line for each.

Run as a program, outside Triton's interpreter: `python tests/compile_kernels.py sm_90`. The operators' own launch code
runs on meta tensors, so what is compiled is exactly what they would launch. Every tile of every kernel is taken at its
largest, which is under a minute's work.
"""

import argparse
import itertools
import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget

TARGETS = {
    "sm_75": GPUTarget("cuda", 75, 32),
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_89": GPUTarget("cuda", 89, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
VARIED = {"C", "D", "N", "K", "P", "ADJOINT", "TAPS", "PITCH", "BT", "BN"}


class AbsentGpu:
    def __init__(self, name):
        self.name = name

    def get_current_target(self):
        return TARGETS[self.name]

    def get_current_device(self):
        return self.name

    def get_current_stream(self, device):
        return 0


def compile_instead_of_launching(target, every_variant, only):
    """A kernel's variants differ in their arguments' number and types. Without `every_variant` the first stands in."""
    seen = set()

    def launcher(function, grid):
        def launch(*args, **kwargs):
            settings = {name: value for name, value in kwargs.items() if isinstance(value, int | str)}
            multiplies = "PRECISION" in settings or function.fn.__module__.endswith("wkv6_matrix")
            is_between = function.fn.__module__.endswith(("project", "gated_output", "hidden")) and not multiplies
            if only and not (multiplies if only == "products" else is_between):
                return
            varied = VARIED - {"C", "BT"} if multiplies else VARIED
            tile = function.fn, *((name, settings[name]) for name in settings if name not in varied)
            tile += (multiplies and min(x.itemsize for x in tree_leaves(args) if isinstance(x, torch.Tensor)),)
            if every_variant or tile not in seen:
                kernel = function.run(*args, grid=grid, warmup=True, **kwargs)
                if kernel.hash not in seen:
                    print(json.dumps({**report(kernel), **settings, "triton": triton.__version__}), flush=True)
                seen.update((tile, kernel.hash))

        return launch

    torch.version.hip = "6.4" if TARGETS[target].backend == "hip" else None
    triton.runtime.driver.set_active(AbsentGpu(target))
    triton.JITFunction.__getitem__ = launcher


def cuobjdump(kernel, flag):
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, flag, file.name]
        return subprocess.run(command, text=True, capture_output=True, check=True).stdout


def spills_in_loops(assembly):
    """How many instructions between a branch backwards and its target use the stack."""
    lines = [(int(at, 16), text) for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+([^;]+);", assembly)]
    loops = [(int(match[1], 16), at) for at, text in lines if (match := re.search(r"BRA.* 0x([0-9a-f]+)", text))]
    return sum(any(top <= at <= end for top, end in loops) for at, text in lines if re.search(r"\b(LDL|STL)", text))


def report(kernel):
    if "cubin" in kernel.asm:
        code = kernel.asm["ptx"]
        registers, spilled = re.search(r"REG:(\d+) STACK:(\d+)", cuobjdump(kernel, "-res-usage")).groups()
    else:
        code = kernel.asm["amdgcn"]
        registers, spilled = (
            re.search(rf"\.{field}:\s+(\d+)", code)[1] for field in ("vgpr_count", "vgpr_spill_count")
        )
    found = {"registers": int(registers), "spilled": int(spilled), "shared": kernel.metadata.shared}
    if "cubin" in kernel.asm and found["spilled"]:
        found["spills in loops"] = spills_in_loops(cuobjdump(kernel, "-sass"))
    return {"name": kernel.name, **found, "tf32": bool(re.search(r"tf32|xf32", code))}


def launch(name, width, dtype, switch=False, *, side=48, inference=False, **sizes):
    """Both passes of an operator with each tile, as autocast to `dtype` calls it."""
    from crwkv_sr.kernels.gpu.runtime import launch as launching

    from crwkv_sr.bench.check import operator_trial, sizes_at
    from crwkv_sr.ops.operator import OPERATORS

    launching.LEAST_TUNED = float("inf")
    operator, sizes = OPERATORS[name], {**sizes_at(width), "B": 1, "H": side, "W": side, "T": side**2, **sizes}
    if name == "join":
        sizes |= {"H": side // 2, "W": side // 2, "S": 4 * width, "Y": side, "X": side}
    trial = operator_trial(operator, "triton", torch.device("meta"), sizes, dtype, switch)
    inputs = [
        torch.empty([sizes.get(axis) or int(axis) for axis in axes], dtype=kind, device="meta")
        for axes, kind in zip(operator.signature.axes, trial.dtypes, strict=True)
    ]
    options, kernels = [*trial.flags, *{"wkv6": [1], "crm_tokens": [0, side]}.get(name, [])], operator.kernels("triton")
    needed = [not (switch and key == "kernel") for key in operator.signature.names]
    inference = inference or not operator.differentiable
    for _ in launching.each_tile():
        y, *kept = kernels.forward(inputs, not inference, *options)
        if not inference:
            kernels.backward(inputs, kept, y, needed, *options)


def launch_each_tile(dtypes):
    """Each tile at the widest row that it serves. The heaviest variants come first."""
    for dtype in dtypes:
        narrow, wide = (48, 64) if dtype == torch.float32 else (96, 128)
        launch("vrsm", narrow, dtype)
        launch("crm", wide, dtype, True, side=1024)
        launch("channel_mix", wide, dtype, D=4 * wide)
        if dtype != torch.float32:
            launch("channel_mix", 96, dtype, D=384)
            launch("channel_mix", 48, dtype, True, inference=True, D=192)
            launch("channel_mix", 192, dtype, True, inference=True, D=768)
            launch("crm_finish", 192, dtype, True)
    for name in "crm", "channel_mix", "fmix", "crm_tokens", "fold_many", "join":
        launch(name, 384, dtypes[0], True)


def launch_everything(dtypes):
    from crwkv_sr.bench.check import WIDTHS

    launch("fold_many", 96, torch.float32)
    for dtype, inference in itertools.product(dtypes, (False, True)):
        for width, name in itertools.product(WIDTHS, ("crm", "crm_tokens", "fmix", "channel_mix", "join")):
            launch(name, width, dtype, True, inference=inference, K=5)
        for width, name in itertools.product((48, 64, 96), ("vrsm", "channel_mix")):
            launch(name, width, dtype, inference=inference)
    for head in 16, 32, 64:
        launch("wkv6", 96, torch.float32, True, side=1024, N=head)


if __name__ == "__main__":
    sys.modules["basicsr"] = None  # which takes seconds to import
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--all", action="store_true", help="every width, type and variant, which takes minutes")
    parser.add_argument("--only", choices=["products", "between"], help="kernels that multiply, or lie between torch's")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], help="only this type")
    given = parser.parse_args()
    compile_instead_of_launching(given.target, given.all, given.only)
    halves = ["float16"] if given.target == "sm_75" else ["bfloat16", "float16"]  # Turing has no bfloat16
    names = [given.dtype] if given.dtype else [*halves[: None if given.all else 1], "float32"]
    (launch_everything if given.all else launch_each_tile)([getattr(torch, name) for name in names])
