"""An entropy bonus whose weight follows a target, as in Skywork-OR1."""

import math
from typing import Any

from jaxtyping import Float
from lightning.pytorch import Trainer
from torch import Tensor

from mmrl.records.rollouts import Rollouts
from mmrl.utils.errors import require

from .target import EntropyController, Schedule


class AdaptiveEntropyBonus(EntropyController):
    """Subtract ``coef`` times the entropy from the loss, if the rollout before this one was below the target.

    ``coef`` starts at 0. It rises by a step after each rollout below the target, and falls by one after any other.

    Args:
        target: In nats a token. A list is a schedule over the run. Default: 0.2.
        target_share: In place of that, a share of the first rollout's entropy, or a list of shares.
        step: How far one rollout moves the coefficient.
        max_coef: The most that it may reach.
    """

    live = ("entropy",)

    def __init__(
        self,
        target: Schedule | None = None,
        target_share: Schedule | None = None,
        step: float = 1e-4,
        max_coef: float = 0.005,
    ) -> None:
        super().__init__(target, target_share, 0.2)
        require(
            0 < step <= max_coef < math.inf,
            f"AdaptiveEntropyBonus needs 0 < step <= max_coef, got {step} and {max_coef}. "
            "Try a max_coef of 10 to 50 steps.",
        )
        self.step = step
        self.max_coef = max_coef
        self.coef = 0.0
        self.applied = 0.0

    def on_after_credit(self, trainer: Trainer, pl_module: Any, rollouts: Rollouts) -> None:
        if rollouts.first_update:
            self.applied = self.gate * self.coef
            rollouts.log("adaptive_entropy_bonus/gate", self.gate)
            rollouts.log("adaptive_entropy_bonus/coef", self.coef)
            if self.observe(pl_module.rollouts, rollouts.progress) is not None:
                self.coef = min(max(self.coef + (self.step if self.gate else -self.step), 0.0), self.max_coef)

    def loss_term(
        self, trainer: Trainer, pl_module: Any, logp: Float[Tensor, "batch token"], rollouts: Rollouts
    ) -> Float[Tensor, "batch token"] | None:
        return -self.applied * rollouts.signals["entropy"] if self.applied else None

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"coef": self.coef}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.coef = min(state_dict["coef"], self.max_coef)
