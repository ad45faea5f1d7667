"""One benchmark run, from the plan to the files."""

import importlib.util
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from crwkv_sr.bench import report, worker
from crwkv_sr.bench.peers import Peer
from crwkv_sr.bench.plan import Plan
from crwkv_sr.bench.rows import OURS, Row, Settings
from crwkv_sr.bench.targets import outcomes


def run(settings: Settings, groups: Sequence[str], peers: Sequence[Peer], folder: Path, timeout: float) -> bool:
    """Print and save each row as it is measured, so that a run cut short loses nothing. True if none of ours failed."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{settings.device.type}-{datetime.now():%Y%m%d-%H%M%S-%f}.json"
    about = report.environment(settings)
    print(", ".join(f"{key} {value}" for key, value in about.items()))
    if absent := [peer.name for peer in peers if not peer.installed]:
        print(f"Left out, as the `bench` extra is not installed: {', '.join(absent)}")
    print(f"Writing {path}\n\n{report.HEADER}", flush=True)

    rows: list[Row] = []
    cases = Plan(settings, [peer for peer in peers if peer.installed]).cases(groups)
    for row in worker.take(cases, settings, timeout):
        rows.append(row)
        report.write_json(path, about, rows, outcomes(rows, settings))
        print(report.last_line(rows), flush=True)

    if reached := outcomes(rows, settings):
        print(f"\n{report.targets_table(reached)}")
    if any(row.case.curve and row.figures.seconds for row in rows):
        _plot(path.with_suffix(".png"), rows, f"{about['hardware']}, {about['dtype']}")
    return all(row.figures.seconds is not None for row in rows if row.case.subject == OURS)


def _plot(path: Path, rows: Sequence[Row], title: str) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        print("\nNo plot: it needs matplotlib, which the `bench` extra installs.")
        return
    from crwkv_sr.bench.plot import plot

    plot(path, rows, title)
    print(f"\nPlot: {path}")
