"""Which classes the launcher builds for the types that an option file names.

Stock types get our remedies: their models gain one of ours as a base class, and RestorationDataset reads their folders.
"""

from functools import cache
from typing import Any

from basicsr.models.sr_model import SRModel
from basicsr.utils.registry import DATASET_REGISTRY, MODEL_REGISTRY

from ..data import RestorationDataset
from ..models import RestorationModel, SafeModel, ScoringModel
from ..models.rules import Options, entries, look_up


def model_class(opt: Options) -> Any:
    return _strengthened(look_up(opt.get("model_type"), "model_type", entries(MODEL_REGISTRY)))


@cache
def _strengthened(stock: Any) -> Any:
    if issubclass(stock, SafeModel):
        return stock
    if stock is SRModel:
        return RestorationModel
    if not issubclass(stock, SRModel):
        base: Any = SafeModel
    elif {name for cls in stock.__mro__[: stock.__mro__.index(SRModel)] for name in vars(cls) if name[0] != "_"} <= {
        "test"
    }:
        base = RestorationModel  # it trains as SRModel does, like SwinIRModel
    else:
        base = ScoringModel
    return type(stock.__name__, (stock, base), {"__module__": __name__})


def dataset_class(dataset_opt: Options, where: str) -> Any:
    backend = dataset_opt.get("io_backend")
    on_disk = not isinstance(backend, dict) or backend.get("type") != "memcached"
    if dataset_opt.get("type") in ("PairedImageDataset", "SingleImageDataset") and on_disk:
        return RestorationDataset
    return look_up(dataset_opt.get("type"), f"{where}type", entries(DATASET_REGISTRY))
