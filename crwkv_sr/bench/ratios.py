"""How each of ours compares with everything else that did the same work in one run."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from crwkv_sr.bench.rows import ADDITION, IMPORT, UNFUSED, Row, best

FASTER, LONGER = "as fast as", "as long as"
_YARDSTICKS = (ADDITION, IMPORT)  # no rivals, but units for our time that hold on any machine


@dataclass(frozen=True)
class Ratio:
    work: str
    subject: str
    relation: str  # FASTER or LONGER
    peer: str
    each: list[float]  # one for each size of a series

    @property
    def median(self) -> float:
        return statistics.median(self.each)


def ratios(rows: Sequence[Row]) -> list[Ratio]:
    """Each subject counts with its best variant. What was not measured on both sides is left out."""
    found: dict[tuple[str, str, str, str], list[float]] = {}
    for row in rows:
        case = row.case
        if case.ours and row.figures.seconds is not None and row.figures.seconds == best(rows, case.work, case.subject):
            for relation, peer, value in _against_others(row, row.figures.seconds, rows):
                key = case.curve[0] if case.curve else case.work, case.subject, relation, peer
                found.setdefault(key, []).append(value)
    return [Ratio(*key, values) for key, values in found.items()]


def _against_others(row: Row, seconds: float, rows: Sequence[Row]) -> Iterator[tuple[str, str, float]]:
    work = row.case.work
    if row.figures.speed_up is not None:
        yield FASTER, UNFUSED, row.figures.speed_up
    for peer in dict.fromkeys(other.case.subject for other in rows if other.case.work == work and not other.case.ours):
        if theirs := best(rows, work, peer):
            yield (LONGER, peer, seconds / theirs) if peer in _YARDSTICKS else (FASTER, peer, theirs / seconds)
