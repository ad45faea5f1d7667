"""Replaying a network's kernels as a CUDA graph. On a small picture, launching them takes longer than running them."""

import threading
from collections import Counter
from collections.abc import Hashable
from functools import cache
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from crwkv_sr.archs import CRWKV, OmniRWKVSR
from crwkv_sr.archs.switches import Switches
from crwkv_sr.inference.tiling import Forward
from crwkv_sr.layers import Conv, Stage
from crwkv_sr.layers.branch import is_as_built, is_intercepted, is_watched
from crwkv_sr.ops.backends import is_fused, precision

_WARM_UP = 2  # ordinary calls for each shape before it is recorded, in which kernels are compiled and chosen
_SHAPES = 8  # that are recorded for a network, after which it starts afresh
_HOLDERS = (CRWKV, OmniRWKVSR, Stage, Conv, Switches, nn.ModuleList, nn.Identity)
_one_at_a_time = threading.Lock()


@cache
def _recording_stream(device: torch.device) -> torch.cuda.Stream:
    """torch's own lies on whichever card recorded first."""
    return torch.cuda.Stream(device)


class _Recording:
    def __init__(self, net: nn.Module, x: Tensor, pool: object) -> None:
        self._input, self.graph = x.clone(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph, pool, _recording_stream(x.device), capture_error_mode="thread_local"):  # type: ignore[arg-type]
            self._output = net(self._input)

    def __call__(self, x: Tensor) -> Tensor:
        self._input.copy_(x)
        self.graph.replay()
        return self._output.clone()


class _Recordings:
    """Those of one network in one `state`. They share their memory, and go when the network does."""

    def __init__(self, state: Hashable) -> None:
        self.state, self._calls, self._recorded = state, Counter[Hashable](), dict[Hashable, _Recording]()

    def run(self, net: nn.Module, x: Tensor) -> Tensor:
        key = x.shape, x.stride(), x.dtype, precision(x)
        with _one_at_a_time, torch.cuda.device_of(x):
            if key not in self._recorded and self._calls[key] >= _WARM_UP:
                if len(self._recorded) == _SHAPES:
                    self._recorded, self._calls = {}, Counter()
                pool = next((recording.graph.pool() for recording in self._recorded.values()), None)
                self._recorded[key] = _Recording(net, x, pool)
            if key in self._recorded:
                return self._recorded[key](x)
        result = net(x)
        self._calls[key] += 1
        return result


_recordings: WeakKeyDictionary[nn.Module, _Recordings] = WeakKeyDictionary()


def replayed(net: nn.Module, pixels: int) -> Forward:
    """`net`, which is on a GPU, with inputs of up to so many pixels replayed from the third of their shape on.

    Only our own code is recorded. A hook or another's module may do more than launch kernels.
    """
    if not is_fused() or is_watched() or not _is_ours(net) or torch.cuda.is_current_stream_capturing():
        return net
    state = _state(net)
    if net not in _recordings or _recordings[net].state != state:
        _recordings[net] = _Recordings(state)
    recordings = _recordings[net]
    return lambda x: recordings.run(net, x) if x[:, 0].numel() <= pixels else net(x)


def forget() -> None:
    """Give back the memory of all recordings."""
    _recordings.clear()


def _is_ours(module: nn.Module) -> bool:
    if type(module) in _HOLDERS:
        return not is_intercepted(module) and all(map(_is_ours, module.children()))
    return is_as_built(module)


def _state(net: nn.Module) -> Hashable:
    """All that a recording takes for fixed. It reads the weights' values afresh, from where they lay."""
    modules = [
        (
            type(module).forward,
            *[value for value in vars(module).values() if isinstance(value, int | float | str | tuple)],
        )
        for module in net.modules()
    ]
    tensors = [*net.parameters(), *net.buffers()]
    settings = torch.cuda.current_stream(tensors[0].device), torch.backends.cuda.matmul.fp32_precision
    return *modules, *[(tensor.data_ptr(), tensor.dtype) for tensor in tensors], *settings
