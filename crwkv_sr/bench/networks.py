"""Measurements of inference: a network on its own, through `crwkv_sr.restore`, and exported."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import crwkv_sr
from crwkv_sr.bench.rows import Figures, Settings, name_of
from crwkv_sr.bench.timing import UNRECORDED_CALLS, measure, recorded
from crwkv_sr.checkpoints.foreign import for_any_image

Build = Callable[[], nn.Module]
WARM_UP_SIDE = 64


@dataclass(frozen=True)
class Images:
    """A batch of inputs, and how many times larger the outputs are."""

    batch: int
    height: int
    width: int
    scale: int = 1

    def __str__(self) -> str:
        return f"{self.batch}x{self.height}x{self.width}"

    @property
    def pixels(self) -> int:
        return self.height * self.width

    @property
    def small(self) -> "Images":
        return replace(self, height=min(self.height, WARM_UP_SIDE), width=min(self.width, WARM_UP_SIDE))


@dataclass(frozen=True)
class Form:
    """How a network is run. Without `autocast`, its weights are converted for half precision, which spares casts."""

    autocast: bool = False
    channels_last: bool = False
    compiled: bool = False
    replayed: bool = False  # as a CUDA graph

    @property
    def name(self) -> str:
        layout = "channels-last" if self.channels_last else "" if self.autocast else "NCHW"
        return ", ".join(filter(None, ["compiled" if self.compiled else layout, "replayed" * self.replayed]))

    @property
    def layout(self) -> torch.memory_format:
        return torch.channels_last if self.channels_last else torch.contiguous_format

    def stored(self, settings: Settings) -> torch.dtype:
        return torch.float32 if self.autocast else settings.dtype

    def built(self, build: Build, settings: Settings) -> nn.Module:
        return build().eval().to(settings.device, self.stored(settings), memory_format=self.layout)  # type: ignore[call-overload]


def bundled(model: str) -> nn.Module:
    return crwkv_sr.load(model, "cpu")


def photo(height: int, width: int) -> np.ndarray:
    """uint8 [height, width, 3], from scikit-image's photo of a cup of coffee, which is mirrored where it ends."""
    from skimage.data import coffee

    return np.pad(coffee(), ((0, height), (0, width), (0, 0)), "symmetric")[:height, :width].copy()


def measure_network(
    network: nn.Module, prepare: Callable[[Images], Callable[[], object]], images: Images, settings: Settings
) -> Figures:
    """On a CPU a small input goes first, so that loading the code counts towards neither time nor memory."""
    if not settings.on_gpu:
        prepare(images.small)()
    parameters = sum(parameter.numel() for parameter in network.parameters())
    return replace(measure(prepare(images), settings), parameters=parameters)


def _batch(images: Images) -> torch.Tensor:
    """A real photo, as the time of our scans depends a little on their decays."""
    return torch.from_numpy(photo(images.height, images.width)).permute(2, 0, 1).repeat(images.batch, 1, 1, 1) / 255


def inference(build: Build, images: Images, form: Form, settings: Settings, *, count_flops: bool = False) -> Figures:
    network, stored = form.built(build, settings), form.stored(settings)
    forward: Callable[..., object] = network
    if form.compiled:
        torch.compiler.reset()  # one process takes many rows, and the compiler gives up on code that it sees too often
        forward = torch.compile(network, dynamic=False)
    if stored != settings.dtype:
        forward = torch.autocast(settings.device.type, settings.dtype, cache_enabled=False)(forward)

    def prepare(images: Images) -> Callable[[], object]:
        batch = _batch(images).to(settings.device, stored).contiguous(memory_format=form.layout)
        call = partial(torch.inference_mode()(forward), batch)
        return recorded(call) if form.replayed else call

    figures = measure_network(network, prepare, images, settings)
    if form.replayed:  # a graph's memory is taken when it is recorded
        figures = replace(figures, peak_bytes=None)
    return replace(figures, flops=_flops(build(), images)) if count_flops else figures


@torch.no_grad()
def _flops(network: nn.Module, images: Images) -> int | None:
    """Of matrix products and convolutions, two for each multiply-add. None if shapes alone cannot run the network."""
    with suppress(RuntimeError), FlopCounterMode(display=False) as counter:
        network.eval().to("meta")(torch.empty(images.batch, 3, images.height, images.width, device="meta"))
        return counter.get_total_flops()
    return None


def restoring(build: Build, images: Images, form: Form, settings: Settings) -> Figures:
    """From 8-bit pixels to 8-bit pixels, with the model already loaded."""
    network = for_any_image(form.built(build, settings))

    def prepare(images: Images) -> Callable[[], object]:
        call = partial(crwkv_sr.restore, network, photo(images.height, images.width), precision=name_of(settings.dtype))
        for _ in range(UNRECORDED_CALLS if settings.on_gpu else 0):
            call()
        return call

    return measure_network(network, prepare, images, settings)


def exported(build: Build, images: Images, settings: Settings) -> Figures:
    """In ONNX Runtime, whose arena keeps freed memory."""
    import onnxruntime

    from crwkv_sr.export.onnx_model import to_onnx

    network, options = build(), onnxruntime.SessionOptions()
    options.intra_op_num_threads = settings.threads
    with warnings.catch_warnings(action="ignore"):
        content = to_onnx(network).SerializeToString()
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    return measure_network(
        network, lambda at: partial(session.run, None, {"image": _batch(at).numpy()}), images, settings
    )
