"""STARE: while entropy is too low, surprising tokens of good completions weigh more."""

import math
from typing import Any

import torch
from jaxtyping import Float
from lightning.pytorch import Trainer
from torch import Tensor

from mmrl.records.rollouts import Rollouts
from mmrl.utils.errors import require

from .selection import check_fraction, top_share
from .target import EntropyController, Schedule


class STARE(EntropyController):
    """While a rollout's entropy is below the target, scale the advantages of each update's most surprising tokens.

    Args:
        target: In nats a token. A list is a schedule over the run. Default: 0.3.
        target_share: In place of that, a share of the first rollout's entropy, or a list of shares.
        fraction: The share that is chosen among the tokens of positive advantage, and among those of negative.
        positive_weight: The factor on the chosen tokens of positive advantage.
        negative_weight: If set, the factor on those of negative advantage. The authors' two-sided form has 0.9.
        step: If set, each rollout moves the weights this far: from 1 while below the target, and toward 1 above it.
        max_weight: How far ``step`` may raise ``positive_weight``.
        min_weight: How far it may lower ``negative_weight``.
    """

    def __init__(
        self,
        target: Schedule | None = None,
        target_share: Schedule | None = None,
        fraction: float = 0.1,
        positive_weight: float = 1.1,
        negative_weight: float | None = None,
        step: float | None = None,
        max_weight: float = 1.5,
        min_weight: float = 0.5,
    ) -> None:
        super().__init__(target, target_share, 0.3)
        self.fraction = check_fraction(self, fraction, 0.1)
        self.two_sided = negative_weight is not None
        self.positive_weight = positive_weight
        self.negative_weight = 1.0 if negative_weight is None else negative_weight
        self.step = step
        self.max_weight = max_weight
        self.min_weight = min_weight
        require(
            0 <= self.negative_weight <= 1 <= positive_weight < math.inf,
            "STARE needs a positive_weight of at least 1 and a negative_weight from 0 to 1, or it would lower entropy; "
            f"got {positive_weight} and {negative_weight}.",
        )
        require(
            self.two_sided or min_weight == 0.5, "STARE's min_weight bounds negative_weight. Set that too, or neither."
        )
        if step is None:
            require(
                (max_weight, min_weight) == (1.5, 0.5),
                "STARE's max_weight and min_weight bound weights that move. Set step too, or leave them out.",
            )
            reach = positive_weight - self.negative_weight
        else:
            require(0 < step < math.inf, f"STARE's step must be positive, or null for fixed weights; got {step}.")
            require(
                positive_weight <= max_weight and 0 <= min_weight <= self.negative_weight,
                f"STARE's weights must start from min_weight ({min_weight}, and not below 0) to max_weight "
                f"({max_weight}). Widen those bounds.",
            )
            reach = max_weight - (min_weight if self.two_sided else 1)
        require(reach > 0, "STARE has no effect with weights that stay at 1. Try a positive_weight of 1.1.")

    def on_after_credit(self, trainer: Trainer, pl_module: Any, rollouts: Rollouts) -> None:
        if rollouts.first_update and (sign := self.observe(pl_module.rollouts, rollouts.progress)) and self.step:
            self.positive_weight = min(max(self.positive_weight + sign * self.step, 1), self.max_weight)
            if self.two_sided:
                self.negative_weight = min(max(self.negative_weight - sign * self.step, self.min_weight), 1)
        weights = self._weights(rollouts)
        rollouts.token_advantage = rollouts.token_advantage * weights
        rollouts.log("stare/gate", self.gate)
        rollouts.log("stare/tokens", (weights != 1)[rollouts.completion_mask])
        rollouts.log("stare/positive_weight", self.positive_weight)
        if self.two_sided:
            rollouts.log("stare/negative_weight", self.negative_weight)

    def _weights(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        advantage = rollouts.token_advantage
        weights = torch.ones_like(advantage)
        if self.gate:
            for side, weight in [(advantage > 0, self.positive_weight), (advantage < 0, self.negative_weight)]:
                weights[top_share(-rollouts.old_logp, side & rollouts.loss_mask, self.fraction)] = weight
        return weights

    def state_dict(self) -> dict[str, Any]:
        moving = {"positive_weight": self.positive_weight} if self.step else {}
        moving |= {"negative_weight": self.negative_weight} if self.step and self.two_sided else {}
        return super().state_dict() | moving

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if self.step:  # fixed weights are options, which a resumed run may change
            self.positive_weight = state_dict.get("positive_weight", self.positive_weight)
            if self.two_sided:
                self.negative_weight = state_dict.get("negative_weight", self.negative_weight)
