"""On a GPU this step runs as written: a card takes most pictures whole."""

from collections.abc import Mapping


def supports(sizes: Mapping[str, int]) -> bool:
    return False
