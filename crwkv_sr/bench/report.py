"""The printed table and the JSON file."""

import json
import platform
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

import torch

from crwkv_sr.atomic import replacing
from crwkv_sr.bench.rows import COPY, MACHINE, MATRIX_PRODUCT, OURS, Figures, Row, Settings, best, rate, ratio
from crwkv_sr.bench.targets import Outcome
from crwkv_sr.version import __version__

FORMAT_VERSION = 1
LINE = "  {:<30} {:>11} {:>8} {:>10} {:>8} {:>8}  {}"
HEADER = LINE.format("", "time", "vs ours", "peak MB", "M param", "GFLOP", "rate, as a share of the machine's")


def environment(settings: Settings) -> dict[str, str | int]:
    """The hardware and software that the figures belong to."""
    found: dict[str, str | int] = {
        "hardware": torch.cuda.get_device_name(settings.device) if settings.on_gpu else _processor(),
        "dtype": str(settings.dtype).removeprefix("torch."),
        "threads": settings.threads,
        "crwkv_sr": __version__,
        "python": platform.python_version(),
    }
    for package in ("torch", "triton", "numba", "fla-core", "spandrel"):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    return names[0] if names else platform.machine()


def last_line(rows: Sequence[Row]) -> str:
    """The table's line for the newest row, under a heading if it starts a new piece of work."""
    case, figures = rows[-1].case, rows[-1].figures
    heading = "" if len(rows) > 1 and rows[-2].case.work == case.work else f"{case.work}\n"
    against_ours = None if case.subject == OURS else ratio(figures.seconds, best(rows, case.work))
    line = LINE.format(
        f"{case.subject}, {case.variant}" if case.variant else case.subject,
        _number(figures.seconds, 1e-3, "{:,.3f} ms" if (figures.seconds or 0) < 0.1 else "{:,.0f} ms"),
        _number(against_ours, 1, "{:.2f}x"),
        _number(figures.peak_bytes, 1e6, "{:,.1f}"),
        _number(figures.parameters, 1e6, "{:.2f}"),
        _number(figures.flops, 1e9, "{:,.1f}"),
        figures.note or _remark(figures, rows),
    )
    return heading + line.rstrip()


def _number(value: float | None, unit: float, form: str) -> str:
    return "" if value is None else form.format(value / unit)


def _remark(figures: Figures, rows: Sequence[Row]) -> str:
    if figures.compiled_kernels is not None:
        return f"{figures.compiled_kernels} kernels compiled"
    if figures.speed_up is not None:
        return f"{figures.speed_up:.2f}x as fast as unfused"
    for figure, limit, unit in (("traffic_bytes", COPY, "GB/s"), ("flops", MATRIX_PRODUCT, "GFLOP/s")):
        if own := ratio(getattr(figures, figure), figures.seconds):
            return f"{own / 1e9:,.1f} {unit}" + _number(ratio(own, rate(rows, MACHINE, limit, figure)), 1, ", {:.0%}")
    return ""


def targets_table(outcomes: Sequence[Outcome]) -> str:
    width = max(len(outcome.name) for outcome in outcomes)
    lines = [f"{'Target':<{width}} {'measured':>9}  goal"]
    for outcome in outcomes:
        verdict = "met" if outcome.met else "MISSED"
        lines.append(f"{outcome.name:<{width}} {outcome.value:>9.3g}  {outcome.goal:<14} {verdict}")
    return "\n".join(lines)


def write_json(path: Path, about: dict[str, str | int], rows: Sequence[Row], outcomes: Sequence[Outcome]) -> None:
    document = {
        "format_version": FORMAT_VERSION,
        "environment": about,
        "rows": [
            {"work": row.case.work, "subject": row.case.subject, "variant": row.case.variant, **asdict(row.figures)}
            for row in rows
        ],
        "targets": [asdict(outcome) for outcome in outcomes],
    }
    with replacing(path) as file:
        file.write(json.dumps(document, indent=1).encode())
