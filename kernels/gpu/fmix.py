"""FMix with its norm and residual sum. The FFTs and the filter between them are torch's, and all maps float32."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from crwkv_sr.kernels.fourier import LEAK, image_of, new_spectrum, spectrum_of
from torch import Tensor
from torch.nn import functional as F

from .runtime import tiles
from .steps import norm, products, sums
from .steps.norm import standardise, standardise_backward
from .steps.tile import SIZES, over_rows, read, summing_over_rows, vector, whole_rows, write, write_sums

supports = tiles.supported


@triton.jit
def _normal_share(x: tl.tensor) -> tl.tensor:
    """Φ(x), which makes GELU(x) = x Φ(x)."""
    return 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)


@triton.jit(do_not_specialize=SIZES)
def _finish(
    X: tl.tensor, N: tl.tensor, FILTERED: tl.tensor, SCALE: tl.tensor, GAIN: tl.tensor, BIAS: tl.tensor, Y: tl.tensor,
    T: int, C: tl.constexpr, BT: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    at = whole_rows(tl.program_id(0), T, C, BT, BN)
    n = read(N, at)
    z, _ = standardise(n * _normal_share(n) * read(FILTERED, at), at)
    write(Y, at, read(X, at) + vector(SCALE, at) * (z * vector(GAIN, at) + vector(BIAS, at)))


@triton.jit(do_not_specialize=SIZES)
def _finish_backward(
    G: tl.tensor, N: tl.tensor, FILTERED: tl.tensor, SCALE: tl.tensor, GAIN: tl.tensor, BIAS: tl.tensor, GN: tl.tensor,
    G_FILTERED: tl.tensor, PARTS: tl.tensor, T: int, C: tl.constexpr, BT: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    """The parts are of the scale, the gain and the bias, which all follow from the sums of g ⊙ z and of g."""
    along, total = tl.zeros([BT, BN], tl.float32), tl.zeros([BT, BN], tl.float32)
    for index in range(tl.program_id(0), tl.cdiv(T, BT), tl.num_programs(0)):
        at = whole_rows(index, T, C, BT, BN)
        g, n, filtered = read(G, at), read(N, at), read(FILTERED, at)
        share = _normal_share(n)
        z, inverse = standardise(n * share * filtered, at)
        g_product = standardise_backward(g * vector(SCALE, at) * vector(GAIN, at), z, inverse, at)
        write(G_FILTERED, at, g_product * n * share)
        write(GN, at, g_product * filtered * (share + n * 0.3989422804014327 * tl.exp(-0.5 * n * n)))
        along += g * z
        total += g
    columns = whole_rows(0, T, C, BT, BN)
    scale = vector(SCALE, columns)
    write_sums(PARTS, (along * vector(GAIN, columns) + total * vector(BIAS, columns), along * scale, total * scale), C)


@triton.jit(do_not_specialize=sums.COUNTS)
def _sum_fmix(
    OUT: tl.tensor, NORM: tl.tensor, FINISH: tl.tensor, programs: int, MOMENTS: tl.tensor, parts: int, C: tl.constexpr
) -> None:
    at = sums.vectors(sums.start(OUT), NORM, programs, 2 * C)
    at = sums.table(at, FINISH, programs, 1, C, 3 * C)
    at = sums.scaled_weight(at, MOMENTS, parts, None, 2 * C, 2 * C)
    sums.table(at, FINISH + C, programs, 1, 2 * C, 3 * C)


def _operand_type(dtype: torch.dtype) -> torch.dtype:
    """Low frequencies grow with the map beyond float16's range, so only bfloat16 rounds them."""
    return torch.bfloat16 if dtype == torch.bfloat16 else torch.float32


def _filtered(spectrum: Tensor, weight: Tensor) -> Tensor:
    return products.times_in_float32(spectrum.flatten(0, 2)[None], weight[None]).view(spectrum.shape)


def forward(inputs: Sequence[Tensor], keep: bool, dtype: torch.dtype) -> list[Tensor]:
    x, gain, bias, scale, weight, out_gain, out_bias = inputs
    n = norm.forward(x, gain, bias, torch.float32)
    spectrum = spectrum_of(n).to(_operand_type(dtype))
    parts = F.leaky_relu_(_filtered(spectrum, weight.to(spectrum.dtype).T), LEAK)
    filtered, y = image_of(parts, x.shape[2]), torch.empty_like(x)
    over_rows(_finish, x, x, n, filtered, scale, out_gain, out_bias, y)
    return [y, n, filtered, spectrum, parts] if keep else [y]


def kept(inputs: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    x = inputs[0]
    maps = [torch.empty_like(x, dtype=torch.float32) for _ in range(2)]
    return [*maps, new_spectrum(x).to(_operand_type(dtype)), new_spectrum(x)]


def backward(
    inputs: Sequence[Tensor], kept: Sequence[Tensor], gy: Tensor, needed: Sequence[bool], dtype: torch.dtype
) -> list[Tensor]:
    (x, gain, _, scale, weight, out_gain, out_bias), (n, filtered, spectrum, parts) = inputs, kept
    gn, g_filtered, W = torch.empty_like(n), torch.empty_like(n), x.shape[2]
    of_finish = summing_over_rows(_finish_backward, x, 3, gy, n, filtered, scale, out_gain, out_bias, gn, g_filtered)
    g_parts = torch.ops.aten.leaky_relu_backward(spectrum_of(g_filtered), parts, LEAK, True).to(spectrum.dtype)
    gx, of_norm = norm.backward(x, gain, [gn, image_of(_filtered(g_parts, weight.to(spectrum.dtype)), W)], gy)
    g_parts[:, :, 1 : (W + 1) // 2].mul_(2)  # a frequency with a mirror image counts twice for the weight
    counted = sums.counted(of_finish, products.moments(g_parts, spectrum))
    return [gx, sums.gather(_sum_fmix, inputs[1:], of_norm, *counted, C=x.shape[3])]
