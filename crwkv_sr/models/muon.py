"""Muon for a whole network: orthogonalised momentum for its hidden matrices, AdamW for everything else.

After Jordan et al., "Muon: An optimizer for hidden layers in neural networks" (2024), with the update scaled as in
Liu et al., arXiv 2502.16982, so that one learning rate serves both parts.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from ..config.types import Amount
from ..ops.backends import has_fast_bfloat16

ADAMW_RMS = 0.2  # the usual root mean square of an AdamW update, in learning rates
_LEAST_LOWERED = 128  # rows, from which bfloat16 saves a CPU more than its calls cost


def orthogonalise(x: Tensor, steps: int = 5) -> Tensor:
    """Bring the singular values of each matrix of x [N, rows, columns], rows <= columns, near 1 (Newton-Schulz)."""
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp_min(1e-20)
    if x.is_cuda or (x.is_cpu and x.shape[1] >= _LEAST_LOWERED and has_fast_bfloat16()):
        x = x.bfloat16()
    for _ in range(steps):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x


class Muon(torch.optim.Optimizer):
    """`params` are named parameters, in the network's order.

    The weights of linear layers and dense convolutions are orthogonalised, except the first (the stem) and the last
    (the head). Only layers' weights decay: no biases, norms, or per-channel vectors and tables.

    As for torch's fused optimisers, a rate may be a tensor, and a step changes nothing while the tensor `found_inf`
    is 1. The gradients must then be zero.
    """

    found_inf: Tensor | None = None

    def __init__(
        self,
        params: Iterable[tuple[str, nn.Parameter]],
        lr: float = 1e-3,
        weight_decay: Amount = 0.0,
        momentum: float = 0.95,
        betas: tuple[float, float] = (0.9, 0.99),
        eps: Amount = 1e-8,
    ) -> None:
        if len(betas) != 2 or not all(0 <= value < 1 for value in (momentum, *betas)):
            raise ValueError("momentum and both betas must be at least 0 and under 1")
        weights: list[Tensor] = []
        vectors: list[Tensor] = []
        for name, parameter in params:
            (weights if name.endswith("weight") and parameter.dim() > 1 else vectors).append(parameter)
        hidden = [weight for weight in weights[1:-1] if min(weight.shape[:2]) > 1]
        chosen = set(hidden)
        groups: list[dict[str, Any]] = [
            {"params": hidden, "orthogonal": True},
            {"params": [weight for weight in weights if weight not in chosen]},
            {"params": vectors, "weight_decay": 0.0},
        ]
        defaults = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "betas": betas, "eps": eps}
        super().__init__(groups, defaults | {"orthogonal": False})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if params := [p for p in group["params"] if p.grad is not None]:
                (self._muon if group["orthogonal"] else self._adamw)(params, [p.grad for p in params], group)

    def _moments(self, params: list[Tensor], name: str) -> list[Tensor]:
        for p in params:
            if name not in self.state[p]:
                self.state[p][name] = p.new_zeros(()) if name == "step" else torch.zeros_like(p)
        return [self.state[p][name] for p in params]

    def _muon(self, params: list[Tensor], grads: list[Tensor], group: dict[str, Any]) -> None:
        momenta = self._moments(params, "exp_avg")
        going = params[0].new_ones(()) if self.found_inf is None else 1 - self.found_inf
        rate = going * group["lr"]
        torch._foreach_mul_(momenta, 1 - going * (1 - group["momentum"]))
        torch._foreach_add_(momenta, grads, alpha=1 - group["momentum"])
        directions = torch._foreach_lerp(grads, momenta, group["momentum"])  # Nesterov
        if group["weight_decay"]:
            torch._foreach_mul_(params, 1 - rate * group["weight_decay"])
        # One batch for each shape, so the number of launches does not grow with the network's depth.
        by_shape = defaultdict(list)
        for index, p in enumerate(params):
            by_shape[p.shape].append(index)
        for shape, indices in by_shape.items():
            batch = torch.stack([directions[i] for i in indices]).flatten(2)
            rows, columns = batch.shape[1:]
            update = orthogonalise(batch) if rows <= columns else orthogonalise(batch.mT).mT
            # An orthogonal matrix has a root mean square of 1 / sqrt(its longer side).
            update = update.to(batch.dtype).contiguous().mul_(rate * (ADAMW_RMS * max(rows, columns) ** 0.5))
            torch._foreach_sub_([params[i] for i in indices], list(update.view(-1, *shape)))

    def _adamw(self, params: list[Tensor], grads: list[Tensor], group: dict[str, Any]) -> None:
        first, second, steps = (self._moments(params, name) for name in ("exp_avg", "exp_avg_sq", "step"))
        beta1, beta2 = group["betas"]
        settings = {key: group[key] for key in ("lr", "weight_decay", "eps")}
        adamw(
            params, grads, first, second, [], steps,
            fused=True, amsgrad=False, maximize=False, beta1=beta1, beta2=beta2, found_inf=self.found_inf, **settings,
        )  # fmt: skip
