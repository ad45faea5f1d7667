"""Both networks written out in ONNX operators, layer for layer. Maps are [B, H, W, C], as in `crwkv_sr.layers`.

Tracing with `torch.onnx.export` takes minutes once height and width are free, and needs the scans and the FFT
replaced all the same. `export` checks every model made here against the torch network before it writes it.
"""

import math
from typing import Any

import numpy as np
import onnx
from onnx import helper
from torch import nn

from crwkv_sr import layers
from crwkv_sr.archs import CRWKV, OmniRWKVSR
from crwkv_sr.archs.omnirwkvsr_arch import _VARIANCE_FLOOR
from crwkv_sr.inference import onnx_scans
from crwkv_sr.inference.onnx_graph import Node, build, op


def to_onnx(net: CRWKV | OmniRWKVSR) -> onnx.ModelProto:
    """A model from `image`, float32 [1, C, H, W] in 0..1 with any H and W, to `restored`."""
    sides = ["height", "width"]
    enlarged = sides if net.upscale == 1 else [f"{net.upscale}*{side}" for side in sides]
    source = helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, [1, net.in_channels, *sides])
    result = helper.make_tensor_value_info("restored", onnx.TensorProto.FLOAT, [1, net.out_channels, *enlarged])
    return build(lambda x: _crwkv(net, x) if isinstance(net, CRWKV) else _omnirwkvsr(net, x), source, result)


def _crwkv(net: CRWKV, image: Node) -> Node:
    size = op.Shape(image, start=2)
    padding = op.Concat([0] * 6, op.Mod(-size, net.size_multiple), axis=0)
    x = _apply(net.stem, op.Pad(image, padding, mode="edge").permute(0, 2, 3, 1))
    skips = []
    for encoder, down in zip(net.encoders, net.downs, strict=True):
        skips.append(_apply(encoder, x))
        x = _apply(down, skips[-1])
        # SpaceToDepth orders the channels otherwise than torch's pixel_unshuffle.
        x = x.reshape(0, x.size(1) / 2, 2, x.size(2) / 2, 2, -1).permute(0, 1, 3, 5, 2, 4).reshape(0, 0, 0, -1)
    x = _apply(net.latent, x)
    for level in (2, 1, 0):
        x = op.Concat(_shuffle(_apply(net.ups[level], x), 2).permute(0, 2, 3, 1), skips.pop(), axis=3)
        x = _apply(net.decoders[level], _apply(net.reduces[level], x))
    correction = op.Slice(_apply(net.head, _apply(net.refinement, x)).permute(0, 3, 1, 2), [0, 0], size, [2, 3])
    return image + correction if net.in_channels == net.out_channels else correction


def _omnirwkvsr(net: OmniRWKVSR, image: Node) -> Node:
    mean = op.ReduceMean(op.ReduceMean(image, [3]), [2])  # axis by axis, since one long float32 sum would drift
    centred = image - mean
    spread = op.Sqrt(op.ReduceMean(op.ReduceMean(centred * centred, [3]), [1, 2]) + _VARIANCE_FLOOR)
    x = shallow = _apply(net.stem, (centred / spread).permute(0, 2, 3, 1))
    for group, conv in zip(net.groups, net.group_convs, strict=True):
        x = x + _apply(conv, _apply(group, x))
    detail = _shuffle(_apply(net.head, _apply(net.body_conv, x) + shallow), net.upscale)
    scales = np.array([1, 1, net.upscale, net.upscale], np.float32)
    return (op.Resize(image, None, scales, mode="cubic") if net.bicubic_base else mean) + spread * detail


def _apply(layer: Any, x: Node) -> Node:
    match layer:
        case nn.Identity():
            return x
        case nn.Linear():
            return x @ layer.weight.T
        case nn.LayerNorm():
            return op.LayerNormalization(x, layer.weight, layer.bias, epsilon=layer.eps)
        case layers.Conv():
            return _conv(x, layer.weight, layer.bias)
        case layers.TokenShift() | layers.OmniShift():
            kernel = layer.kernel()
            return _conv(x, kernel[:, None], None, group=len(kernel))
        case layers.Stage():
            for block in layer:
                x = _apply(block, x)
            return x
        case layers.Block():
            x = x + _apply(layer.spatial, _apply(layer.norm1, x)) * layer.scale1
            return x + _apply(layer.channel, _apply(layer.norm2, x)) * layer.scale2
        case layers.MLP():
            return _apply(layer.value, _gelu(_apply(layer.key, x)))
        case layers.ChannelMix():
            k, r = _project(layer, x, layer.key, layer.receptance)
            k = op.Relu(k)
            return op.Sigmoid(r) * _apply(layer.value, k * k)
        case layers.CRM():
            k, v, r = _project(layer, x, layer.key, layer.value, layer.receptance)
            y = onnx_scans.bi_wkv(layer.decay, layer.bonus, *(p.reshape(0, -1, len(layer.decay)) for p in (k, v)))
            return _apply(layer.output, op.Sigmoid(r) * op.Reshape(y, op.Shape(r)))
        case layers.VRSM():
            return _vrsm(layer, x)
        case layers.FrequencyMix():
            return _frequency_mix(layer, x)
    raise TypeError(f"{type(layer).__name__} has no ONNX form")


def _conv(x: Node, weight: Any, bias: Any, group: int = 1) -> Node:
    return op.Conv(x.permute(0, 3, 1, 2), weight, bias, pads=[weight.shape[-1] // 2] * 4, group=group).permute(
        0, 2, 3, 1
    )


def _shuffle(x: Node, factor: int) -> Node:
    """`F.pixel_shuffle` of a map, giving [B, C, H, W]."""
    return op.DepthToSpace(x.permute(0, 3, 1, 2), blocksize=factor, mode="CRD")


def _gelu(x: Node) -> Node:
    return x * (op.Erf(x / math.sqrt(2)) + 1.0) * 0.5


def _project(layer: layers.CRM | layers.ChannelMix, x: Node, *projections: nn.Linear) -> list[Node]:
    """W_p (μ_p ⊙ x + (1 - μ_p) ⊙ shift(x)) for each projection."""
    if layer.shift is None:
        return [_apply(projection, x) for projection in projections]
    shifted = _apply(layer.shift, x)
    gap = x - shifted
    return [_apply(projection, shifted + gap * mu) for projection, mu in zip(projections, layer.mix, strict=True)]


def _vrsm(layer: layers.VRSM, x: Node) -> Node:
    projections = layer.receptance, layer.key, layer.value, layer.gate, layer.decay

    def output_and_gate(scan: Any, by_columns: bool) -> tuple[Node, Node]:
        def turned(y: Node) -> Node:
            return y.permute(0, 2, 1, 3) if by_columns else y

        s = turned(_apply(scan.shift, x))
        common = turned(x) + s * (s * scan.alpha + scan.beta)
        r, k, v, g, w = (_apply(p, common + s * mu) for p, mu in zip(projections, scan.mix, strict=True))
        r, k, v, w = (p.reshape(0, -1, *scan.bonus.shape) for p in (r, k, v, w + scan.decay))
        o = op.Reshape(onnx_scans.wkv6(r, k, v, w, scan.bonus, bidirectional=layer.bidirectional), op.Shape(s))
        return turned(o) * scan.output_scale, turned(g) * scan.gate_scale

    outputs, gates = zip(*(output_and_gate(scan, i == 1) for i, scan in enumerate(layer.scans)), strict=True)
    return (x * layer.skip + _apply(layer.norm, op.Sum(*outputs))) * op.Sigmoid(op.Sum(*gates))


def _frequency_mix(layer: layers.FrequencyMix, x: Node) -> Node:
    """The Fourier transforms as matrix products, which every runtime has, at any size."""
    height, width = (op.Squeeze(x.size(axis)) for axis in (1, 2))
    across = op.Range(0, width / 2 + 1, 1)
    (cos_y, sin_y), (cos_x, sin_x) = _waves(op.Range(0, height, 1), height), _waves(across, width)

    def along_y(real: Node, imaginary: Node, sin: Node) -> list[Node]:
        a, b = real.reshape(0, 0, -1), imaginary.reshape(0, 0, -1)
        return [op.Reshape(part, op.Shape(real)) for part in (cos_y @ a - sin @ b, cos_y @ b + sin @ a)]

    spectrum = op.Concat(*along_y(cos_x @ x, -sin_x @ x, -sin_y), axis=3)
    real, imaginary = (op.LeakyRelu(spectrum @ half.T, alpha=0.1) for half in layer.filter.weight.chunk(2))
    real, imaginary = along_y(real, imaginary, sin_y)
    # Each frequency along x stands for its mirror image too, unless it is its own.
    copies = op.Where(op.Equal(op.Mod(across * 2, width), 0), 1.0, 2.0)
    filtered = (cos_x.permute(1, 0) * copies) @ real - (sin_x.permute(1, 0) * copies) @ imaginary
    return _apply(layer.norm, _gelu(x) * filtered)


def _waves(frequencies: Node, size: Node) -> tuple[Node, Node]:
    """cos and sin of 2π f n / size, over √size: [frequencies, size]."""
    steps = op.Mod(frequencies.reshape(-1, 1) * op.Range(0, size, 1), size)  # whole turns go while still exact
    length = size.cast(np.float32)
    angle = steps.cast(np.float32) / length * (2 * math.pi)
    return op.Cos(angle) / op.Sqrt(length), op.Sin(angle) / op.Sqrt(length)
