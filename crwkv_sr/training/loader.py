"""Training batches as a pure function of the seed and the iteration, whatever the workers and the resumes."""

import os
import random
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from .. import importing
from ..config import Options
from ..data import RestorationDataset
from ..errors import InputError, out_of_memory
from ..signals import handling, stop_signals

Draw = tuple[int, int, int | None]  # an image's index, the seed of its crop and degradation, the batch's patch size

_ORDER, _SAMPLES, _STEP = range(3)  # independent streams from the run's one seed


@dataclass
class Batches:
    """The draws for one process, from an endless stream in which each epoch holds every image once."""

    images: int
    batch_size: int
    patch_sizes: list[Any]
    seed: int
    iterations: range  # counted from 1
    rank: int = 0
    world_size: int = 1

    def __len__(self) -> int:
        return len(self.iterations)

    def epoch(self, iteration: int) -> int:
        return (iteration - 1) * self.batch_size * self.world_size // self.images

    def __iter__(self) -> Iterator[list[Draw]]:
        everyones = self.batch_size * self.world_size
        shuffled, order = -1, np.arange(0)
        for iteration in self.iterations:
            rng = np.random.default_rng([self.seed, _SAMPLES, iteration])
            size = self.patch_sizes[rng.integers(len(self.patch_sizes))]
            seeds = rng.integers(2**63, size=everyones).tolist()
            draws = []
            for slot in range(self.rank * self.batch_size, (self.rank + 1) * self.batch_size):
                epoch, place = divmod((iteration - 1) * everyones + slot, self.images)
                if epoch != shuffled:
                    shuffled, order = epoch, np.random.default_rng([self.seed, _ORDER, epoch]).permutation(self.images)
                draws.append((int(order[place]), seeds[slot], size))
            yield draws


@dataclass
class _SeededPerSample(Dataset):
    """Lets a dataset that uses the global generators take a Draw."""

    dataset: Any

    def __getitem__(self, draw: Draw) -> Any:
        _seed_host(draw[1])
        return self.dataset[draw[0]]


@dataclass
class _AfterImports(Dataset):
    """A worker that is spawned, as on Windows and macOS, has none of the user's code until it unpickles `imports`."""

    imports: importing.Again
    dataset: Any

    def __getitem__(self, draw: Draw) -> Any:
        return self.dataset[draw]


def _seed_host(seed: int) -> None:
    random.seed(seed)
    np.random.seed(divmod(seed, 2**32))
    torch.default_generator.manual_seed(seed)


def seed_step(opt: Options, iteration: int) -> None:
    """Seed what a step itself draws, such as mixup and dropout."""
    seed = int(np.random.default_rng([opt["manual_seed"], _STEP, iteration, opt["rank"]]).integers(2**63))
    _seed_host(seed)
    if opt["num_gpu"]:
        torch.cuda.manual_seed_all(seed)


def plan_batches(dataset: Any, opt: Options, iterations: range) -> Batches:
    values = opt["datasets"]["train"]
    sizes = values.get("gt_size")
    sizes = [size and int(size) for size in (sizes if isinstance(sizes, list) else [sizes])]
    batch_size = values["batch_size_per_gpu"] * max(opt["num_gpu"], 1)
    return Batches(len(dataset), batch_size, sizes, opt["manual_seed"], iterations, opt["rank"], opt["world_size"])


@contextmanager
def loading(dataset: Any, batches: Batches, opt: Options) -> Iterator[Iterator[dict[str, Any]]]:
    """One loader for the whole run, so that its workers never restart."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    workers = min(opt["datasets"]["train"]["num_worker_per_gpu"] * max(opt["num_gpu"], 1), cores)
    seeded = dataset if isinstance(dataset, RestorationDataset) else _SeededPerSample(dataset)
    loader = DataLoader(
        _AfterImports(importing.Again(), seeded),
        batch_sampler=batches,
        num_workers=workers,
        pin_memory=opt["num_gpu"] > 0,
        prefetch_factor=4 if workers else None,
        worker_init_fn=_leave_signals_to_the_loop,
    )
    stream: Any = iter(loader)
    # Torch's handler raises a worker's death wherever the loop happens to be, perhaps halfway through an update.
    # Without it, the next batch reports it.
    with handling([signal.SIGCHLD] if hasattr(signal, "SIGCHLD") else [], signal.SIG_DFL):
        try:
            yield _explained(stream, batches)
        finally:
            if workers:
                stream._shutdown_workers()  # Python's own clean-up at exit would rely on SIGTERM
                for worker in stream._workers:
                    worker.kill()  # it may wait for a lock that a dead one holds
                    worker.join()


def _explained(stream: Iterator[dict[str, Any]], batches: Batches) -> Iterator[dict[str, Any]]:
    for iteration in batches.iterations:
        try:
            yield next(stream)
        except Exception as error:  # say a drive has gone, or the system has killed a worker
            if out_of_memory(error):
                raise
            reason = (str(error).strip() or repr(error)).splitlines()[-1]  # a worker puts its traceback first
            if "exited unexpectedly" in reason:
                reason += "; if memory or /dev/shm is short, lower num_worker_per_gpu or cache_mb"
            raise InputError(f"datasets:train, at iteration {iteration}: {reason}") from error


def _leave_signals_to_the_loop(_worker: int) -> None:
    """Terminals and job schedulers signal every process, and a worker's death would abort the last save."""
    for number in stop_signals():
        signal.signal(number, signal.SIG_IGN)
