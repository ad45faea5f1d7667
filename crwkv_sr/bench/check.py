"""`bench --check`: outputs and gradients of every operator, on every backend at hand, against float64."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import torch

from crwkv_sr import layers, ops  # noqa: F401 (the layers define the fused operators)
from crwkv_sr.bench.operators import Scan
from crwkv_sr.kernels.one_hot import spelled
from crwkv_sr.ops import reference
from crwkv_sr.ops.operator import OPERATORS, Operator
from crwkv_sr.ops.signature import Sizes
from crwkv_sr.ops.trial import Trial, root_cause

SAMPLED_POSITIONS = 8  # the definition costs T for each output token, so long inputs are compared at a few
DTYPES = torch.float32, torch.bfloat16, torch.float16
WIDTHS = 16, 32, 48, 64, 96, 128, 192, 384  # of the papers' networks and the bundled ones
LINE = "{:<6} {:<7} {:<52} {:>8} {:>9}  {}"
Row = tuple[str, Callable[[], tuple[float, float]], tuple[float, float]]  # its name, errors and tolerances


@dataclass(frozen=True)
class ScanTrial:
    """A scan against its dense formula."""

    shape: Scan
    dtype: torch.dtype = torch.float32
    bidirectional: bool = False
    harsh: bool = False  # keys and decays far beyond those of a trained network
    sampled: bool = False

    def __str__(self) -> str:
        words = [str(self.dtype).removeprefix("torch."), "two-way" * self.bidirectional, "harsh" * self.harsh]
        return self.shape.work(" ".join(filter(None, words)))

    @property
    def tolerances(self) -> tuple[float, float]:
        """Of the output and of every gradient, as relative L2 errors."""
        rounding = torch.finfo(self.dtype).eps
        return (1e-4, 2e-3) if self.dtype == torch.float32 else (2 * rounding, 4 * rounding)


def scan_trials(long_tokens: int) -> Iterator[ScanTrial]:
    """Short inputs whose length no chunk divides, then long ones unless `long_tokens` is 0."""
    for operator, channels in (("bi_wkv", 20), ("wkv6", 32)):
        short = Scan(operator, 2, 149, channels)
        yield from (ScanTrial(short, dtype) for dtype in DTYPES)
        yield ScanTrial(short, harsh=True, bidirectional=operator == "wkv6")
        if operator == "wkv6":
            yield ScanTrial(short, bidirectional=True)
        if long_tokens:
            yield ScanTrial(Scan(operator, 1, long_tokens, 16), sampled=True)


def errors(trial: ScanTrial, device: torch.device, backend: str) -> tuple[float, float]:
    """The error of the output, and the largest of any gradient. A NaN anywhere comes through."""
    torch.manual_seed(0)
    shape, operator = trial.shape, trial.shape.operator
    inputs = shape.inputs(device, trial.dtype)
    if trial.harsh and operator == "bi_wkv":
        inputs[0] *= 30
        inputs[2] *= 30
    elif trial.harsh:
        inputs[3] += 4 * torch.randn_like(inputs[3])
    exact = [tensor.double().requires_grad_() for tensor in inputs]
    inputs = [tensor.requires_grad_() for tensor in inputs]
    count = SAMPLED_POSITIONS if trial.sampled else shape.tokens
    positions = torch.linspace(0, shape.tokens - 1, count, dtype=torch.float64).round().long().to(device)

    options = {"bidirectional": trial.bidirectional} if operator == "wkv6" else {}
    actual = getattr(ops, operator)(*inputs, backend=backend, **options)[:, positions]
    expected = getattr(reference, operator)(*exact, positions=positions, **options)
    gradient = torch.randn_like(actual)
    pairs = zip(
        torch.autograd.grad(actual, inputs, gradient),
        torch.autograd.grad(expected, exact, gradient.double()),
        strict=True,
    )
    worst = torch.tensor([reference.relative_error(*pair) for pair in pairs]).max().item()
    return reference.relative_error(actual, expected), worst


def sizes_at(width: int) -> Sizes:
    return {"C": width, "D": 2 * width, "E": 2 * width, "K": 7, "G": width // 16, "N": 16, "M": 2}


def _one_hot(sizes: Sizes) -> str:
    """Bands of three channels, which go through all the taps."""
    return spelled(channel // 3 * 11 % min(sizes["K"], 7) ** 2 for channel in range(sizes["C"]))


def operator_trial(
    operator: Operator, backend: str, device: torch.device, sizes: Sizes, dtype: torch.dtype, switch: bool = False
) -> Trial:
    """The operator as autocast to `dtype` would call it. `switch` is its flag, if it has one."""
    signature = operator.signature
    kinds = [signature.options[i - signature.count].split()[0] for i in signature.flags]
    maps = torch.float32 if "ScalarType" in kinds else dtype
    dtypes = [maps if i in signature.maps else torch.float32 for i in range(signature.count)]
    values = {"bool": switch, "str": _one_hot(sizes) if switch and "str" in kinds else "", "ScalarType": dtype}
    flags = [values[kind] for kind in kinds]
    return Trial(operator, backend, device, sizes, dtypes, flags, operator.differentiable)


def _rows(device: torch.device, backend: str, quick: bool) -> Iterator[Row]:
    """The scans, and then each operator as on its first use. Only a GPU has kernels that differ by width."""
    on_gpu, interpreted = device.type == "cuda", backend == "triton" and device.type == "cpu"
    for scan in scan_trials(0 if quick or interpreted else 2**18 if on_gpu else 2**16):
        yield str(scan), partial(errors, scan, device, backend), scan.tolerances
    if backend == "torch":  # which has no other operators
        return
    widths, dtypes = WIDTHS if on_gpu and not quick else (48,), DTYPES if backend == "triton" else DTYPES[:2]
    for operator, width, dtype in product(OPERATORS.values(), widths, dtypes):
        trials = [operator_trial(operator, backend, device, sizes_at(width), dtype, switch) for switch in (False, True)]
        if not operator.kernels(backend).supports(sizes_at(width)):
            continue
        if backend == "numba" and dtype == torch.bfloat16:  # which only some forward passes compute in
            trials = [replace(trial, gradients=False) for trial in trials if dtype in trial.flags]
        switches = [option.split()[1] for option in operator.signature.options if option.startswith(("bool", "str"))]
        for trial, switch in zip(trials, ["", *switches], strict=False):
            yield (
                f"{operator.name} C={width} {str(dtype).removeprefix('torch.')} {switch}",
                trial.errors,
                trial.tolerances,
            )


def check(devices: list[torch.device], quick: bool = False) -> bool:
    """Print a line for each trial of each backend. True if all are within tolerance."""
    show = partial(print, flush=True)
    show(LINE.format("device", "backend", "relative error against float64", "output", "gradients", "").rstrip())
    verdicts = []
    for device in devices:
        for backend in ops.available_backends(device):
            for name, measure, tolerances in _rows(device, backend, quick):
                try:
                    found = measure()
                    within = all(error <= limit for error, limit in zip(found, tolerances, strict=True))
                    cells = [f"{error:.1e}" for error in found] + ["ok" if within else "FAILED"]
                except Exception as error:  # a kernel that does not compile or launch here is what the user must see
                    cells = ["", "", f"FAILED: {root_cause(error)}"]
                verdicts.append(cells[-1] == "ok")
                show(LINE.format(str(device), backend, name, *cells))
    show(f"{sum(verdicts)} of {len(verdicts)} trials within tolerance")
    return all(verdicts)
