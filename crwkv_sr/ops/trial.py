"""Compares an operator's kernels with its definition in float64, on a small input.

Every Triton kernel goes through this before its first use on a card, and `crwkv-sr bench --check` prints the same.
"""

import textwrap
import threading
import warnings
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from .reference import relative_error
from .registered import Example, Registered
from .signature import Sizes

MAP = {"B": 2, "H": 7, "W": 11, "T": 77}  # several tiles and chunks, none of which divides it
# Of the result and of each gradient, as relative L2 errors. Rounding may tip a ReLU, which gradients show; a
# faulty kernel is wrong by far more.
_TOLERANCES = {torch.float32: (1e-4, 1e-2), torch.float16: (1e-2, 5e-2), torch.bfloat16: (4e-2, 1.5e-1)}
_one_at_a_time = threading.Lock()
_causes_told: set[str] = set()


class Postponed(Exception):
    """A trial waits for the card, so none can run while a CUDA graph is being recorded."""


def allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def root_cause(error: BaseException) -> str:
    """In one line. Triton wraps an error once for each function that it passes, and only quotes the source there."""
    while error.__cause__ is not None:
        error = error.__cause__
    message = getattr(error, "error_message", None) or str(error)
    return f"{type(error).__name__}: {textwrap.shorten(message, 300)}".removesuffix(": ")


@dataclass(frozen=True)
class Trial:
    operator: Registered
    backend: str
    device: torch.device
    sizes: Sizes  # of the parameters
    dtypes: Sequence[torch.dtype]  # of each tensor
    flags: Sequence[Any]
    gradients: bool = True

    @property
    def tolerances(self) -> tuple[float, float]:
        """Those of the coarsest type involved. TF32 has float16's mantissa."""
        tf32 = [torch.float16] * (self.device.type == "cuda" and allows_tf32())
        return max(_TOLERANCES[x] for x in (*self.dtypes, *self.flags, *tf32) if x in _TOLERANCES)

    def errors(self) -> tuple[float, float]:
        """The error of the result, and the largest of any gradient, over all tiles. A NaN anywhere comes through."""
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            example = self.operator.example({**MAP, **self.sizes}, *self.flags)
            gy = torch.randn_like(example.result)
        errors = torch.tensor([self._compare(example, gy) for _ in self._tiles()]).amax(0).tolist()
        return errors[0], errors[1]

    def passes(self) -> bool:
        """Whether the kernels apply and are right. If they cannot be built or are wrong, one line says so."""
        try:
            if not self.operator.kernels(self.backend).supports(self.sizes):
                return False
            if import_module("crwkv_sr.kernels.gpu.runtime.card").is_recording(self.device):
                raise Postponed
            # A new thread is outside the caller's autocast, inference mode, checkpointing and tracing.
            with _one_at_a_time, ThreadPoolExecutor(1) as thread:
                errors = thread.submit(self.errors).result()
            if all(error <= limit for error, limit in zip(errors, self.tolerances, strict=True)):
                return True
            cause = f"{self.operator.name} differs from its definition"
        except (torch.OutOfMemoryError, Postponed):
            raise
        except Exception as error:  # no Triton, no C compiler, a card that is too old, or a fault in the compiler
            cause = root_cause(error)
        if cause not in _causes_told:
            _causes_told.add(cause)
            message = (
                f"slower code stands in for a Triton kernel on {self.device} ({cause}); see crwkv-sr bench --check"
            )
            warnings.warn_explicit(message, RuntimeWarning, "crwkv_sr", 0)  # which prints no line of source
        return False

    def _tiles(self) -> Iterable[object]:
        if self.backend != "triton":
            return [None]
        from crwkv_sr.kernels.gpu.runtime.launch import each_tile

        return each_tile()

    def _compare(self, example: Example, gy: Tensor) -> tuple[float, float]:
        operator, count = self.operator, len(self.dtypes)
        tensors, options = example.arguments[:count], (*example.arguments[count:], self.backend)
        inputs = [x.detach().to(self.device, dtype) for x, dtype in zip(tensors, self.dtypes, strict=True)]
        if not self.gradients:
            return relative_error(operator.forward(*inputs, *options), example.result), 0.0
        # Not through autograd: its one thread for this device may be the caller, waiting for us.
        y, *kept = operator.keeping(*inputs, *options)
        needed = [x.requires_grad for x in tensors]
        gradients = operator.gradients(inputs, kept, gy.to(y), needed, *options)
        learned, given = zip(
            *[(x, g.to(x)) for x, g in zip(tensors, gradients, strict=True) if x.requires_grad], strict=True
        )
        found = torch.autograd.grad(learned, example.leaves, given, retain_graph=True)
        expected = torch.autograd.grad(example.result, example.leaves, gy, retain_graph=True)
        worst = torch.tensor(list(map(relative_error, found, expected))).max().item()
        return relative_error(y, example.result), worst
