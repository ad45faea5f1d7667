"""CRWKV's FMix: mixing in the Fourier domain."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .branch import Branch, Norm


class FrequencyMix(Branch):
    """LN(GELU(x) ⊙ F⁻¹ LeakyReLU(W_f [Re Fx ; Im Fx])), with F the orthonormal real 2-D FFT."""

    def __init__(self, *, dim: int) -> None:
        super().__init__()
        self.filter = nn.Linear(2 * dim, 2 * dim, bias=False)
        self.norm = Norm(dim)

    def forward(self, x: Tensor) -> Tensor:
        wide = torch.promote_types(x.dtype, torch.float32)  # half-precision FFTs take only powers of two, or no size
        spectrum = torch.view_as_real(torch.fft.rfft2(x.to(wide), dim=(1, 2), norm="ortho"))
        parts = torch.cat(spectrum.unbind(-1), -1).to(x.dtype)
        real, imaginary = F.leaky_relu(self.filter(parts), 0.1).to(wide).chunk(2, -1)
        # The inverse of a real FFT along x discards the imaginary parts that no real image can have. Two calls, in
        # this order, make every FFT library discard the same ones.
        columns = torch.fft.ifft(torch.complex(real, imaginary), dim=1, norm="ortho")
        filtered = torch.fft.irfft(columns, n=x.shape[2], dim=2, norm="ortho")
        return self.norm(F.gelu(x) * filtered.to(x.dtype))
