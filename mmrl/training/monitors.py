"""Puts Lightning's ``LearningRateMonitor`` on the run's step axis."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LearningRateMonitor


def share_step_axis(trainer: Trainer) -> None:
    """It would log at the count of batches begun. Have it log at the step of the rollout that the rate applies to."""
    for config in trainer.lr_scheduler_configs:
        config.interval = "step"  # as it is stepped. Only the monitor reads this, and would log once in an epoch.
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, LearningRateMonitor):
            held = _HeldRates(callback)
            for hook in ("on_train_epoch_start", "on_train_batch_start", "on_train_batch_end"):
                setattr(callback, hook, getattr(held, hook))


class _HeldRates:
    """Stands in for the monitor's loggers until the rollout ends, since only then is its step known."""

    def __init__(self, monitor: LearningRateMonitor) -> None:
        self.monitor = monitor
        self.metrics: dict[str, float] = {}

    def log_metrics(self, metrics: dict[str, float], step: int | None = None) -> None:
        self.metrics |= metrics

    def on_train_epoch_start(self, trainer: Trainer, *arguments: Any) -> None:
        type(self.monitor).on_train_epoch_start(self.monitor, _WithLogger(trainer, self), *arguments)  # type: ignore[arg-type]

    def on_train_batch_start(self, trainer: Trainer, *arguments: Any) -> None:
        type(self.monitor).on_train_batch_start(self.monitor, _WithLogger(trainer, self), *arguments)  # type: ignore[arg-type]

    def on_train_batch_end(self, trainer: Trainer, module: Any, *arguments: Any) -> None:
        type(self.monitor).on_train_batch_end(self.monitor, trainer, module, *arguments)
        if self.metrics and module.between_rollouts:
            for logger in trainer.loggers:
                logger.log_metrics(self.metrics, step=trainer.global_step)
            self.metrics = {}


class _WithLogger:
    def __init__(self, trainer: Trainer, logger: _HeldRates) -> None:
        self._trainer, self.loggers = trainer, [logger]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trainer, name)
