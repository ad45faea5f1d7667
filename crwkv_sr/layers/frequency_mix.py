"""CRWKV's FMix: mixing in the Fourier domain."""

from torch import Tensor, nn
from torch.nn import functional as F

from ..ops import fused, tiled
from .branch import Branch, Norm


class FrequencyMix(Branch):
    """LN(GELU(x) ⊙ F⁻¹ LeakyReLU(W_f [Re Fx ; Im Fx])), with F the orthonormal real 2-D FFT."""

    fusable = True

    def __init__(self, *, dim: int) -> None:
        super().__init__()
        self.filter = nn.Linear(2 * dim, 2 * dim, bias=False)
        self.norm = Norm(dim)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(F.gelu(x) * fused.filter_frequencies(x, self.filter))

    def fused(self, x: Tensor, norm: Norm, scale: Tensor) -> Tensor:
        return tiled.fmix(x, norm.weight, norm.bias, scale, self.filter.weight, self.norm.weight, self.norm.bias)
