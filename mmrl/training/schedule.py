"""The learning rate over a run."""

import math
from typing import Any, Literal, Protocol

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau

from mmrl.utils.errors import require

Decay = Literal["none", "linear", "cosine"]


def learning_rate_factor(update: int, warmup: int, decay: Decay, total: float) -> float:
    """The share of the full rate for an update, counted from 0. Neither the first nor the last update gets 0."""
    if update < warmup:
        return (update + 1) / (warmup + 1)
    done = min(1.0, (update - warmup) / max(1, total - warmup))
    return {"none": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[decay]


class _Scheduled(Protocol):
    warmup_steps: int
    lr_decay: Decay
    total_updates: float

    @property
    def trainer(self) -> Any: ...


class Schedule:
    """Steps the scheduler that ``configure_optimizers`` returned. With none, the module's options still apply."""

    def __init__(self, module: _Scheduled) -> None:
        self.module = module
        self._scheduler: Any = None

    def scheduler_for(self, optimizer: Optimizer) -> LambdaLR:
        """The scheduler that ``warmup_steps`` and ``lr_decay`` describe."""
        self._scheduler = LambdaLR(optimizer, self._factor)
        return self._scheduler

    def _factor(self, update: int) -> float:
        return learning_rate_factor(update, self.module.warmup_steps, self.module.lr_decay, self.module.total_updates)

    def start(self) -> None:
        """Call it when the run's length is known, and any checkpoint is restored."""
        trainer, hook = self.module.trainer, f"{type(self.module).__name__}.configure_optimizers"
        given = [config.scheduler for config in trainer.lr_scheduler_configs]
        require(
            len(trainer.optimizers) == 1 and len(given) <= 1,
            f"{hook} must return one optimiser, with one scheduler at most. Use parameter groups for several rates.",
        )
        asked = self.module.warmup_steps > 0 or self.module.lr_decay != "none"
        if given and given[0] is not self._scheduler:
            self._scheduler = given[0]
            require(not asked, f"{hook} returns a scheduler, so warmup_steps and lr_decay would have no effect.")
            require(
                not isinstance(self._scheduler, ReduceLROnPlateau),
                f"{hook} returns ReduceLROnPlateau, but a scheduler is stepped after each update, with no metric. "
                "Return the optimiser alone, and step that scheduler in a callback's on_validation_end.",
            )
        elif given or asked:
            self._set_rate(self._scheduler if given else self.scheduler_for(trainer.optimizers[0]))
        else:
            self._scheduler = None

    def _set_rate(self, scheduler: LambdaLR) -> None:
        """A checkpoint brings back its own rate. Set the one that the config's rate, schedule and length now give."""
        groups = scheduler.optimizer.param_groups
        scheduler.last_epoch = self.module.trainer.global_step
        scheduler.base_lrs = [group["initial_lr"] for group in groups]
        for group in groups:
            group["lr"] = group["initial_lr"] * self._factor(scheduler.last_epoch)

    def step(self) -> None:
        if self._scheduler is not None:
            self._scheduler.step()
