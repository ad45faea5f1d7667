"""The operators that stand in for a layer's `forward`, which is their definition. `layers.examples` ties the two.

A half-block x + scale ⊙ branch(LN x) starts with x and the norm's gain and bias. `dtype` is the type of its matrix
products. A shift is a depthwise kernel. If each channel only takes one neighbour, `one_hot` names them, as in
`kernels.one_hot`, and otherwise it is empty.
Axes: C channels, E = 2C, D hidden channels, K x K taps, G heads of N channels, P planes of a picture, S channels
to be shuffled into Y x X pixels, M shifts.
"""

from typing import Any

from torch import Tensor

from .operator import Operator

EPSILON = 1e-5  # of every norm in the kernels
_HALF_BLOCK = "x:BHWC gain:C bias:C"
_CRM = f"{_HALF_BLOCK} scale:C kernel:CKK mu:3C weights:3CC w:C u:C w_o:CC"
_SHIFTED = "str one_hot, ScalarType dtype"
_SCAN = "kernel{0}:CKK mu{0}:5C modulation{0}:3C u{0}:GN"


def _convolved(x: Tensor, weight: Tensor, *_: Any) -> tuple[int, ...]:
    return *x.shape[:3], weight.shape[0]


def _joined(x: Tensor, skip: Tensor, *_: Any) -> tuple[int, ...]:
    return *skip.shape[:3], 2 * skip.shape[3]


def _enlarged(detail: Tensor, image: Tensor, *_: Any) -> tuple[int, ...]:
    B, P, H, W = image.shape
    scale = round((int(detail.shape[3]) // int(P)) ** 0.5)
    return B, P, scale * H, scale * W


def _folded(fixed: Tensor, *_: Any) -> tuple[int, ...]:
    return fixed.shape[0], 7, 7, fixed.shape[2]


def _row_tokens(x: Tensor, *_: Any) -> tuple[int, ...]:
    return 2, x.shape[0], x.shape[1], x.shape[3]


conv = Operator("conv", "x:BHWC weight:DCKK bias:D", "ScalarType dtype", shape=_convolved)
join = Operator("join", "x:BHWS skip:BYXC", like="skip", shape=_joined)
enlarge = Operator("enlarge", "detail:BHWS image:BPHW gain:B", like="image", shape=_enlarged)
layer_norm = Operator("layer_norm", "x:BHWC gain:C bias:C")
depthwise = Operator("depthwise", "x:BHWC kernel:CKK")
fold = Operator("fold", "fixed:2C33 k1:C11 k3:C33 k5:C55 k7:C77 weights:6", like="k7")
fold_many = Operator("fold_many", "fixed:M2C33 k1:MC11 k3:MC33 k5:MC55 k7:MC77 weights:M6", like="k7", shape=_folded)

crm = Operator("crm", _CRM, _SHIFTED)
# The two sides of a scan that the tiles of a picture share. Only the columns from `left` up to `right` count.
crm_tokens = Operator(
    "crm_tokens", _CRM, f"{_SHIFTED}, SymInt left, SymInt right", shape=_row_tokens, differentiable=False
)
crm_finish = Operator("crm_finish", f"{_CRM} scanned:BHC", _SHIFTED, differentiable=False)
fmix = Operator("fmix", f"{_HALF_BLOCK} scale:C weight:EE out_gain:C out_bias:C", "ScalarType dtype")
vrsm = Operator(
    "vrsm",
    f"{_HALF_BLOCK} weights:5CC vectors:8C {_SCAN.format(1)} {_SCAN.format(2)}",
    "bool bidirectional, ScalarType dtype",
)
channel_mix = Operator("channel_mix", f"{_HALF_BLOCK} scale:C kernel:CKK mu:2C w_k:DC w_v:CD w_r:CC", _SHIFTED)
