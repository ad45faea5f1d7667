"""Measurements of the step that `crwkv-sr train` runs: `RestorationModel`'s, under a recipe's options."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import count
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from crwkv_sr import ops
from crwkv_sr.bench.networks import Build, Form, Images, measure_network, photo
from crwkv_sr.bench.rows import Figures, Settings, name_of
from crwkv_sr.bench.timing import UNRECORDED_CALLS, in_turns


class Trainer:
    """A recipe's model on the run's device and in its precision. `build` gives another network than the recipe's."""

    def __init__(self, recipe: str, settings: Settings, overrides: Sequence[str] = (), build: Build | None = None):
        from crwkv_sr.models import RestorationModel  # these need BasicSR, unlike the rest of the benchmark
        from crwkv_sr.training.options import read_options

        amp = "false" if settings.dtype == torch.float32 else name_of(settings.dtype)
        overrides = [*overrides, f"num_gpu={int(settings.on_gpu)}", f"train:amp={amp}"]
        with ExitStack() as stack:
            overrides += [] if build is None else [f"network_g={{type: {stack.enter_context(_registered(build))}}}"]
            opt = read_options(recipe, is_train=True, overrides=overrides)
            self.model: Any = RestorationModel(opt | {"dist": False, "rank": 0, "world_size": 1})
        self.iterations, self.on_gpu = count(1), settings.on_gpu
        torch.backends.cudnn.benchmark = True  # as in the training loop

    def step(self, images: Images) -> Callable[[], None]:
        """On one batch of 8-bit patches, as the loader hands them over."""
        height, width = images.scale * images.height, images.scale * images.width
        strip = torch.from_numpy(photo(height, images.batch * width)).permute(2, 0, 1)
        gt = torch.stack(strip.chunk(images.batch, 2))
        lq = F.avg_pool2d(gt.float(), images.scale)
        batch = {"gt": gt, "lq": (lq + 5 * torch.randn_like(lq)).clamp(0, 255).byte()}
        batch = {key: x.pin_memory() if self.on_gpu else x for key, x in batch.items()}

        def call() -> None:
            iteration = next(self.iterations)
            self.model.update_learning_rate(iteration)
            self.model.feed_data(batch)
            self.model.optimize_parameters(iteration)

        for _ in range(UNRECORDED_CALLS if self.on_gpu else 0):
            call()
        return call


def options_for(form: Form) -> list[str]:
    switches = {"compile": form.compiled, "cuda_graph": form.replayed, "channels_last": form.channels_last}
    return [f"train:{key}={value}" for key, value in switches.items()]


@contextmanager
def _registered(build: Build) -> Iterator[str]:
    """The name under which an option file finds the network, for as long as this lasts."""
    from basicsr.utils.registry import ARCH_REGISTRY

    def measured() -> nn.Module:
        return build()

    ARCH_REGISTRY.register(measured)
    try:
        yield measured.__name__
    finally:
        del ARCH_REGISTRY._obj_map[measured.__name__]


def training_step(
    recipe: str,
    images: Images,
    settings: Settings,
    *,
    overrides: Sequence[str] = (),
    build: Build | None = None,
    fused: bool = True,
) -> Figures:
    with nullcontext() if fused else ops.unfused():
        trainer = Trainer(recipe, settings, overrides, build)
        return measure_network(trainer.model.net_g, trainer.step, images, settings)


def fusion(recipe: str, images: Images, settings: Settings) -> Figures:
    """How much faster fusion makes a training step on a CPU."""
    step = Trainer(recipe, settings).step(images)
    return in_turns(step, ops.unfused()(step), settings.quick)
