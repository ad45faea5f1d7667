"""Which rows a run takes, group by group. Ours comes first in each piece of work, and its peers follow."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from crwkv_sr.archs import CRWKV, OmniRWKVSR
from crwkv_sr.bench import commands, networks, operators, steps
from crwkv_sr.bench.networks import Build, Images
from crwkv_sr.bench.operators import BACKWARD, BOTH, FORWARD, Scan
from crwkv_sr.bench.peers import BUILT_IN, FLA, NAFNET, OF_BUNDLED, OF_PAPERS, Peer
from crwkv_sr.bench.recipes import DENOISE_RECIPE, PAPER_RECIPES, SMALL_RECIPES, SR_RECIPE, batch_of
from crwkv_sr.bench.rows import ADDITION, COPY, IMPORT, MACHINE, MATRIX_PRODUCT, OURS, UNFUSED, Case, Settings, name_of
from crwkv_sr.checkpoints.bundled import BUNDLED

NEED_BASICSR = ("training", "recipes", "paper")
_IN_BFLOAT16_TOO = {"cpu": ("inference",), "cuda": ("bi_wkv", "wkv6", "inference", "training", "recipes", "large")}
_LAYOUTS = {"NCHW": False, "channels-last": True}

BI_WKV_LONG = Scan("bi_wkv", 1, 2**20, 48)
BI_WKV_IMAGE = Scan("bi_wkv", 1, 512**2, 48)
BI_WKV_WARPS = Scan("bi_wkv", 1, 512**2, 64)  # for CUDA peers that need whole warps of channels
BI_WKV_BATCH = Scan("bi_wkv", 4, 128**2, 48)
WKV6_LONG = Scan("wkv6", 1, 2**20, 96)
WKV6_IMAGE = Scan("wkv6", 1, 2**18, 96)
WKV6_BATCH = Scan("wkv6", 16, 48**2, 96)
PICTURES = Images(1, 128, 128), Images(1, 256, 256), Images(1, 360, 488)


@dataclass(frozen=True)
class Task:
    """One of our networks at its paper's size, the inputs that it is measured on, and its bundled models."""

    name: str
    slot: str
    build: Build
    recipe: str
    model: str  # how the names of the bundled ones start
    usual: Images
    tenfold: Images
    large: Images

    @property
    def inference(self) -> str:
        return f"{self.name} inference"

    @property
    def restoring(self) -> str:
        return f"restore with {self.model}"


DENOISE = Task(
    "CRWKV", "denoise", CRWKV, DENOISE_RECIPE, "denoise",
    Images(1, 256, 256), Images(1, 640, 1024), Images(1, 1024, 1024),
)  # fmt: skip
SR = Task(
    "OmniRWKVSR x4", "sr", OmniRWKVSR, SR_RECIPE, "sr-x4",
    Images(1, 128, 128, 4), Images(1, 320, 512, 4), Images(1, 512, 512, 4),
)  # fmt: skip


class Plan:
    """`chosen` says that the user named the precision. If not, `bfloat16` says whether the device is built for it."""

    def __init__(self, settings: Settings, peers: Sequence[Peer], *, chosen: bool = False, bfloat16: bool = False):
        self.settings, self.peers, self.chosen, self.bfloat16 = settings, peers, chosen, bfloat16 and not chosen

    def cases(self, groups: Sequence[str]) -> list[Case]:
        """In each precision, the machine's limits and then each group. A case that two groups share is taken once."""
        again = [group for group in groups if self.bfloat16 and group in _IN_BFLOAT16_TOO[self.settings.device.type]]
        cases = []
        for dtype, names in (self.settings.dtype, groups), (torch.bfloat16, again):
            for group in ["machine", *names] if names else []:
                cases += [_typed(case, dtype) for case in getattr(self, group)()]
        return list(dict.fromkeys(cases))

    def machine(self) -> Iterator[Case]:
        yield Case(MACHINE, COPY, operators.copy)
        yield Case(MACHINE, MATRIX_PRODUCT, operators.matrix_product)

    def bi_wkv(self) -> Iterator[Case]:
        if self.settings.on_gpu:
            yield from self._scan(BI_WKV_LONG, with_peers=False)  # past the token limits that CUDA peers compile in
            yield from self._scan(BI_WKV_IMAGE)
            yield from self._scan(BI_WKV_WARPS)
        else:
            yield from self._scan(BI_WKV_LONG)
        yield from self._scan(BI_WKV_BATCH)

    def wkv6(self) -> Iterator[Case]:
        # The long shape is first because fla-core autotunes once, at the first shape that it meets.
        yield from self._scan(WKV6_LONG if self.settings.on_gpu else WKV6_IMAGE)
        yield from self._scan(WKV6_BATCH)

    def inference(self) -> Iterator[Case]:
        for task in (DENOISE, SR):
            yield from self._inference(task, task.usual, self._peers(task.slot), count_flops=True)

    def bundled(self) -> Iterator[Case]:
        """On a CPU ours has its default settings. A GPU's default is bfloat16, so there both sides have one type."""
        precision = name_of(self.settings.dtype) if self.chosen or self.settings.on_gpu else "auto"
        for task in (SR, DENOISE):
            for images in [PICTURES[0].small] if self.settings.quick else PICTURES:
                point = partial(Case, f"{task.restoring} {images}", curve=(task.restoring, images.pixels))
                for model in (name for name in BUNDLED if name.startswith(task.model)):
                    restoring = partial(networks.restoring, model, images, precision)
                    yield point(model, restoring, f"precision {precision}", ours=True)
                for peer in self._peers(task.slot, OF_BUNDLED):
                    yield point(
                        peer.name, partial(networks.inference, peer.build, images, channels_last=True), "channels-last"
                    )

    def training(self) -> Iterator[Case]:
        """Every network takes the step of our paper's recipe, less the CUDA graph, which a peer might not fit."""
        eager = "train:compile=false", "train:cuda_graph=false"
        for task in (DENOISE, SR):
            batch = batch_of(task.recipe)
            images = self._sized(batch if self.settings.on_gpu else Images(1, 64, 64, batch.scale))
            work, step = f"{task.name} training step {images}", partial(steps.training_step, task.recipe, images)
            yield Case(work, OURS, partial(step, overrides=eager), ours=True)
            for peer in self._peers(task.slot):
                for layout, channels_last in _LAYOUTS.items():
                    overrides = *eager, f"train:channels_last={channels_last}"
                    yield Case(work, peer.name, partial(step, overrides=overrides, build=peer.build), layout)

    def recipes(self) -> Iterator[Case]:
        for name in PAPER_RECIPES if self.settings.on_gpu else SMALL_RECIPES:
            work, images = f"training step of {name}", self._sized(batch_of(name))
            if not self.settings.on_gpu:
                yield Case(work, OURS, partial(steps.fusion, name, images), "in turns", ours=True)
                continue
            step = partial(steps.training_step, name, images)
            yield Case(work, OURS, step, ours=True)
            yield Case(work, UNFUSED, partial(step, fused=False, overrides=["train:compile=false"]))
            yield Case(work, f"{UNFUSED} and compiled", partial(step, fused=False, overrides=["train:compile=true"]))

    def scaling(self) -> Iterator[Case]:
        """On a CPU the peers take minutes at ten times the pixels, so they stop at the usual size."""
        for task in (DENOISE, SR):
            peers = self._peers(task.slot)
            quarter = replace(task.usual, height=task.usual.height // 2, width=task.usual.width // 2)
            yield from self._inference(task, quarter, peers)
            yield from self._inference(task, task.usual, peers)
            yield from self._inference(task, task.tenfold, peers if self.settings.on_gpu else [])

    def start(self) -> Iterator[Case]:
        work = f"crwkv-sr restore --model {SR.model} {Images(1, commands.SMALL_SIDE, commands.SMALL_SIDE)}"
        command, restoring = partial(Case, work, starts_process=True), partial(commands.restoring, SR.model)
        yield command("kernels compiled", partial(restoring, compiled=True), ours=True)
        yield command("no kernels compiled yet", partial(restoring, compiled=False), ours=True)
        yield command(IMPORT, commands.importing_torch)

    def large(self) -> Iterator[Case]:
        for task in (DENOISE, SR):
            yield from self._inference(task, task.large, [peer for peer in self._peers(task.slot) if peer != NAFNET])

    def paper(self) -> Iterator[Case]:
        training = partial(commands.training, SR_RECIPE)
        yield Case(f"crwkv-sr train -opt {SR_RECIPE}", OURS, training, ours=True, starts_process=True)

    def _peers(self, slot: str, wanted: Sequence[Peer] = OF_PAPERS) -> list[Peer]:
        """Those that the user named, and the `wanted` among the built-in ones."""
        wanted = [*wanted, FLA] if self.settings.on_gpu else wanted
        return [peer for peer in self.peers if peer.slot == slot and (peer in wanted or peer not in BUILT_IN)]

    def _sized(self, images: Images) -> Images:
        if not self.settings.quick:
            return images
        return Images(1, max(16, images.height // 8), max(16, images.width // 8), images.scale)

    def _scan(self, shape: Scan, with_peers: bool = True) -> Iterator[Case]:
        if self.settings.quick:
            shape = replace(shape, tokens=shape.tokens // 64)
        for passes in (FORWARD, BACKWARD, BOTH) if self.settings.on_gpu else (FORWARD, BACKWARD):
            work, scan = shape.work(passes), partial(operators.scan, shape, passes)
            yield Case(work, OURS, scan, ours=True)
            if passes == FORWARD:
                yield Case(work, ADDITION, partial(operators.addition, shape))
                if shape.batch > 1:
                    yield Case(work, "plain torch", partial(scan, backend="torch"))
            for peer in self._peers(shape.operator) if with_peers else []:
                yield Case(work, peer.name, partial(scan, peer=peer))

    def _inference(
        self, task: Task, images: Images, peers: Sequence[Peer], count_flops: bool = False
    ) -> Iterator[Case]:
        """Ours runs as `restore` calls it. Each peer runs in both memory formats, and its better one counts."""
        images = self._sized(images)
        point = partial(Case, f"{task.inference} {images}", curve=(task.inference, images.pixels))
        measure = partial(networks.inference, count_flops=count_flops)
        yield point(OURS, partial(measure, task.build, images, autocast=True), ours=True)
        for peer in peers:
            for layout, channels_last in _LAYOUTS.items():
                yield point(peer.name, partial(measure, peer.build, images, channels_last=channels_last), layout)


def _typed(case: Case, dtype: torch.dtype) -> Case:
    """The precision joins the work's name, except for a whole command, which chooses its own."""
    if case.starts_process:
        return case
    curve = case.curve and (f"{case.curve[0]}, {name_of(dtype)}", case.curve[1])
    return replace(case, work=f"{case.work}, {name_of(dtype)}", curve=curve, dtype=dtype)
