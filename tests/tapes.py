"""A stand-in for CUDA's graphs on the CPU."""

from contextlib import nullcontext
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Tape(TorchDispatchMode):
    """Like a graph, it replays operators on the tensors and numbers that they were recorded with, and runs no Python.

    It refuses what a graph cannot hold: reading a value, or making a tensor from the host's.
    """

    def __init__(self):
        super().__init__()
        self.calls, self.fresh = [], True

    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags), operator
        assert operator is not torch.ops.aten.lift_fresh.default
        result = operator(*args, **kwargs or {})
        if not operator.is_view and operator.namespace != "profiler":
            self.calls.append((operator, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        calls, self.fresh = [] if self.fresh else self.calls, False  # unlike a graph, it worked as it recorded
        for operator, args, kwargs, result in calls:
            for recorded, new in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                if torch.is_tensor(new) and new.data_ptr() != recorded.data_ptr():
                    recorded.copy_(new)


def use_tapes(patch=setattr):
    patch(torch.cuda, "CUDAGraph", Tape)
    patch(torch.cuda, "graph", lambda tape, *_, **__: tape)
    patch(torch.cuda, "stream", nullcontext)
    for name in ("Stream", "current_stream"):
        patch(torch.cuda, name, mock.Mock)
    for name in ("graph_pool_handle", "get_sync_debug_mode", "set_sync_debug_mode"):
        patch(torch.cuda, name, lambda *_: 0)
