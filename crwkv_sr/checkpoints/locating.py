"""From the way in which a user names a model to its file."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from functools import cache
from importlib.util import find_spec
from pathlib import Path, PurePath

from ..errors import InputError
from .bundled import BUNDLED

Location = str | os.PathLike[str]

_HUB = "hf://"


def locate(model: Location) -> Path:
    """The file that holds a model. A bundled name wins over a file of that name; write ./denoise for the file."""
    if isinstance(model, str) and model in BUNDLED:
        return BUNDLED[model].path
    if isinstance(model, str) and model.startswith(_HUB):
        return _from_hub(model)
    path = Path(os.path.expanduser(model))
    if not path.is_file():
        raise InputError(f"{path}: no such checkpoint file, and not a bundled model ({', '.join(BUNDLED)})")
    return path


def lasting_name(model: Location) -> str:
    """A name for the same model from any working directory."""
    is_name = isinstance(model, str) and (model in BUNDLED or model.startswith(_HUB))
    return os.fspath(model if is_name else locate(model).resolve())


@cache  # so that one process asks once, and sees one revision throughout
def _from_hub(address: str) -> Path:
    if not (parts := re.fullmatch(r"([^/@]+/[^/@]+)(?:@([^/]+))?/(.+)", address.removeprefix(_HUB))):
        raise InputError(f"{address}: write it as hf://OWNER/REPO/FILE, or hf://OWNER/REPO@REVISION/FILE")
    if find_spec("huggingface_hub") is None:
        raise InputError(f"{address}: the Hugging Face Hub needs its client: pip install huggingface_hub")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(parts[1], parts[3], revision=parts[2]))
    except Exception as error:  # the client's own types, and those of whichever HTTP library it is built on
        raise InputError(f"{address}: {' '.join(str(error).split())[:400]}") from error


def short_names(models: Iterable[Location], taken: Iterable[str] = ()) -> dict[str, str]:
    """Each model once, under its file's stem; where stems clash, under what tells the paths apart, or else its path."""
    paths = {os.fspath(model): PurePath(model) for model in models}

    def shortest(path: PurePath) -> str:
        namesakes = [other.parts for other in paths.values() if other.stem == path.stem]
        return "/".join(part for part in path.parts if any(part not in parts for parts in namesakes)) or path.stem

    names = {given: shortest(path) for given, path in paths.items()}
    uses = Counter([*taken, *names.values()])
    return {name if uses[name] == 1 else paths[given].as_posix(): given for given, name in names.items()}
