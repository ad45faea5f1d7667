"""What the two halves of a block have in common."""

from torch import Tensor, nn

from ..ops import tiled


class Norm(nn.LayerNorm):
    """LayerNorm over the channels of a map."""

    def forward(self, x: Tensor) -> Tensor:
        return tiled.layer_norm(x, self.weight, self.bias)[0] if tiled.takes(x) else super().forward(x)


class Branch(nn.Module):
    """A residual branch. `forward` is its definition; `fused` computes `add_to` from the CPU's fused operators."""

    fusable = False

    def add_to(self, x: Tensor, norm: Norm, scale: Tensor) -> Tensor:
        if self.fusable and tiled.takes(x):
            return self.fused(x, norm, scale)
        return x + scale * self(norm(x))

    def fused(self, x: Tensor, norm: Norm, scale: Tensor) -> Tensor:
        raise NotImplementedError
