"""How the CPU kernels are run: threads, forks, the disk cache, other processors and reused memory."""

import itertools
import multiprocessing
import os
import platform
import shutil
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from crwkv_sr.kernels.cpu import bi_wkv
from crwkv_sr.kernels.cpu.runtime import compiling, launch, memory
from crwkv_sr.kernels.cpu.runtime.access import given
from crwkv_sr.kernels.cpu.runtime.launch import Task
from crwkv_sr.kernels.cpu.runtime.parameters import OptionalFloats, OptionalScratch, Scratch
from crwkv_sr.kernels.cpu.runtime.simd import Floats
from crwkv_sr.kernels.cpu.steps import bi_wkv_chunks

from crwkv_sr import ops
from crwkv_sr.ops import portable
from crwkv_sr.ops.reference import relative_error

LARGE_MAP = torch.empty(memory.LARGE // 4)


def inputs(seed=0, tokens=600):
    generator = torch.Generator().manual_seed(seed)
    w, u, k, v = (torch.randn(shape, generator=generator) for shape in (16, 16, (1, tokens, 16), (1, tokens, 16)))
    return w / tokens, u, k, v


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("openmp", [True, False])
def test_the_number_of_threads_does_not_change_the_result(set_threads, monkeypatch, openmp):
    set_threads(1)
    expected = ops.bi_wkv(*inputs())
    if not openmp:
        monkeypatch.setattr(launch, "_openmp", None)
    set_threads(5)
    assert torch.equal(ops.bi_wkv(*inputs()), expected)


@pytest.mark.skipif(sys.platform != "linux", reason="other builds of torch need not have GNU OpenMP")
def test_one_sequence_runs_on_as_many_of_torchs_threads_as_it_has(set_threads, monkeypatch):
    teams, openmp = [], launch._openmp
    monkeypatch.setattr(launch, "_openmp", lambda *job: (teams.append(job[2]), openmp(*job)))
    set_threads(3)
    ops.bi_wkv(*inputs())
    assert set(teams) == {3}


@launch.Kernel
def _count(task: "Task", runs: "Floats") -> None:
    runs[task.number] += 1


@pytest.mark.parametrize("openmp", [True, False])
def test_every_task_runs_once_whatever_the_shares(set_threads, monkeypatch, openmp):
    if not openmp:
        monkeypatch.setattr(launch, "_openmp", None)
    for threads, tasks in itertools.product((1, 2, 5), (0, 1, 2, 3, 41, 1000)):
        set_threads(threads)
        runs = torch.zeros(tasks + 1)
        _count(tasks, runs)
        assert runs.tolist() == [1] * tasks + [0]


class _Rooms(NamedTuple):
    first: "Scratch"
    unused: "OptionalScratch"
    second: "Scratch"


@launch.Kernel
def _use_rooms(task: "Task", rooms: "_Rooms", extra: "OptionalFloats", out: "Floats") -> None:
    for i in range(17):
        rooms.first[i], rooms.second[i] = 1, 10
    out[task.number] = rooms.first[16] + rooms.second[0] + 100 * given(rooms.unused) + (extra[0] if given(extra) else 0)


def test_a_kernel_takes_records_names_and_none_and_its_scratch_parts_do_not_overlap():
    rooms, out = _Rooms(first=17, unused=None, second=17), torch.zeros(3)
    _use_rooms(3, rooms, out=out, extra=None)
    assert out.tolist() == [11] * 3
    _use_rooms(2, rooms, torch.ones(1), out)
    assert out.tolist() == [12, 12, 11]
    for wrong in (rooms, None), (rooms[:2], None, out), (rooms, None, out.double()), (rooms, None, out[::2]):
        with pytest.raises(TypeError):
            _use_rooms(1, *wrong)


def test_python_threads_can_call_at_once():
    cases = [inputs(seed, tokens=memory.LARGE // 64) for seed in range(4)]  # large enough to share spare buffers
    expected = [ops.bi_wkv(*case) for case in cases]
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda i: torch.equal(ops.bi_wkv(*cases[i % 4]), expected[i % 4]), range(24)))


@pytest.mark.skipif(sys.platform != "linux", reason="loader workers are forked on Linux only")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_runs_after_its_parent_used_threads(set_threads):
    set_threads(2)
    expected = ops.bi_wkv(*inputs())
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(not torch.equal(ops.bi_wkv(*inputs()), expected)), daemon=True
    )
    child.start()
    child.join(300)
    assert child.exitcode == 0


def test_denormals_are_flushed_inside_kernels_only():
    ops.bi_wkv(*inputs())
    assert torch.tensor(1e-38) / 4 > 0


@pytest.mark.parametrize("factor", [0.999, 1.001])
@pytest.mark.parametrize("sign", [1, -1])
def test_wild_keys_on_both_sides_of_the_mild_limit(factor, sign):
    _, _, k, v = inputs()
    edge = factor * bi_wkv_chunks.MILD * torch.linspace(-1, 1, 16)
    tensors = sign * edge / bi_wkv_chunks.CHUNKS[-2], edge, 40 * k, v
    assert bi_wkv_chunks.plan(*tensors[:2], 600).mild == (factor < 1)
    wide = [x.double().requires_grad_() for x in tensors]
    y, gy = portable.bi_wkv(*wide), inputs(1)[3]
    assert relative_error(bi_wkv.scan(*tensors), y) < 1e-5
    for found, expected in zip(
        bi_wkv.scan_backward(*tensors, gy), torch.autograd.grad(y, wide, gy.double()), strict=True
    ):
        assert relative_error(found, expected) < 1e-4


def test_a_large_map_is_reused_only_once_its_last_view_has_gone():
    held, first = memory.empty_like(LARGE_MAP), memory.empty_like(LARGE_MAP)
    address, view = first.data_ptr(), first[5:].detach()
    del first
    second = memory.empty_like(LARGE_MAP)
    assert address not in (held.data_ptr(), second.data_ptr())
    del view
    assert memory.empty_like(LARGE_MAP).data_ptr() == address


def test_no_spare_memory_outlives_the_last_map():
    size = len(LARGE_MAP) + 16
    maps = [memory.empty_like(torch.empty(size)) for _ in range(2)]
    del maps[0]
    spare = weakref.ref(memory._spares[None][-1])
    del maps[0]
    assert spare() is None


# Runs a kernel with a matrix product from a copy of the package, and prints its tile height and what was compiled.
SCRIPT = """
import torch
from numba.core.event import install_recorder
from cpu import conv
from cpu.runtime import processor
x, weight, bias = torch.randn(1, 9, 9, 48), torch.randn(48, 48, 1, 1), torch.randn(48)
with install_recorder("numba:compile") as compiled:
    (y,) = conv.forward((x, weight, bias), False, torch.bfloat16)
torch.testing.assert_close(y, x @ weight.flatten(1).T + bias, atol=1e-4, rtol=1e-4)
print(processor.ROWS, bool(compiled.buffer))
"""


@pytest.mark.skipif(sys.platform != "linux" or platform.machine() != "x86_64", reason="sets Linux's cache and an x86")
def test_a_read_only_install_on_an_older_processor_compiles_once_per_version(tmp_path):
    package = shutil.copytree(Path(bi_wkv.__file__).parent, tmp_path / "cpu", ignore=shutil.ignore_patterns("__pyc*"))
    for folder in ".", "runtime", "steps":
        (package / folder / "__pycache__").touch()  # a file in the folder's place stops even root from writing
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    environment |= {"NUMBA_CPU_NAME": "generic", "XDG_CACHE_HOME": str(tmp_path / "cache")}

    def run():
        command = [sys.executable, "-c", SCRIPT]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True, timeout=600).split()

    assert run() == ["4", "True"]
    assert run() == ["4", "False"]
    with (package / "steps" / "tile.py").open("a") as source:  # not the kernel's own file, so Numba alone would miss it
        source.write("# changed\n")
    assert run() == ["4", "True"]


def test_kernels_compile_where_no_cache_can_be_written(monkeypatch):
    def refuse(*args):
        raise RuntimeError("no locator available")

    monkeypatch.setattr(compiling, "FunctionCache", refuse)
    cached = bi_wkv.scan(*inputs())
    monkeypatch.setattr(bi_wkv_chunks, "_chain", launch.Kernel(bi_wkv_chunks._chain.function))
    assert torch.equal(bi_wkv.scan(*inputs()), cached)


def test_a_damaged_cache_is_written_anew(tmp_path, monkeypatch):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    launch.Kernel(_count.function).code().address()
    for suffix in "nbc", "nbi":
        (file,) = tmp_path.rglob(f"*.{suffix}")
        file.write_bytes(file.read_bytes()[:99])
        runs = torch.zeros(3)
        launch.Kernel(_count.function)(2, runs)
        assert runs.tolist() == [1, 1, 0] and launch.Kernel(_count.function).code().is_ready()
