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
from crwkv_sr.bench.ratios import Ratio, ratios
from crwkv_sr.bench.rows import COPY, MACHINE, MATRIX_PRODUCT, Row, Settings, best, name_of, rate, ratio
from crwkv_sr.version import __version__

FORMAT_VERSION = 2
LINE = "  {:<36} {:>11} {:>8} {:>10} {:>8} {:>8}  {}"
HEADER = LINE.format("", "time", "vs ours", "peak MB", "M param", "GFLOP", "rate, as a share of the machine's")


def environment(settings: Settings) -> dict[str, str | int]:
    """The hardware and software that the figures belong to."""
    found: dict[str, str | int] = {
        "hardware": torch.cuda.get_device_name(settings.device) if settings.on_gpu else _processor(),
        "threads": settings.threads,
        "crwkv_sr": __version__,
        "python": platform.python_version(),
    }
    for package in ("torch", "triton", "numba", "fla-core", "spandrel", "onnxruntime"):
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
    against_ours = None if case.ours else ratio(figures.seconds, _first_of_ours(rows, case.work))
    line = LINE.format(
        f"{case.subject}, {case.variant}" if case.variant else case.subject,
        _number(figures.seconds, 1e-3, "{:,.3f} ms" if (figures.seconds or 0) < 0.1 else "{:,.0f} ms"),
        _number(against_ours, 1, "{:.2f}x"),
        _number(figures.peak_bytes, 1e6, "{:,.1f}"),
        _number(figures.parameters, 1e6, "{:.2f}"),
        _number(figures.flops, 1e9, "{:,.1f}"),
        figures.note or _remark(rows),
    )
    return heading + line.rstrip()


def _first_of_ours(rows: Sequence[Row], work: str) -> float | None:
    return next((best(rows, work, row.case.subject) for row in rows if row.case.ours and row.case.work == work), None)


def _number(value: float | None, unit: float, form: str) -> str:
    return "" if value is None else form.format(value / unit)


def _remark(rows: Sequence[Row]) -> str:
    figures, machine = rows[-1].figures, f"{MACHINE}, {name_of(rows[-1].case.dtype)}"
    if figures.speed_up is not None:
        return f"{figures.speed_up:.2f}x as fast as unfused"
    for figure, limit, unit in (("traffic_bytes", COPY, "GB/s"), ("flops", MATRIX_PRODUCT, "GFLOP/s")):
        if own := ratio(getattr(figures, figure), figures.seconds):
            return f"{own / 1e9:,.1f} {unit}" + _number(ratio(own, rate(rows, machine, limit, figure)), 1, ", {:.0%}")
    return ""


def ratios_table(found: Sequence[Ratio]) -> str:
    """A series of sizes has the median of their ratios, and then each."""
    lines = []
    for index, item in enumerate(found):
        if index == 0 or found[index - 1].work != item.work:
            lines.append(item.work)
        each = f" ({', '.join(f'{value:.2f}' for value in item.each)})" if len(item.each) > 1 else ""
        lines.append(f"  {item.subject:<30} {item.median:>8.2f}x {item.relation} {item.peer}{each}")
    return "\n".join(lines)


def write_json(path: Path, about: dict[str, str | int], rows: Sequence[Row]) -> None:
    described = ("work", "subject", "variant", "ours", "curve")
    document = {
        "format_version": FORMAT_VERSION,
        "environment": about,
        "rows": [{key: getattr(row.case, key) for key in described} | asdict(row.figures) for row in rows],
        "ratios": [asdict(item) | {"median": item.median} for item in ratios(rows)],
    }
    with replacing(path) as file:
        file.write(json.dumps(document, indent=1).encode())
