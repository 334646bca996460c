"""EM-FT: minimises the entropy of the model's own completions, with no labels."""

from typing import Any

import torch
from jaxtyping import Float
from lightning.pytorch import Trainer
from torch import Tensor

from mmrl.records.part import Traits
from mmrl.records.rollouts import Rollouts
from mmrl.training.hooks import TokenCallback

from .conflicts import require_single


class EntropyMinimisation(TokenCallback):
    """Replace the policy loss by the mean, over completions, of the sum of their tokens' entropies.

    Rewards are logged, and not trained on. The sum favours short completions: watch ``train/length``.
    """

    traits: Traits = ("lowers_entropy", "replaces_policy_loss", "learns_from_ties")
    live = ("entropy",)

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            require_single(self, trainer)

    def on_after_credit(self, trainer: Trainer, pl_module: Any, rollouts: Rollouts) -> None:
        rollouts.token_advantage = torch.zeros_like(rollouts.token_advantage)
        # A loss term is averaged as the policy loss is. This factor turns any such average into one over completions.
        weights = pl_module.loss.aggregation(rollouts) * (rollouts.lengths > 0).sum()
        rollouts.signals["entropy_minimisation"] = weights.reciprocal().where(weights > 0, 0)

    def loss_term(
        self, trainer: Trainer, pl_module: Any, logp: Float[Tensor, "batch token"], rollouts: Rollouts
    ) -> Float[Tensor, "batch token"]:
        return rollouts.signals["entropy_minimisation"] * rollouts.signals["entropy"]
