"""On a GPU, the weights of all blocks are cast, stacked and folded together, as a `forward` begins.

Nothing outlasts that call, and only our own code runs during it. So no copy can go stale, however weights are changed.
"""

from collections.abc import Callable
from functools import update_wrapper
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from ..ops.backends import fuses_on, precision
from .branch import Branch, is_as_built, is_intercepted, is_watched
from .operands import READY, Ready, gather

Half = tuple[nn.Module, nn.Module, Tensor]  # a branch, its norm and its scale
_Forward = TypeVar("_Forward", bound=Callable[..., Tensor])


def prepared(forward: _Forward) -> _Forward:
    """Decorates a `forward` that runs blocks. If a hook or another's module rules the whole out, its parts each try."""

    def wrapper(module: nn.Module, *inputs: Any, **named: Any) -> Tensor:
        if torch.compiler.is_compiling() or not inputs or (ready := _ready(module, inputs[0])) is None:
            return forward(module, *inputs, **named)
        token = READY.set(ready)
        try:
            return forward(module, *inputs, **named)
        finally:
            READY.reset(token)

    # `torch.compile` keeps its graphs, and counts them against its limit, by code object.
    wrapper.__code__ = wrapper.__code__.replace(co_name=forward.__qualname__.replace(".", "_"))
    return cast(_Forward, update_wrapper(wrapper, forward))


def _ready(module: nn.Module, x: object) -> Ready | None:
    if type(x) is not Tensor or not fuses_on("triton", x) or READY.get() or is_watched():
        return None
    halves: list[Half] = []
    is_traced = torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()
    if is_traced or not (x.numel() and x.is_floating_point() and _collect(module, halves)):
        return None
    ready, lists = Ready(precision(x), {}), []
    for branch, norm, scale in halves:
        if isinstance(branch, Branch) and (listed := branch.listed(norm, scale)) is not None:
            ready.operands[id(branch), id(norm), id(scale)] = operands = list(listed)
            lists.append((branch.operator, operands))
    gather(lists, ready.dtype)
    return ready


def _collect(module: nn.Module, halves: list[Half]) -> bool:
    """Adds a module's half-blocks. False if anything in it is not ours, or runs again in backward."""
    if hasattr(type(module), "halves"):
        halves += module.halves()  # type: ignore[operator]
        return all(map(is_as_built, module.children()))
    if getattr(module, "gradient_checkpointing", False) and torch.is_grad_enabled():
        return False
    return all(_is_ours(part) and _collect(part, halves) for part in module.children())


def _is_ours(module: nn.Module) -> bool:
    """A container has no `forward` to run. A scripted module's class has none to look at."""
    forward = getattr(type(module), "forward", None)
    is_layer = str(getattr(forward, "__module__", None)).startswith("crwkv_sr.layers.")
    return (is_layer or forward in (nn.Module.forward, nn.Identity.forward)) and not is_intercepted(module)
