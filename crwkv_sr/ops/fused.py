"""Element-wise, neighbourhood and Fourier helpers of the layers. Maps are [B, H, W, C]."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from . import depthwise as on_gpu

Band = tuple[int, int, int, int]  # channels start..stop read the pixel at (y + dy, x + dx): (start, stop, dy, dx)


def shift(x: Tensor, bands: Sequence[Band]) -> Tensor:
    """Move each band of channels by its offset, with zeros beyond the border."""
    _, height, width, _ = x.shape
    reach = max(max(abs(dy), abs(dx)) for _, _, dy, dx in bands)
    x = F.pad(x, (0, 0, reach, reach, reach, reach))
    parts = x.split([stop - start for start, stop, _, _ in bands], -1)
    moved = [
        part.narrow(1, reach + dy, height).narrow(2, reach + dx, width)
        for part, (_, _, dy, dx) in zip(parts, bands, strict=True)
    ]
    return torch.cat(moved, -1)


def depthwise(x: Tensor, kernel: Tensor) -> Tensor:
    """Correlate each channel with its own odd kernel [C, K, K], with zeros beyond the border."""
    if on_gpu.takes(x, kernel):
        dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else x.dtype
        return on_gpu.depthwise(x.to(dtype), kernel)
    y = F.conv2d(x.permute(0, 3, 1, 2), kernel[:, None], padding=kernel.shape[-1] // 2, groups=kernel.shape[0])
    return y.permute(0, 2, 3, 1)


def fold(kernels: Sequence[Tensor], weights: Tensor) -> Tensor:
    """The weighted sum of odd kernels [C, k, k] of any sizes, centred on each other."""
    size = max(kernel.shape[-1] for kernel in kernels)
    padded = torch.stack([F.pad(kernel, [(size - kernel.shape[-1]) // 2] * 4) for kernel in kernels])
    return (weights[:, None, None, None] * padded).sum(0)


def mix(x: Tensor, shifted: Tensor, mu: Tensor) -> list[Tensor]:
    """μ ⊙ x + (1 - μ) ⊙ shifted, for each row μ of mu [P, C]."""
    return [shifted + row * (x - shifted) for row in mu.unbind()]


def modulate(x: Tensor, shifted: Tensor, mu: Tensor, alpha: Tensor, beta: Tensor) -> list[Tensor]:
    """x + s ⊙ (μ + α ⊙ s + β) with s = shifted, for each row μ of mu [P, C]."""
    common = x + shifted * (alpha * shifted + beta)
    return [common + row * shifted for row in mu.unbind()]


def squared_relu(x: Tensor) -> Tensor:
    x = F.relu(x)
    return x * x


def gate(r: Tensor, x: Tensor) -> Tensor:
    """σ(r) ⊙ x."""
    return torch.sigmoid(r) * x


def filter_frequencies(x: Tensor, linear: Callable[[Tensor], Tensor]) -> Tensor:
    """F⁻¹ LeakyReLU(linear([Re Fx ; Im Fx])), with F the orthonormal real 2-D FFT."""
    wide = torch.promote_types(x.dtype, torch.float32)  # half-precision FFTs take only powers of two, or no size
    spectrum = torch.view_as_real(torch.fft.rfft2(x.to(wide), dim=(1, 2), norm="ortho"))
    parts = torch.cat(spectrum.unbind(-1), -1).to(x.dtype)
    real, imaginary = F.leaky_relu(linear(parts), 0.1).to(wide).chunk(2, -1)
    # The inverse of a real FFT along x discards the imaginary parts that no real image can have. Two calls, in
    # this order, make every FFT library discard the same ones.
    columns = torch.fft.ifft(torch.complex(real, imaginary), dim=1, norm="ortho")
    return torch.fft.irfft(columns, n=x.shape[2], dim=2, norm="ortho").to(x.dtype)
