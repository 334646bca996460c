"""AgentOPSD: a turn's credit follows how far it moved a hinted teacher's belief in success."""

import torch
from jaxtyping import Float
from torch import Tensor

from mmrl.credit import TokenCredit
from mmrl.credit.outcome import scored
from mmrl.credit.turns import by_unit, discounted, unit_means
from mmrl.records.part import Traits
from mmrl.records.rollouts import Rollouts
from mmrl.signals.teacher import teacher_gap
from mmrl.utils.errors import not_negative, require
from mmrl.utils.masked import pool_mean, row_z


class AgentOPSDCredit(TokenCredit):
    """Scales each turn's advantage by at most ``mix * band``. Checked against the authors' code.

    The belief starts at the group's mean reward, which must be from 0 to 1, and each turn adds its gap to the logit.
    Gaps are negative on average, so long turns drive the belief to its floor.

    Args:
        mix: The share of the advantage that is reshaped.
        band: The most by which that share changes.
        decay: What a turn keeps of the earlier turns' gaps.
    """

    needs = ("teacher_logp", "logp")
    traits: Traits = ("reads_episodes", "reads_reward")

    def __init__(self, mix: float = 0.5, band: float = 0.2, decay: float = 1.0) -> None:
        not_negative(mix=mix, band=band)
        require(0 <= decay <= 1, f"decay must be from 0 to 1, got {decay}.")
        self.mix = mix
        self.band = band
        self.decay = decay

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        turn, gap, reward = rollouts.turn, teacher_gap(rollouts), rollouts.reward
        require(
            not ((reward < 0) | (reward > 1)).any(),
            "AgentOPSDCredit reads the reward as a chance of success, so it must be from 0 to 1. Scale the rewards.",
        )
        prior = pool_mean(reward, scored(rollouts), rollouts.group).clamp(1e-4, 1 - 1e-4)[:, None]
        evidence = discounted(by_unit(gap, turn, rollouts).flip(1), self.decay).flip(1)
        belief = (prior.logit() + evidence).sigmoid().clamp(1e-6, 1 - 1e-6)
        z = row_z(torch.cat([prior, belief], dim=1).diff(dim=1), unit_means(gap, turn, rollouts)[1], correction=0)
        change = (rollouts.advantage.sign()[:, None] * z).clamp(-1, 1).gather(1, turn)
        return rollouts.token_advantage * (1 + self.mix * self.band * change)
