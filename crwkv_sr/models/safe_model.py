"""BasicSR's BaseModel with its devices, optimisers, schedules and files made dependable.

A stock model gains all this by having SafeModel as a further base class.
"""

from pathlib import Path
from typing import Any, ClassVar

import torch
from basicsr.models.base_model import BaseModel
from basicsr.utils.dist_util import master_only
from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from ..checkpoints.loading import for_plain_images
from ..checkpoints.reading import read
from ..checkpoints.writing import pth_content
from ..config import Options
from ..config.messages import blamed_on
from ..config.types import several
from ..errors import InputError
from ..importing import import_code
from . import checkpoints
from .checkpoints import logger
from .describing import check_class, described
from .normalisation import check_normalisation
from .optimizers import build_optimizer, load_moments
from .schedules import Schedule


class SafeModel(BaseModel):
    OWN_STEP: ClassVar[bool] = False  # whether it trains by RestorationModel's step, and takes that step's options

    def __init__(self, opt: Options) -> None:
        from .settings import check_settings  # slow to import

        import_code(several(opt["imports"], "imports") if opt.get("imports") else ())  # under BasicSR's own scripts
        check_settings(opt, type(self))
        if opt["num_gpu"] and not torch.cuda.is_available():
            logger.warning(f"num_gpu is {opt['num_gpu']}, but there is no GPU: running on the CPU.")
        opt["num_gpu"] = min(opt["num_gpu"], torch.cuda.device_count())
        if not opt["is_train"]:
            if opt["path"]["pretrain_network_g"] is None:
                raise InputError("path:pretrain_network_g is missing: a test needs weights")
            opt["path"].setdefault("param_key_g", "params_ema")  # the weights that validation scored
        self._left_to_network = check_normalisation(opt)
        super().__init__(opt)
        self.best_metric_results: dict[str, Any] = {}
        self.resumed_at = 0

    def model_to_device(self, net: nn.Module) -> nn.Module:
        net = net.to(self.device)
        if not self.is_train:
            return for_plain_images(net, self._left_to_network) if self._left_to_network else net
        if self.opt["dist"]:
            devices = [torch.cuda.current_device()] if self.device.type == "cuda" else None
            unused = bool(self.opt.get("find_unused_parameters"))
            return DistributedDataParallel(net, device_ids=devices, find_unused_parameters=unused)
        return DataParallel(net, list(range(self.opt["num_gpu"]))) if self.opt["num_gpu"] > 1 else net

    def get_optimizer(self, optim_type: str, params: Any, lr: float, **kwargs: Any) -> torch.optim.Optimizer:
        nets = [net for net in vars(self).values() if isinstance(net, nn.Module)]
        names = {parameter: name for net in nets for name, parameter in net.named_parameters()}
        with blamed_on(f"the optimiser {optim_type}"):
            return build_optimizer(optim_type, list(params), names, lr=lr, **kwargs)

    def setup_schedulers(self) -> None:
        with blamed_on("train:scheduler"):
            self.schedules = [Schedule(optimizer, self.opt["train"]) for optimizer in self.optimizers]

    def update_learning_rate(self, current_iter: int, warmup_iter: int = -1) -> None:
        for schedule in self.schedules:
            schedule.move_to(current_iter)

    def load_network(self, net: nn.Module, load_path: str, strict: bool = True, param_key: str | None = None) -> None:
        """Also reads bundled names, safetensors and bare state dicts."""
        # Loaded in part, a network under test would be partly random, and a resumed one would start afresh.
        strict = strict or not self.opt["is_train"] or self.opt["path"]["resume_state"] is not None
        checkpoint, net = read(load_path, param_key), self.get_bare_model(net)
        if strict:
            check_class(checkpoint.description, net, self.opt, load_path)
        checkpoints.load_weights(net, checkpoint.state, load_path, strict=strict)

    @master_only
    def save_network(self, net: Any, net_label: str, current_iter: int | str, param_key: Any = "params") -> None:
        path = Path(self.opt["path"]["models"], f"{net_label}_{'latest' if current_iter == -1 else current_iter}.pth")
        given = zip(param_key, net, strict=True) if isinstance(net, list) else [(param_key, net)]
        nets = {key: self.get_bare_model(wrapped) for key, wrapped in given}
        states = {key: checkpoints.finite_weights(bare, f"not saving {path}") for key, bare in nets.items()}
        checkpoints.write(pth_content(states, described(next(iter(nets.values())), net_label, self.opt)), path)

    @master_only
    def save_training_state(self, epoch: int, current_iter: int) -> None:
        if current_iter != -1:
            state = {"epoch": epoch, "iter": current_iter} | self.training_state()
            checkpoints.write(state, Path(self.opt["path"]["training_states"], f"{current_iter}.state"))

    def training_state(self) -> dict[str, Any]:
        """All that a resumed run needs besides the networks and the options."""
        return {
            "format": checkpoints.STATE_FORMAT,
            "seed": self.opt.get("manual_seed"),
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
            "optimizer_types": [type(optimizer).__name__ for optimizer in self.optimizers],
            "schedulers": [schedule.scheduler.state_dict() for schedule in self.schedules],  # for stock models only
            "best": self.best_metric_results,
        }

    def resume_training(self, resume_state: dict[str, Any]) -> None:
        if resume_state.get("format", 0) > checkpoints.STATE_FORMAT:
            raise InputError(f"the training state has format {resume_state['format']}: it needs a newer crwkv_sr")
        types = [type(optimizer).__name__ for optimizer in self.optimizers]
        saved = resume_state.get("optimizer_types", types)
        if saved != types or len(resume_state["optimizers"]) != len(types):
            raise InputError(
                f"the run was trained with {', '.join(saved)} and cannot resume with {', '.join(types)}: "
                "start a new one from its weights, with path:pretrain_network_g"
            )
        for optimizer, moments in zip(self.optimizers, resume_state["optimizers"], strict=True):
            load_moments(optimizer, moments)
        self.best_metric_results, self.resumed_at = resume_state.get("best", {}), resume_state.get("iter", 0)
