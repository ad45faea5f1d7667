"""Telling how a run is going."""

import logging
import math
import re
import sys
import time
from collections import Counter

from tqdm import tqdm

from ..errors import InputError
from ..models.checkpoints import logger
from .board import Board
from .preflight import Run


class Progress:
    """The bar, and every `print_freq` iterations the mean losses for the log and TensorBoard."""

    def __init__(self, run: Run, board: Board | None) -> None:
        self.model, self.board, self.frequency = run.model, board, run.opt["logger"]["print_freq"]
        self.total = run.opt["train"]["total_iter"]
        hidden = run.opt["rank"] != 0 or not sys.stderr.isatty()  # a batch job's log gets the lines alone
        self.bar = tqdm(initial=run.done, total=self.total, desc=run.opt["name"], disable=hidden, dynamic_ncols=True)
        self._restart()

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        self.bar.close()

    def _restart(self) -> None:
        self.sums: dict[str, float] = {}
        self.counts: Counter[str] = Counter()  # a generator may sit out some steps
        self.steps, self.waited, self.since = 0, 0.0, time.perf_counter()

    def step(self, iteration: int, waited: float) -> None:
        figures = self.model.get_current_log()
        for name, value in figures.items():
            if name.startswith("l_") and not math.isfinite(value):  # a stock model, which does not look itself
                raise InputError(f"{name} is {value} at iteration {iteration}, and nothing of that step is saved")
            self.sums[name] = self.sums.get(name, 0) + value
        self.counts.update(figures.keys())
        self.steps, self.waited = self.steps + 1, self.waited + waited
        loss = sum(mean for name, mean in self._means().items() if re.match("l_(?!d_)", name))  # not a critic's
        self.bar.set_postfix_str(f"loss {loss:.4g}", refresh=False)
        self.bar.update()
        if iteration % self.frequency == 0:
            self._report(iteration)

    def _means(self) -> dict[str, float]:
        return {name: total / self.counts[name] for name, total in self.sums.items()}

    def _report(self, iteration: int) -> None:
        means = self._means()
        means |= {"time": (time.perf_counter() - self.since) / self.steps, "data_time": self.waited / self.steps}
        means["lr"] = self.model.get_current_learning_rate()[0]
        # On a terminal the bar tells this already, so it goes to the file alone.
        log = logging.getLogger("basicsr") if sys.stderr.isatty() else logger
        figures = ", ".join(f"{name} {value:.4e}" for name, value in means.items())
        log.info(f"iter {iteration}: {figures}, {tqdm.format_interval((self.total - iteration) * means['time'])} left")
        if self.board:
            for name, value in means.items():
                self.board.add_scalar(f"losses/{name}" if name.startswith("l_") else name, value, iteration)
        self._restart()
