"""The training loop."""

import time
import traceback
from contextlib import ExitStack
from pathlib import Path

import torch
from basicsr.utils import init_wandb_logger
from torch.utils.data import DataLoader

from ..config import Options
from ..errors import InputError, out_of_memory
from ..models.checkpoints import logger
from . import outputs
from .board import Board
from .loader import loading, plan_batches, seed_step
from .preflight import Run, prepared
from .processes import StopRequest, from_first
from .progress import Progress


def train(opt: Options, *, launcher: str = "none", auto_resume: bool = False, resuming: str = "--auto_resume") -> Path:
    """Run to `total_iter` and return the last checkpoint. On a signal to stop, save and exit with 128 + its number.

    `resuming` is what messages give as the way to continue.
    """
    with ExitStack() as stack:
        run = stack.enter_context(prepared(opt, launcher=launcher, auto_resume=auto_resume))
        opt, board = run.opt, None
        if opt["rank"] == 0:
            _open_folder(run, stack)
            if opt["logger"]["wandb"]["project"]:
                init_wandb_logger(opt)
            if opt["logger"]["use_tb_logger"]:
                board = stack.enter_context(Board(outputs.board_folder(opt), run.done))
        from_first(None)  # no process writes before the folder is ready
        stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        torch.backends.cudnn.benchmark = True
        _loop(run, board, resuming)
        run.model.save(-1, -1)
        latest = Path(opt["path"]["models"], "net_g_latest.pth")
        logger.info(f"Finished {opt['train']['total_iter']} iterations: {latest}")
        return latest


def _open_folder(run: Run, stack: ExitStack) -> None:
    path = run.opt["path"]
    folder = Path(path["experiments_root"])
    in_place = path["resume_state"] and Path(path["resume_state"]).resolve().parents[1] == folder.resolve()
    stack.enter_context(outputs.claimed(folder, afresh=not in_place))
    if in_place:
        outputs.rewind(folder, run.done)
    else:
        outputs.archive(outputs.board_folder(run.opt))
    run.log.begin(run.opt)
    if run.done:
        logger.info(f"Resuming after iteration {run.done}, from {path['resume_state']}")
    if run.opt["num_gpu"] == 1 and not run.opt["dist"] and torch.cuda.device_count() > 1:
        logger.info(f"Using one of {torch.cuda.device_count()} GPUs; start with torchrun to use more.")


def _loop(run: Run, board: Board | None, resuming: str) -> None:
    opt, model = run.opt, run.model
    total, frequencies = opt["train"]["total_iter"], opt["logger"]
    batches = plan_batches(run.datasets["train"], opt, range(run.done + 1, total + 1))
    # Given weights are the first to beat. A finished run may have been stopped in its last validation.
    if opt.get("val") and opt["path"]["pretrain_network_g"] and run.done in (0, total):
        _validate(run, run.done, board)
    done, saved, stepping = run.done, run.done, False
    with (
        StopRequest(model.device).listening() as stop,
        loading(run.datasets["train"], batches, opt) as stream,
        Progress(run, board) as progress,
    ):
        try:
            for iteration in batches.iterations:
                asked = time.perf_counter()
                batch = next(stream)
                waited, stepping = time.perf_counter() - asked, True
                seed_step(opt, iteration)
                model.update_learning_rate(iteration)
                model.feed_data(batch)
                model.optimize_parameters(iteration)
                progress.step(iteration, waited)
                done, stepping = iteration, False

                signal = stop.agreed(iteration) if iteration < total else 0
                if opt.get("val") and (iteration % opt["val"]["val_freq"] == 0 or iteration == total):
                    _validate(run, iteration, board)
                if signal or iteration % frequencies["save_checkpoint_freq"] == 0 or iteration == total:
                    saved = iteration
                    model.save(batches.epoch(iteration), iteration)  # after validation, so that it knows the best score
                if signal:
                    logger.info(f"Stopped and saved at iteration {iteration}; {resuming} continues from there.")
                    from_first(None)  # torchrun ends every process once one has left
                    raise SystemExit(128 + signal)
        except BaseException as error:
            # A second Ctrl-C may cut an update short, and weights on the brink of diverging are no place to resume.
            if done > saved and not (stepping and isinstance(error, InputError | KeyboardInterrupt)):
                traceback.clear_frames(error.__traceback__)  # they hold the failed step's memory
                model.save(batches.epoch(done), done)
                logger.info(f"Saved at iteration {done}; {resuming} continues from there.")
            if out_of_memory(error):
                remedy = "raise train:accumulate, or lower datasets:train:batch_size_per_gpu, gt_size or cache_mb"
                raise InputError(f"out of memory after iteration {done}: {remedy}") from error
            raise


def _validate(run: Run, iteration: int, board: Board | None) -> None:
    for key, dataset in run.datasets.items():
        if key != "train":
            run.model.validation(DataLoader(dataset), iteration, board, run.opt["val"]["save_img"])
