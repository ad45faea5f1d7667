"""RWKV-6's linear attention as a custom operator."""

from typing import Any

import torch
from torch import Tensor

from . import dispatch, portable
from .backends import choose_backend, is_plain
from .checks import check_tensor

MAX_TRITON_HEAD = 64  # a larger state does not fit in registers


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
    r, k, v = r.to(dtype), k.to(dtype), v.to(dtype)
    chosen = choose_backend(backend, v)
    if chosen == "triton" and r.shape[3] > MAX_TRITON_HEAD:
        if backend is not None:
            raise ValueError(f"backend 'triton' takes heads of up to {MAX_TRITON_HEAD}, but r has {r.shape[3]}")
        chosen = "torch"
    if v.numel() == 0:
        return v.clone()
    if is_plain():
        return portable.wkv6(r, k, v, w, u, bidirectional, width)
    return _forward(r, k, v, w, u, bidirectional, width, chosen)


@torch.library.custom_op("crwkv_sr::wkv6", mutates_args=())
def _forward(
    r: Tensor, k: Tensor, v: Tensor, w: Tensor, u: Tensor, bidirectional: bool, width: int, backend: str
) -> Tensor:
    return dispatch.forward(backend, "wkv6", (r, k, v, w, u), bidirectional, width).to(v.dtype)


@torch.library.custom_op("crwkv_sr::wkv6_backward", mutates_args=())
def _backward(
    r: Tensor, k: Tensor, v: Tensor, w: Tensor, u: Tensor, gy: Tensor, bidirectional: bool, width: int, backend: str
) -> list[Tensor]:
    return dispatch.backward(backend, "wkv6", (r, k, v, w, u), gy, bidirectional, width)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.options = inputs[5:]


_forward.register_fake(lambda r, k, v, *rest: v.new_empty(v.shape))
_backward.register_fake(lambda *args: [x.new_empty(x.shape) for x in args[:5]])
_forward.register_autograd(
    lambda ctx, gy: (*_backward(*ctx.saved_tensors, gy, *ctx.options), None, None, None), setup_context=_save
)
