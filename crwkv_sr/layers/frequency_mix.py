"""CRWKV's FMix: mixing in the Fourier domain."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import wrap_torch_function

from ..ops import fused
from ..ops.backends import precision
from .branch import Branch, Norm, as_written

_FLOAT16_ROOM = 256  # the largest coefficient that the filter is given in float16


@wrap_torch_function(lambda x: (x,))  # lets the ONNX export put its own form in place
def spectrum(x: Tensor) -> Tensor:
    """The orthonormal real 2-D FFT of a map, as [B, H, W // 2 + 1, 2C]: the real parts, then the imaginary ones."""
    return torch.cat(torch.view_as_real(torch.fft.rfft2(x, dim=(1, 2), norm="ortho")).unbind(-1), -1)


@wrap_torch_function(lambda parts, width: (parts,))
def image(parts: Tensor, width: int) -> Tensor:
    """The inverse of `spectrum`, for parts that need not be those of a real map."""
    columns = torch.fft.ifft(torch.complex(*parts.chunk(2, -1)), dim=1, norm="ortho")
    # No real row has an imaginary part at the zero or the Nyquist frequency, and cuFFT need not ignore one.
    mirrored = 2 * torch.arange(parts.shape[2], device=parts.device)[:, None] % width != 0
    return torch.fft.irfft(torch.complex(columns.real, columns.imag * mirrored), n=width, dim=2, norm="ortho")


@as_written
class FrequencyMix(Branch):
    """LN(GELU(x) ⊙ F⁻¹ LeakyReLU(W_f [Re Fx ; Im Fx])), with F the orthonormal real 2-D FFT."""

    operator = fused.fmix

    def __init__(self, *, dim: int) -> None:
        super().__init__()
        self.filter = nn.Linear(2 * dim, 2 * dim, bias=False)
        self.norm = Norm(dim)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[0] == 0:  # which torch's FFT does not take
            return x
        wide = torch.promote_types(x.dtype, torch.float32)  # half-precision FFTs take only powers of two, or no size
        parts = spectrum(x.to(wide))
        if precision(x) == torch.float16:  # low frequencies grow with the map: they pass the filter scaled down
            excess = (parts.detach().abs().amax(-1, keepdim=True) / _FLOAT16_ROOM).clamp(min=1)
            filtered = excess * self.filter((parts / excess).to(x.dtype))
        else:
            filtered = self.filter(parts.to(x.dtype)).to(wide)
        return self.norm(F.gelu(x) * image(F.leaky_relu(filtered, 0.1), x.shape[2]).to(x.dtype))

    def operands(self, scale: Tensor) -> tuple[Any, ...]:
        return scale, self.filter.weight, self.norm.weight, self.norm.bias
