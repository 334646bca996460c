"""The 80/20 rule: only the most uncertain tokens learn."""

from typing import Any

from lightning.pytorch import Trainer

from mmrl.records.part import Traits
from mmrl.records.rollouts import Rollouts
from mmrl.training.hooks import TokenCallback

from .conflicts import require_single
from .selection import check_fraction, top_share


class TopEntropyMask(TokenCallback):
    """Keep each update's tokens of highest entropy, and take the rest out of the loss, its terms and its divisor.

    Args:
        fraction: The share that is kept, of the tokens that the loss still covers.
    """

    traits: Traits = ("shapes_policy_loss",)
    needs = ("entropy",)

    def __init__(self, fraction: float = 0.2) -> None:
        self.fraction = check_fraction(self, fraction, 0.2)

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        require_single(self, trainer)

    def on_after_credit(self, trainer: Trainer, pl_module: Any, rollouts: Rollouts) -> None:
        rollouts.loss_mask = top_share(rollouts.signals["entropy"], rollouts.loss_mask, self.fraction)
        rollouts.token_advantage = rollouts.token_advantage * rollouts.loss_mask
        rollouts.log("top_entropy_mask/tokens", rollouts.loss_mask[rollouts.completion_mask])
