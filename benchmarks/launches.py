"""What the Triton path costs the host, measured without a GPU: `python benchmarks/launches.py [JOB...]`.

Kernels are compiled for sm_90 and looked up as at a launch, but not run. Of torch's calls, each that would launch
anything counts once. A picture is 8 x 8; on a large one, each scan takes two more launches. The times lack a driver's
cost, and include this CPU's convolutions, products and casts. With an empty TRITON_CACHE_DIR, the first run is the wait
for every tile to compile.
"""

import argparse
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import triton
from crwkv_sr.kernels.gpu.runtime import card, launch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import crwkv_sr
from crwkv_sr import ops
from crwkv_sr.archs import CRWKV, OmniRWKVSR
from crwkv_sr.ops import backends, trial

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from compile_kernels import AbsentGpu

Job = Callable[[], object]
of_triton, of_torch, compiled = Counter[str](), Counter[str](), set[str]()


class Counting(TorchDispatchMode):
    """Also counts inside our operators, where a cast or a copy is still one of torch's composite calls."""

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        with self:
            if function.namespace == "crwkv_sr":
                return function.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *arguments, **options)
            if function.is_view and (result := function.decompose(*arguments, **options)) is not NotImplemented:
                return result
        if not (function.is_view or "empty" in function.__name__ or "_unsafe_view" in function.__name__):
            of_torch[function.__name__] += 1
        return function(*arguments, **options)


def inference(net: nn.Module) -> Job:
    return torch.no_grad()(lambda: net.eval()(torch.rand(1, 3, 8, 8)))


def training(net: nn.Module) -> Job:
    return lambda: torch.autograd.grad(net(torch.rand(1, 3, 8, 8)).sum(), list(net.parameters()), allow_unused=True)


JOBS = {
    "denoise": lambda: inference(crwkv_sr.load("denoise")),
    "photo-x2": lambda: inference(crwkv_sr.load("photo-x2")),
    "CRWKV": lambda: inference(CRWKV()),
    "OmniRWKVSR-step": lambda: training(OmniRWKVSR()),
    "CRWKV-step": lambda: training(CRWKV()),
}


def stand_in_for_a_card(compiling: bool) -> None:
    def launcher(function: Any, grid: tuple[int]) -> Callable[..., None]:
        def call(*arguments: Any, **options: Any) -> None:
            of_triton[function.__name__] += 1
            if compiling:
                compiled.add(function.run(*arguments, grid=grid, warmup=True, **options).hash)

        return call

    def widened_product(a: torch.Tensor, b: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return a.new_empty((*a.shape[:2], b.shape[2]), dtype=dtype)

    triton.runtime.driver.set_active(AbsentGpu("sm_90"))
    triton.JITFunction.__getitem__ = launcher
    backends._INTERPRETED = True
    trial.Trial.passes = lambda self: self.operator.kernels("triton").supports(self.sizes)
    card.widens_products = lambda x: x.dtype != torch.float32
    torch.library.impl("aten::bmm.dtype", "cpu", widened_product)
    torch.backends.mkldnn.enabled = False  # which would repack each convolution's weights at every call


def seconds(job: Job) -> float:
    began = time.perf_counter()
    job()
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"any of {', '.join(JOBS)}; by default all")
    parser.add_argument("--count", action="store_true", help="compile and time nothing, and list the launches by name")
    given = parser.parse_args()
    if unknown := [name for name in given.jobs if name not in JOBS]:
        parser.error(f"no job {unknown[0]}")
    stand_in_for_a_card(not given.count)
    for name in given.jobs or JOBS:
        job, known, timed = JOBS[name](), len(compiled), ""
        with ops.using("triton"), torch.autocast("cpu", torch.bfloat16):
            if given.count:
                job()
            else:
                first, then = sum(seconds(job) for _ in launch.each_tile()), min(seconds(job) for _ in range(5))
                timed = f"first run {first:.0f} s for {len(compiled) - known} kernels; "
                timed += f"then {1e3 * then:.1f} ms a call, with "
            of_triton.clear()
            of_torch.clear()
            with Counting():
                job()
        print(f"{name}: {timed}{of_triton.total()} launches of Triton's and {of_torch.total()} of torch's", flush=True)
        if given.count:
            print("   ", ", ".join(f"{count} {kernel}" for kernel, count in (of_triton + of_torch).most_common()))


if __name__ == "__main__":
    main()
