"""Checks of single option values. Each returns the value in the form that the code uses, or names the key."""

import difflib
from collections.abc import Collection, Mapping
from typing import Any

from crwkv_sr.errors import InputError


def known(options: Any, keys: Collection[str], where: str) -> dict[str, Any]:
    """Return the entries that are not None, refusing any key outside `keys`."""
    if not isinstance(options, Mapping):
        raise InputError(f"{where}: expected keys and values, not {options!r}")
    for key in options:
        if key not in keys:
            nearest = difflib.get_close_matches(str(key), keys, 1, 0)[0]
            raise InputError(f"{where}: unknown key '{key}'; did you mean '{nearest}'?")
    return {key: value for key, value in options.items() if value is not None}


def number(value: Any, key: str, low: float, high: float) -> float:
    """Return a number from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not low <= value <= high:
        raise InputError(f"{key}: expected a number from {low} to {high}, not {value!r}")
    return value


def whole(value: Any, key: str, low: int, high: int) -> int:
    """Return a whole number from `low` to `high`."""
    if number(value, key, low, high) % 1:
        raise InputError(f"{key}: expected a whole number, not {value!r}")
    return int(value)


def several(value: Any, key: str) -> list[Any]:
    """Return a list with at least one entry; a single value stands for a list of itself."""
    entries = list(value) if isinstance(value, list | tuple) else [value]
    if not entries:
        raise InputError(f"{key}: the list is empty")
    return entries


def interval(value: Any, key: str, low: float, high: float) -> tuple[float, float]:
    """Return (least, most) from one number or a list of two."""
    ends = [number(end, key, low, high) for end in several(value, key)]
    if len(ends) > 2 or ends[0] > ends[-1]:
        raise InputError(f"{key}: expected a number or [least, most], not {value!r}")
    return ends[0], ends[-1]


def flag(options: Mapping[str, Any], key: str) -> bool:
    """Return a switch that is off unless given."""
    value = options.get(key, False)
    if value not in (True, False):
        raise InputError(f"{key}: expected true or false, not {value!r}")
    return bool(value)


def refusal(faults: list[str], shown: int = 10) -> InputError:
    """Return one error with a line for each of the first faults."""
    more = [f"and {len(faults) - shown} more"] if len(faults) > shown else []
    return InputError("\n".join(faults[:shown] + more))
