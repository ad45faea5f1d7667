"""The plot of time and memory against image size."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from crwkv_sr.atomic import replacing
from crwkv_sr.bench.rows import Row, best

PANELS = (("seconds", 1e-3, "time (ms)"), ("peak_bytes", 1e6, "peak memory (MB)"))


def against_size(path: Path, rows: Sequence[Row], title: str) -> None:
    """One column for each series of sizes, with ours and its peers in the same panels. Both axes are logarithmic."""
    curves: dict[str, dict[str, dict[int, str]]] = {}  # network -> subject -> pixels -> work
    for row in rows:
        if row.case.curve and row.figures.seconds:
            network, pixels = row.case.curve
            curves.setdefault(network, {}).setdefault(row.case.subject, {})[pixels] = row.case.work
    figure = Figure(figsize=(5 * len(curves), 7), layout="constrained")
    figure.suptitle(title)
    grid = figure.subplots(len(PANELS), len(curves), sharex="col", squeeze=False)
    for column, (network, subjects) in zip(grid.T, curves.items(), strict=True):
        for axes, (name, unit, label) in zip(column, PANELS, strict=True):
            for subject, works in subjects.items():
                values = {pixels: best(rows, works[pixels], subject, name) for pixels in sorted(works)}
                if points := [(pixels, value / unit) for pixels, value in values.items() if value]:
                    axes.loglog(*zip(*points, strict=True), "o-", label=subject)
            axes.set_ylabel(label)
            axes.grid(which="both", alpha=0.25)
        column[0].legend()
        column[0].set_title(network)
        column[-1].set_xlabel("input pixels")
        column[-1].tick_params(axis="x", which="minor", labelbottom=False)
    with replacing(path) as file:
        figure.savefig(file, format="png", dpi=120)
