"""Bidirectional WKV attention as a custom operator."""

from typing import Any

import torch
from torch import Tensor

from . import dispatch, portable
from .backends import choose_backend, is_plain
from .checks import check_tensor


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
    k, v = k.to(dtype), v.to(dtype)
    backend = choose_backend(backend, v)
    if v.numel() == 0:
        return v.clone()
    return portable.bi_wkv(w, u, k, v) if is_plain() else _forward(w, u, k, v, backend)[0]


def _new_carries(k: Tensor, backend: str) -> Tensor:
    """What backward needs besides the inputs: Triton's states between chunks, and nothing on the other backends."""
    return dispatch.kernel(backend, "bi_wkv", "new_carries")(k) if backend == "triton" else k.new_empty(0).long()


@torch.library.custom_op("crwkv_sr::bi_wkv", mutates_args=())
def _forward(w: Tensor, u: Tensor, k: Tensor, v: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    carries = _new_carries(k, backend)
    extra = (carries,) if backend == "triton" else ()
    return dispatch.forward(backend, "bi_wkv", (w, u, k, v), *extra).to(v.dtype), carries


@torch.library.custom_op("crwkv_sr::bi_wkv_backward", mutates_args=())
def _backward(w: Tensor, u: Tensor, k: Tensor, v: Tensor, carries: Tensor, gy: Tensor, backend: str) -> list[Tensor]:
    extra = (carries,) if backend == "triton" else ()
    return dispatch.backward(backend, "bi_wkv", (w, u, k, v), gy, *extra)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.backend = inputs
    ctx.save_for_backward(*tensors, output[1])


_forward.register_fake(lambda w, u, k, v, backend: (v.new_empty(v.shape), _new_carries(k, backend)))
_backward.register_fake(lambda *args: [x.new_empty(x.shape) for x in args[:4]])
_forward.register_autograd(
    lambda ctx, gy, _: (*_backward(*ctx.saved_tensors, gy, ctx.backend), None), setup_context=_save
)
