"""Maps that are computed when they are asked for, and kept compactly if they will be asked for again."""

from collections.abc import Callable

import torch
from torch import Tensor

_FLOAT16_MAX = torch.finfo(torch.float16).max


class Deferred:
    """`step(*inputs)`. With several `users` and at most `room` values, it is kept and lets go of its inputs.

    What is kept lies in the host's memory, as float16 where that has the range.
    """

    def __init__(self, step: Callable[..., Tensor], *inputs: "Deferred", room: float = 0) -> None:
        self._step, self._inputs, self._room, self.users = step, inputs, room, 0
        for source in inputs:
            source.users += 1

    def __call__(self) -> Tensor:
        value = self._step(*[source() for source in self._inputs])
        if self.users > 1 and value.numel() <= self._room:
            device, dtype = value.device, value.dtype
            fits = dtype == torch.float32 and max(map(abs, value.aminmax())) < _FLOAT16_MAX
            kept = value.to("cpu", torch.float16 if fits else dtype)
            self._step, self._inputs, self._room = lambda: kept.to(device, dtype), (), 0
        return value
