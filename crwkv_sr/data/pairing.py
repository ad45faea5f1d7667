"""Which input belongs to which target, going by their names."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from crwkv_sr.errors import InputError

_TARGET_WORDS = r"gt|gtmod\d+|hr|hq|mean|clean|sharp|target"
_INPUT_WORDS = r"lq|lr|lrbi|lrbicx\d+|noisy|real|blur|input|bicubic"
_SCALE = r"(?:[_-]?x\d{1,2}[mdw]?)"  # DIV2K's tracks end in x4, x4m, x4d and x4w


def _word(words: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![^\W_])(?:{words})(?![^\W_])")


_TARGET, _INPUT = _word(_TARGET_WORDS), _word(_INPUT_WORDS)


def _plain(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _without_scale(name: str) -> str:
    return re.sub(rf"{_SCALE}(?=(_s\d+)?$)", "", _plain(name))  # BasicSR's sub-images end in _s001


def _without_role(name: str) -> str:
    bare = _word(rf"{_TARGET_WORDS}|{_INPUT_WORDS}|x\d\d?").sub("", _without_scale(name))
    return "_".join(re.findall(r"[^\W_]+", bare))


def marked_scale(name: str) -> int | None:
    """Return the scale in a name such as `X4/a`, `LRbicx4/a` or `ax4`."""
    match = re.search(r"x(\d\d?)(/|$)", name.casefold())
    return int(match[1]) if match else None


def pair_names(targets: Sequence[str], inputs: Sequence[str], template: str | None = None) -> dict[str, str]:
    """Return the input's name for each target's. Order is never used: one missing file would shift every pair.

    Tried in turn: the `template`, or else equal names; equal but for letter case; but for a scale such as `x4`;
    but for words such as `GT` and `NOISY`. One rule has to serve all the targets.
    """
    rules: list[tuple[Callable[[str], str], Callable[[str], str]]]
    rules = [(str, str), (_plain, _plain), (_plain, _without_scale), (_without_role, _without_role)]
    if template not in (None, "{}"):
        rules = [(lambda name: re.sub(r"[^/]+$", lambda stem: template.replace("{}", stem[0]), name), str)]
    best: dict[str, str] = {}
    for target_key, input_key in rules:
        partners = _unique(inputs, input_key)
        pairs = {name: partners[key] for key, name in _unique(targets, target_key).items() if key in partners}
        if len(pairs) == len(targets):
            return pairs
        best = max(best, pairs, key=len)
    raise InputError(f"no single input matches the target {listing(name for name in targets if name not in best)}")


def pair_all(targets: Sequence[str], inputs: Sequence[str], template: str | None = None) -> dict[str, str]:
    """Like `pair_names`, but an input without a target is refused as well."""
    pairs = pair_names(targets, inputs, template)
    if spare := sorted(set(inputs) - set(pairs.values())):
        raise InputError(f"no target matches the input {listing(spare)}")
    return pairs


def split_roles(names: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the names that are marked as targets (`a_mean`, `GT_SRGB_010`, `HR/a`) and as inputs (`a_real`, ...)."""
    targets: list[str] = []
    inputs: list[str] = []
    for name in names:
        marks = [(match.start(), role) for role in (_TARGET, _INPUT) for match in role.finditer(_plain(name))]
        if marks:
            (targets if max(marks, key=lambda mark: mark[0])[1] is _TARGET else inputs).append(name)
    return targets, inputs


def holds_pairs(names: Sequence[str]) -> bool:
    """Tell whether most names are marked as targets or inputs, and some of those belong together."""
    targets, inputs = split_roles(names)
    mostly_marked = len(targets) + len(inputs) >= len(names) / 2
    return mostly_marked and not set(map(_without_role, targets)).isdisjoint(map(_without_role, inputs))


def listing(names: Iterable[str]) -> str:
    """Return the first few names and a count of the others."""
    quoted = [f"'{name}'" for name in names]
    return ", ".join(quoted[:3]) + (f" and {len(quoted) - 3} more" if len(quoted) > 3 else "")


def _unique(names: Sequence[str], key: Callable[[str], str]) -> dict[str, str]:
    groups = defaultdict(list)
    for name in names:
        groups[key(name)].append(name)
    return {shared: group[0] for shared, group in groups.items() if len(group) == 1}


def size_fault(target: Sequence[int], source: Sequence[int], scale: int) -> str | None:
    """Say why an input of size `source` (H, W) is no partner of `target`. The target may be under `scale` larger."""
    if all(side // scale == small for side, small in zip(target[:2], source[:2], strict=True)):
        return None
    return f"is {source[1]} x {source[0]}, but its target is {target[1]} x {target[0]} and the scale is {scale}"
