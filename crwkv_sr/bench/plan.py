"""Which rows a run takes, group by group. Ours comes first in each piece of work, and its peers follow."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from crwkv_sr.archs import CRWKV, OmniRWKVSR
from crwkv_sr.bench import networks, operators
from crwkv_sr.bench.networks import Build, Images
from crwkv_sr.bench.operators import BACKWARD, BOTH, FORWARD, Scan
from crwkv_sr.bench.peers import FLA, NAFNET, Peer
from crwkv_sr.bench.recipes import PAPER_RECIPE, SMALL_RECIPES, read_recipe
from crwkv_sr.bench.rows import COPY, MACHINE, MATRIX_PRODUCT, OURS, Case, Figures, Settings

ADDITION, UNFUSED, EAGER = "one tensor addition", "unfused", "not compiled"
FIRST_START, SECOND_START = "first start of a process", "second start of a process"

BI_WKV_LONG = Scan("bi_wkv", 1, 2**20, 48)
BI_WKV_IMAGE = Scan("bi_wkv", 1, 512**2, 48)
BI_WKV_WARPS = Scan("bi_wkv", 1, 512**2, 64)  # for CUDA peers that need whole warps of channels
BI_WKV_BATCH = Scan("bi_wkv", 4, 128**2, 48)
WKV6_LONG = Scan("wkv6", 1, 2**20, 96)
WKV6_IMAGE = Scan("wkv6", 1, 2**18, 96)
WKV6_BATCH = Scan("wkv6", 16, 48**2, 96)


@dataclass(frozen=True)
class Task:
    """One of our networks at its paper's size, and the inputs that it is measured on."""

    name: str
    slot: str
    build: Build
    usual: Images
    tenfold: Images
    batch: Images  # its paper's training batch

    def inference(self, images: Images) -> str:
        return f"{self.name} inference {images}"


DENOISE = Task("CRWKV", "denoise", CRWKV, Images(1, 256, 256), Images(1, 640, 1024), Images(4, 128, 128))
SR = Task("OmniRWKVSR x4", "sr", OmniRWKVSR, Images(1, 128, 128, 4), Images(1, 320, 512, 4), Images(16, 48, 48, 4))
LARGE = Images(1, 1024, 1024)


def recipe_step(name: str) -> str:
    return f"training step of {name}"


class Plan:
    def __init__(self, settings: Settings, peers: Sequence[Peer]) -> None:
        self.settings, self.peers = settings, peers

    def cases(self, groups: Sequence[str]) -> list[Case]:
        """The machine's limits, then each group. A case that two groups share is taken once."""
        cases = [Case(MACHINE, COPY, operators.copy), Case(MACHINE, MATRIX_PRODUCT, operators.matrix_product)]
        for group in groups:
            cases += getattr(self, group)()
        return list(dict.fromkeys(cases))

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

    def training(self) -> Iterator[Case]:
        for task in (DENOISE, SR):
            images = self._sized(task.batch if self.settings.on_gpu else Images(1, 64, 64, task.batch.scale))
            work = f"{task.name} training step {images}"
            yield from self._beside_peers(work, task, images, networks.training_step, self._peers(task.slot))

    def recipes(self) -> Iterator[Case]:
        for name in (PAPER_RECIPE,) if self.settings.on_gpu else SMALL_RECIPES:
            recipe = read_recipe(name)
            step = partial(networks.training_step, recipe.build, self._sized(recipe.images))
            if self.settings.on_gpu:
                yield Case(recipe_step(name), OURS, partial(step, dtype=torch.bfloat16, compiled=True), "bfloat16")
                yield Case(recipe_step(name), EAGER, partial(step, dtype=torch.bfloat16), "bfloat16")
            else:
                yield Case(recipe_step(name), OURS, step)
                yield Case(recipe_step(name), UNFUSED, partial(step, fused=False))
                yield Case(recipe_step(name), OURS, partial(networks.fusion, *step.args), "in turns")

    def scaling(self) -> Iterator[Case]:
        """On a CPU the peers take minutes at ten times the pixels, so they stop at the usual size."""
        for task in (DENOISE, SR):
            peers = self._peers(task.slot)
            quarter = replace(task.usual, height=task.usual.height // 2, width=task.usual.width // 2)
            yield from self._inference(task, quarter, peers)
            yield from self._inference(task, task.usual, peers)
            yield from self._inference(task, task.tenfold, peers if self.settings.on_gpu else [])

    def start(self) -> Iterator[Case]:
        work = [(recipe.build, recipe.images.small) for recipe in map(read_recipe, SMALL_RECIPES)]
        for name in (FIRST_START, SECOND_START):
            yield Case(name, OURS, partial(networks.start, work), new_process=True)

    def large(self) -> Iterator[Case]:
        yield from self._inference(DENOISE, LARGE, [peer for peer in self._peers(DENOISE.slot) if peer != NAFNET])

    def _peers(self, slot: str) -> list[Peer]:
        return [peer for peer in self.peers if peer.slot == slot and (self.settings.on_gpu or peer != FLA)]

    def _sized(self, images: Images) -> Images:
        if not self.settings.quick:
            return images
        return Images(1, max(16, images.height // 8), max(16, images.width // 8), images.scale)

    def _scan(self, shape: Scan, with_peers: bool = True) -> Iterator[Case]:
        if self.settings.quick:
            shape = replace(shape, tokens=shape.tokens // 64)
        for passes in (FORWARD, BACKWARD, BOTH) if self.settings.on_gpu else (FORWARD, BACKWARD):
            work, scan = shape.work(passes), partial(operators.scan, shape, passes)
            yield Case(work, OURS, scan)
            if passes == FORWARD:
                yield Case(work, ADDITION, partial(operators.addition, shape))
                if shape.batch > 1:
                    yield Case(work, "plain torch", partial(scan, backend="torch"))
            for peer in self._peers(shape.operator) if with_peers else []:
                yield Case(work, peer.name, partial(scan, peer=peer))

    def _inference(self, task: Task, images: Images, peers: Sequence[Peer], **options: Any) -> Iterator[Case]:
        images = self._sized(images)
        for case in self._beside_peers(task.inference(images), task, images, networks.inference, peers, **options):
            yield replace(case, curve=(task.name, images.height * images.width))

    @staticmethod
    def _beside_peers(
        work: str, task: Task, images: Images, measure: Callable[..., Figures], peers: Sequence[Peer], **options: Any
    ) -> Iterator[Case]:
        """Ours runs as a user would call it. Each peer runs in both memory formats, and its better one counts."""
        yield Case(work, OURS, partial(measure, task.build, images, **options))
        for peer in peers:
            yield Case(work, peer.name, partial(measure, peer.build, images, **options), "NCHW")
            yield Case(work, peer.name, partial(measure, peer.build, images, channels_last=True), "channels-last")
