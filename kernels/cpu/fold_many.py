"""A CPU folds one shift at a time, with `fold`: its launches cost little."""

from collections.abc import Mapping


def supports(sizes: Mapping[str, int]) -> bool:
    return False
