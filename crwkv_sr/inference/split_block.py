"""A CRWKV block in two parts, around a scan in which a row of the map is one token."""

from importlib import import_module
from typing import cast

import torch
from torch import Tensor

from crwkv_sr.layers import CRM, Block
from crwkv_sr.layers.branch import add_branch
from crwkv_sr.layers.elementwise import gate, mix
from crwkv_sr.ops import bi_wkv
from crwkv_sr.ops.backends import precision

_KERNELS = "crwkv_sr.kernels.cpu.steps.crm_rows"


class SplitBlock:
    """CRM's decay is relative to the number of tokens, so in a large picture it hardly varies along a row."""

    def __init__(self, block: Block) -> None:
        self._block, self._crm = block, cast(CRM, block.spatial)

    def tokens(self, x: Tensor, columns: slice) -> Tensor:
        """[2, B, H, C]: the key and the value that stand for some columns of each row of the block's input."""
        if inputs := self._kernel_inputs(x):
            sums = import_module(_KERNELS).sum_up(inputs, range(x.shape[2])[columns], precision(x))
            top, total, weighted = sums.unbind(2)
        else:
            xk, xv = (mixed[:, :, columns] for mixed in self._mixed(x, slice(0, 2)))
            k = self._crm.key(xk).float()
            top = k.amax(2)
            weights = (k - top[:, :, None]).exp()
            total, weighted = weights.sum(2), (weights * self._crm.value(xv)).sum(2)
        return torch.stack([top + total.log(), weighted / total])

    def scan(self, tokens: Tensor) -> Tensor:
        """From the tokens of a picture, [2, B, H, columns of tiles, C], to what each row of each tile takes."""
        k, v = tokens.flatten(2, 3)
        decay = self._crm.decay.float() / k.shape[1]
        return bi_wkv(decay, decay, k, v).view(tokens.shape[1:])  # with this bonus, a token is as any other

    def finish(self, x: Tensor, scanned: Tensor) -> Tensor:
        """The block's result, given the scan's as [B, H, C]."""
        block, crm = self._block, self._crm
        if inputs := self._kernel_inputs(x):
            x = import_module(_KERNELS).finish(inputs, scanned.contiguous(), precision(x))
        else:
            r = crm.receptance(self._mixed(x, slice(2, 3))[0])
            x = x + block.scale1 * crm.output(gate(r, scanned[:, :, None].to(r.dtype)))
        return add_branch(x, block.norm2, block.channel, block.scale2)

    def _mixed(self, x: Tensor, rows: slice) -> list[Tensor]:
        normed, crm = self._block.norm1(x), self._crm
        if crm.shift is None:
            return [normed] * (rows.stop - rows.start)
        return list(mix(normed, crm.shift(normed), crm.mix[rows]))

    def _kernel_inputs(self, x: Tensor) -> list[Tensor] | None:
        if x.dtype != torch.float32 or torch.is_grad_enabled():
            return None
        arguments = self._crm.arguments(x, self._block.norm1, self._block.scale1)
        if not arguments or self._crm.operator.choose_backend(*arguments) != "numba":
            return None
        return [argument.float().contiguous() for argument in arguments if isinstance(argument, Tensor)]
