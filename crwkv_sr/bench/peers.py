"""What we are measured against: optional pip packages, and anything named as `module:function`."""

import importlib.util
import pkgutil
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from crwkv_sr.bench import PEER_SLOTS
from crwkv_sr.errors import InputError

# spandrel's networks set these off, and they would land in the middle of the table.
warnings.filterwarnings("ignore", message="`torch.jit.script` is deprecated|torch.meshgrid: in an upcoming release")


@dataclass(frozen=True)
class Peer:
    """For an operator's slot, `function` has that operator's signature. For `denoise` and `sr` it builds a network."""

    slot: str
    name: str
    function: str
    package: str = ""  # the optional import that it needs
    arguments: tuple[Any, ...] = ()  # with which it builds a network

    def resolve(self) -> Callable[..., Any]:
        return pkgutil.resolve_name(self.function)

    def build(self) -> nn.Module:
        return self.resolve()(*self.arguments)

    @property
    def installed(self) -> bool:
        return not self.package or importlib.util.find_spec(self.package) is not None


def named_peer(text: str) -> Peer:
    """Read `SLOT=module:function`. The module may be installed or lie in the working directory."""
    slot, _, function = text.partition("=")
    module, _, attribute = function.partition(":")
    if slot not in PEER_SLOTS or not all(name.isidentifier() for name in f"{module}.{attribute}".split(".")):
        raise InputError(f"--peer {text}: expected SLOT=module:function, with SLOT one of {', '.join(PEER_SLOTS)}")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    # Only found here. It is imported in the child process, where a crash or a long build harms nothing.
    if importlib.util.find_spec(module.partition(".")[0]) is None:
        raise InputError(f"--peer {text}: no module named {module}")
    return Peer(slot, function, function)


def restormer() -> nn.Module:
    from spandrel_extra_arches.architectures.Restormer import Restormer

    return Restormer()


def nafnet() -> nn.Module:
    """The SIDD network of width 32."""
    from spandrel.architectures.NAFNet import NAFNet

    return NAFNet(width=32, enc_blk_nums=[2, 2, 4, 8], middle_blk_num=12, dec_blk_nums=[2, 2, 2, 2])


def swinir_light(upscale: int = 4) -> nn.Module:
    from spandrel.architectures.SwinIR import SwinIR

    network = SwinIR(upscale=upscale, embed_dim=60, window_size=8, mlp_ratio=2.0, upsampler="pixelshuffledirect")
    return _remembering(network, "calculate_mask")


def span(upscale: int = 4) -> nn.Module:
    """With each convolution's branches merged once. As spandrel has it, they are merged again in every call."""
    from spandrel.architectures.SPAN import SPAN

    network = SPAN(num_in_ch=3, num_out_ch=3, feature_channels=48, upscale=upscale)
    for name, module in list(network.named_modules()):
        if hasattr(module, "eval_conv"):
            module.update_params()
            network.set_submodule(name, module.eval_conv)
    return network


def realesr_general() -> nn.Module:
    """The network of Real-ESRGAN's `realesr-general-x4v3`."""
    from spandrel.architectures.Compact import Compact

    return Compact(num_feat=64, num_conv=32, upscale=4)


def scunet() -> nn.Module:
    """For inference only, since its table of relative positions is looked up once."""
    from spandrel.architectures.SCUNet import SCUNet

    return _remembering(SCUNet(), "generate_mask", "relative_embedding")


def _remembering(network: nn.Module, *methods: str) -> nn.Module:
    """These methods build a table that no image changes, in every call. Each is now built once, beside the weights."""

    def remembered(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
        @cache
        def placed(*arguments: Any, **options: Any) -> Tensor:
            table, weight = method(*arguments, **options), next(network.parameters())
            return table.to(weight if table.is_floating_point() else weight.device)

        # The compiler would look through the cache, and build the table in its graph.
        return torch.compiler.assume_constant_result(lambda *arguments, **options: placed(*arguments, **options))

    for module in network.modules():
        for name in methods:
            if hasattr(module, name):
                setattr(module, name, remembered(getattr(module, name)))
    return network


def fla_wkv6(r: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, u: Tensor) -> Tensor:
    """fla-core takes the log of the decay, -exp(w). It gets that ready-made, so the conversion is not on its clock."""
    from fla.ops.rwkv6 import chunk_rwkv6

    return chunk_rwkv6(r, k, v, log_decay, u, scale=1.0)[0]


RESTORMER = Peer("denoise", "Restormer", f"{__name__}:restormer", "spandrel_extra_arches")
NAFNET = Peer("denoise", "NAFNet-32", f"{__name__}:nafnet", "spandrel")
SWINIR = Peer("sr", "SwinIR-light", f"{__name__}:swinir_light", "spandrel")
FLA = Peer("wkv6", "fla-core", f"{__name__}:fla_wkv6", "fla")
SPAN = Peer("sr", "SPAN", f"{__name__}:span", "spandrel")
REALESR = Peer("sr", "realesr-general", f"{__name__}:realesr_general", "spandrel")
SCUNET = Peer("denoise", "SCUNet", f"{__name__}:scunet", "spandrel")
AT_X2 = tuple(replace(peer, slot="sr-x2", arguments=(2,)) for peer in (SPAN, SWINIR))

OF_PAPERS = (RESTORMER, NAFNET, SWINIR)  # what our papers' networks are set against
OF_BUNDLED = (SPAN, REALESR, NAFNET, SCUNET, *AT_X2)  # what people run in place of the bundled models
OF_RESTORE = (SPAN, NAFNET)  # the quickest of those
BUILT_IN = tuple(dict.fromkeys((*OF_PAPERS, *OF_BUNDLED, FLA)))
