"""The ranking of R³: where all completions are wrong, the truncated ones are ranked by the shape of their entropy."""

import torch
from jaxtyping import Float
from torch import Tensor

from mmrl.advantages import GroupAdvantage
from mmrl.credit.outcome import ReplacingCredit, scored
from mmrl.records.part import Traits
from mmrl.records.rollouts import Rollouts
from mmrl.utils.errors import require
from mmrl.utils.masked import pool_any, row_mean, row_top, share_of


class R3RankingCredit(ReplacingCredit):
    """Reward truncated completions by rank, from ``max_reward`` down to 0, and recompute their group's advantage.

    One completion beats another if its peak entropy is higher and its mean entropy lower. Those with equal wins
    share their mean reward. This follows the paper, and the defaults are our reading. Its statistics span one prompt's
    group, which must have no correct completion and two truncated ones. R³'s replay and reflection are left out.

    Args:
        peak_fraction: The peak is the mean of this share of a completion's highest entropies.
        max_reward: The best completion's reward. Keep it below that of a correct completion.
    """

    traits: Traits = ("reads_correct", "learns_from_ties", "learns_from_truncated")
    needs = ("entropy",)

    def __init__(self, peak_fraction: float = 0.2, max_reward: float = 0.5) -> None:
        require(0 < peak_fraction < 1, f"peak_fraction must be between 0 and 1, got {peak_fraction}. Try 0.2.")
        require(max_reward > 0, f"max_reward must be positive, got {max_reward}. Try 0.5.")
        self.peak_fraction = peak_fraction
        self.max_reward = max_reward

    def rewards(self, rollouts: Rollouts) -> Float[Tensor, "batch"]:
        """The reward of each completion that is ranked, and NaN for the others."""
        mask, entropy, group = rollouts.completion_mask, rollouts.signals["entropy"], rollouts.group
        top = row_top(entropy, mask, share_of(rollouts.lengths, self.peak_fraction, round_up=False))
        peak, mean = row_mean(entropy, top), row_mean(entropy, mask)
        ranked = rollouts.truncated & scored(rollouts) & mask.any(dim=1) & ~pool_any(rollouts.correct, group)
        rewards = torch.full_like(rollouts.reward, torch.nan)
        for index in group[ranked].unique():
            rows = ranked & (group == index)
            wins = ((peak[rows] > peak[rows].T) & (mean[rows] < mean[rows].T)).sum(dim=1, keepdim=True)
            if len(wins) > 1:
                rank = (wins < wins.T).sum(dim=1) + ((wins == wins.T).float().sum(dim=1) - 1) / 2
                rewards[rows] = self.max_reward * (1 - rank / (len(wins) - 1))
        return rewards

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        rewards = self.rewards(rollouts)
        ranked = ~rewards.isnan()
        rollouts.log("ranked_answers", ranked)
        advantage = GroupAdvantage()(rewards.where(ranked, rollouts.reward), rollouts.group)
        again = pool_any(ranked, rollouts.group)[:, None] & rollouts.completion_mask
        return advantage[:, None].where(again, rollouts.token_advantage)
