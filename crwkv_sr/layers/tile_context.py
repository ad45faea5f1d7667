"""How a layer that sees one tile of a picture asks for the rest. Whoever runs the tiles gives the answer."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Protocol

import torch
from torch import Tensor

Tokens = Callable[[slice], Tensor]  # from some columns of a map to the tokens of their rows, [2, B, H, C]


class TileContext(Protocol):
    def __call__(self, layer: Any, shape: torch.Size, tokens: Tokens, /) -> Tensor | None:
        """What the whole picture's scan gives each row of a map of this shape, as [B, H, C].

        None means that the layer is to scan its own map. Any other answer is for one scan, and must be used.
        """


CURRENT: ContextVar[TileContext | None] = ContextVar("tile_context", default=None)


def current() -> TileContext | None:
    return None if torch.compiler.is_compiling() else CURRENT.get()
