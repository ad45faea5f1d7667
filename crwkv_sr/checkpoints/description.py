"""What a checkpoint says about itself: one JSON object, which every format keeps under the key `crwkv_sr`."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

from ..errors import InputError

KEY = "crwkv_sr"
FORMAT = 1  # raise it when a field's meaning changes, or a new one must not be overlooked

Normalisation = dict[str, list[float]]


@dataclass(frozen=True, kw_only=True)
class Description:
    """None is "not known", as with all files of other programs."""

    network: dict[str, Any] | None = None  # an option file's `network_g`; spandrel's networks have none
    classes: list[str] = field(default_factory=list)  # the network's class, then those that it derives from
    scale: int | None = None
    normalisation: Normalisation | None = None  # `mean` and `std`, unless it takes plain 0..1
    value_range: list[float] | None = None  # the stored values that stand for 0 and 1
    degradation: Any = None  # as a dataset has it; None also after training on pairs
    adversarial: bool = False  # trained against a critic, so PSNR alone does not judge it

    def to_json(self) -> str:
        stated = {key: value for key, value in asdict(self).items() if value}
        return json.dumps({"format": FORMAT, **stated}, default=str)

    @classmethod
    def from_json(cls, text: Any) -> "Description":
        try:
            given = dict(json.loads(text))
            is_newer = given.get("format", FORMAT) > FORMAT
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError("its description is damaged") from error
        if is_newer:
            raise InputError(f"its description has format {given['format']}: it needs a newer crwkv_sr")
        stated = {key: given[key] for key in _IS_VALID if given.get(key) is not None}
        for key, value in stated.items():
            if not _IS_VALID[key](value):
                raise InputError(f"its description is damaged: {key} cannot be {value!r:.100}")
        return cls(**stated)


def _is_list(value: Any, *kinds: type) -> bool:
    return isinstance(value, list) and all(type(item) in kinds for item in value)


def _is_normalisation(value: Any) -> bool:
    is_whole = isinstance(value, dict) and value.keys() == {"mean", "std"}
    return is_whole and all(numbers and _is_list(numbers, int, float) for numbers in value.values())


_IS_VALID: dict[str, Callable[[Any], bool]] = {
    "network": lambda value: isinstance(value, dict) and isinstance(value.get("type"), str),
    "classes": lambda value: _is_list(value, str),
    "scale": lambda value: type(value) is int and value > 0,
    "normalisation": _is_normalisation,
    "value_range": lambda value: _is_list(value, int, float) and len(value) == 2 and value[0] < value[1],
    "degradation": lambda value: isinstance(value, str | dict | list),
    "adversarial": lambda value: isinstance(value, bool),
}
