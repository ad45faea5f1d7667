"""What the two halves of a block have in common."""

from torch import Tensor, nn

from ..ops import tiled


class Norm(nn.LayerNorm):
    """LayerNorm over the channels of a map."""

    def forward(self, x: Tensor) -> Tensor:
        return tiled.layer_norm(x, self.weight, self.bias) if tiled.takes(x) else super().forward(x)


def _as_built(module: nn.Module) -> bool:
    """Whether reading a module's weights is the same as calling it, which a hook or an adapter such as LoRA ends."""
    kind = type(module)
    known = kind in (nn.Linear, nn.ModuleList, nn.ParameterList) or kind.__module__.startswith("crwkv_sr.")
    return known and not (module._forward_hooks or module._forward_pre_hooks)


class Branch(nn.Module):
    """A residual branch. `forward` is its definition; `fused` computes `add_to` from the CPU's fused operators."""

    fusable = False

    def add_to(self, x: Tensor, norm: Norm, scale: Tensor) -> Tensor:
        if self.fusable and tiled.takes(x) and all(map(_as_built, (norm, *self.modules()))):
            return self.fused(x, norm, scale)
        return x + scale * self(norm(x))

    def fused(self, x: Tensor, norm: Norm, scale: Tensor) -> Tensor:
        raise NotImplementedError
