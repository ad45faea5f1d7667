"""BasicSR's SRModel with validation that tiles, ensembles, keeps the best checkpoint and shares out its images."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from basicsr.models.sr_model import SRModel
from torch import Tensor

from ..errors import InputError
from ..inference.tiling import self_ensemble, tiled
from .checkpoints import logger
from .evaluation import Scores, beats, evaluate, finite_mean
from .safe_model import SafeModel


class ScoringModel(SRModel, SafeModel):
    net_g: torch.nn.Module
    _earlier_scored = False

    def restore(self, lq: Tensor) -> Tensor:
        """The output that is scored, for lq [B, C, H, W]: by the averaged weights if there are any, in float32."""
        val = self.opt.get("val") or {"tile": 0, "tile_overlap": 0, "self_ensemble": False}
        forward = partial(self_ensemble, self._forward) if val["self_ensemble"] else self._forward
        run, lq = partial(tiled, forward, tile=val["tile"], overlap=val["tile_overlap"]), lq.to(self.device)
        with self._evaluating():
            if not self.goes_by_band(lq.shape[1]):
                return run(lq)
            greys = (band.repeat(1, self._channels, 1, 1) for band in lq.split(1, 1))
            return torch.cat([run(grey).mean(1, keepdim=True) for grey in greys], 1)

    def goes_by_band(self, bands: int) -> bool:
        """Whether a test gives each band to a grey or RGB network as a grey picture, as `crwkv_sr.restore` does."""
        return not self.opt["is_train"] and self._channels in (1, 3) and bands not in (3, self._channels)

    @property
    def _channels(self) -> Any:
        """Those that the network takes, if it says so and gives as many."""
        net = self.get_bare_model(self.net_g)
        takes, gives = (getattr(net, name, None) for name in ("in_channels", "out_channels"))
        return takes if takes == gives else None

    def _forward(self, lq: Tensor) -> Tensor:
        self.lq = lq
        self.test()  # a subclass's own, such as SwinIRModel's, pads to the sizes that its network takes
        return self.output

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        """Every image has a size of its own, for which neither compiling nor cuDNN's search would pay."""
        wrapped, searching = self.net_g, torch.backends.cudnn.benchmark
        self.net_g = self.get_bare_model(wrapped)  # processes score different images, so they must not meet here
        torch.backends.cudnn.benchmark = False
        try:
            with torch.no_grad(), torch.compiler.set_stance("force_eager"):
                yield
        finally:
            self.net_g, torch.backends.cudnn.benchmark = wrapped, searching

    def dist_validation(self, dataloader: Any, current_iter: Any, tb_logger: Any, save_img: bool) -> None:
        self.nondist_validation(dataloader, current_iter, tb_logger, save_img)

    def nondist_validation(self, dataloader: Any, current_iter: Any, tb_logger: Any, save_img: bool) -> None:
        opt, dataset, name = self.opt, dataloader.dataset, dataloader.dataset.opt["name"]
        first_set = next((d["name"] for key, d in opt.get("datasets", {}).items() if key != "train"), name)
        decides = bool(opt["is_train"] and name == first_set and opt["val"]["metrics"] and opt["val"]["save_best"])
        if opt["is_train"]:
            current_iter = min(current_iter, opt["train"]["total_iter"])  # BasicSR's loop ends one too far
        if decides and not self._earlier_scored:
            self._earlier_scored = True
            self._score_earlier_weights(dataset, current_iter)
        tag = current_iter if opt["is_train"] else opt["val"]["suffix"] or opt["name"]
        scores = evaluate(self.restore, dataset, opt, save_as=str(tag) if save_img else None)
        if self._record(name, scores, current_iter) and decides:
            self._save_best()
        self._report(name, scores, current_iter, tb_logger)

    def _score_earlier_weights(self, dataset: Any, iteration: int) -> None:
        """Set the score to beat: that of the best checkpoint so far, or else of the weights that the run began with.

        It is measured, since a remembered one may be of other data or settings, or older than the file.
        """
        path, name, metric = self.opt["path"], dataset.opt["name"], next(iter(self.opt["val"]["metrics"]))
        remembered, self.best_metric_results = self.best_metric_results, {}
        best = Path(path["models"], "net_g_best.pth")
        if self.resumed_at and best.exists():
            try:
                with self._holding(best):
                    self._record(name, evaluate(self.restore, dataset, self.opt), None)
            except InputError as error:
                logger.warning(f"Passing over {best.name}: {error}")
                return
            measured, claimed = self.best_metric_results[name][metric], remembered.get(name, {}).get(metric)
            if claimed and math.isclose(claimed["val"], measured["val"], rel_tol=1e-5):
                remembered[name][metric] = measured | {"iter": claimed["iter"]}
                self.best_metric_results = remembered
        # A run that stopped before its first validation has nothing to make up for.
        elif path["pretrain_network_g"] and iteration > self.resumed_at and (remembered or not self.resumed_at):
            with self._holding(path["pretrain_network_g"]):
                self._record(name, evaluate(self.restore, dataset, self.opt), self.resumed_at)
                self._save_best()

    def _generators(self) -> dict[str, Any]:
        nets = {"params": self.get_bare_model(self.net_g)}
        return nets | ({"params_ema": self.net_g_ema} if hasattr(self, "net_g_ema") else {})

    def _save_best(self) -> None:
        nets = self._generators()
        self.save_network(list(nets.values()), "net_g", "best", list(nets))

    @contextmanager
    def _holding(self, checkpoint: Any) -> Iterator[None]:
        """Put a checkpoint's weights in the networks for a while."""
        nets = self._generators()
        own = {key: copy.deepcopy(net.state_dict()) for key, net in nets.items()}
        try:
            for key, net in nets.items():
                self.load_network(net, checkpoint, False, key)
            yield
        finally:
            for key, net in nets.items():
                net.load_state_dict(own[key])

    def _record(self, dataset: str, scores: Scores, iteration: Any) -> bool:
        """Note the best scores, in BasicSR's layout, and tell whether the first metric has a new one."""
        records, improved = self.best_metric_results.setdefault(dataset, {}), []
        for metric, settings in (self.opt["val"]["metrics"] or {}).items():
            values, better = [image[metric] for _, image in scores], settings.get("better") or "higher"
            best = records.get(metric, {})
            comparable = best.get("settings") == settings and len(best.get("images", ())) == len(values)
            same_weights = comparable and best["iter"] is None and best["images"] == values  # whose age is now known
            improved.append(not comparable or same_weights or beats(values, best["images"], better))
            if improved[-1]:
                records[metric] = {"better": better, "val": finite_mean(values), "iter": iteration}
                records[metric] |= {"settings": dict(settings), "images": values}
        return any(improved[:1])

    def _report(self, dataset: str, scores: Scores, iteration: Any, tb_logger: Any) -> None:
        self.metric_results, parts = {}, []
        for metric, best in ((m, self.best_metric_results[dataset][m]) for m in self.opt["val"]["metrics"] or {}):
            values = [image[metric] for _, image in scores]
            mean = self.metric_results[metric] = finite_mean(values) if self.opt["is_train"] else fmean(values)
            exact = sum(map(math.isinf, values))
            note = f" without {exact} exact of {len(values)} images" if exact and math.isfinite(mean) else ""
            when = "before resuming" if best["iter"] is None else f"at {best['iter']}"
            parts.append(f"{metric} {mean:.4f}{note}" + f" (best {best['val']:.4f} {when})" * self.opt["is_train"])
            if tb_logger:
                tb_logger.add_scalar(f"metrics/{dataset}/{metric}", mean, iteration)
        if parts:
            logger.info(f"Validation on {dataset} at {iteration}: {', '.join(parts)}")
