"""The network and batch of a shipped training recipe, read without BasicSR."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median_low

import yaml

from crwkv_sr import archs, options
from crwkv_sr.bench.networks import Build, Images

SMALL_RECIPES = ("omnirwkvsr_small", "crwkv_small")
PAPER_RECIPE = "omnirwkvsr_paper"


@dataclass(frozen=True)
class Recipe:
    build: Build
    images: Images
    steps: int


def read_recipe(name: str) -> Recipe:
    """A recipe with several patch sizes is measured at the middle one."""
    path = Path(options.__path__[0], "train", f"{name}.yml")
    recipe = yaml.safe_load(path.read_text(encoding="utf-8"))
    network, data, scale = recipe["network_g"], recipe["datasets"]["train"], recipe["scale"]
    side = (median_low(data["gt_size"]) if isinstance(data["gt_size"], list) else data["gt_size"]) // scale
    build = partial(getattr(archs, network.pop("type")), **network)
    return Recipe(build, Images(data["batch_size_per_gpu"], side, side, scale), recipe["train"]["total_iter"])
