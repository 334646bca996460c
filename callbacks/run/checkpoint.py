"""Keeps the newest state of a run."""

import math
import time
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from mmrl.records.part import Traits
from mmrl.utils.errors import require


def last_checkpoint(trainer: Trainer) -> Path:
    """Where the run's newest checkpoint goes. Every rank must ask."""
    return Path(trainer.log_dir or trainer.default_root_dir, "checkpoints", "last.ckpt")


class LastCheckpoint(Checkpoint):
    """Writes ``checkpoints/last.ckpt`` at each validation, at an interval, and when training ends.

    It waits for the end of a rollout, so that a resumed run goes on exactly as this one would have.

    Args:
        every_minutes: The longest time between two checkpoints.
        every_n_steps: The most updates between two.
    """

    traits: Traits = ("saves_at_end",)

    def __init__(self, every_minutes: float = 30, every_n_steps: int | None = None) -> None:
        require(every_minutes > 0, f"every_minutes must be positive, got {every_minutes}.")
        require(every_n_steps is None or every_n_steps >= 1, f"every_n_steps must be at least 1, got {every_n_steps}.")
        self.every_minutes = every_minutes
        self.every_n_steps = every_n_steps

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.step, self.time, self.due, self.saved = trainer.global_step, time.monotonic(), False, True

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self.saved = False

    def on_validation_start(self, *_: Any) -> None:
        self.saved = False  # a validation moves callbacks' state, even if the weights are saved already

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        if trainer.global_step >= getattr(pl_module, "total_updates", math.inf):
            return  # the last validation or the end of training saves it
        late = trainer.strategy.broadcast(time.monotonic() - self.time >= 60 * self.every_minutes)
        if self.due or late or trainer.global_step - self.step >= (self.every_n_steps or math.inf):
            self._save_between_rollouts(trainer, pl_module)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._save_between_rollouts(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer)

    def _save_between_rollouts(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.due = not getattr(pl_module, "between_rollouts", True)
        if not self.due:
            self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        if not self.saved and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            trainer.save_checkpoint(last_checkpoint(trainer), weights_only=False)
            self.step, self.time, self.saved = trainer.global_step, time.monotonic(), True


def save_last(trainer: Trainer) -> None:
    """Write the last checkpoint now, unless a ``LastCheckpoint`` has just done so."""
    if keeper := next((each for each in trainer.checkpoint_callbacks if isinstance(each, LastCheckpoint)), None):
        keeper._save(trainer)
    else:
        trainer.save_checkpoint(last_checkpoint(trainer), weights_only=False)
