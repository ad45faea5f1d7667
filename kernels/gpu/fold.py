"""A GPU folds with `fold_many`, whose result lies as its shifts read it."""

from collections.abc import Mapping


def supports(sizes: Mapping[str, int]) -> bool:
    return False
