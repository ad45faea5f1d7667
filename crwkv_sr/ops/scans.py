"""The two scans: bidirectional WKV attention, and RWKV-6's linear attention."""

from typing import Any

import torch
from torch import Tensor

from crwkv_sr.kernels.cpu.runtime.deferring import NotCompiled

from . import portable
from .backends import is_plain, require_backend
from .checks import check_tensor
from .operator import Operator
from .registered import Example
from .signature import Sizes

_bi_wkv = Operator("bi_wkv", "w:C u:C k:BTC v:BTC", like="v")
_wkv6 = Operator("wkv6", "r:BTGN k:BTGN v:BTGN w:BTGN u:GN", "bool bidirectional, SymInt width", like="v")


def bi_wkv(w: Tensor, u: Tensor, k: Tensor, v: Tensor, *, backend: str | None = None) -> Tensor:
    """A weighted mean of all tokens, per channel, in time linear in T.

        y_t = Σ_i K(t,i) e^k_i v_i / Σ_i K(t,i) e^k_i      K(t,i) = e^(-w(|t-i|-1)),  K(t,t) = e^u

    w, u: [C], per token, of either sign. k, v and the result: [B, T, C].
    """
    check_tensor("k", k, "BTC")
    check_tensor("v", v, "BTC", k)
    check_tensor("w", w, "C", k)
    check_tensor("u", u, "C", k)
    dtype = torch.promote_types(k.dtype, v.dtype)
    return _scan(_bi_wkv, backend, w, u, k.to(dtype), v.to(dtype))


def wkv6(
    r: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    u: Tensor,
    *,
    bidirectional: bool = False,
    width: int = 1,
    backend: str | None = None,
) -> Tensor:
    """Linear attention with a decay that depends on the data, per head.

        y_t = r_t (S_t + diag(u) k_tᵀ v_t)      S_t+1 = diag(exp(-exp(w_t))) S_t + k_tᵀ v_t      S_0 = 0

    r, k, v, w and the result: [B, T, H, N]. u: [H, N].
    `bidirectional` adds the same recurrence run from the end, without the u term.
    A `width` above 1 reads the tokens as a row-major map that wide and scans it column by column, with no copy.
    """
    check_tensor("r", r, "BTHN")
    check_tensor("k", k, "BTHN", r)
    check_tensor("v", v, "BTHN", r)
    check_tensor("w", w, "BTHN", r)
    check_tensor("u", u, "HN", r)
    if width < 1 or r.shape[1] % width:
        raise ValueError(f"width must divide the {r.shape[1]} tokens, not be {width}")
    dtype = torch.promote_types(torch.promote_types(r.dtype, k.dtype), v.dtype)
    return _scan(_wkv6, backend, r.to(dtype), k.to(dtype), v.to(dtype), w, u, bidirectional, width)


def _scan(operator: Operator, backend: str | None, *arguments: Any) -> Tensor:
    """A backend that the caller names runs as it is, with no trial and nothing to stand in for it."""
    v = arguments[operator.signature.like]
    if backend is not None:
        require_backend(backend, v)
    if v.numel() == 0:
        return v.clone()
    if is_plain():
        return getattr(portable, operator.name)(*arguments)
    try:
        return operator.forward(*arguments, backend or operator.choose_backend(*arguments))
    except NotCompiled:
        return operator.forward(*arguments, "torch")


def _bi_wkv_example(sizes: Sizes) -> Example:
    w, u = (torch.randn(sizes["C"], dtype=torch.float64) / sizes["T"] for _ in range(2))
    k, v = torch.randn(2, *(sizes[axis] for axis in "BTC"), dtype=torch.float64)
    leaves = [x.requires_grad_() for x in (w, u, k, v)]
    return Example(leaves, leaves, portable.bi_wkv(w, u, k, v))


def _wkv6_example(sizes: Sizes, bidirectional: bool) -> Example:
    r, k, v, w = torch.randn(4, *(sizes[axis] for axis in "BTGN"), dtype=torch.float64)
    leaves = [x.requires_grad_() for x in (r, k, v, w - 2, torch.randn_like(r[0, 0]))]
    arguments: list[Any] = [*leaves, bidirectional, sizes["W"]]
    return Example(leaves, arguments, portable.wkv6(*arguments))


_bi_wkv.example, _wkv6.example = _bi_wkv_example, _wkv6_example
