"""SRModel with a modern training step, for any registered network."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from basicsr.archs import build_network
from torch import Tensor, nn
from torch.nn.parallel import DataParallel

from ..checkpoints.loading import rebuild
from ..config import Options
from ..config.checking import is_ours
from ..config.messages import blamed_on
from ..errors import InputError
from .compiling import compile_in_place
from .graphs import Replayed, fetching, known_to_replay
from .objective import Figures, Objective
from .safe_model import SafeModel
from .scoring_model import ScoringModel
from .updates import Average, Learner, average_over_processes


class RestorationModel(ScoringModel):
    """Mixed precision, clipping, accumulation, compilation, mixup, EMA and a critic: see docs/training.md."""

    OWN_STEP = True
    net_d: nn.Module | None = None

    def __init__(self, opt: Options) -> None:
        SafeModel.__init__(self, opt)  # not SRModel's, which cannot do without `network_g`
        path = opt["path"]
        weights = path["pretrain_network_g"]
        if not self.is_train and opt.get("network_g") is None:
            net = rebuild(weights, path["param_key_g"])
        else:
            net = self._new_network()
            if weights is not None:
                self.load_network(net, weights, path["strict_load_g"], path.get("param_key_g", "params"))
        self.net_g = self.model_to_device(net)
        self.print_network(self.net_g)
        if self.is_train:
            self.init_training_settings()

    def _new_network(self) -> nn.Module:
        if self.opt.get("network_g") is not None:
            with blamed_on("network_g"):
                net = build_network(self.opt["network_g"])
        elif (weights := self.opt["path"]["pretrain_network_g"]) is not None:
            net = rebuild(weights)
        else:
            raise InputError("network_g is missing, and there is no path:pretrain_network_g to rebuild it from")
        if self.is_train and self.opt["train"]["channels_last"]:
            for parameter in net.parameters():
                if parameter.dim() == 4:
                    parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)
        return net

    def model_to_device(self, net: nn.Module) -> nn.Module:
        """Our step reduces its own gradients, as DistributedDataParallel cannot be recorded. Another's needs it."""
        if self.opt["dist"] and type(self).optimize_parameters is RestorationModel.optimize_parameters:
            return net.to(self.device)
        return super().model_to_device(net)

    def init_training_settings(self) -> None:
        train, path = self.opt["train"], self.opt["path"]
        net = self.get_bare_model(self.net_g.train())
        on_gpu = self.device.type == "cuda"
        self.net_d = self._new_critic()
        self._from_first_process(nn.Module.parameters)
        self._from_first_process(nn.Module.buffers)

        self.ema_decay = train["ema_decay"]
        if self.ema_decay > 0:
            self.net_g_ema = self._new_network().to(self.device).eval().requires_grad_(False)
            self.net_g_ema.load_state_dict(net.state_dict())
            if path["resume_state"] is not None and path["pretrain_network_g"] is not None:
                self.load_network(self.net_g_ema, path["pretrain_network_g"], True, "params_ema")
            self.average = Average(self.net_g_ema, net)

        amp = train["amp"]
        if amp == "auto":
            amp = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False) and "bfloat16"
        self.amp_dtype = getattr(torch, amp) if amp else None
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=amp == "float16")
        if self.amp_dtype is not None and isinstance(self.net_g, DataParallel):
            net.register_forward_pre_hook(self._pass_on_amp_dtype)
        self.objective = Objective(train, self.net_d, self.device, self.amp_dtype)
        self.setup_optimizers()
        self.setup_schedulers()
        self.learners = [Learner(self.optimizer_g)] + ([] if self.net_d is None else [Learner(self.optimizer_d)])
        self.skip, self.ema_share = (torch.zeros((), device=self.device) for _ in range(2))

        if on_gpu if train["compile"] == "auto" else train["compile"]:
            compiled = self.net_g if isinstance(self.net_g, DataParallel) else net
            compile_in_place(compiled, self.device if on_gpu else None, required=train["compile"] != "auto")
        if on_gpu and self._wants_graphs():
            self._replay_stages()

    def _new_critic(self) -> nn.Module | None:
        if self.opt.get("network_d") is None:
            return None
        with blamed_on("network_d"):
            net = build_network(self.opt["network_d"])
        path = self.opt["path"]
        if weights := path.get("pretrain_network_d"):
            self.load_network(net, weights, path.get("strict_load_d", True), path.get("param_key_d", "params"))
        self.print_network(net)
        return net.to(self.device).train()

    def setup_optimizers(self) -> None:
        super().setup_optimizers()
        if self.net_d is not None:
            settings = dict(self.opt["train"]["optim_d"])
            trained = [p for p in self.net_d.parameters() if p.requires_grad]
            self.optimizer_d = self.get_optimizer(settings.pop("type"), trained, **settings)
            self.optimizers.append(self.optimizer_d)

    def _from_first_process(self, tensors_of: Callable[[nn.Module], Iterator[Tensor]]) -> None:
        if self.opt["dist"]:
            for tensor in tensors_of(nn.ModuleList(net for net in (self.net_g, self.net_d) if net is not None)):
                torch.distributed.broadcast(shared := tensor.detach().contiguous(), 0)
                tensor.detach().copy_(shared)

    def _wants_graphs(self) -> bool:
        if self.net_g is not self.get_bare_model(self.net_g):  # neither of torch's wrappers for several GPUs records
            return False
        if (wanted := self.opt["train"]["cuda_graph"]) != "auto":
            return wanted
        parts = [self.net_g, self.net_d, *self.objective.modules()]
        return is_ours(type(self)) and all(known_to_replay(part) for part in parts if part is not None)

    def _replay_stages(self) -> None:
        stages = ["forward_backward", "clip"] + ["update"] * all(learner.recordable for learner in self.learners)
        for name in stages:
            setattr(self, name, Replayed(getattr(self, name)))

    def _pass_on_amp_dtype(self, *_: object) -> None:
        """DataParallel turns autocast on in its threads, but at the default type: float16, with no loss scaling."""
        if torch.is_autocast_enabled(self.device.type):
            torch.set_autocast_dtype(self.device.type, self.amp_dtype)  # type: ignore[arg-type]

    def feed_data(self, data: dict[str, Any]) -> None:
        self.lq = self._to_device(data["lq"])
        if "gt" in data:
            self.gt = self._to_device(data["gt"])

    def _to_device(self, images: Tensor) -> Tensor:
        images = images.to(self.device, non_blocking=True)
        if self.is_train and self.opt["train"]["channels_last"]:
            images = images.contiguous(memory_format=torch.channels_last)
        return images / 255 if images.dtype == torch.uint8 else images

    def optimize_parameters(self, current_iter: int) -> None:
        train = self.opt["train"]
        lq, gt = self.lq, self.gt
        if train["mixup"]:
            weight = float(np.random.beta(train["mixup"], train["mixup"]))
            if np.random.random() < train["mixup_share"]:
                lq, gt = (images.lerp(images.roll(1, 0), weight) for images in (lq, gt))  # a batch is in random order

        generator_learns = current_iter > train["net_d_init_iters"] and current_iter % train["net_d_iters"] == 0
        self.objective.move_to(current_iter)
        for learner in self.learners:
            learner.load_rates()
        # The decay rises to its setting, or a short run's average would be largely its random start.
        self.ema_share.fill_(1 - min(self.ema_decay, (1 + current_iter) / (10 + current_iter)))

        names, figures = self.forward_backward(lq, gt, generator_learns)
        if self.opt["dist"]:
            for flat in (*(flat for learner in self._learning(generator_learns) for flat in learner.flats), figures):
                average_over_processes(flat)
        read_figures = fetching(self.clip(figures, generator_learns))
        self.update(generator_learns)  # the device is busy with this while the host goes on to the next batch
        norms = ["grad_norm"] * generator_learns + ["grad_norm_d"] * (self.net_d is not None)
        self.log_dict = dict(zip([*names, *norms], read_figures(), strict=True))
        self._stop_if_not_finite(current_iter)

    def _learning(self, generator_learns: bool) -> list[Learner]:
        return self.learners if generator_learns else self.learners[1:]

    # The three stages of a step, which `cuda_graph` records: none waits for the device, or keeps any state in Python.

    def forward_backward(self, lq: Tensor, gt: Tensor, generator_learns: bool = True) -> tuple[list[str], Tensor]:
        """Leave the batch's gradients in `.grad`, and return the names and the values of its figures."""
        learners = self._learning(generator_learns)
        for learner in learners:
            learner.optimizer.zero_grad()
        pieces = zip(*(images.chunk(self.opt["train"]["accumulate"]) for images in (lq, gt)), strict=True)
        parts = [self._backward(given, target, len(given) / len(lq), generator_learns) for given, target in pieces]
        for learner in learners:
            learner.gather()
        return list(parts[0]), torch.stack([x for part in parts for x in part.values()]).view(len(parts), -1).sum(0)

    def _backward(self, lq: Tensor, gt: Tensor, share: float, generator_learns: bool) -> Figures:
        autocast = torch.autocast(self.device.type, self.amp_dtype, enabled=self.amp_dtype is not None)
        with autocast, torch.set_grad_enabled(generator_learns):
            output = self.net_g(lq).float()
        # Cut here, the generator's losses reach no weight of the critic, and the critic's none of the generator.
        judged = output.detach().requires_grad_(generator_learns)
        losses = self.objective(judged, gt, share)
        if losses.critic:
            self._total(losses.critic).backward(inputs=self.learners[1].parameters, retain_graph=generator_learns)
        if generator_learns:
            output.backward(torch.autograd.grad(self._total(losses.generator), judged))
        return {name: figure.detach() for part in losses for name, figure in part.items()}

    def _total(self, losses: Figures) -> Tensor:
        return self.scaler.scale(torch.stack(list(losses.values())).sum())

    def clip(self, figures: Tensor, generator_learns: bool) -> Tensor:
        """Return the figures with the gradients' norms added. Unless all are finite, `update` will change nothing."""
        learners = self._learning(generator_learns)
        for learner in learners:
            self.scaler.unscale_(learner.optimizer)
        self.scaler.update()
        norms = torch.stack([nn.utils.get_total_norm(learner.flats) for learner in learners])
        if generator_learns and (largest := self.opt["train"]["grad_clip"]):
            torch._foreach_mul_(learners[0].flats, (largest / (norms[0] + 1e-6)).clamp(max=1))
        figures = torch.cat([figures, norms])
        self.skip.copy_(~figures.isfinite().all())
        return figures

    def update(self, generator_learns: bool) -> None:
        """Take the optimisers' steps, and move the average."""
        for learner in self._learning(generator_learns):
            learner.step(self.skip)
        if generator_learns and self.ema_decay > 0:
            self.average.move(self.ema_share * (1 - self.skip))

    def _stop_if_not_finite(self, iteration: int) -> None:
        for name, value in self.log_dict.items():
            # Under float16 a gradient that overflows is routine: the scaler has skipped the step and backed off.
            if math.isfinite(value) or (
                name.startswith("grad_norm") and self.scaler.is_enabled() and self.scaler.get_scale() > 1e-9
            ):
                continue
            if not (self.lq.isfinite().all() and self.gt.isfinite().all()):
                cause = "the batch itself holds NaN or infinity"
            else:
                cause = "try a lower train:optim_g:lr, train:warmup_iter or train:grad_clip"
                cause += ", or train:amp: bfloat16" if self.scaler.is_enabled() else ""
            raise InputError(f"{name} is {value} at iteration {iteration}, and nothing of that step is saved: {cause}")

    def model_ema(self, decay: float = 0.999) -> None:
        """BasicSR's name, for a subclass with a step of its own."""
        self.average.move(self.ema_share.fill_(1 - decay))

    def dist_validation(self, dataloader: Any, current_iter: Any, tb_logger: Any, save_img: bool) -> None:
        self._from_first_process(nn.Module.buffers)  # each has its own running statistics, and the first's are saved
        super().dist_validation(dataloader, current_iter, tb_logger, save_img)

    def save(self, epoch: int, current_iter: int) -> None:
        if self.net_d is not None:
            self.save_network(self.net_d, "net_d", current_iter)
        super().save(epoch, current_iter)

    def training_state(self) -> dict[str, Any]:
        return super().training_state() | {"scaler": self.scaler.state_dict()}

    def resume_training(self, resume_state: dict[str, Any]) -> None:
        super().resume_training(resume_state)
        if resume_state.get("scaler"):
            self.scaler.load_state_dict(resume_state["scaler"])
