"""The operators' definitions as dense float64 sums, which every backend is checked against.

Each costs T times the number of `positions`, the output tokens wanted (all of them by default).
"""

import torch
from torch import Tensor


def _lags(like: Tensor, positions: Tensor | None) -> tuple[Tensor, Tensor]:
    """The positions t [P], and t - i [P, T]."""
    tokens = torch.arange(like.shape[1], device=like.device)
    positions = tokens if positions is None else positions.to(like.device)
    return positions, positions[:, None] - tokens


def bi_wkv(w: Tensor, u: Tensor, k: Tensor, v: Tensor, *, positions: Tensor | None = None) -> Tensor:
    w, u, k, v = (x.double() for x in (w, u, k, v))
    distance = _lags(k, positions)[1].abs()[..., None]
    logits = k[:, None] + torch.where(distance == 0, u, -w * (distance - 1))  # [B, P, T, C]
    return (logits.softmax(2) * v[:, None]).sum(2)


def wkv6(
    r: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    u: Tensor,
    *,
    bidirectional: bool = False,
    positions: Tensor | None = None,
) -> Tensor:
    r, k, v, w, u = (x.double() for x in (r, k, v, w, u))
    positions, lag = _lags(r, positions)
    lag = lag[..., None, None]
    rate = w.clamp(max=6).exp()  # a decay of e^-403 is as good as 0, and a higher rate would swamp the sums below
    through = rate.cumsum(1)
    before = through - rate
    # The total rate of the tokens strictly between i and t: [B, P, T, H, N].
    between = torch.where(
        lag > 0, before[:, positions, None] - through[:, None], before[:, None] - through[:, positions, None]
    )
    seen = lag != 0 if bidirectional else lag > 0
    weight = torch.where(seen, -between, -torch.inf).exp() + (lag == 0) * u
    attention = (r[:, positions, None] * weight * k[:, None]).sum(-1)
    return torch.einsum("bpth,bthn->bphn", attention, v)


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """‖actual - expected‖ / ‖expected‖, or ‖actual‖ where nothing but zeros is expected."""
    expected = expected.detach().double()
    difference = (actual.detach().to(expected) - expected).norm().item()
    return difference / (expected.norm().item() or 1.0)
