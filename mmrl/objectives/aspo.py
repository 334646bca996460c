"""ASPO: the ratio is inverted for tokens with positive advantage."""

import torch
from jaxtyping import Float
from torch import Tensor

from mmrl.objectives.aggregation import TokenMean
from mmrl.objectives.ratios import high_entropy, log_clipped, log_ratio
from mmrl.objectives.surrogate import OffPolicyObjective
from mmrl.records.rollouts import Rollouts
from mmrl.utils.errors import not_negative, require


class ASPO(OffPolicyObjective):
    """PPO's clip, but a token with positive advantage learns with weight ``1 / r``, so that one left behind catches up.

    Checked against the authors' code. Their recipe adds ``ReferenceKL(0.001, entropy_quantile=0.8)``.

    Args:
        clip: How far the ratio may move in the direction of the advantage before the token stops learning.
        clip_uncertain: The same for tokens of high entropy.
        entropy_quantile: Entropy is high above this quantile of the completion's.
        max_weight: A larger weight is clamped to this, and the token goes on learning.
    """

    needs = ("entropy",)
    aggregation = TokenMean()

    def __init__(
        self, clip: float = 0.2, clip_uncertain: float = 0.4, entropy_quantile: float = 0.8, max_weight: float = 3.0
    ) -> None:
        not_negative(clip=clip, clip_uncertain=clip_uncertain)
        require(0 <= entropy_quantile <= 1, f"entropy_quantile must be from 0 to 1, got {entropy_quantile}. Try 0.8.")
        require(max_weight > 1, f"max_weight must be above 1, got {max_weight}. Try 3.")
        self.clip = clip
        self.clip_uncertain = clip_uncertain
        self.entropy_quantile = entropy_quantile
        self.max_weight = max_weight

    def __call__(self, logp: Float[Tensor, "batch token"], rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        ratio, advantage = log_ratio(logp, rollouts).exp(), rollouts.token_advantage
        clip = torch.where(high_entropy(rollouts, self.entropy_quantile), self.clip_uncertain, self.clip)
        x = torch.where(advantage >= 0, ratio.clamp(max=1 + clip), ratio.clamp(min=1 - clip))
        weight = torch.where(advantage >= 0, x / x.detach().square(), x)
        capped = weight > self.max_weight
        log_clipped(rollouts, (x != ratio) | capped)
        return -advantage * torch.where(capped, self.max_weight * logp, weight)
