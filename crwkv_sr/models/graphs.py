"""Replaying the stages of a training step as CUDA graphs. On small patches, launching kernels outlasts running them."""

import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..config.messages import blamed_on
from .checkpoints import logger

_WARM_UP = 2  # ordinary calls for each shape, in which kernels are compiled and chosen. A watched one follows.
_KNOWN = (
    *("crwkv_sr.archs.", "crwkv_sr.layers.", "crwkv_sr.losses.", "torch.nn."),
    *("basicsr.losses.", "basicsr.archs.discriminator_arch", "basicsr.archs.vgg_arch"),
)


class _Recording:
    def __init__(self, stage: Callable[..., Any], arguments: Sequence[Any], pool: Any, stream: Any) -> None:
        self.arguments = [given.clone() if isinstance(given, Tensor) else given for given in arguments]
        self.graph = torch.cuda.CUDAGraph()
        # The loader's thread goes on pinning memory meanwhile, which the default mode would take for an error.
        with torch.cuda.graph(self.graph, pool, stream, capture_error_mode="thread_local"):
            self.result = stage(*self.arguments)

    def replay(self, arguments: Sequence[Any]) -> Any:
        for fixed, given in zip(self.arguments, arguments, strict=True):
            if isinstance(given, Tensor):
                fixed.copy_(given)
        self.graph.replay()
        return self.result


class Replayed:
    """Stands in for `stage`, whose work each call does exactly once. Its result lasts until the next call.

    Given tensors of the same shapes and equal other arguments, the stage must launch the same kernels. Whatever else
    changes between calls must be in tensors that outlive them.
    """

    def __init__(self, stage: Callable[..., Any]) -> None:
        self.stage, self.pool = stage, torch.cuda.graph_pool_handle()
        self.stream = torch.cuda.Stream()
        self.calls: Counter[Hashable] = Counter()
        self.recordable: set[Hashable] = set()
        self.recordings: dict[Hashable, _Recording] = {}

    def __call__(self, *arguments: Any) -> Any:
        key = tuple(given.shape if isinstance(given, Tensor) else given for given in arguments)
        if key not in self.recordable:
            self.calls[key] += 1
            return self._watched(key, arguments) if self.calls[key] == _WARM_UP + 1 else self._ordinary(arguments)
        if key not in self.recordings:
            with blamed_on("train:cuda_graph cannot record this step; set it to false"):
                self.recordings[key] = _Recording(self.stage, arguments, self.pool, self.stream)
        return self.recordings[key].replay(arguments)

    def _ordinary(self, arguments: Sequence[Any]) -> Any:
        """On the stream that will record. A spectral norm keeps autograd's nodes alive, and they keep their stream."""
        callers = torch.cuda.current_stream()
        self.stream.wait_stream(callers)
        try:
            with torch.cuda.stream(self.stream):
                return self.stage(*arguments)
        finally:
            callers.wait_stream(self.stream)

    def _watched(self, key: Hashable, arguments: Sequence[Any]) -> Any:
        """An ordinary call that shows whether the stage waits for the GPU. A failed recording can ruin CUDA's state."""
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as heard:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                result = self._ordinary(arguments)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        # Not "synchronizing" alone, which is also in the warning that this mode is a prototype.
        if any("called a synchronizing" in str(warning.message) for warning in heard):
            logger.warning("Not replaying a CUDA graph: a network or a loss waits for the GPU.")
        else:
            self.recordable.add(key)
        return result


def known_to_replay(module: nn.Module) -> bool:
    """Whether all its parts are ours, torch's, or BasicSR's losses and critics. Others may decide things in Python."""
    return all(type(part).__module__.startswith(_KNOWN) for part in module.modules())


def fetching(figures: Tensor) -> Callable[[], list[float]]:
    """Start copying the figures to the host. Reading them later does not wait for work that was queued meanwhile."""
    if not figures.is_cuda:
        return figures.tolist
    on_host, copied = figures.to("cpu", non_blocking=True), torch.cuda.Event()
    copied.record()

    def read() -> list[float]:
        copied.synchronize()
        return on_host.tolist()

    return read
