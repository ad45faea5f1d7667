"""What a benchmark run is made of: its settings, the cases to measure, and the rows that come back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

OURS = "crwkv_sr"
MACHINE, COPY, MATRIX_PRODUCT = "machine", "copy", "matrix product"


@dataclass(frozen=True)
class Settings:
    """What every row of one run shares."""

    device: torch.device
    dtype: torch.dtype
    threads: int
    quick: bool = False  # small inputs and few repeats, to try a set-up

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"


@dataclass(frozen=True)
class Figures:
    """One measurement. What was not measured is None, and `note` says why a row failed."""

    seconds: float | None = None
    peak_bytes: int | None = None
    parameters: int | None = None
    flops: int | None = None
    traffic_bytes: int | None = None
    compiled_kernels: int | None = None
    speed_up: float | None = None  # over the same work unfused, timed in turns
    note: str = ""


@dataclass(frozen=True)
class Case:
    """A subject doing a piece of work. A subject with several variants is judged by its best one."""

    work: str
    subject: str
    measure: Callable[[Settings], Figures] = field(compare=False)  # picklable: it runs in a child process
    variant: str = ""
    new_process: bool = False
    curve: tuple[str, int] | None = None  # the plot that this row is a point of, and its pixel count


@dataclass(frozen=True)
class Row:
    case: Case
    figures: Figures


def best(rows: Sequence[Row], work: str, subject: str = OURS, figure: str = "seconds") -> float | None:
    """The lowest figure among a subject's variants, or None if none was measured."""
    values = (getattr(row.figures, figure) for row in rows if (row.case.work, row.case.subject) == (work, subject))
    return min((value for value in values if value is not None), default=None)


def ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator is not None and denominator else None


def rate(rows: Sequence[Row], work: str, subject: str, figure: str) -> float | None:
    """`traffic_bytes` or `flops` per second."""
    return ratio(best(rows, work, subject, figure), best(rows, work, subject))
