"""Counting the tiles that are done."""

from collections.abc import Callable
from fractions import Fraction

Report = Callable[[int, int], object]  # takes the tiles that are done, and all of them


class Progress:
    """The work of one call, in stages that are each worth some of its `total` tiles. It never reports a step back."""

    def __init__(self, report: Report | None = None, total: int = 0) -> None:
        self.done = Fraction(0)
        self.stage = Fraction(0)  # what the stage under way is worth
        self._report, self._total, self._reported = report, total, 0

    def advance(self, share: Fraction) -> None:
        """Another share of the stage is done."""
        self.done += share * self.stage
        if self._report and int(self.done) > self._reported:
            self._reported = int(self.done)
            self._report(self._reported, self._total)
