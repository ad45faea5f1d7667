"""Restoring many files: while the networks run on some, other threads decode the next and encode the last.

A fault in one file costs only that one.
"""

import math
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from crwkv_sr.errors import InputError, out_of_memory
from crwkv_sr.files.planning import Job, Plan, folded, identity
from crwkv_sr.files.task import Output, Task
from crwkv_sr.inference import pipeline
from crwkv_sr.inference.recipe import Recipe

# Files are taken up in lots, which end at either limit. Within a lot, pictures of one size run together.
_LOT_FILES, _LOT_PIXELS = 128, 2**21
_HELD_BYTES = 2**29  # of results that wait to be written, and of a picture that is decoded ahead of its turn

_Lot = dict[Task, Callable[[], None]]  # each with a call that returns once it is decoded


@dataclass
class Tally:
    restored: int = 0
    done: int = 0  # by an earlier run
    failed: int = 0
    untried: int = 0  # after the GPU failed


class _DeviceLostError(Exception):
    """After a fault of the GPU, every later call in this process would fail too."""


def restore_files(recipe: Recipe, plan: Plan, output: Output) -> Tally:
    """Carry out a plan. Progress, each input that fails and what a result lacks go to standard error."""
    for refusal in plan.refusals:
        print(refusal, file=sys.stderr)
    bar = tqdm(
        total=len(plan.jobs),
        bar_format="{percentage:3.0f}%|{bar:20}| {elapsed}<{remaining} {desc}",
        mininterval=0.1 if sys.stderr.isatty() else 30,
        miniters=0,
    )
    # On a CPU, a thread that takes a core from the networks holds up all of theirs.
    pool = ThreadPoolExecutor(max(1, torch.get_num_threads() // (2 if recipe.device.type == "cpu" else 1)))
    batch = _Batch(recipe, output, pool, bar)
    try:
        with bar, suppress(_DeviceLostError):
            for jobs in _rounds(plan.jobs):
                batch.carry_out(jobs)
    finally:
        pool.shutdown(cancel_futures=True)
    tally = batch.tally
    tally.untried = len(plan.jobs) - tally.restored - tally.done - tally.failed
    tally.failed += len(plan.refusals)
    return tally


def _rounds(jobs: list[Job]) -> list[list[Job]]:
    """Only the disk knows whether A.jpg and a.jpg are one file, so the second waits until the first is written."""
    seen: Counter[str] = Counter()
    rounds = defaultdict(list)
    for job in jobs:
        name = folded(job.target)
        rounds[seen[name]].append(job)
        seen[name] += 1
    return list(rounds.values())


class _Batch:
    """Runs the networks and counts in the caller's thread; the pool only decodes and writes."""

    def __init__(self, recipe: Recipe, output: Output, pool: ThreadPoolExecutor, bar: tqdm) -> None:
        self.tally = Tally()
        self._recipe, self._output, self._pool, self._bar = recipe, output, pool, bar
        self._writes: deque[tuple[Job, Future[None], int]] = deque()  # with the size of each result
        self._settled: dict[str, list[Path]] = defaultdict(list)  # the results that exist, by their folded names

    def carry_out(self, jobs: list[Job]) -> None:
        try:
            for lot, _ in pairwise(chain(self._lots(jobs), [{}])):  # which opens the next lot before this one runs
                self._run_lot(lot)
        except _DeviceLostError:
            self._collect(0)
            raise
        self._collect(0)
        self._bar.update(self._passed() - self._bar.n)

    def _lots(self, jobs: list[Job]) -> Iterator[_Lot]:
        lot: _Lot = {}
        pixels = 0
        for job in jobs:
            with self._reporting(job):
                twins = self._settled[folded(job.target)] if job.target.exists() else []
                if identity(job.target) in map(identity, twins):
                    raise InputError(f"on this disk {job.target} is also the output of another input; rename one")
                task = Task(job, self._recipe, self._output)
                if task.is_done():
                    twins.append(job.target)
                    self.tally.done += 1
                    self._bar.update(self._passed() - self._bar.n)
                else:
                    lot[task] = self._pool.submit(task.decode).result if task.input_bytes < _HELD_BYTES else task.decode
                    pixels += math.prod(task.size) * max(task.header.frames, 1)
            if len(lot) >= _LOT_FILES or pixels >= _LOT_PIXELS:
                yield lot
                lot, pixels = {}, 0
        yield lot

    def _run_lot(self, lot: _Lot) -> None:
        by_size: dict[object, list[Task]] = defaultdict(list)
        for task, decoded in lot.items():
            with self._reporting(task.job):
                decoded()
                by_size[task if task.header.frames else (task.size, task.judgement)].append(task)
        for tasks in by_size.values():
            self._run(tasks)

    def _run(self, tasks: list[Task]) -> None:
        """Pictures of one size. If they fail together, each is tried alone."""
        try:
            first, show = tasks[0], self._progress(tasks)
            if first.header.frames:  # it is written as it is restored
                naming = self._pool.submit(self._name, first, first.stream(show))
                return self._writes.append((first.job, naming, first.input_bytes))
            results = pipeline.run_together(
                first.steps, [task.pixels for task in tasks], show, judgement=first.judgement
            )
        except Exception as error:
            is_fatal = isinstance(error, torch.AcceleratorError) and not out_of_memory(error)
            if is_fatal or len(tasks) == 1:
                self._report(tasks[0].job, error)
                if is_fatal:
                    raise _DeviceLostError from error
                return
        else:
            for task in tasks:
                size = results[0].nbytes
                self._writes.append((task.job, self._pool.submit(self._write, task, results.pop(0)), size))
            self._collect(_HELD_BYTES)
            return
        for task in tasks:  # outside the handler, where the error no longer holds the failed call's memory
            self._run([task])

    def _progress(self, tasks: list[Task]) -> pipeline.Report:
        passed, frames = self._passed(), tasks[0].header.frames

        def show(done: int, total: int) -> None:
            tiles = total // len(tasks)
            index, tile = divmod(max(done - 1, 0), tiles)
            part = f"frame {tile * frames // tiles + 1}/{frames}" if frames > 1 else f"tile {tile + 1}/{tiles}"
            place = f"file {passed + index + 1}/{self._bar.total}, {part}"
            self._bar.set_description_str(f"{place}: {tasks[index].job.source.name}", refresh=False)
            self._bar.update(passed + done / tiles - self._bar.n)

        return show

    def _write(self, task: Task, result: np.ndarray) -> None:
        self._name(task, task.write(result))

    def _name(self, task: Task, lost: list[str]) -> None:
        if lost:
            self._bar.write(f"{task.job.source}: restored, but not carried over: {'; '.join(lost)}", sys.stderr)

    def _collect(self, limit: int) -> None:
        """Count the writes that have ended, and wait for more until at most `limit` bytes of results are held."""
        held = sum(size for *_, size in self._writes)
        while self._writes and (held > limit or self._writes[0][1].done()):
            job, write, size = self._writes.popleft()
            held -= size
            with self._reporting(job):
                write.result()
                self._settled[folded(job.target)].append(job.target)
                self.tally.restored += 1

    def _passed(self) -> int:
        return self.tally.restored + self.tally.done + self.tally.failed + len(self._writes)

    @contextmanager
    def _reporting(self, job: Job) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._report(job, error)

    def _report(self, job: Job, error: Exception) -> None:
        self._bar.write(f"{job.source}: {_explain(job, error)}", sys.stderr)
        self.tally.failed += 1


def _explain(job: Job, error: Exception) -> str:
    if isinstance(error, InputError):
        return str(error).removeprefix(f"{job.source}: ")
    if out_of_memory(error):  # torch holds the tiles; NumPy and the decoders hold whole pictures
        return "out of memory; " + (
            "the picture is too large for what is free" if isinstance(error, MemoryError) else "try a smaller --tile"
        )
    if isinstance(error, OSError):
        return f"cannot write {job.target}: {error.strerror or error}"
    if isinstance(error, RuntimeError):
        remedy = "; --device cpu does without the GPU" if isinstance(error, torch.AcceleratorError) else ""
        return str(error).partition("\n")[0] + remedy
    raise error
