"""Two unrelated methods that are both called SAPO."""

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mmrl.objectives.aggregation import SequenceMean, TokenMean
from mmrl.objectives.ratios import clipped_loss, log_ratio
from mmrl.objectives.surrogate import OffPolicyObjective
from mmrl.records.part import Run, Traits
from mmrl.records.rollouts import Rollouts
from mmrl.utils.errors import not_negative, positive, require


class SoftSAPO(OffPolicyObjective):
    """Soft adaptive policy optimisation, the ``sapo`` of verl and TRL: ``-A (4 / T) sigmoid(T (r - 1))``.

    The gradient fades as the ratio leaves 1, and nothing is clipped. Checked against verl.

    Args:
        temperature_positive: T for tokens with positive advantage. The higher, the sooner the gradient fades.
        temperature_negative: T for the others.
    """

    aggregation = SequenceMean()

    def __init__(self, temperature_positive: float = 1.0, temperature_negative: float = 1.05) -> None:
        positive(temperature_positive=temperature_positive, temperature_negative=temperature_negative)
        self.temperature_positive = temperature_positive
        self.temperature_negative = temperature_negative

    def __call__(self, logp: Float[Tensor, "batch token"], rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        ratio, advantage = log_ratio(logp, rollouts).exp(), rollouts.token_advantage
        temperature = torch.where(advantage > 0, self.temperature_positive, self.temperature_negative)
        return -advantage * 4 / temperature * (temperature * (ratio - 1)).sigmoid()


class GuardedTokenMean(TokenMean):
    """The token mean. It also leaves ``guard_scale``, which turns it into a mean over the tokens that are guarded."""

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        guarded = rollouts.loss_mask & (rollouts.advantage >= 0)[:, None]
        rollouts.signals["guard_scale"] = guarded * (rollouts.loss_mask.sum() / guarded.sum().clamp(min=1))
        return super().__call__(rollouts)


class SearchSAPO(OffPolicyObjective):
    """Search agent policy optimisation: the clipped loss, and ``-log r`` on good completions' tokens that have fallen.

    The penalty is a mean over all tokens of completions with A >= 0, tied ones included. Built from a third party's
    code listing. The defaults are our reading, and a ratio at the threshold itself is spared, unlike in the listing.

    Args:
        coef: The weight of the penalty.
        threshold: It acts on ratios below this.
        clip_low: How far the ratio may fall before a token with negative advantage stops learning.
        clip_high: How far it may rise before a token with positive advantage does.
    """

    traits: Traits = ("sorts_by_reward",)
    aggregation = GuardedTokenMean()

    def __init__(
        self, coef: float = 0.1, threshold: float = 1.0, clip_low: float = 0.2, clip_high: float = 0.2
    ) -> None:
        not_negative(coef=coef, clip_low=clip_low, clip_high=clip_high)
        require(0 < threshold <= 1, f"threshold must be above 0 and at most 1, got {threshold}. Try 1.")
        self.coef = coef
        self.threshold = threshold
        self.clip_low = clip_low
        self.clip_high = clip_high

    def check(self, module: Run) -> None:
        require(
            any(isinstance(part, GuardedTokenMean) for part in module.parts),
            "SearchSAPO averages its two parts over different tokens, in its own way. Take --model.aggregation out.",
        )
        super().check(module)

    def active(self, rollouts: Rollouts) -> Bool[Tensor, "batch token"]:
        return super().active(rollouts) | (rollouts.advantage >= 0)[:, None]

    def __call__(self, logp: Float[Tensor, "batch token"], rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        log_r = log_ratio(logp, rollouts)
        penalty = -log_r * (log_r.exp() < self.threshold) * rollouts.signals["guard_scale"]
        return clipped_loss(log_r.exp(), rollouts, self.clip_low, self.clip_high) + self.coef * penalty
