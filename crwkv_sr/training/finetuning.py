"""Fine-tuning in one call: plan once, train or continue, and hand back the better of the start and the best."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import nn

from ..atomic import replacing
from ..checkpoints import loading
from ..checkpoints.locating import lasting_name
from ..config import Options, safe_yaml, schema
from ..config.checking import checked
from ..data import RestorationDataset, locate
from ..data.pairing import holds_pairs
from ..data.source import GT, LQ
from ..data.stores import open_store
from ..errors import InputError
from ..export.writing import export
from ..importing import imported
from ..models.evaluation import beats, evaluate, finite_mean
from . import identity
from .finetuning_plan import plan, surveyed, usual_degradation
from .loop import train
from .options import read_options
from .outputs import command_line
from .resuming import saved_iteration
from .streams import forgiving_streams

_OPTIONS, _RESULT, _IDENTITY = "finetune.yml", "finetuned.pth", "made_from.json"
_HEADING = "# Written by `crwkv-sr finetune`. To go on by hand: crwkv-sr train -opt THIS_FILE --auto_resume\n"


@dataclass(frozen=True)
class Outcome:
    weights: Path
    before: float  # PSNR on the held-out pictures, or DISTS for a sharp model
    after: float


def finetune(
    model: str | os.PathLike[str],
    gt: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    lq: str | os.PathLike[str] | None = None,
    degradation: Any = None,
    steps: int | None = None,
    sharp: bool | None = None,
    value_range: Sequence[float] | None = None,
) -> Outcome:
    """Adapt `model` to the pictures in `gt`. The same call again continues a stopped run.

    `out` is a folder for the weights and the run's files, or a .pth or .safetensors file with `NAME_run` beside it.
    `sharp` trains against a critic; by default if `model` was trained so. `value_range` is a dataset's.
    """
    network, out = loading.load(model), Path(out).expanduser().resolve()
    is_file = out.suffix.lower() in (".pth", ".safetensors")
    folder, result = (out.with_name(f"{out.stem}_run"), out) if is_file else (out, out / _RESULT)
    start = lasting_name(model)
    file, about = folder / _OPTIONS, loading.description_of(network)
    sharp = about.adversarial if sharp is None else sharp
    # The result is of the same values as the pictures that it is tuned on, even if it gains nothing.
    about = replace(about, value_range=_checked_range(value_range) or about.value_range)
    loading.with_description(network, about)
    with forgiving_streams():
        data = _data(locate(gt).resolve(), lq and locate(lq).resolve(), degradation, network)
        asked = {"MODEL": start, "OUT": str(result), "--sharp": sharp, "--range": about.value_range}
        made_from = {"the command": _texts(asked | data)}
        made_from |= identity.of_data(data) | identity.of_start({"pretrain_network_g": start})
        made_from |= identity.of_code(about.network)
        if not file.exists():
            _check_output(folder, result, data)
            source = surveyed(network, data)
            folder.mkdir(parents=True, exist_ok=True)
            (folder / _IDENTITY).touch()
            planned = plan(source, network, start, data, folder, steps, sharp)
            _write(file, _HEADING + yaml.safe_dump(planned, sort_keys=False, allow_unicode=True))
        opt = read_options(file, is_train=True)
        _hold_to_its_identity(file, made_from)
        opt = _with_steps(opt, file, steps)
        best = train(opt, auto_resume=True, resuming="the same command").with_name("net_g_best.pth")

        held_out = RestorationDataset(next(values for key, values in opt["datasets"].items() if key != "train"))
        before, after = (_scores(weights, held_out, opt, sharp) for weights in (start, best))
        improved = beats(after, before, "lower" if sharp else "higher")
        export(loading.load(best) if improved else network, result)
        outcome = Outcome(result, finite_mean(before), finite_mean(after if improved else before))
        _report(outcome, improved, len(held_out), file, sharp)
    return outcome


def _checked_range(ends: Sequence[float] | None) -> list[float] | None:
    if ends is not None and not (len(ends) == 2 and -math.inf < ends[0] < ends[1] < math.inf):
        raise InputError(f"the range must be a low value and a higher one, not {list(ends)}")
    return None if ends is None else [float(end) for end in ends]


def _data(gt: Path, lq: Any, degradation: Any, network: nn.Module) -> Options:
    """The dataset's keys that say where its targets and inputs come from."""
    if lq is None and degradation is None and holds_pairs(open_store(gt).names):
        lq = gt
    if lq is None and degradation is None:
        degradation = usual_degradation(network)
    return {GT: str(gt), LQ: lq and str(lq), "degradation": degradation}


def _check_output(folder: Path, result: Path, data: Options) -> None:
    if folder.is_file() or result.exists():
        raise InputError(f"{folder if folder.is_file() else result} exists; choose another name")
    if any(data[side] and folder.is_relative_to(data[side]) for side in (GT, LQ)):
        raise InputError(f"{folder} is among the pictures; name a folder elsewhere")
    cut_short = (folder / _IDENTITY).exists()
    if not cut_short and any(not path.name.startswith(".") for path in folder.glob("*")):
        raise InputError(f"{folder} holds other files; name a new folder")


def _hold_to_its_identity(file: Path, made_from: identity.Identity) -> None:
    """Only the number of steps may differ from an earlier call."""
    settings = identity.deciding(identity.flat(safe_yaml.parse(file.read_bytes(), str(file))))
    settings.pop("train:total_iter", None)
    made_from = made_from | {file.name: _texts(settings)}
    by_hand = command_line(["crwkv-sr", "train", "-opt", str(file), "--auto_resume"])
    remedy = f"Name a new folder; edited options are taken up by `{by_hand}`"
    identity.check_same(made_from, file.with_name(_IDENTITY), file.parent, remedy)
    identity.record(made_from, file.with_name(_IDENTITY))


def _texts(values: Options) -> dict[str, str]:
    return {key: repr(value) for key, value in values.items() if value is not None}


def _write(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def _with_steps(opt: Options, file: Path, steps: int | None) -> Options:
    if steps is None or steps == opt["train"]["total_iter"]:
        return opt
    states = Path(opt["path"]["training_states"]).glob("*.state")
    if (done := max((saved_iteration(state) or 0 for state in states), default=0)) > steps:
        raise InputError(f"{file.parent} has had {done} steps already; ask for more, or name a new folder")
    _write(file, re.sub(r"(?<=total_iter:) *[^\s,}]+", f" {steps}", file.read_text("utf-8-sig"), count=1))
    return read_options(file, is_train=True)


@torch.no_grad()
def _scores(weights: str | Path, dataset: RestorationDataset, opt: Options, sharp: bool) -> list[float]:
    """Each held-out picture's PSNR or DISTS, by the weights as they are saved."""
    device = loading.choose_device(None if opt["num_gpu"] else "cpu")
    network = loading.rebuild(weights).to(device)  # the dataset normalises, if the network needs that
    metric = {"type": "calculate_dists" if sharp else "calculate_psnr", "crop_border": 0}
    val = checked(schema.Val, {"metrics": {"score": metric}})
    scores = evaluate(lambda lq: network(lq.to(device)), dataset, {"val": val})
    return [image["score"] for _, image in scores]


def _report(outcome: Outcome, improved: bool, count: int, file: Path, sharp: bool) -> None:
    name, form = ("DISTS (lower is better)", "{:{}.4f}") if sharp else ("PSNR", "{:{}.2f} dB")
    before, after = (form.format(score, "") for score in (outcome.before, outcome.after))
    gain = form.format(outcome.after - outcome.before, "+")
    remark = gain if improved else "no gain, so these are the weights it began with"
    print(f"\n{name} on {count} held out: {before} before, {after} after ({remark})")
    print(f"Weights: {outcome.weights}\nOptions: {file}")
    flags = ["--model", str(outcome.weights), *(word for name in imported() for word in ("--import", name))]
    print(f"Try it: crwkv-sr restore PHOTO -o restored {command_line(flags)}")
