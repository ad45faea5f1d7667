"""TensorBoard logs, which are never a reason for a run to stop."""

import importlib.metadata
import threading
from contextlib import suppress
from pathlib import Path

from ..models.checkpoints import logger


class Board:
    """A SummaryWriter for a run that has `done` iterations behind it; what it logged past those is dropped."""

    def __init__(self, folder: Path, done: int) -> None:
        from torch.utils.tensorboard import SummaryWriter  # slow to import

        self.writer = SummaryWriter(str(folder), purge_step=done + 1 if done else None)
        self.failed = False
        logger.info(f"Curves: tensorboard --logdir {folder}")
        if any(importlib.metadata.distributions(name="tb-nightly")):
            logger.info(
                "  If the viewer that came with BasicSR crashes: "
                "pip uninstall -y tb-nightly tensorboard && pip install tensorboard"
            )

    def __enter__(self) -> "Board":
        self.previous_hook, threading.excepthook = threading.excepthook, self._on_thread_error
        return self

    def __exit__(self, *_: object) -> None:
        if not self.failed:
            with suppress(OSError):
                self.writer.close()
        threading.excepthook = self.previous_hook

    def _on_thread_error(self, event: threading.ExceptHookArgs) -> None:
        if isinstance(event.exc_value, OSError) and type(event.thread).__module__.startswith("tensorboard."):
            self._give_up(event.exc_value)
        else:
            self.previous_hook(event)

    def _give_up(self, error: OSError) -> None:
        if not self.failed:
            self.failed = True
            logger.warning(f"No more TensorBoard logs: {error}")

    def add_scalar(self, tag: str, value: float, iteration: int) -> None:
        if not self.failed:
            try:
                self.writer.add_scalar(tag, value, iteration)
            except OSError as error:
                self._give_up(error)
