"""CPPO: a trust region whose budget runs along the completion."""

from typing import Literal

from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import pad

from mmrl.advantages import UnscaledAdvantage
from mmrl.objectives.aggregation import ConstantMean
from mmrl.objectives.ratios import log_clipped, log_ratio, row_quantile
from mmrl.objectives.surrogate import OffPolicyObjective
from mmrl.records.rollouts import Rollouts
from mmrl.utils.errors import not_negative, positive, require


class CPPO(OffPolicyObjective):
    """``-r A`` on the tokens whose probability has moved less than their prefix leaves room for, or is moving back.

    The mask is checked against the authors' code. The average and the advantage are those of their recipe.

    Args:
        delta: The most that a token's probability may move. The authors use 0.2 for mixtures of experts.
        last_weight: A move counts in full on the first token, and falls in a line to this share on the last.
        budget: The mean move that a prefix is allowed. A completion that has moved more gets up to twice this.
        anchor: Whether moves are measured from the sampler, or from the trainer before it learnt.
    """

    aggregation = ConstantMean()
    advantage = UnscaledAdvantage()

    def __init__(
        self,
        delta: float = 0.15,
        last_weight: float = 0.8,
        budget: float = 0.02,
        anchor: Literal["sampler", "old"] = "sampler",
    ) -> None:
        positive(delta=delta)
        not_negative(budget=budget)
        require(0 < last_weight <= 1, f"last_weight must be above 0 and at most 1, got {last_weight}. Try 0.8.")
        require(anchor in ("sampler", "old"), f"anchor must be sampler or old, got {anchor!r}.")
        self.delta = delta
        self.last_weight = last_weight
        self.budget = budget
        self.anchored_on_sampler = anchor == "sampler"

    def _within_budget(self, logp: Float[Tensor, "batch token"], rollouts: Rollouts) -> Bool[Tensor, "batch token"]:
        mask = rollouts.completion_mask
        anchor = rollouts.sampler_logp if self.anchored_on_sampler else rollouts.old_logp
        move = (logp.exp() - anchor.exp()).abs().where(mask, 0)
        along = (mask.cumsum(dim=1) - 1) / (rollouts.lengths[:, None] - 1).clamp(min=1)
        weight = (1 - (1 - self.last_weight) * along) * mask
        budget = row_quantile(move, mask, 0.9).clamp(self.budget, 2 * self.budget)
        saved = pad(weight * (budget - move), (1, -1)).cumsum(dim=1)
        return weight * move <= self.delta + saved.clamp(max=0)

    def __call__(self, logp: Float[Tensor, "batch token"], rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        ratio, advantage = log_ratio(logp, rollouts, self.anchored_on_sampler).exp(), rollouts.token_advantage
        keep = (advantage * (ratio - 1) <= 0) | self._within_budget(logp.detach(), rollouts)
        log_clipped(rollouts, ~keep)
        return -ratio * advantage * keep
