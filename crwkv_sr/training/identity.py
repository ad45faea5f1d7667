"""What a run was made from, so that `finetune` and `ablate` never take an old run for one of other data or weights."""

import ast
import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import torch

from ..atomic import replacing
from ..checkpoints.reading import read
from ..config import Options
from ..data import locate
from ..data.parallel import ordered_map
from ..data.stores import Folder
from ..errors import InputError
from ..importing import imported_files

Identity = dict[str, dict[str, str]]  # for each part, as a message names it: a digest of each of its items

_DIGITS = 16
# These say how a run is scored, logged and fed, and have no bearing on its weights.
_INCIDENTAL = re.compile(
    r"name|imports|root_path|(val|logger|dist_params|datasets:val[^:]*):.*"
    r"|path:(experiments_root|results_root|log|visualization|models|training_states)"
    r"|datasets:train:(name|num_worker_per_gpu|cache_mb)"
)


def flat(section: Options, where: str = "") -> Iterator[tuple[str, Any]]:
    """Every value under its full key."""
    for key, value in section.items():
        if isinstance(value, dict):
            yield from flat(value, f"{where}{key}:")
        elif value is not None:
            yield f"{where}{key}", value


def deciding(settings: Iterable[tuple[str, Any]]) -> Options:
    """Those of the `flat` options on which the weights depend."""
    return {key: value for key, value in settings if not _INCIDENTAL.fullmatch(key)}


def of_data(dataset: Options) -> Identity:
    """By content, so that a copy or a move of the pictures changes nothing."""
    sources = dataset.get("sources") or []
    found = {}
    for number, source in enumerate([dataset, *(sources if isinstance(sources, list) else [sources])]):
        for key, path in source.items():
            if key.startswith(("dataroot", "meta_info")) and isinstance(path, str | Path):
                files, part = _files(locate(path)), f"{key} of source {number}" if number else key
                found[part] = dict(zip(files, ordered_map(_file_digest, files.values()), strict=True))
    return found


def of_start(paths: Options) -> Identity:
    """`paths` is the section `path`. The same weights in another file are the same start."""
    digests = {}
    for key, model in paths.items():
        if key.startswith("pretrain_network_") and model is not None:
            checkpoint = read(model, paths.get(key.replace("pretrain_network", "param_key")))
            digest = hashlib.sha256(repr(checkpoint.description.normalisation).encode())
            for name, tensor in sorted(checkpoint.state.items()):
                digest.update(name.encode() + tensor.contiguous().view(-1).view(torch.uint8).numpy().tobytes())
            digests[str(model)] = digest.hexdigest()[:_DIGITS]
    return {"the starting weights": digests}


def of_code(settings: object) -> Identity:
    """The definitions in imported files that `settings` name, and those that they use. Comments do not count."""
    definitions: dict[str, str] = {}
    for file in imported_files():
        for statement in ast.parse(file.read_bytes()).body:
            for name in _defined(statement):
                definitions[name] = definitions.get(name, "") + ast.dump(statement)
    used: dict[str, str] = {}
    waiting = [repr(settings)]
    while waiting:
        for name in set(re.findall(r"'(\w+)'", waiting.pop())) & definitions.keys() - used.keys():
            used[name] = hashlib.sha256(definitions[name].encode()).hexdigest()[:_DIGITS]
            waiting.append(definitions[name])
    return {"the imported code": used}


def _defined(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.ClassDef | ast.FunctionDef):
        return [statement.name]
    return [node.id for node in ast.walk(statement) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]


def _files(root: Path) -> dict[str, Path]:
    if (root / "data.mdb").exists():
        return {"data.mdb": root / "data.mdb"}
    if not root.is_dir():
        return {root.name: root} if root.exists() else {}
    pictures = Folder(root)
    paths = [Path(pictures.describe(name)) for name in pictures.names] or filter(Path.is_file, root.rglob("*"))
    return {path.relative_to(root).as_posix(): path for path in paths}


def _file_digest(path: Path) -> str:
    status = path.stat()
    return _content_digest(path.absolute(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@cache  # the rows of an ablation share their data
def _content_digest(path: Path, *_status: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:_DIGITS]


def record(identity: Identity, file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with replacing(file) as stream:
        stream.write(json.dumps(identity, indent=0).encode())


def check_same(identity: Identity, file: Path, run: Path, remedy: str) -> None:
    """Refuse, saying what has changed since `record`. An empty `file` is the user's word that the run is the same."""
    try:
        before = json.loads(text) if (text := file.read_bytes().strip()) else identity
        changes = [change for part in identity | before if (change := _change(part, before, identity))]
    except (FileNotFoundError, ValueError, TypeError):
        changes = ["there is no record of what it was made from"]
    if changes:
        raise InputError(
            f"{run} holds another run: {'; '.join(changes)}. {remedy}. To go on with it all the same, make {file} empty"
        )


def _change(part: str, before: Identity, now: Identity) -> str | None:
    old, new = before.get(part, {}), now.get(part, {})
    kinds = {
        "changed": [item for item in new if item in old and old[item] != new[item]],
        "added": [item for item in new if item not in old],
        "removed": [item for item in old if item not in new],
    }
    told = [f"{_some(items)} {kind}" for kind, items in kinds.items() if items]
    return f"in {part}, {', '.join(told)}" if told else None


def _some(items: list[str]) -> str:
    return " and ".join(items if len(items) < 3 else [items[0], f"{len(items) - 1} more"])
