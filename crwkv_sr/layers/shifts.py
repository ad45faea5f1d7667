"""Shifts: how a pixel sees its neighbours before each projection."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import wrap_torch_function

from ..kernels.one_hot import spelled
from ..ops import fused
from ..ops.backends import fuses_on
from .branch import is_watched

Band = tuple[int, int, int, int]  # channels start..stop read the pixel at (y + dy, x + dx): (start, stop, dy, dx)

_AXIAL = ((0, -1), (0, 1), (-1, 0), (1, 0))
_CTS = (*_AXIAL, (0, -2), (0, 2), (-2, 0), (2, 0), (-1, -1), (1, 1), (-1, 1), (1, -1))

# The source pixel (dy, dx) of each band of channels.
OFFSETS = {
    "uni": _AXIAL[:1],
    "bi": _AXIAL[:2],
    "quad": _AXIAL,
    "cts": _CTS,
    "cts+": (*_CTS, (0, -3), (0, 3), (-3, 0), (3, 0)),
    # What the code of CRWKV's authors computes: it moves along x where the paper moves along y.
    "cts-release": _CTS[0:2] * 2 + _CTS[4:6] * 2 + _CTS[8:10] * 2,
}
OMNI_SIZES = {"omni-quad": (1, 3, 5, 7), "omni": (1, 3, 5)}


def bands(dim: int, pattern: str) -> tuple[Band, ...]:
    """Share the channels among a pattern's offsets in proportion to 1 / Manhattan distance."""
    offsets = OFFSETS[pattern]
    shares = list(accumulate((6 // (abs(dy) + abs(dx)) for dy, dx in offsets), initial=0))
    edges = [dim * share // shares[-1] for share in shares]
    return tuple((edges[i], edges[i + 1], dy, dx) for i, (dy, dx) in enumerate(offsets) if edges[i] < edges[i + 1])


def _reach(bands: Sequence[Band]) -> int:
    return max(max(abs(dy), abs(dx)) for _, _, dy, dx in bands)


def _taps(bands: Sequence[Band]) -> list[int]:
    """Where each channel has its 1 in the bands' flattened kernel."""
    reach = _reach(bands)
    return [(reach + dy) * (2 * reach + 1) + reach + dx for start, stop, dy, dx in bands for _ in range(start, stop)]


def one_hot(bands: Sequence[Band]) -> Tensor:
    """The bands as a depthwise kernel [C, K, K]."""
    reach = _reach(bands)
    kernel = torch.zeros(bands[-1][1], 2 * reach + 1, 2 * reach + 1)
    for start, stop, dy, dx in bands:
        kernel[start:stop, reach + dy, reach + dx] = 1
    return kernel


@wrap_torch_function(lambda x, bands: (x,))  # lets the ONNX export put its own form in place
def move(x: Tensor, bands: Sequence[Band]) -> Tensor:
    """Move each band of channels by its offset, with zeros beyond the border."""
    _, height, width, _ = x.shape
    reach = _reach(bands)
    x = F.pad(x, (0, 0, reach, reach, reach, reach))
    parts = x.split([stop - start for start, stop, _, _ in bands], -1)
    moved = [
        part.narrow(1, reach + dy, height).narrow(2, reach + dx, width)
        for part, (_, _, dy, dx) in zip(parts, bands, strict=True)
    ]
    return torch.cat(moved, -1)


def depthwise(x: Tensor, kernel: Tensor) -> Tensor:
    """Correlate each channel with its own odd kernel [C, K, K], with zeros beyond the border."""
    if not is_watched() and (y := fused.depthwise.fused(x, kernel)) is not None:
        return y
    y = F.conv2d(x.permute(0, 3, 1, 2), kernel[:, None], padding=kernel.shape[-1] // 2, groups=kernel.shape[0])
    return y.permute(0, 2, 3, 1)


def fold(kernels: Sequence[Tensor], weights: Tensor) -> Tensor:
    """The weighted sum of odd kernels [C, k, k] of any sizes, centred on each other."""
    size = max(kernel.shape[-1] for kernel in kernels)
    padded = torch.stack([F.pad(kernel, [(size - kernel.shape[-1]) // 2] * 4) for kernel in kernels])
    return (weights[:, None, None, None] * padded).sum(0)


class TokenShift(nn.Module):
    """Each band of channels is taken from one neighbour. "cts" is CRWKV's context-guided shift."""

    fixed: Tensor

    def __init__(self, *, dim: int, pattern: str) -> None:
        super().__init__()
        self.bands = bands(dim, pattern)
        self.register_buffer("fixed", one_hot(self.bands), persistent=False)
        self.one_hot = spelled(_taps(self.bands))

    def terms(self) -> None:
        """It has nothing to fold."""

    def kernel(self) -> Tensor:
        return self.fixed

    def forward(self, x: Tensor) -> Tensor:
        return move(x, self.bands)


class OmniShift(nn.Module):
    """a0 x + a1 dw1(x) + a2 dw3(x) + a3 dw5(x), and for "omni-quad" also + a4 dw7(x) + a5 QShift(x)."""

    fixed: Tensor
    one_hot = ""

    def __init__(self, *, dim: int, pattern: str, dilation: int = 1) -> None:
        super().__init__()
        sizes = OMNI_SIZES[pattern]
        self.dilation = dilation
        self.kernels = nn.ParameterList(torch.empty(dim, size, size).uniform_(-1 / size, 1 / size) for size in sizes)
        # The terms with nothing to learn, as 3x3 kernels: the identity, then QShift.
        fixed = torch.zeros(2 if pattern == "omni-quad" else 1, dim, 3, 3)
        fixed[0, :, 1, 1] = 1
        fixed[1:] = one_hot(bands(dim, "quad"))
        self.register_buffer("fixed", fixed, persistent=False)
        self.weights = nn.Parameter(torch.full((len(sizes) + len(fixed),), 0.5))

    def terms(self) -> tuple[Tensor, ...] | None:
        """What the operators fold, if this is Omni-Quad as published."""
        weights = self.weights
        return (self.fixed, *self._learned(), weights) if len(weights) == 6 and self.dilation == 1 else None

    def kernel(self) -> Tensor:
        """All terms as one depthwise kernel [C, K, K]. Never cached: EMA changes weights behind a module's back."""
        if terms := self.terms():
            if not fuses_on("triton", self.weights):
                if (kernel := fused.fold.fused(*terms)) is not None:
                    return kernel
            elif (kernels := fused.fold_many.fused(*[term[None] for term in terms])) is not None:
                return kernels.squeeze(0).permute(2, 0, 1)
        return fold([self.fixed[0], *map(self._dilated, self._learned()), *self.fixed[1:]], self.weights)

    def _learned(self) -> list[Tensor]:
        kernels = self.kernels
        return [kernels[i] for i in range(len(kernels))]  # torch 2.11's compiler cannot unpack a ParameterList

    def _dilated(self, kernel: Tensor) -> Tensor:
        if self.dilation == 1:
            return kernel
        gap = self.dilation - 1
        spread = F.pad(kernel[:, :, None, :, None], (0, gap, 0, 0, 0, gap))
        return spread.flatten(3).flatten(1, 2)[:, :-gap, :-gap]

    def forward(self, x: Tensor) -> Tensor:
        return depthwise(x, self.kernel())


Shift = TokenShift | OmniShift
