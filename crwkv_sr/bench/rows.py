"""What a benchmark run is made of: its settings, the cases to measure, and the rows that come back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

OURS = "crwkv_sr"
MACHINE, COPY, MATRIX_PRODUCT = "machine", "copy", "matrix product"
ADDITION, IMPORT, UNFUSED = "one tensor addition", "import torch", "unfused"


@dataclass(frozen=True)
class Settings:
    """How a row is taken. All but the type is the same for a whole run."""

    device: torch.device
    dtype: torch.dtype
    threads: int
    quick: bool = False  # small inputs and few repeats, to try a set-up
    timeout: float = 900  # seconds for one row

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
    speed_up: float | None = None  # over the same work unfused, timed in turns
    note: str = ""


@dataclass(frozen=True)
class Case:
    """A subject doing a piece of work. A subject with several variants is judged by its best one."""

    work: str
    subject: str
    measure: Callable[[Settings], Figures] = field(compare=False)  # picklable: it runs in a child process
    variant: str = ""
    ours: bool = False
    dtype: torch.dtype = torch.float32
    starts_process: bool = False  # of its own, so it needs no child to run in
    curve: tuple[str, int] | None = None  # the series of sizes that this row is a point of, and its pixel count


@dataclass(frozen=True)
class Row:
    case: Case
    figures: Figures


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def best(rows: Sequence[Row], work: str, subject: str, figure: str = "seconds") -> float | None:
    """The lowest figure among a subject's variants. None if none was measured."""
    chosen = (row for row in rows if row.case.subject == subject)
    values = (getattr(row.figures, figure) for row in chosen if row.case.work == work)
    return min((value for value in values if value is not None), default=None)


def ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator is not None and denominator else None


def rate(rows: Sequence[Row], work: str, subject: str, figure: str) -> float | None:
    """`traffic_bytes` or `flops` per second."""
    return ratio(best(rows, work, subject, figure), best(rows, work, subject))
