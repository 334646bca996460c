"""EM-FT: the model learns to be sure of its own answers, with no labels."""

from typing import Any

import torch
from jaxtyping import Float
from lightning.pytorch import Trainer
from torch import Tensor

from mmrl.objectives import ClippedObjective
from mmrl.records.rollouts import Rollouts
from mmrl.training.hooks import TokenCallback
from mmrl.utils.errors import ConfigError, require

from .conflicts import KeepsEntropy, others, require_single
from .top_entropy import TopEntropyMask


class EntropyMinimisation(TokenCallback):
    """Replace the policy loss by the mean, over answers, of the sum of their tokens' entropies.

    Rewards are logged, and not trained on. The sum favours short answers: watch ``train/length``.
    """

    live = ("entropy",)

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        require_single(self, trainer)
        if rivals := others(self, trainer, KeepsEntropy):
            raise ConfigError(
                f"EntropyMinimisation lowers entropy, and {type(rivals[0]).__name__} keeps it up. Remove one."
            )
        idle = [*pl_module.credit, *pl_module.bonuses, *others(self, trainer, TopEntropyMask)]
        idle += [pl_module.loss.objective] * (type(pl_module.loss.objective) is not ClippedObjective)
        idle += filter(None, [pl_module.loss.correction])
        require(
            not idle,
            f"EntropyMinimisation replaces the policy loss, which {' and '.join(type(i).__name__ for i in idle)} would "
            "shape. Use it by itself, under --model GRPO.",
        )
        require(
            not pl_module.dynamic_sampling,
            "EntropyMinimisation learns from every answer, and dynamic sampling drops groups by their rewards. "
            "Set --model.dynamic_sampling false.",
        )

    def on_after_credit(self, trainer: Trainer, pl_module: Any, rollouts: Rollouts) -> None:
        rollouts.token_advantage = torch.zeros_like(rollouts.token_advantage)
        # A loss term is averaged as the policy loss is. This factor turns any such average into one over answers.
        weights = pl_module.loss.aggregation(rollouts) * (rollouts.lengths > 0).sum()
        rollouts.signals["entropy_minimisation"] = weights.reciprocal().where(weights > 0, 0)

    def loss_term(
        self, trainer: Trainer, pl_module: Any, logp: Float[Tensor, "batch token"], rollouts: Rollouts
    ) -> Float[Tensor, "batch token"]:
        return rollouts.signals["entropy_minimisation"] * rollouts.signals["entropy"]
