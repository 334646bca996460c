"""CISPO, and the objectives that likewise put a constant weight on the log-prob."""

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from mmrl.objectives.aggregation import TokenMean
from mmrl.objectives.ratios import log_clipped, log_ratio
from mmrl.objectives.surrogate import Objective, OffPolicyObjective
from mmrl.records.rollouts import Rollouts
from mmrl.utils.errors import not_negative, positive


class CISPO(OffPolicyObjective):
    """``-clip(r) A logp``, with no gradient through the weight, so a clipped token still learns. Checked against verl.

    Args:
        clip_low: The weight is at least 1 minus this. At 1 there is no lower bound.
        clip_high: The weight is at most 1 plus this. TRL's ``epsilon_high`` is that sum.
    """

    aggregation = TokenMean()

    def __init__(self, clip_low: float = 1.0, clip_high: float = 0.2) -> None:
        not_negative(clip_low=clip_low, clip_high=clip_high)
        self.clip_low = clip_low
        self.clip_high = clip_high

    def _log_weight(self, logp: Float[Tensor, "batch token"], rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        return log_ratio(logp, rollouts)

    def __call__(self, logp: Float[Tensor, "batch token"], rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        weight = self._log_weight(logp.detach(), rollouts).exp()
        clipped = weight.clamp(1 - self.clip_low, 1 + self.clip_high)
        log_clipped(rollouts, clipped != weight)
        return -clipped * rollouts.token_advantage * logp


class MinPRO(CISPO):
    """Minimum prefix ratio: CISPO, with each ratio multiplied by the smallest one before it in the completion.

    That rule is from the abstract and a third party's port. The form of the loss and the defaults are our reading.

    Args:
        clip_low: The weight is at least 1 minus this. At 1 there is no lower bound.
        clip_high: The weight is at most 1 plus this.
    """

    def __init__(self, clip_low: float = 1.0, clip_high: float = 4.0) -> None:
        super().__init__(clip_low, clip_high)

    def _log_weight(self, logp: Float[Tensor, "batch token"], rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        own = log_ratio(logp, rollouts)
        earlier = pad(own.where(rollouts.completion_mask, torch.inf), (1, -1), value=torch.inf)
        return own + earlier.cummin(dim=1).values.nan_to_num(posinf=0)


class SAOLoss(Objective):
    """SAO's loss alone: ``-d A logp`` while d, the ratio to the sampler, is inside a band, and 0 outside it.

    ``SAO`` is the full method, with one completion per prompt and A from a critic. The loss is from
    third-party notes, and the defaults from a third party's port. That d carries no gradient is our reading.

    Args:
        clip_low: A token is dropped once d is down to 1 minus this. For coding tasks, 0.8.
        clip_high: Or up to 1 plus this. For coding tasks, 3.
    """

    aggregation = TokenMean()
    anchored_on_sampler = True

    def __init__(self, clip_low: float = 0.3, clip_high: float = 5.0) -> None:
        positive(clip_low=clip_low, clip_high=clip_high)
        self.clip_low = clip_low
        self.clip_high = clip_high

    def __call__(self, logp: Float[Tensor, "batch token"], rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        d = log_ratio(logp.detach(), rollouts, against_sampler=True).exp()
        inside = (1 - self.clip_low < d) & (d < 1 + self.clip_high)
        log_clipped(rollouts, ~inside)
        return -d * inside * rollouts.token_advantage * logp
