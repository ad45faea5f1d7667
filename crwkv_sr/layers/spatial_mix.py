"""The first half of a block: mixing across the whole map by a WKV scan."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from ..ops import bi_wkv, fused, wkv6
from . import tile_context
from .branch import Branch, Norm, as_written
from .elementwise import gate, mix
from .shifts import Shift
from .start_values import Depth, zigzag


def _scan(decay: Tensor, bonus: Tensor, k: Tensor, v: Tensor) -> Tensor:
    wide = torch.promote_types(decay.dtype, torch.float32)  # w/T underflows in float16
    return bi_wkv(decay.to(wide) / k.shape[1], bonus.to(wide) / k.shape[1], k, v)


def row_tokens(k: Tensor, v: Tensor, columns: slice) -> Tensor:
    """[2, B, H, C]: the key log Σ e^k and the value Σ e^k v / Σ e^k that stand for some columns of each row."""
    k = k[:, :, columns].to(torch.promote_types(k.dtype, torch.float32))
    top = k.amax(2)
    weights = (k - top[:, :, None]).exp()
    total = weights.sum(2)
    return torch.stack([top + total.log(), (weights * v[:, :, columns]).sum(2) / total])


@as_written
class CRM(Branch):
    """CRWKV's W_o [σ(W_r x_r) ⊙ bi_wkv(w/T, u/T, W_k x_k, W_v x_v)], with x_p = μ_p ⊙ x + (1 - μ_p) ⊙ shift(x).

    The decay is relative to the number of tokens, so in a large picture it hardly varies along a row. That is how
    tiles share a scan: the part of a row in each stands as one token.
    """

    operator = fused.crm

    def __init__(self, *, dim: int, shift: Shift | None, depth: Depth) -> None:
        super().__init__()
        self.shift = shift
        if shift is not None:
            rows = depth.mix(dim), depth.mix(dim) + 0.3 * depth.rho, depth.mix(dim, 0.5)
            self.mix = nn.Parameter(torch.stack(rows))  # rows: k, v, r
        self.decay = nn.Parameter(depth.decay(dim, -5, 3))
        self.bonus = nn.Parameter(math.log(0.3) + 0.5 * zigzag(dim))
        self.key = nn.Linear(dim, dim, bias=False)
        self.value = nn.Linear(dim, dim, bias=False)
        self.receptance = nn.Linear(dim, dim, bias=False)
        self.output = nn.Linear(dim, dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        k, v, r = self.project(x)
        return self.finish(r, self.scan(k, v))

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        xk, xv, xr = (x, x, x) if self.shift is None else mix(x, self.shift(x), self.mix)
        return self.key(xk), self.value(xv), self.receptance(xr)

    def scan(self, k: Tensor, v: Tensor) -> Tensor:
        picture = tile_context.current()
        if picture and (rows := picture(self, k.shape, partial(row_tokens, k, v))) is not None:
            return rows[:, :, None].to(v.dtype).expand_as(v)
        return _scan(self.decay, self.bonus, k.flatten(1, 2), v.flatten(1, 2)).view(v.shape)

    def finish(self, r: Tensor, scanned: Tensor) -> Tensor:
        return self.output(gate(r, scanned))

    def scan_rows(self, k: Tensor, v: Tensor) -> Tensor:
        """The scan of a picture's `row_tokens`, [B, T, C]. With the decay for its bonus, a token is as any other."""
        return _scan(self.decay, self.decay, k, v)

    def fused(self, x: Tensor, norm: nn.Module, scale: Tensor) -> Tensor | None:
        if (picture := tile_context.current()) is None:
            return super().fused(x, norm, scale)
        if x.dtype != torch.float32 or (arguments := self.arguments(x, norm, scale)) is None:
            return None

        def tokens(columns: slice) -> Tensor:
            found = fused.crm_tokens.fused(*arguments, *columns.indices(x.shape[2])[:2])
            return row_tokens(*self.project(norm(x))[:2], columns) if found is None else found

        if (rows := picture(self, x.shape, tokens)) is None:
            return self.operator.fused(*arguments)
        count = self.operator.signature.count
        y = fused.crm_finish.fused(*arguments[:count], rows, *arguments[count:])
        return x + scale * self.finish(self.project(norm(x))[2], rows[:, :, None]) if y is None else y

    def operands(self, scale: Tensor) -> tuple[Any, ...] | None:
        if self.shift is None:
            return None
        weights = self.key.weight, self.value.weight, self.receptance.weight
        own = self.mix, weights, self.decay, self.bonus, self.output.weight
        return scale, self.shift, *own, self.shift.one_hot


@as_written
class Scan(nn.Module):
    """What each scan of VRSM has to itself. It gives the inputs x + s ⊙ (μ_p + α ⊙ s + β), with s = shift(x)."""

    def __init__(self, *, dim: int, head_size: int, shift: Shift, depth: Depth) -> None:
        super().__init__()
        self.shift = shift
        half, full = 1 - depth.mix(dim, 0.5), 1 - depth.mix(dim)
        self.mix = nn.Parameter(torch.stack([half, full, full - 0.3 * depth.rho, half, full]))  # rows: r, k, v, g, w
        self.alpha = nn.Parameter(torch.zeros(dim))
        self.beta = nn.Parameter(torch.zeros(dim))
        self.decay = nn.Parameter(depth.decay(dim, -6, -1))
        self.bonus = nn.Parameter((depth.rho * torch.linspace(1, 0, dim) + 0.1 * zigzag(dim)).view(-1, head_size))
        self.output_scale = nn.Parameter(torch.ones(dim))
        self.gate_scale = nn.Parameter(torch.ones(dim))

    def forward(self, x: Tensor) -> list[Tensor]:
        shifted = self.shift(x)
        common = x + shifted * (self.alpha * shifted + self.beta)
        return [common + row * shifted for row in self.mix.unbind()]

    def operands(self) -> tuple[Any, ...]:
        return self.shift, self.mix, (self.alpha, self.beta, self.decay), self.bonus


@as_written
class VRSM(Branch):
    """OmniRWKVSR's (γ1 ⊙ x + LN(γ2 ⊙ o_1 + γ3 ⊙ o_2)) ⊙ σ(γ4 ⊙ g_1 + γ5 ⊙ g_2).

    o_1 is WKV6 along the rows and o_2 along the columns; there is one scan for each of `shifts`. The scans share the
    five projections. The second works in place: its shift is learned for the map as it lies, not for the transpose.
    """

    operator = fused.vrsm

    def __init__(self, *, dim: int, head_size: int, shifts: Sequence[Shift], bidirectional: bool, depth: Depth) -> None:
        super().__init__()
        self.bidirectional = bidirectional
        self.scans = nn.ModuleList(Scan(dim=dim, head_size=head_size, shift=shift, depth=depth) for shift in shifts)
        self.receptance = nn.Linear(dim, dim, bias=False)
        self.key = nn.Linear(dim, dim, bias=False)
        self.value = nn.Linear(dim, dim, bias=False)
        self.gate = nn.Linear(dim, dim, bias=False)
        self.decay = nn.Linear(dim, dim, bias=False)
        nn.init.zeros_(self.decay.weight)
        self.skip = nn.Parameter(torch.ones(dim))
        self.norm = Norm(dim)

    def forward(self, x: Tensor) -> Tensor:
        outputs, gates = [], []
        for scan, width in zip(self._scans(), (1, x.shape[2]), strict=False):
            xr, xk, xv, xg, xw = scan(x)
            maps = self.receptance(xr), self.key(xk), self.value(xv), self.decay(xw) + scan.decay
            r, k, v, w = (p.flatten(1, 2).unflatten(2, scan.bonus.shape) for p in maps)
            if r.dtype == torch.float16:  # the scan's output reaches 1e9 before its norm
                r, k, v = r.float(), k.float(), v.float()
            o = wkv6(r, k, v, w, scan.bonus, bidirectional=self.bidirectional, width=width)
            outputs.append(scan.output_scale * o.view(x.shape))
            gates.append(scan.gate_scale * self.gate(xg))
        scanned = self.norm(sum(outputs[1:], outputs[0])).to(x.dtype)
        return gate(sum(gates[1:], gates[0]), self.skip * x + scanned)

    def operands(self, scale: Tensor) -> tuple[Any, ...] | None:
        if len(self.scans) != 2:
            return None
        first, second = self._scans()
        weights = self.receptance.weight, self.key.weight, self.value.weight, self.gate.weight, self.decay.weight
        gammas = self.skip, first.output_scale, second.output_scale, first.gate_scale, second.gate_scale
        vectors = scale, *gammas, self.norm.weight, self.norm.bias
        return weights, vectors, *first.operands(), *second.operands(), self.bidirectional

    def _scans(self) -> list[Scan]:
        return cast(list[Scan], list(self.scans))
