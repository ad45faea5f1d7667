"""Draw the README's plot of quality against time.

    crwkv-sr bench --only bundled inference
    python benchmarks/quality.py results/bench/RUN.json

The times are those of the saved run, in one precision. The scores are those of docs/benchmarks.md.
"""

import argparse
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from crwkv_sr.bench import tasks

DOCS = Path(__file__).parents[1] / "docs"


class Panel(NamedTuple):
    family: tasks.Family
    recipe: str  # of the scores
    label: str
    side: int
    others: tuple[str, ...] = ()  # further series of the run, in which a peer may have been timed


class Point(NamedTuple):
    name: str
    seconds: float
    psnr: float
    ours: bool


PANELS = (
    Panel(tasks.X2, "urban100", "Urban100 x2, PSNR on Y (dB)", 128),
    Panel(tasks.X4, "urban100", "Urban100 x4, PSNR on Y (dB)", 128, (tasks.SR.inference,)),
    Panel(tasks.DENOISERS, "sidd", "SIDD validation, PSNR in RGB (dB)", 256, (tasks.DENOISE.inference,)),
)


def scores(page: str, panel: Panel) -> dict[str, float]:
    """From the rows of a panel's models: ours in bold, and a peer's under its name or straight after it."""
    found: dict[str, float] = {}
    for table in re.findall(r"(?:^\|.*\n?)+", page, re.MULTILINE):
        header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
        for recipe, model, *cells in (row for row in rows if len(row) > 2):
            if recipe == f"`{panel.recipe}`" and model.strip("`") in panel.family.models:
                named = "; ".join(
                    f"{name.partition(' (')[0]} {cell}" for name, cell in zip(header[2:], cells, strict=True)
                )
                found |= {name: float(value) for name, value in re.findall(r"([\w-]+) (\d+\.\d+)", named)}
                found[model.strip("`")] = float(re.findall(r"\*\*([\d.]+)", named)[0])
    return found


def points(rows: Sequence[Mapping[str, Any]], panel: Panel, dtype: str, psnr: Mapping[str, float]) -> list[Point]:
    """Each subject that has a score, with its quickest variant."""
    curves = [[f"{series}, {dtype}", panel.side**2] for series in (panel.family.networks, *panel.others)]
    timed = [row for row in rows if row["curve"] in curves and row["seconds"] and row["subject"] in psnr]
    quickest = {row["subject"]: row for row in sorted(timed, key=lambda row: -row["seconds"])}
    return [Point(name, row["seconds"], psnr[name], row["ours"]) for name, row in quickest.items()]


def draw(panels: Mapping[Panel, Sequence[Point]], title: str) -> Figure:
    figure = Figure(figsize=(3.8 * len(panels), 3.6), layout="constrained")
    figure.suptitle(title, fontsize="medium")
    for axes, (panel, found) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for ours, style, label in (True, "oC3", "ours, measured score"), (False, "sC7", "published score"):
            if chosen := [(1e3 * point.seconds, point.psnr) for point in found if point.ours == ours]:
                axes.semilogx(*zip(*chosen, strict=True), style, label=label)
        for point in found:
            place = 1e3 * point.seconds, point.psnr
            axes.annotate(point.name, place, xytext=(0, 6), textcoords="offset points", ha="center")
        axes.set(xlabel=f"time for {panel.side} x {panel.side} pixels (ms)", ylabel=panel.label)
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        axes.margins(0.2)
        axes.grid(alpha=0.25)
        axes.legend(loc="lower right", fontsize="small")
    return figure


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path, help="a JSON file of crwkv-sr bench")
    parser.add_argument("--dtype", default="float32", help="the precision of both sides (default: float32)")
    parser.add_argument("-o", "--output", type=Path, default=DOCS / "quality.png")
    args = parser.parse_args(arguments)
    run, page = json.loads(args.run.read_bytes()), (DOCS / "benchmarks.md").read_text(encoding="utf-8")
    panels = {panel: points(run["rows"], panel, args.dtype, scores(page, panel)) for panel in PANELS}
    if not (panels := {panel: found for panel, found in panels.items() if any(point.ours for point in found)}):
        parser.error(f"{args.run} has no time for a bundled model in {args.dtype}: take the group `bundled`")
    title = "{hardware}, {threads} threads; all in {0}".format(args.dtype, **run["environment"])
    draw(panels, title).savefig(args.output, dpi=120)


if __name__ == "__main__":
    main()
