"""What follows a backward pass: one flat gradient, the optimiser and the average.

A CUDA graph can hold it all, since rates and the decision to skip a step are in tensors. The CPU runs the same code.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, distributed, nn
from torch.optim import Adam, AdamW, Optimizer

from .muon import Muon

_ALIGNMENT = 16  # elements; kernels for lists of tensors read whole vectors only from aligned addresses


def flat_like(tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """One buffer of zeros for each type among the tensors, and a view into it with each tensor's shape and layout."""
    ends: dict[torch.dtype, int] = {}
    starts = []
    for tensor in tensors:
        starts.append(ends.get(tensor.dtype, 0))
        ends[tensor.dtype] = starts[-1] + tensor.numel() + -tensor.numel() % _ALIGNMENT
    flats = {dtype: tensors[0].new_zeros(end, dtype=dtype) for dtype, end in ends.items()}
    views = [
        flats[tensor.dtype].as_strided(tensor.shape, torch.empty_like(tensor, device="meta").stride(), start)
        for tensor, start in zip(tensors, starts, strict=True)
    ]
    return list(flats.values()), views


def average_over_processes(tensor: Tensor) -> None:
    distributed.all_reduce(tensor)
    tensor /= distributed.get_world_size()


class Learner:
    """An optimiser, with its parameters' gradients in one buffer."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer, groups = optimizer, optimizer.param_groups
        self.parameters: list[Tensor] = [p for group in groups for p in group["params"]]
        self.flats, self.grads = flat_like(self.parameters)
        self.rates = [torch.zeros((), device=self.flats[0].device) for _ in groups]
        # These take their rate, and the word to skip a step, from tensors.
        self.recordable = type(optimizer) is Muon or (type(optimizer) in (Adam, AdamW) and groups[0]["fused"])

    @torch.no_grad()
    def gather(self) -> None:
        """Move the gradients of a backward pass into the buffer. A parameter that took no part in it gets zeros."""
        taken = [(grad, p.grad) for grad, p in zip(self.grads, self.parameters, strict=True) if p.grad is not None]
        if len(taken) < len(self.grads):
            torch._foreach_zero_(self.flats)
        if taken:
            torch._foreach_copy_([grad for grad, _ in taken], [found for _, found in taken])
        for parameter, grad in zip(self.parameters, self.grads, strict=True):
            parameter.grad = grad

    def load_rates(self) -> None:
        """Copy in the rates that the schedule has set. This is no part of a recording."""
        for rate, group in zip(self.rates, self.optimizer.param_groups, strict=True):
            rate.fill_(group["lr"])

    def step(self, skip: Tensor) -> None:
        """Where `skip` is 1, leave the weights and the optimiser's moments as they are."""
        if not self.recordable:
            if not skip:
                self.optimizer.step()
            return
        if isinstance(self.optimizer, Muon):
            for flat in self.flats:
                flat.masked_fill_(skip.bool(), 0)
        # Outside this call the groups stay plain, as schedules, logs and saved states expect them.
        plain, recording = self.optimizer.param_groups, skip.is_cuda and torch.cuda.is_current_stream_capturing()
        in_tensors = [g | {"lr": rate, "capturable": recording} for g, rate in zip(plain, self.rates, strict=True)]
        vars(self.optimizer).update(param_groups=in_tensors, found_inf=skip)
        try:
            self.optimizer.step()
        finally:
            vars(self.optimizer).update(param_groups=plain, found_inf=None)


class Average:
    """Keeps `averaged` a moving average of `net`."""

    def __init__(self, averaged: nn.Module, net: nn.Module) -> None:
        self.means: list[Tensor] = list(averaged.parameters())
        self.weights: list[Tensor] = list(net.parameters())
        self.buffer_owners = [pair for pair in zip(averaged.modules(), net.modules(), strict=True) if pair[1]._buffers]
        # A share for each element: `_foreach_lerp_` would read a single one on the host.
        self.flat_shares, self.shares = flat_like(self.means)

    @torch.no_grad()
    def move(self, share: Tensor) -> None:
        """Go this share of the way to the network's weights."""
        for flat in self.flat_shares:
            flat.copy_(share)
        torch._foreach_lerp_(self.means, self.weights, self.shares)
        for averaged, module in self.buffer_owners:  # running statistics are averages already
            averaged._buffers.update(module._buffers)
