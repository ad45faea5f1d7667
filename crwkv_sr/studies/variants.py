"""What an ablation trains: its rows, from an ablation file or `--vary`, and a name for each that its options decide."""

import hashlib
import inspect
import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ..config import Options, safe_yaml
from ..config.checking import Section, checked
from ..config.messages import look_up
from ..config.types import several
from ..errors import InputError
from ..importing import beside, import_code
from ..models.settings import choices
from ..training.identity import deciding, flat
from ..training.options import find_options, read_options

Location = str | os.PathLike[str]

BASE = "base"


class AblationFile(Section):
    base: str
    imports: list[str] | str | None = None
    rows: dict[str, list[str] | str | None]


@dataclass(frozen=True)
class Variant:
    label: str
    changes: tuple[str, ...]  # as for --force_yml
    opt: Options
    run: str  # the same for any two variants that train alike
    is_base: bool


@dataclass(frozen=True)
class Plan:
    name: str  # of the table
    variants: list[Variant]  # at least one is the base


def plan(
    file: Location,
    vary: Iterable[str] = (),
    *,
    base: Location | None = None,
    overrides: Iterable[str] = (),
    root: Path = Path(),
) -> Plan:
    """Read and check every row's options. `overrides` apply to all rows, and a row's own changes win over them."""
    path, overrides = find_options(file, ["ablations", "train"]), list(overrides)
    with path.open("rb") as stream:
        content = safe_yaml.parse(stream.read(safe_yaml.MAX_BYTES + 1), str(path))
    rows: list[tuple[str, list[str]]] = []
    if isinstance(content, dict) and ("rows" in content or "base" in content):
        table = checked(AblationFile, content, f"{path}: ")
        rows = [(label, several(changes, label) if changes else []) for label, changes in table["rows"].items()]
        near = path.parent / table["base"]
        base = base or (near if near.is_file() else table["base"])
        import_code(beside(name, path.parent) for name in (several(table["imports"], "") if table["imports"] else ()))
    elif base is not None:
        raise InputError(f"--base replaces the base of an ablation file, but {path} has no rows")
    name = path.stem if rows else None
    rows += [(change, [change]) for entry in vary for change in _changes(entry)]

    def options(changes: list[str]) -> Options:
        keys = set(map(_key, changes))
        if fixed := keys & {"name", "manual_seed"}:
            raise InputError(f"{fixed.pop()} cannot be varied: each run has a name of its own, and --seeds sets seeds")
        shared = [entry for entry in overrides if _key(entry) not in keys]
        return read_options(base or path, is_train=True, overrides=shared + changes, root=root)

    origin = options([])
    if not _columns(origin):
        raise InputError("an ablation needs datasets:val, with images held out of training, and val:metrics")
    if origin["path"]["resume_state"] is not None:
        raise InputError("path:resume_state would continue one run in every row; path:pretrain_network_g starts them")
    variants = [_variant(label, changes, options(changes), origin) for label, changes in dict(rows).items()]
    if all(variant.is_base for variant in variants):
        raise InputError("nothing differs from the base: give --vary KEY=A,B, or an ablation file")
    if not any(variant.is_base for variant in variants):
        variants.insert(0, _variant(BASE, [], origin, origin))
    return Plan(name or f"{origin['name']}_ablation", variants)


def _key(change: str) -> str:
    return ":".join(part.strip() for part in change.partition("=")[0].split(":"))


def _changes(entry: str) -> list[str]:
    """KEY=A and KEY=B from KEY=A,B. A comma inside brackets, braces or quotes belongs to its value."""
    listing = f"[{entry.partition('=')[2]}]"
    try:
        values = yaml.compose(listing, yaml.SafeLoader).value  # type: ignore[union-attr]
    except (yaml.YAMLError, RecursionError):
        values = []
    if not isinstance(values, list) or not values:
        raise InputError(f"--vary {entry}: write it as section:key=A,B")
    return [f"{_key(entry)}={listing[value.start_mark.index : value.end_mark.index]}" for value in values]


def _columns(opt: Options) -> list[tuple[str, str]]:
    metrics = (opt.get("val") or {}).get("metrics") or {}
    return [(data["name"], metric) for key, data in opt["datasets"].items() if key != "train" for metric in metrics]


def _variant(label: str, changes: list[str], opt: Options, origin: Options) -> Variant:
    if _columns(opt) != _columns(origin):
        raise InputError(f"the row {label} has other validation sets or metrics than the base")
    settings, usual = _settings(opt), _settings(origin)
    training = deciding((key, value) for key, value in settings.items() if key != "manual_seed")
    words = [f"{key.rpartition(':')[2]}={value}" for key, value in sorted(training.items()) if value != usual.get(key)]
    about = re.sub(r"[^\w=.+-]+", "_", "_".join(words), flags=re.ASCII)[:64].strip("_.") or BASE
    digest = hashlib.sha256(json.dumps(training, sort_keys=True, default=str).encode()).hexdigest()
    return Variant(label, tuple(changes), opt, f"{about}_{digest[:8]}", settings == usual)


def _settings(opt: Options) -> dict[str, Any]:
    """Every value under its full key. An argument at the network's default counts as absent."""
    network = opt.get("network_g")
    if network is not None:
        usual = inspect.signature(look_up(network["type"], "network_g:type", choices()["network"][0])).parameters
        network = {k: v for k, v in network.items() if k not in usual or _listed(usual[k].default) != v}
    return dict(flat(opt | {"network_g": network}))


def _listed(default: Any) -> Any:
    return list(default) if isinstance(default, tuple) else default
