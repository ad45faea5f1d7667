"""Checkpoints and training states on disk, under BasicSR's names.

models/net_g_ITER.pth holds {"params": ..., "params_ema": ...} and its description. training_states/ITER.state holds the
rest of a run and is written last, so a state that exists has its networks. Both open with `weights_only=True`.
"""

import io
import logging
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..atomic import replacing
from ..errors import InputError

# Raise this when a state's meaning changes, and go on reading every earlier one. Stock BasicSR's states count as 0.
STATE_FORMAT = 1

logger = logging.getLogger("basicsr.crwkv_sr")


def write(content: dict[str, Any], path: Path) -> None:
    """Save whole or not at all; a failure is an OSError that names the file."""
    buffer = io.BytesIO()
    torch.save(content, buffer)  # straight into a file, torch would turn a full disk into an obscure RuntimeError
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(buffer.getbuffer())
    except OSError as error:
        raise OSError(f"cannot save {path}: {error.strerror or error}. Earlier checkpoints are intact") from error


def finite_weights(net: nn.Module, occasion: str) -> dict[str, Tensor]:
    """The state dict on the CPU."""
    state = {key: value.cpu().contiguous() for key, value in net.state_dict().items()}
    for key, parameter in net.named_parameters():
        if not parameter.isfinite().all():
            raise InputError(f"{occasion}: the weight {key} holds NaN or infinity")
    return state


def load_weights(net: nn.Module, state: dict[str, Tensor], source: object, *, strict: bool) -> None:
    """Load `state`. Unless `strict`, tensors that are absent or of another shape keep their start values."""
    own = net.state_dict()
    reshaped = {key for key in own.keys() & state.keys() if own[key].shape != state[key].shape}
    # Torch says what else does not fit, since layers accept the keys of their own earlier versions.
    missing, unexpected = net.load_state_dict({k: v for k, v in state.items() if k not in reshaped}, strict=False)
    misfits = sorted({*missing, *unexpected, *reshaped})
    listing = ", ".join(misfits[:5]) + (f" and {len(misfits) - 5} more" if len(misfits) > 5 else "")
    if misfits and (strict or state.keys() <= set(misfits)):
        raise InputError(f"{source} does not fit the {type(net).__name__} of the options; they differ in {listing}")
    if misfits:
        logger.warning(f"Not loaded from {source}: {listing}")
    finite_weights(net, str(source))


def read_training_state(path: Path) -> dict[str, Any]:
    """A training state of this release, an earlier one or stock BasicSR. A damaged one is an InputError."""
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except Exception as error:  # a damaged file surfaces as almost any type
        raise InputError(f"{path}: not a readable training state: it is corrupt, cut short or holds code") from error
    if not isinstance(state, dict) or not {"iter", "optimizers"} <= state.keys():
        raise InputError(f"{path}: not a training state; those are in the folder training_states")
    return state
