"""Shaping by perplexity and by position, for the phase after entropy has levelled off."""

import torch
from jaxtyping import Float
from torch import Tensor

from mmrl.credit.base import TokenCredit
from mmrl.records.part import Run
from mmrl.records.rollouts import Rollouts
from mmrl.utils.errors import require
from mmrl.utils.masked import pool_z, row_mean

# How sharply the bonus for position rises around the middle of a completion.
_STEEPNESS = 15.0


class _LateCredit(TokenCredit):
    def __init__(self, strength: float, start_step: int) -> None:
        require(strength > 0, f"strength must be positive, got {strength}.")
        require(start_step >= 0, f"start_step must not be negative, got {start_step}.")
        self.strength = strength
        self.start_step = start_step

    def check(self, module: Run) -> None:
        require(
            not self.start_step or not 0 <= module.trainer.max_steps <= self.start_step,
            f"{type(self).__name__} starts after {self.start_step} updates, when the run is over. Lower its "
            "`start_step`, or raise --trainer.max_steps.",
        )


class PerplexityCredit(_LateCredit):
    """Scale each completion by ``max(0, 1 - strength * z(log perplexity))``, so that the likelier ones weigh more.

    The form follows a third party's notes. The z-score over one prompt's group and the default are our reading.

    Args:
        strength: What the factor loses for one standard deviation.
        start_step: It does nothing until this many updates are done.
    """

    needs = ("logp",)

    def __init__(self, strength: float = 0.01, start_step: int = 0) -> None:
        super().__init__(strength, start_step)

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        if rollouts.step < self.start_step:
            return rollouts.token_advantage
        surprisal = -row_mean(rollouts.signals["logp"], rollouts.completion_mask)[:, 0]
        factor = 1 - self.strength * pool_z(surprisal, rollouts.lengths > 0, rollouts.group)
        return rollouts.token_advantage * factor.clamp(min=0)[:, None]


class PositionCredit(_LateCredit):
    """``A + sign(A) * strength * sigmoid(15 * (position - 0.5))``, with position from 0 to 1 along the completion.

    The form follows a third party's notes. The curve and the default are our reading. It takes no statistics.

    Args:
        strength: About what the advantage's size gains at a completion's end.
        start_step: It does nothing until this many updates are done.
    """

    def __init__(self, strength: float = 0.1, start_step: int = 0) -> None:
        super().__init__(strength, start_step)

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        advantage, last = rollouts.token_advantage, rollouts.lengths[:, None] - 1
        if rollouts.step < self.start_step:
            return advantage
        position = (torch.arange(advantage.shape[1]).to(advantage) / last).where(last > 0, 1)
        return advantage + advantage.sign() * self.strength * (_STEEPNESS * (position - 0.5)).sigmoid()
