"""One benchmark run, from the plan to the files."""

import os
from collections.abc import Sequence
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path

import torch

from crwkv_sr.bench import report, worker
from crwkv_sr.bench.peers import Peer
from crwkv_sr.bench.plan import NEED_BASICSR, Plan
from crwkv_sr.bench.ratios import ratios
from crwkv_sr.bench.rows import Row, Settings

# What holds torch's own kernels, oneDNN, MKL and Numba to AVX2 in the processes that measure.
_ONLY_AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx2,+fma",
}
_HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1"}  # torch then asks for them, as our kernels do


def run(
    settings: Settings, groups: Sequence[str], peers: Sequence[Peer], folder: Path, *, chosen: bool, avx2: bool
) -> bool:
    """Print and save each row as it is measured, so that a run cut short loses nothing. True if none of ours failed.

    `chosen` says that the user named the precision.
    """
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{settings.device.type}-{datetime.now():%Y%m%d-%H%M%S-%f}.json"
    about = report.environment(settings)
    os.environ.update(_HUGE_PAGES)
    if avx2:
        os.environ.update(_ONLY_AVX2)
        about["hardware"] = f"{about['hardware']} held to AVX2"
    print(", ".join(f"{key} {value}" for key, value in about.items()))
    if absent := list(dict.fromkeys(peer.name for peer in peers if not peer.installed)):
        print(f"Left out, as the `bench` extra is not installed: {', '.join(absent)}")
    if not find_spec("basicsr") and (absent := [group for group in groups if group in NEED_BASICSR]):
        print(f"Left out, as BasicSR is not installed: {', '.join(absent)}")
        groups = [group for group in groups if group not in absent]
    print(f"Writing {path}\n\n{report.HEADER}", flush=True)

    rows: list[Row] = []
    installed, bfloat16 = (
        [peer for peer in peers if peer.installed],
        not (chosen or avx2) and _multiplies_bfloat16(settings),
    )
    for row in worker.take(Plan(settings, installed, bfloat16=bfloat16).cases(groups), settings):
        rows.append(row)
        report.write_json(path, about, rows)
        print(report.last_line(rows), flush=True)

    if found := ratios(rows):
        print(f"\nRatios, with each peer in its best form\n{report.ratios_table(found)}")
    _plot_sizes(path.with_suffix(".png"), rows, str(about["hardware"]))
    return all(row.figures.seconds is not None for row in rows if row.case.ours)


def _multiplies_bfloat16(settings: Settings) -> bool:
    """In hardware. Elsewhere it is emulated, at a fraction of float32's speed."""
    if not settings.on_gpu:
        return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return bool(torch.version.hip) or torch.cuda.get_device_capability(settings.device) >= (8, 0)


def _plot_sizes(path: Path, rows: Sequence[Row], title: str) -> None:
    points = {row.case.curve for row in rows if row.case.curve and row.figures.seconds}
    series = [name for name, _ in points]
    if not (rows := [row for row in rows if row.case.curve and series.count(row.case.curve[0]) > 1]):
        return
    if not find_spec("matplotlib"):
        print("\nNo plot: it needs matplotlib, which the `bench` extra installs.")
        return
    from crwkv_sr.bench import plot

    plot.against_size(path, rows, title)
    print(f"\nPlot: {path}")
