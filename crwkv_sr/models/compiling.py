"""Putting a network that is to be trained through torch.compile."""

import torch
from torch import nn
from torch.nn.parallel import DataParallel

from ..errors import InputError
from ..layers import Block
from .checkpoints import logger

_GRAPHS = 256  # compiled graphs allowed: one for each kind of block, width and patch size


def compile_in_place(net: nn.Module, trial_device: torch.device | None, *, required: bool) -> None:
    """Keys keep their names, and blocks of one shape share one graph. The compiler is first tried on `trial_device`."""
    if isinstance(net, DataParallel):
        logger.warning("Not compiling: that needs one process for each GPU, as torchrun starts them.")
        return
    if trial_device and (obstacle := _compiler_fault(trial_device)):
        if required:
            raise InputError(f"train:compile cannot work here: {obstacle}")
        logger.warning(f"Not compiling: {obstacle}")
        return
    config = torch._dynamo.config
    config.recompile_limit = max(config.recompile_limit, _GRAPHS)
    config.accumulated_recompile_limit = max(config.accumulated_recompile_limit, 4 * _GRAPHS)
    blocks: list[nn.Module] = [module for module in net.modules() if isinstance(module, Block)]
    for module in blocks or [net]:
        module.compile(dynamic=False)


def _compiler_fault(device: torch.device) -> str | None:
    """Why torch.compile fails on a device, if it does: Triton or a C compiler is absent, or the card is too old."""
    try:
        torch.compile(lambda x: x * 2 + 1)(torch.ones(8, device=device))
    except Exception as error:
        return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
    return None
