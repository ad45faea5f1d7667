"""Lets spandrel's `ModelLoader` detect and run checkpoints of both networks. Call `install()` first."""

from spandrel import MAIN_REGISTRY, Architecture, ArchRegistry, ArchSupport, ImageModelDescriptor, StateDict

from crwkv_sr.archs import CRWKV, OmniRWKVSR, from_state
from crwkv_sr.archs.rebuild import describe
from crwkv_sr.archs.release_layout import convert_release
from crwkv_sr.inference.restoring import Network


class _Architecture(Architecture[Network]):
    def __init__(self, network_class: type[Network]) -> None:
        def detect(state: StateDict) -> bool:
            try:
                return describe(convert_release(state))[0] is network_class
            except (ArithmeticError, LookupError, ValueError):  # some other network, which may share a few names
                return False

        super().__init__(id=network_class.__name__, detect=detect)

    def load(self, state_dict: StateDict) -> ImageModelDescriptor[Network]:
        net = from_state(state_dict).eval()
        return ImageModelDescriptor(
            net,
            net.state_dict(),
            architecture=self,
            purpose="Restoration" if net.upscale == 1 else "SR",
            tags=[f"{net.stem.out_channels}dim"],
            supports_half=True,
            supports_bfloat16=True,
            scale=net.upscale,
            input_channels=net.in_channels,
            output_channels=net.out_channels,
        )


def install(registry: ArchRegistry = MAIN_REGISTRY) -> None:
    """Add both networks to a spandrel registry. Safe to repeat."""
    supports = (ArchSupport.from_architecture(_Architecture(network)) for network in (CRWKV, OmniRWKVSR))
    registry.add(*supports, ignore_duplicates=True)
