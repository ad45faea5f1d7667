"""Which rows a run takes, group by group. Ours comes first in each piece of work, and its peers follow."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

import torch

from crwkv_sr.bench import commands, networks, operators, steps
from crwkv_sr.bench.networks import Build, Form, Images
from crwkv_sr.bench.operators import BACKWARD, BOTH, FORWARD, Scan
from crwkv_sr.bench.peers import BUILT_IN, FLA, NAFNET, OF_BUNDLED, OF_PAPERS, OF_RESTORE, Peer
from crwkv_sr.bench.recipes import PAPER_RECIPES, SMALL_RECIPES, SR_RECIPE, batch_of
from crwkv_sr.bench.rows import ADDITION, COPY, IMPORT, MACHINE, MATRIX_PRODUCT, OURS, UNFUSED, Case, Settings, name_of
from crwkv_sr.bench.tasks import DENOISE, DENOISERS, SR, X2, X4, Family, Task

NEED_BASICSR = ("training", "recipes", "paper")
_INFERENCE = ("inference", "bundled", "restore")
_IN_BFLOAT16_TOO = {"cpu": _INFERENCE, "cuda": (*_INFERENCE, "bi_wkv", "wkv6", "training", "recipes", "large")}

# The forms in which a network is timed. Its best one counts.
_AUTOCAST = Form(autocast=True)
_OUR_FORMS = {"cpu": [_AUTOCAST], "cuda": [_AUTOCAST, Form(autocast=True, replayed=True)]}
_LAUNCHED = [Form(), Form(channels_last=True)]
_COMPILED = [Form(channels_last=True, compiled=True), Form(channels_last=True, compiled=True, replayed=True)]
_PEERS_FORMS = {"cpu": _LAUNCHED, "cuda": [*_LAUNCHED, *_COMPILED]}

BI_WKV_LONG = Scan("bi_wkv", 1, 2**20, 48)
BI_WKV_IMAGE = Scan("bi_wkv", 1, 512**2, 48)
BI_WKV_WARPS = Scan("bi_wkv", 1, 512**2, 64)  # for CUDA peers that need whole warps of channels
BI_WKV_BATCH = Scan("bi_wkv", 4, 128**2, 48)
WKV6_LONG = Scan("wkv6", 1, 2**20, 96)
WKV6_IMAGE = Scan("wkv6", 1, 2**18, 96)
WKV6_BATCH = Scan("wkv6", 16, 48**2, 96)


class Plan:
    """With `bfloat16`, the main groups are taken again in that."""

    def __init__(self, settings: Settings, peers: Sequence[Peer], *, bfloat16: bool = False):
        self.settings, self.peers, self.bfloat16 = settings, peers, bfloat16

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
        for family in (X4, X2, DENOISERS):
            ours = {model: partial(networks.bundled, model) for model in family.models}
            for images in self._pictures(family):
                yield from self._networks(family.networks, images, ours, self._peers(family.slot, OF_BUNDLED))

    def restore(self) -> Iterator[Case]:
        """Both sides go through `crwkv_sr.restore`."""
        for family in (X4, DENOISERS):
            model, peers = family.models[0], self._peers(family.slot, OF_RESTORE)
            for images in self._pictures(family):
                point = _point(f"restore with {model}", images)
                yield point(
                    model, partial(networks.restoring, partial(networks.bundled, model), images, _AUTOCAST), ours=True
                )
                for peer, form in product(peers, _LAUNCHED):
                    yield point(peer.name, partial(networks.restoring, peer.build, images, form), form.name)

    def onnx(self) -> Iterator[Case]:
        """An exported model has one precision, and is run on the CPU."""
        for family in (X4, DENOISERS) if self.settings.dtype == torch.float32 and not self.settings.on_gpu else ():
            model = family.models[0]
            for images in self._pictures(family)[:2]:
                point, build = _point(f"{model} and its ONNX form", images), partial(networks.bundled, model)
                yield point(model, partial(networks.inference, build, images, Form()), ours=True)
                yield point("ONNX Runtime", partial(networks.exported, build, images))

    def training(self) -> Iterator[Case]:
        """Every network takes the step of our paper's recipe."""
        for task in (DENOISE, SR):
            batch = batch_of(task.recipe)
            images = self._sized(batch if self.settings.on_gpu else Images(1, 64, 64, batch.scale))
            work, step = f"{task.name} training step {images}", partial(steps.training_step, task.recipe, images)
            for form in _OUR_FORMS[self.settings.device.type]:
                yield Case(work, OURS, partial(step, overrides=steps.options_for(form)), form.name, ours=True)
            for peer, form in product(self._peers(task.slot), _PEERS_FORMS[self.settings.device.type]):
                yield Case(
                    work, peer.name, partial(step, overrides=steps.options_for(form), build=peer.build), form.name
                )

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
        model = X4.models[0]
        work = f"crwkv-sr restore --model {model} {Images(1, commands.SMALL_SIDE, commands.SMALL_SIDE)}"
        command, restoring = partial(Case, work, starts_process=True), partial(commands.restoring, model)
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

    def _pictures(self, family: Family) -> Sequence[Images]:
        return [family.pictures[0].small] if self.settings.quick else family.pictures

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
        return self._networks(task.inference, self._sized(images), {OURS: task.build}, peers, count_flops)

    def _networks(
        self, series: str, images: Images, ours: Mapping[str, Build], peers: Sequence[Peer], count_flops: bool = False
    ) -> Iterator[Case]:
        point, kind = _point(series, images), self.settings.device.type
        measure = partial(networks.inference, count_flops=count_flops)
        for (name, build), form in product(ours.items(), _OUR_FORMS[kind]):
            yield point(name, partial(measure, build, images, form), form.name, ours=True)
        for peer, form in product(peers, _PEERS_FORMS[kind]):
            yield point(peer.name, partial(measure, peer.build, images, form), form.name)


def _point(series: str, images: Images) -> partial[Case]:
    return partial(Case, f"{series} {images}", curve=(series, images.pixels))


def _typed(case: Case, dtype: torch.dtype) -> Case:
    """The precision joins the work's name, except for a whole command, which chooses its own."""
    if case.starts_process:
        return case
    curve = case.curve and (f"{case.curve[0]}, {name_of(dtype)}", case.curve[1])
    return replace(case, work=f"{case.work}, {name_of(dtype)}", curve=curve, dtype=dtype)
