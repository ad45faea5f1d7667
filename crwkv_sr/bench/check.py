"""`bench --check`: outputs and gradients of every backend at hand against the dense float64 definitions."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch

from crwkv_sr import ops
from crwkv_sr.bench.operators import Scan
from crwkv_sr.ops import reference

SAMPLED_POSITIONS = 8  # the definition costs T for each output token, so long inputs are compared at a few
LINE = "{:<6} {:<7} {:<52} {:>8} {:>9}  {}"


@dataclass(frozen=True)
class Trial:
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


def trials(long_tokens: int) -> Iterator[Trial]:
    """Short inputs whose length no chunk divides, then long ones unless `long_tokens` is 0."""
    for operator, channels in (("bi_wkv", 20), ("wkv6", 32)):
        short = Scan(operator, 2, 149, channels)
        yield from (Trial(short, dtype) for dtype in (torch.float32, torch.bfloat16, torch.float16))
        yield Trial(short, harsh=True, bidirectional=operator == "wkv6")
        if operator == "wkv6":
            yield Trial(short, bidirectional=True)
        if long_tokens:
            yield Trial(Scan(operator, 1, long_tokens, 16), sampled=True)


def errors(trial: Trial, device: torch.device, backend: str) -> tuple[float, float]:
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


def check(devices: list[torch.device], quick: bool = False) -> bool:
    """Print a line for each trial of each backend. True if all are within tolerance."""
    show = partial(print, flush=True)
    show(LINE.format("device", "backend", "relative error against float64", "output", "gradients", "").rstrip())
    verdicts = []
    for device in devices:
        for backend in ops.available_backends(device):
            interpreted = backend == "triton" and device.type == "cpu"
            for trial in trials(0 if quick or interpreted else 2**18 if device.type == "cuda" else 2**16):
                try:
                    found = errors(trial, device, backend)
                    within = all(error <= limit for error, limit in zip(found, trial.tolerances, strict=True))
                    cells = [f"{error:.1e}" for error in found] + ["ok" if within else "FAILED"]
                except Exception as error:  # a kernel that does not compile or launch here is what the user must see
                    cells = ["", "", f"FAILED: {type(error).__name__}: {error}"]
                verdicts.append(cells[-1] == "ok")
                show(LINE.format(str(device), backend, str(trial), *cells))
    show(f"{sum(verdicts)} of {len(verdicts)} trials within tolerance")
    return all(verdicts)
