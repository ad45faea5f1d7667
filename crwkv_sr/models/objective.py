"""What a run minimises: its losses, and those of its critic if it has one. docs/training.md lists the options."""

import inspect
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from basicsr.losses import build_loss
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torchvision.transforms.functional import gaussian_blur

from ..config import Options
from ..config.messages import blamed_on
from ..errors import InputError
from ..losses.vgg import sharing_maps
from .cases import check_fit

Figures = dict[str, Tensor]

_NAMES = {"pixel_opt": "l_pix", "fft_opt": "l_fft", "perceptual_opt": "l_percep", "gan_opt": "l_g_gan"}
_PURE = 1e-5  # from black or white: rounding, and less than a 16-bit level


class Losses(NamedTuple):
    generator: Figures
    critic: Figures
    verdicts: Figures  # the critic's mean outputs, for the log


def sharpened(images: Tensor, amount: float) -> Tensor:
    """An unsharp mask of σ = 1.3, which overshoots neither black nor white."""
    sharp = images + amount * (images - gaussian_blur(images, [7, 7], [1.3, 1.3]))
    return sharp.clamp(images.clamp(max=0), images.clamp(min=1))


def saturated(output: Tensor, target: Tensor) -> Tensor:
    """The output, with no error where it lies beyond a target of pure white or black."""
    beyond = ((target - 1).abs() < _PURE) & (output > 1) | (target.abs() < _PURE) & (output < 0)
    return torch.where(beyond, target, output)


def jittered(output: Tensor, target: Tensor, reach: int) -> tuple[Tensor, Tensor]:
    """Both images, `reach` pixels smaller, from one random corner. It is drawn on the device, anew at each replay."""
    if reach >= min(target.shape[2:]):
        raise InputError(f"train:jitter leaves nothing of patches of {list(target.shape[2:])}")
    for axis, start in zip((2, 3), torch.randint(reach, (2, 1), device=target.device), strict=True):
        kept = start + torch.arange(target.shape[axis] - reach, device=target.device)
        output, target = output.index_select(axis, kept), target.index_select(axis, kept)
    return output, target


class Objective:
    def __init__(self, train: Options, critic: nn.Module | None, device: torch.device, amp: torch.dtype | None) -> None:
        self.train, self.critic, self.device, self.amp = train, critic, device, amp
        sections = {name: (key, train[key]) for key, name in _NAMES.items()}
        for name, section in (train["losses"] or {}).items():
            if f"l_{name}" in (*_NAMES.values(), "l_style") or name.startswith("d_"):
                raise InputError(f"train:losses:{name} needs another name: the log has l_{name} for another loss")
            sections[f"l_{name}"] = f"losses:{name}", section
        self.criteria: dict[str, nn.Module] = {}
        for name, (key, section) in sections.items():
            if section:
                with blamed_on(f"train:{key}"):
                    self.criteria[name] = build_loss(section).to(device)
        if not self.criteria:
            raise InputError("train:pixel_opt is missing: there is no loss to train with")
        self.perceptual, self.gan = self.criteria.pop("l_percep", None), self.criteria.pop("l_g_gan", None)
        if self.gan is not None and "is_disc" not in inspect.signature(self.gan.forward).parameters:
            raise InputError(f"train:gan_opt must be a loss on a critic's verdict, such as GANLoss, not {self.gan}")
        self.gan_share = torch.ones((), device=device)

    def modules(self) -> list[nn.Module]:
        return [loss for loss in (*self.criteria.values(), self.perceptual, self.gan) if loss is not None]

    @torch.no_grad()
    def try_out(self, channels: int, sides: Iterable[int]) -> None:
        """See that the losses and the critic can take patches of these sizes. It leaves the critic as it was."""
        if self.critic is not None:
            self.critic.eval()
        for side in set(sides):
            patch = torch.full((2, channels, side, side), 0.5, device=self.device)
            with blamed_on(f"train's losses, on patches of {side} pixels"):
                self(patch, patch, 1)
        if self.critic is not None:
            self.critic.train()

    def move_to(self, iteration: int) -> None:
        """Set what depends on the iteration. This is no part of a recording."""
        if warmup := self.train["gan_warmup_iter"]:
            self.gan_share.fill_(min(max(iteration - self.train["net_d_init_iters"], 0) / warmup, 1))

    def __call__(self, output: Tensor, target: Tensor, share: float) -> Losses:
        """What a piece, which is this share of the batch, adds to each of the batch's figures."""
        check_fit(output, target, "datasets:train")
        if self.train["sharpen_gt"]:
            target = sharpened(target, self.train["sharpen_gt"])
        if self.train["saturate"]:
            output = saturated(output, target)
        own: Figures = {}
        for name, criterion in self.criteria.items():
            own |= _terms(name, criterion, output, target, share)
        if self.train["jitter"]:  # or the strides of VGG and the critic would leave their grid in the network
            output, target = jittered(output, target, self.train["jitter"])
        with sharing_maps():
            if self.perceptual is not None:
                # Not in float16, in which a style loss's sums overflow.
                with torch.autocast(self.device.type, torch.bfloat16, enabled=self.amp is torch.bfloat16):
                    own |= _terms("l_percep", self.perceptual, output, target, share)
            if self.critic is None:
                return Losses(own, {}, {})
            contest = self._contest(output, target)
        generator, critic, verdicts = ({name: x.mean() * share for name, x in part.items()} for part in contest)
        return Losses(own | generator, critic, verdicts)

    def _contest(self, output: Tensor, target: Tensor) -> Losses:
        """SRGAN's losses. Both sides learn from one verdict on the output, where BasicSR asks for it twice."""
        assert self.critic is not None and self.gan is not None
        with (
            blamed_on("network_d"),
            torch.autocast(self.device.type, self.amp, enabled=self.amp is not None),
            parametrize.cached(),
        ):
            fake, real = _widened(self.critic(output)), _widened(self.critic(target))
        with blamed_on("train:gan_opt"):
            return Losses(
                {"l_g_gan": self.gan_share * self.gan(fake, True, is_disc=False)},
                {"l_d_real": self.gan(real, True, is_disc=True), "l_d_fake": self.gan(fake, False, is_disc=True)},
                {"out_d_real": real, "out_d_fake": fake} if isinstance(real, Tensor) else {},
            )


def _terms(name: str, criterion: nn.Module, output: Tensor, target: Tensor, share: float) -> Figures:
    result = criterion(output, target)
    terms = zip((name, "l_style"), result, strict=True) if isinstance(result, tuple) else [(name, result)]
    weight = 1 if getattr(criterion, "reduction", None) == "sum" else share
    return {key: loss.float().mean() * weight for key, loss in terms if loss is not None}


def _widened(verdict: Any) -> Any:
    """In float32. A critic at several scales gives lists."""
    return verdict.float() if isinstance(verdict, Tensor) else [_widened(part) for part in verdict]
