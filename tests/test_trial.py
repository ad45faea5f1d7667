"""A Triton kernel's first use: it is compared with its definition, and gives way if it is wrong or cannot be built."""

import ast
import sys
import warnings
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from networks import operators_called
from scans import DEVICES, needs_triton
from torch.utils.checkpoint import checkpoint

from crwkv_sr import ops
from crwkv_sr.layers.branch import Norm
from crwkv_sr.ops import operator, registered, trial

pytestmark = needs_triton
DEVICE = DEVICES[-1]
KERNELS = "crwkv_sr.kernels.gpu.layer_norm"


@pytest.fixture(autouse=True)
def first_use():
    def forget():
        operator._verdict.cache_clear()
        registered._kernels.cache_clear()
        trial._causes_told.clear()
        torch.compiler.reset()

    forget()
    with ops.using("triton"):
        yield
    forget()


@pytest.fixture
def norm():
    torch.manual_seed(0)
    return Norm(16).to(DEVICE)


@pytest.fixture
def x():
    return torch.randn(1, 2, 3, 16, device=DEVICE, requires_grad=True)


def spoil(monkeypatch, name, change, module=KERNELS):
    """Passes the first result of one of the kernels' passes through `change`."""
    real = getattr(pytest.importorskip(module), name)

    def spoilt(*arguments):
        first, *rest = real(*arguments)
        return [change(first), *rest]

    monkeypatch.setattr(f"{module}.{name}", spoilt)


def no_compiler(_):
    raise RuntimeError("Failed to find\nC compiler")


def not_compiled(_):
    """As Triton reports a fault in a function that a kernel calls."""
    from triton.compiler.errors import CompilationError

    source, node = "dot(a, b)", ast.parse("dot(a, b)").body[0]
    raise CompilationError(source, node) from CompilationError(source, node, "'str' object has no attribute 'type'")


def on_the_second_tile(y):
    return y * (1 + sys.modules["crwkv_sr.kernels.gpu.runtime.launch"]._thread.index)


def warned(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = call()
    return result, [str(warning.message) for warning in caught if warning.filename == "crwkv_sr"]


def output_and_gradient(function, x):
    y = function(x)
    return [y, *torch.autograd.grad(y.sin().sum(), x)] if y.requires_grad else [y]


WAYS = {
    "eager": (lambda norm: norm, nullcontext),
    "checkpointed": (lambda norm: lambda x: checkpoint(norm, x, use_reentrant=False), nullcontext),
    "inference mode": (lambda norm: norm, torch.inference_mode),
    "autocast": (lambda norm: norm, lambda: torch.autocast(DEVICE, torch.bfloat16)),
    "compiled": (lambda norm: torch.compile(norm, fullgraph=True, backend="aot_eager"), nullcontext),
}
FAULTS = {
    "none": (lambda y: y, None),
    "wrong": (lambda y: 1.01 * y, "(layer_norm differs from its definition)"),
    "not built": (no_compiler, "(RuntimeError: Failed to find C compiler)"),
    "not compiled": (not_compiled, "(CompilationError: 'str' object has no attribute 'type')"),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("way", WAYS)
def test_the_result_is_right_and_a_fault_takes_one_line(way, fault, norm, x, monkeypatch):
    (wrap, context), (change, cause) = WAYS[way], FAULTS[fault]
    spoil(monkeypatch, "forward", change)
    function = wrap(norm)
    with context():
        (first, second), lines = warned(lambda: [output_and_gradient(function, x) for _ in range(2)])
        expected = output_and_gradient(lambda x: torch.layer_norm(x, [16], norm.weight, norm.bias), x)
    torch.testing.assert_close([first, second], [expected, expected])
    assert len(lines) == (cause is not None)
    assert all(cause in line and "\n" not in line for line in lines)


@pytest.mark.parametrize(
    ("name", "change"),
    [("backward", lambda gx: 1.1 * gx), ("backward", lambda gx: gx * torch.nan), ("forward", on_the_second_tile)],
    ids=["gradient", "nan", "second tile"],
)
def test_faults_that_one_output_would_not_show(name, change, norm, x, monkeypatch):
    monkeypatch.setattr("crwkv_sr.kernels.gpu.runtime.launch.MOST_TILES", 2)
    spoil(monkeypatch, name, change)
    called, lines = warned(lambda: operators_called(lambda: norm(x)))
    assert (called, len(lines)) == (set(), 1)


def test_inference_does_not_wait_for_the_backward_kernels(norm, x, monkeypatch):
    spoil(monkeypatch, "backward", no_compiler)
    with torch.no_grad():
        assert warned(lambda: operators_called(lambda: norm(x))) == ({("layer_norm", "triton")}, [])


def test_one_cause_is_told_once_for_all_kernels(x, monkeypatch):
    monkeypatch.setitem(sys.modules, KERNELS, None)  # as where Triton is not installed
    _, lines = warned(lambda: [Norm(16 * n).to(DEVICE)(x.repeat(1, 1, 1, n)) for n in (1, 2)])
    assert len(lines) == 1
    assert "ModuleNotFoundError" in lines[0]


def test_a_scan_gives_way_to_plain_torch(monkeypatch):
    monkeypatch.setattr("crwkv_sr.kernels.gpu.bi_wkv.forward", lambda inputs, keep: [inputs[3].clone()])
    inputs = *torch.randn(2, 4, device=DEVICE), *torch.randn(2, 1, 9, 4, device=DEVICE)
    y, lines = warned(lambda: ops.bi_wkv(*inputs))
    torch.testing.assert_close(y, ops.reference.bi_wkv(*inputs).float())
    assert len(lines) == 1


def test_a_trial_runs_once_and_leaves_the_random_numbers_alone(norm, x, monkeypatch):
    shapes, before = [], torch.get_rng_state()
    spoil(monkeypatch, "forward", lambda y: shapes.append(y.shape) or y)
    norm(x)
    shapes.clear()
    norm(x[:, :1])
    assert shapes == [(1, 1, 3, 16)]
    assert torch.equal(torch.get_rng_state(), before)


def test_a_lack_of_memory_is_no_verdict(norm, x, monkeypatch):
    def full(_):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        spoil(patch, "forward", full)
        with pytest.raises(torch.OutOfMemoryError):
            norm(x)
    assert operators_called(lambda: norm(x)) == {("layer_norm", "triton")}


def test_a_trial_waits_until_a_cuda_graph_is_recorded(norm, x, monkeypatch):
    """It would wait for the card, which ends a recording. Meanwhile the definition runs."""
    with monkeypatch.context() as patch:
        patch.setattr("crwkv_sr.kernels.gpu.runtime.card.is_recording", lambda device: True)
        assert warned(lambda: operators_called(lambda: norm(x))) == (set(), [])
    assert operators_called(lambda: norm(x)) == {("layer_norm", "triton")}


@pytest.mark.parametrize(
    ("capability", "dtype", "tf32", "expected"),
    [
        (90, torch.float32, "ieee", "tf32x3"),
        (80, torch.float32, "tf32", "tf32"),
        (89, torch.bfloat16, "tf32", "ieee"),
        (75, torch.float32, "tf32", "ieee"),
        (None, torch.float32, "tf32", "ieee"),
    ],
)
def test_float32_follows_torchs_matmul_precision(capability, dtype, tf32, expected, monkeypatch):
    from crwkv_sr.kernels.gpu.runtime import card

    monkeypatch.setattr(card, "_capability", lambda device: capability)
    monkeypatch.setattr(torch.backends.cuda, "matmul", SimpleNamespace(fp32_precision=tf32))
    x = torch.empty(1, dtype=dtype)
    assert card.dot_precision(x) == expected
