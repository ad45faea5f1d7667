"""BasicSR's SRModel with validation that tiles, ensembles, keeps the best checkpoint and shares out its images."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from basicsr.models.sr_model import SRModel
from torch import Tensor

from ..inference.tiling import self_ensemble, tiled
from .checkpoints import logger
from .evaluation import evaluate, mean_scores
from .safe_model import SafeModel


class ScoringModel(SRModel, SafeModel):
    net_g: torch.nn.Module

    def restore(self, lq: Tensor) -> Tensor:
        """The output that is scored, for lq [B, C, H, W]: by the averaged weights if there are any, in float32."""
        val = self.opt.get("val") or {"tile": 0, "tile_overlap": 0, "self_ensemble": False}
        forward = partial(self_ensemble, self._forward) if val["self_ensemble"] else self._forward
        with self._evaluating():
            return tiled(forward, lq.to(self.device), tile=val["tile"], overlap=val["tile_overlap"])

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
        name = dataloader.dataset.opt["name"]
        if self.opt["is_train"]:
            current_iter = min(current_iter, self.opt["train"]["total_iter"])  # BasicSR's loop ends one too far
        tag = current_iter if self.opt["is_train"] else self.opt["val"]["suffix"] or self.opt["name"]
        scores = evaluate(self.restore, dataloader.dataset, self.opt, save_as=str(tag) if save_img else None)
        self.metric_results = mean_scores(scores)
        improved = [self._record(name, metric, value, current_iter) for metric, value in self.metric_results.items()]
        parts = []
        for metric, value in self.metric_results.items():
            best = self.best_metric_results[name][metric]
            note = f" (best {best['val']:.4f} at {best['iter']})" if self.opt["is_train"] else ""
            parts.append(f"{metric} {value:.4f}{note}")
            if tb_logger:
                tb_logger.add_scalar(f"metrics/{name}/{metric}", value, current_iter)
        if parts:
            logger.info(f"Validation on {name} at {current_iter}: {', '.join(parts)}")
        first_set = next((d["name"] for key, d in self.opt.get("datasets", {}).items() if key != "train"), name)
        if self.opt["is_train"] and name == first_set and any(improved[:1]):
            nets = {"params": self.net_g} | ({"params_ema": self.net_g_ema} if hasattr(self, "net_g_ema") else {})
            self.save_network(list(nets.values()), "net_g", "best", list(nets))

    def _record(self, dataset: str, metric: str, value: float, iteration: Any) -> bool:
        """Note a score, in BasicSR's layout, and tell whether it is the best so far."""
        settings = self.opt["val"]["metrics"][metric]
        better = settings.get("better") or "higher"
        best = self.best_metric_results.setdefault(dataset, {}).get(metric)
        # A score taken under other settings, before the run was resumed, is no measure for this one.
        if (
            best
            and best["settings"] == settings
            and (value <= best["val"] if better == "higher" else value >= best["val"])
        ):
            return False
        record = {"better": better, "val": value, "iter": iteration, "settings": dict(settings)}
        self.best_metric_results[dataset][metric] = record
        return True
