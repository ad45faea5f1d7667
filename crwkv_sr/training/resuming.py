"""Choosing the state that a run continues from."""

from pathlib import Path
from typing import Any

from ..checkpoints.reading import read_state
from ..config import Options
from ..errors import InputError
from ..models.checkpoints import logger, read_training_state
from .processes import from_first


def saved_iteration(file: Path) -> int | None:
    """The iteration in a name such as 500.state or net_g_500.pth."""
    number = file.stem.rpartition("_")[2]
    return int(number) if number.isdecimal() and not file.name.startswith(".") else None


def best_iteration(file: Path) -> int:
    """The latest iteration that the best checkpoint can be of, by a training state; 0 if that is damaged."""
    try:
        state = read_training_state(file)
    except InputError:
        return 0
    deciding: Options = next((record for records in state.get("best", {}).values() for record in records.values()), {})
    return state["iter"] if deciding.get("iter") is None else deciding["iter"]


def resume(opt: Options, auto_resume: bool) -> dict[str, Any] | None:
    """Read the state to continue from, if any, and point the options at its networks.

    `auto_resume` takes the newest whole state of the run's own folder, and `path:resume_state` while there is none.
    """
    path = opt["path"]
    newest = from_first(_newest_whole(opt) if auto_resume and opt["rank"] == 0 else None)
    if newest is None and path["resume_state"] is None:
        return None
    file = newest or Path(path["resume_state"]).expanduser().resolve()
    state = read_training_state(file)
    if state["iter"] > opt["train"]["total_iter"]:
        raise InputError(f"{file} is past train:total_iter, which is {opt['train']['total_iter']}")
    path["resume_state"] = str(file)
    for label, weights in _networks(opt, file, state).items():
        path |= {f"pretrain_network_{label}": str(weights), f"param_key_{label}": "params"}
    if opt["manual_seed"] is None:
        opt["manual_seed"] = state.get("seed")
    return state


def _networks(opt: Options, file: Path, state: dict[str, Any]) -> dict[str, Path]:
    keys = {"network_g", *(key for key in opt if key.startswith("network_") and opt[key])}
    if len(state["optimizers"]) == 1:  # a critic was added since: the state is whole, and the model will refuse it
        keys.discard("network_d")
    labels = [key.removeprefix("network_") for key in keys - set(opt["path"].get("ignore_resume_networks") or ())]
    return {label: file.parents[1] / "models" / f"net_{label}_{state['iter']}.pth" for label in labels}


def _newest_whole(opt: Options) -> Path | None:
    folder = Path(opt["path"]["training_states"])
    files = {iteration: file for file in folder.glob("*.state") if (iteration := saved_iteration(file)) is not None}
    for _, file in sorted(files.items(), reverse=True):
        try:
            for weights in _networks(opt, file, read_training_state(file)).values():
                read_state(weights)
        except InputError as error:
            logger.warning(f"Passing over {file.name}: {error}")
        else:
            return file
    return None
