"""The project's speed targets, each worked out from rows of one run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from crwkv_sr.bench import plan
from crwkv_sr.bench.operators import BACKWARD, BOTH, FORWARD
from crwkv_sr.bench.peers import FLA, RESTORMER, SWINIR
from crwkv_sr.bench.recipes import PAPER_RECIPE, SMALL_RECIPES, read_recipe
from crwkv_sr.bench.rows import COPY, MACHINE, OURS, Row, Settings, best, rate, ratio

AT_LEAST, AT_MOST = "at least", "at most"
Target = tuple[str, float | None, str, float]  # name, measured value, AT_LEAST or AT_MOST, bound


@dataclass(frozen=True)
class Outcome:
    name: str
    value: float
    goal: str
    met: bool


def outcomes(rows: Sequence[Row], settings: Settings) -> list[Outcome]:
    """The targets whose rows were all measured. They are set for full sizes, and on a CPU for float32."""
    if settings.quick or not (settings.on_gpu or settings.dtype == torch.float32):
        return []
    return [
        Outcome(name, value, f"{side} {bound:g}", value >= bound if side == AT_LEAST else value <= bound)
        for name, value, side, bound in (_gpu if settings.on_gpu else _cpu)(rows)
        if value is not None
    ]


def _speed_up(rows: Sequence[Row], work: str, peer: str, bound: float) -> Target:
    return f"{work}, speed-up over {peer}", ratio(best(rows, work, peer), best(rows, work)), AT_LEAST, bound


def _cpu(rows: Sequence[Row]) -> Iterator[Target]:
    yield _speed_up(rows, plan.DENOISE.inference(plan.DENOISE.usual), RESTORMER.name, 4)
    yield _speed_up(rows, plan.SR.inference(plan.SR.usual), SWINIR.name, 1.4)
    for shape, bound in ((plan.BI_WKV_LONG, 3), (plan.WKV6_IMAGE, 4)):
        work = shape.work(FORWARD)
        yield f"{work}, in tensor additions", ratio(best(rows, work), best(rows, work, plan.ADDITION)), AT_MOST, bound
    for name in SMALL_RECIPES:
        work = plan.recipe_step(name)
        yield f"{work}, speed-up over {plan.UNFUSED}", best(rows, work, OURS, "speed_up"), AT_LEAST, 2
    for task in (plan.DENOISE, plan.SR):
        for figure, word, bound in (("seconds", "time", 13), ("peak_bytes", "memory", 11)):
            tenfold, usual = (best(rows, task.inference(size), OURS, figure) for size in (task.tenfold, task.usual))
            yield f"{task.name}, {word} at ten times the pixels", ratio(tenfold, usual), AT_MOST, bound
    work = plan.DENOISE.inference(plan.LARGE)
    memory = partial(best, rows, work, figure="peak_bytes")
    yield f"{work}, share of Restormer's memory", ratio(memory(OURS), memory(RESTORMER.name)), AT_MOST, 0.5
    yield _second_start(rows)


def _gpu(rows: Sequence[Row]) -> Iterator[Target]:
    for work in (shape.work(passes) for shape in (plan.BI_WKV_LONG, plan.WKV6_LONG) for passes in (FORWARD, BACKWARD)):
        share = ratio(rate(rows, work, OURS, "traffic_bytes"), rate(rows, MACHINE, COPY, "traffic_bytes"))
        yield f"{work}, share of copy bandwidth", share, AT_LEAST, 0.7
    # These bounds are set against Vision-RWKV's CUDA kernel, which can only come in as a named peer.
    for shape, bound in ((plan.BI_WKV_IMAGE, 20), (plan.BI_WKV_BATCH, 3)):
        work = shape.work(BOTH)
        for peer in (row.case.subject for row in rows if row.case.work == work and row.case.subject != OURS):
            yield _speed_up(rows, work, peer, bound)
    yield _speed_up(rows, plan.WKV6_LONG.work(BOTH), FLA.name, 3)
    yield _speed_up(rows, plan.WKV6_BATCH.work(BOTH), FLA.name, 1.5)
    if step := best(rows, plan.recipe_step(PAPER_RECIPE)):
        steps = read_recipe(PAPER_RECIPE).steps
        yield f"{PAPER_RECIPE}, minutes for {steps} such steps", steps * step / 60, AT_MOST, 15
    yield _second_start(rows)


def _second_start(rows: Sequence[Row]) -> Target:
    return "kernels compiled at a second start", best(rows, plan.SECOND_START, OURS, "compiled_kernels"), AT_MOST, 0
