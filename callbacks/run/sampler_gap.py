"""Watches the gap between the sampler's log-probs and the trainer's."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn

# Below this, a gap is rounding, however it has grown.
_ROUNDING = 0.01


class SamplerGapMonitor(Callback):
    """Warns when ``train/sampler_gap`` is large or has grown, and again each time that it doubles.

    Args:
        limit: A gap above this, in nats a token, is large.
        growth: So is one of this many times the first step's.
    """

    def __init__(self, limit: float = 0.1, growth: float = 4.0) -> None:
        self.limit = limit
        self.growth = growth
        self.bound: float | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"bound": self.bound, "options": [self.limit, self.growth]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        options = [self.limit, self.growth]
        self.bound = state_dict["bound"] if state_dict.get("options", options) == options else None

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        if "train/sampler_gap" not in trainer.callback_metrics:
            return
        gap = float(trainer.callback_metrics["train/sampler_gap"])
        if self.bound is None:
            self.bound = min(self.limit, max(_ROUNDING, self.growth * gap))
        if gap > self.bound:
            rank_zero_warn(
                f"At step {trainer.global_step} the sampler's log-probs differ from the trainer's by {gap:.3f} "
                f"a token, above {self.bound:.3f}, so the completions are off-policy. Check "
                "that both run the same model at the same precision, or set --model.correction TruncatedCorrection."
            )
            self.bound = 2 * gap
