"""SRModel with a modern training step, for any registered network."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from basicsr.archs import build_network
from basicsr.losses import build_loss
from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from ..archs import from_state
from ..checkpoints.foreign import rebuild
from ..checkpoints.loading import read_state
from ..config import Options
from ..config.messages import blamed_on
from ..errors import InputError
from ..layers import Block
from .checkpoints import logger
from .evaluation import check_fit
from .graphs import Replayed, Step
from .safe_model import SafeModel
from .scoring_model import ScoringModel

_LOSSES = {"pixel_opt": "l_pix", "fft_opt": "l_fft", "perceptual_opt": "l_percep"}
_GRAPHS = 256  # compiled graphs allowed: one for each kind of block, width and patch size


def _compiler_fault(device: torch.device) -> str | None:
    """Why torch.compile fails on a device, if it does: Triton or a C compiler is absent, or the card is too old."""
    try:
        torch.compile(lambda x: x * 2 + 1)(torch.ones(8, device=device))
    except Exception as error:
        return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
    return None


class RestorationModel(ScoringModel):
    """Mixed precision, clipping, accumulation, compilation, mixup and EMA; docs/training.md lists the options."""

    OWN_STEP = True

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
            state = read_state(weights)
            with blamed_on(weights):
                net = from_state(state)
        else:
            raise InputError("network_g is missing, and there is no path:pretrain_network_g to rebuild it from")
        if self.is_train and self.opt["train"]["channels_last"]:
            for parameter in net.parameters():
                if parameter.dim() == 4:
                    parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)
        return net

    def init_training_settings(self) -> None:
        train, path = self.opt["train"], self.opt["path"]
        net = self.get_bare_model(self.net_g.train())
        on_gpu = self.device.type == "cuda"

        self.ema_decay = train["ema_decay"]
        if self.ema_decay > 0:
            self.net_g_ema = self._new_network().to(self.device).eval().requires_grad_(False)
            self.net_g_ema.load_state_dict(net.state_dict())
            if path["resume_state"] is not None and path["pretrain_network_g"] is not None:
                self.load_network(self.net_g_ema, path["pretrain_network_g"], True, "params_ema")
            self.ema_pair: tuple[list[Tensor], list[Tensor]]
            self.ema_pair = list(self.net_g_ema.parameters()), list(net.parameters())
            self.buffer_owners = [
                pair for pair in zip(self.net_g_ema.modules(), net.modules(), strict=True) if pair[1]._buffers
            ]

        self.criteria = {}
        for key, name in _LOSSES.items():
            if train[key]:
                with blamed_on(f"train:{key}"):
                    self.criteria[name] = build_loss(train[key]).to(self.device)
        if not self.criteria:
            raise InputError("train:pixel_opt is missing: there is no loss to train with")

        amp = train["amp"]
        if amp == "auto":
            amp = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False) and "bfloat16"
        self.amp_dtype = getattr(torch, amp) if amp else None
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=amp == "float16")
        if self.amp_dtype is not None and isinstance(self.net_g, DataParallel):
            net.register_forward_pre_hook(self._pass_on_amp_dtype)
        self.setup_optimizers()
        self.setup_schedulers()
        self.trained = [p for group in self.optimizer_g.param_groups for p in group["params"]]

        if on_gpu if train["compile"] == "auto" else train["compile"]:
            self._compile(net, on_gpu)
        self.take_gradients: Step = self.forward_backward
        if train["cuda_graph"] and on_gpu and net is self.net_g:  # neither wrapper for several GPUs can be recorded
            self.take_gradients = Replayed(self.forward_backward, self.trained)

    def _pass_on_amp_dtype(self, *_: object) -> None:
        """DataParallel turns autocast on in its threads, but at the default type: float16, with no loss scaling."""
        if torch.is_autocast_enabled(self.device.type):
            torch.set_autocast_dtype(self.device.type, self.amp_dtype)  # type: ignore[arg-type]

    def _compile(self, net: nn.Module, on_gpu: bool) -> None:
        """Compile in place, so that keys keep their names. Blocks of one shape share one graph."""
        if isinstance(self.net_g, DataParallel):
            logger.warning("Not compiling: that needs one process for each GPU, as torchrun starts them.")
            return
        if on_gpu and (obstacle := _compiler_fault(self.device)):
            if self.opt["train"]["compile"] != "auto":
                raise InputError(f"train:compile cannot work here: {obstacle}")
            logger.warning(f"Not compiling: {obstacle}")
            return
        config = torch._dynamo.config
        config.recompile_limit = max(config.recompile_limit, _GRAPHS)
        config.accumulated_recompile_limit = max(config.accumulated_recompile_limit, 4 * _GRAPHS)
        blocks: list[nn.Module] = [module for module in net.modules() if isinstance(module, Block)]
        for module in blocks or [net]:
            module.compile(dynamic=False)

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

        losses = self.take_gradients(lq, gt)
        self.scaler.unscale_(self.optimizer_g)
        norm = nn.utils.get_total_norm([p.grad for p in self.trained if p.grad is not None])
        figures = losses | {"grad_norm": norm}
        read_figures = self._fetch(torch.stack(list(figures.values())))
        if train["grad_clip"]:
            nn.utils.clip_grads_with_norm_(self.trained, train["grad_clip"], norm)
        self.scaler.step(self.optimizer_g)
        self.scaler.update()

        self.log_dict = dict(zip(figures, read_figures(), strict=True))
        self._stop_if_not_finite(current_iter)
        if self.ema_decay > 0:
            # The decay rises to its setting, or a short run's average would be largely its random start.
            self.model_ema(min(self.ema_decay, (1 + current_iter) / (10 + current_iter)))

    def forward_backward(self, lq: Tensor, gt: Tensor) -> dict[str, Tensor]:
        """Leave the batch's gradients in `.grad` and return its losses. Nothing here waits for the device."""
        self.optimizer_g.zero_grad()
        pieces = list(zip(*(images.chunk(self.opt["train"]["accumulate"]) for images in (lq, gt)), strict=True))
        totals: dict[str, Tensor] = {}
        for index, (lq_piece, gt_piece) in enumerate(pieces, 1):
            defer = index < len(pieces) and isinstance(self.net_g, DistributedDataParallel)
            with self.net_g.no_sync() if defer else nullcontext():  # type: ignore[operator]
                with torch.autocast(self.device.type, self.amp_dtype, enabled=self.amp_dtype is not None):
                    output = self.net_g(lq_piece)
                losses = self._losses(output.float(), gt_piece, len(lq_piece) / len(lq))
                self.scaler.scale(torch.stack(list(losses.values())).sum()).backward()
            totals = {name: loss.detach() + totals.get(name, 0) for name, loss in losses.items()}
        return totals

    def _losses(self, output: Tensor, gt: Tensor, share: float) -> dict[str, Tensor]:
        """What a piece, which is this share of the batch, adds to each of the batch's losses."""
        check_fit(output, gt, "datasets:train")
        losses: dict[str, Tensor] = {}
        for name, criterion in self.criteria.items():
            result = criterion(output, gt)
            terms = zip((name, "l_style"), result, strict=True) if isinstance(result, tuple) else [(name, result)]
            weight = 1 if getattr(criterion, "reduction", None) == "sum" else share
            losses |= {key: loss.mean() * weight for key, loss in terms if loss is not None}
        return losses

    def _fetch(self, figures: Tensor) -> Callable[[], list[float]]:
        """Start copying the processes' mean to the host. Reading it later does not wait for work queued meanwhile."""
        if self.opt["dist"]:
            torch.distributed.all_reduce(figures)
            figures /= self.opt["world_size"]
        if not figures.is_cuda:
            return figures.tolist
        on_host, copied = figures.to("cpu", non_blocking=True), torch.cuda.Event()
        copied.record()

        def read() -> list[float]:
            copied.synchronize()
            return on_host.tolist()

        return read

    def _stop_if_not_finite(self, iteration: int) -> None:
        for name, value in self.log_dict.items():
            # Under float16 a gradient that overflows is routine: the scaler has skipped the step and backed off.
            if math.isfinite(value) or (
                name == "grad_norm" and self.scaler.is_enabled() and self.scaler.get_scale() > 1e-9
            ):
                continue
            if not (self.lq.isfinite().all() and self.gt.isfinite().all()):
                cause = "the batch itself holds NaN or infinity"
            else:
                cause = "try a lower train:optim_g:lr, train:warmup_iter or train:grad_clip"
                cause += ", or train:amp: bfloat16" if self.scaler.is_enabled() else ""
            raise InputError(f"{name} is {value} at iteration {iteration}, and nothing of that step is saved: {cause}")

    @torch.no_grad()
    def model_ema(self, decay: float = 0.999) -> None:
        torch._foreach_lerp_(*self.ema_pair, 1 - decay)
        for average, module in self.buffer_owners:  # running statistics are averages already
            average._buffers.update(module._buffers)

    def training_state(self) -> dict[str, Any]:
        return super().training_state() | {"scaler": self.scaler.state_dict()}

    def resume_training(self, resume_state: dict[str, Any]) -> None:
        super().resume_training(resume_state)
        if resume_state.get("scaler"):
            self.scaler.load_state_dict(resume_state["scaler"])
