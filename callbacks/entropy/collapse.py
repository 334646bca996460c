"""Notices when entropy has collapsed."""

import math
from typing import Any, Literal

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn

from mmrl.records.part import traits_of
from mmrl.training.hooks import TokenCallback
from mmrl.utils.errors import require

from ..run.checkpoint import last_checkpoint
from .conflicts import KeepsEntropy, others
from .target import EntropyController, mean_entropy


class CollapseGuard(TokenCallback):
    """Warn, or save and stop, when entropy has been below a floor for several rollouts in a row.

    Args:
        floor: In nats a token.
        floor_share: In place of that, a share of the first rollout's entropy. Default: 0.25.
        patience: How many rollouts in a row must be below it.
        action: ``warn`` does so once for each collapse. ``stop`` also ends the run, in ``checkpoints/last.ckpt``.
    """

    needs = ("entropy",)

    def __init__(
        self,
        floor: float | None = None,
        floor_share: float | None = None,
        patience: int = 5,
        action: Literal["warn", "stop"] = "warn",
    ) -> None:
        require(floor is None or floor_share is None, "CollapseGuard takes floor or floor_share. Remove one of them.")
        self.relative = floor is None
        self.floor = next(each for each in (floor, floor_share, 0.25) if each is not None)
        require(
            0 < self.floor < (1 if self.relative else math.inf),
            f"CollapseGuard's floor must be positive, and its floor_share also below 1; got {self.floor}.",
        )
        require(patience >= 1, f"CollapseGuard's patience must be at least 1, got {patience}.")
        require(action in ("warn", "stop"), f"CollapseGuard's action must be warn or stop, got {action!r}.")
        self.patience = patience
        self.action = action
        self.start: float | None = None
        self.below = 0
        self._stopping = False

    @property
    def state_key(self) -> str:
        return self._generate_state_key(action=self.action)  # one guard may warn early, and another stop late

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        for other in others(self, trainer, EntropyController) if stage == "fit" else []:
            require(
                other.relative != self.relative or self.floor < min(other.schedule),
                f"{type(other).__name__} aims as low as {min(other.schedule)}, which CollapseGuard, with its floor at "
                f"{self.floor}, would take for a collapse. Put the floor below the target.",
            )

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, *_: Any, **__: Any) -> None:
        rollouts = outputs["rollouts"]
        if rollouts is None or not math.isfinite(entropy := mean_entropy(rollouts).item()):
            return
        self.start = entropy if self.start is None else self.start
        floor = self.floor * (self.start if self.relative else 1)
        self.below = self.below + 1 if entropy < floor else 0
        for name, value in {"floor": floor, "rollouts_below": float(self.below)}.items():
            pl_module.log(f"train/collapse_{self.action}/{name}", value, batch_size=1, rank_zero_only=True)
        if self.below == self.patience or (self.below > self.patience and self.action == "stop"):
            holders = [type(each).__name__ for each in others(self, trainer, KeepsEntropy)]
            hold = f"strengthen {holders[0]}" if holders else "hold it up with the callback AdaptiveEntropyBonus"
            message = (
                f"Entropy has collapsed: at step {trainer.global_step} it is {entropy:.3g}, from {self.start:.3g} at "
                f"the start, and has been below {floor:.3g} for {self.below} rollouts. Lower --model.learning_rate, "
                f"or {hold}."
            )
            if self.action == "stop":
                self.below = 0  # so that a resumed run has time to recover
                trainer.should_stop = self._stopping = True
                message += f" The run stops here, and is saved in {last_checkpoint(trainer)}."
            rank_zero_warn(message)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        if self._stopping and not any("saves_at_end" in traits_of(each) for each in pl_module.trainer.callbacks):
            trainer.save_checkpoint(last_checkpoint(trainer))
        self._stopping = False

    def state_dict(self) -> dict[str, Any]:
        return {"start": self.start, "below": self.below}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.start, self.below = state_dict["start"], state_dict["below"]
