"""Fine-tuning in one call: plan once, train or continue, and hand back the better of the start and the best."""

import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import yaml

from ..atomic import replacing
from ..checkpoints import loading
from ..checkpoints.locating import lasting_name
from ..config import Options, schema
from ..config.checking import checked
from ..data import RestorationDataset, locate
from ..data.pairing import holds_pairs
from ..data.source import GT, LQ
from ..data.stores import open_store
from ..errors import InputError
from ..export.writing import export
from ..models.evaluation import beats, evaluate, finite_mean
from .finetuning_plan import plan, surveyed
from .loop import train
from .options import read_options
from .resuming import saved_iteration
from .streams import forgiving_streams

_OPTIONS, _RESULT, _REQUEST = "finetune.yml", "finetuned.pth", ".request"
_HEADING = "# Written by `crwkv-sr finetune`. To go on by hand: crwkv-sr train -opt THIS_FILE --auto_resume\n"


@dataclass(frozen=True)
class Outcome:
    weights: Path
    before: float  # PSNR on the held-out pictures
    after: float


def finetune(
    model: str | os.PathLike[str],
    gt: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    lq: str | os.PathLike[str] | None = None,
    degradation: Any = None,
    steps: int | None = None,
) -> Outcome:
    """Adapt `model` to the pictures in `gt`. The same call again continues a stopped run.

    `out` is a folder for the weights and the run's files, or a .pth or .safetensors file with `NAME_run` beside it.
    """
    network, out = loading.load(model), Path(out).expanduser().resolve()
    is_file = out.suffix.lower() in (".pth", ".safetensors")
    folder, result = (out.with_name(f"{out.stem}_run"), out) if is_file else (out, out / _RESULT)
    start = lasting_name(model)
    usual = loading.description_of(network).degradation or ("bicubic" if network.upscale > 1 else "camera")
    data = _data(locate(gt).resolve(), lq and locate(lq).resolve(), degradation, usual)
    file, request = folder / _OPTIONS, {"model": start, "result": str(result)} | data
    with forgiving_streams():
        if not file.exists():
            _check_output(folder, result, data)
            source = surveyed(network, data)
            folder.mkdir(parents=True, exist_ok=True)
            _write(folder / _REQUEST, yaml.safe_dump(request))
            text = yaml.safe_dump(plan(source, start, data, folder, steps), sort_keys=False, allow_unicode=True)
            _write(file, _HEADING + text)
        elif not (folder / _REQUEST).exists() or yaml.safe_load((folder / _REQUEST).read_bytes()) != request:
            raise InputError(f"{folder} holds a run of another model, other pictures or another place; name a new one")
        opt = _read_options(file, steps)
        best = train(opt, auto_resume=True, resuming="the same command").with_name("net_g_best.pth")

        held_out = RestorationDataset(next(values for key, values in opt["datasets"].items() if key != "train"))
        before, after = (_scores(weights, held_out, opt) for weights in (start, best))
        improved = beats(after, before, "higher")
        export(loading.load(best) if improved else network, result)
        outcome = Outcome(result, finite_mean(before), finite_mean(after if improved else before))
        _report(outcome, improved, len(held_out), file)
    return outcome


def _data(gt: Path, lq: Any, degradation: Any, usual: str) -> Options:
    """The dataset's keys that say where its targets and inputs come from."""
    if lq is None and degradation is None and holds_pairs(open_store(gt).names):
        lq = gt
    if lq is None and degradation is None:
        degradation = usual
    return {GT: str(gt), LQ: lq and str(lq), "degradation": degradation}


def _check_output(folder: Path, result: Path, data: Options) -> None:
    if folder.is_file() or result.exists():
        raise InputError(f"{folder if folder.is_file() else result} exists; choose another name")
    if any(data[side] and folder.is_relative_to(data[side]) for side in (GT, LQ)):
        raise InputError(f"{folder} is among the pictures; name a folder elsewhere")
    cut_short = (folder / _REQUEST).exists()
    if not cut_short and any(not path.name.startswith(".") for path in folder.glob("*")):
        raise InputError(f"{folder} holds other files; name a new folder")


def _write(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def _read_options(file: Path, steps: int | None) -> Options:
    """The options of an earlier call stand, edits and all, but for the number of steps."""
    opt = read_options(file, is_train=True)
    if steps is None or steps == opt["train"]["total_iter"]:
        return opt
    states = Path(opt["path"]["training_states"]).glob("*.state")
    if (done := max((saved_iteration(state) or 0 for state in states), default=0)) > steps:
        raise InputError(f"{file.parent} has had {done} steps already; ask for more, or name a new folder")
    _write(file, re.sub(r"(?<=total_iter:) *[^\s,}]+", f" {steps}", file.read_text("utf-8-sig"), count=1))
    return read_options(file, is_train=True)


@torch.no_grad()
def _scores(weights: str | Path, dataset: RestorationDataset, opt: Options) -> list[float]:
    """Each held-out picture's PSNR, by the weights as `restore` loads them."""
    device = loading.choose_device(None if opt["num_gpu"] else "cpu")
    network = loading.load(weights, device)
    val = checked(schema.Val, {"metrics": {"psnr": {"type": "calculate_psnr", "crop_border": 0}}})
    scores = evaluate(lambda lq: network(lq.to(device)), dataset, {"val": val})
    return [image["psnr"] for _, image in scores]


def _report(outcome: Outcome, improved: bool, count: int, file: Path) -> None:
    gain = (
        f"{outcome.after - outcome.before:+.2f} dB" if improved else "no gain, so these are the weights it began with"
    )
    print(f"\nPSNR on {count} held out: {outcome.before:.2f} dB before, {outcome.after:.2f} dB after ({gain})")
    print(f"Weights: {outcome.weights}\nOptions: {file}")
    print(f"Try it: crwkv-sr restore PHOTO -o restored --model {shlex.quote(str(outcome.weights))}")
