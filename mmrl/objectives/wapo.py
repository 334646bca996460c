"""WAPO: only the winners of a group are learnt from."""

from dataclasses import replace

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mmrl.advantages import UnscaledAdvantage
from mmrl.objectives.aggregation import Aggregation
from mmrl.objectives.ratios import clipped_loss, log_ratio
from mmrl.objectives.surrogate import Objective
from mmrl.records.rollouts import Rollouts
from mmrl.utils.errors import not_negative


class WinningGroupsMean(Aggregation):
    """The sum over ``G L M``: the group size, the length limit, and the number of groups that have a winner."""

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        winners = ((rollouts.token_advantage > 0) & rollouts.completion_mask).any(dim=1)
        completions = torch.isin(rollouts.group, rollouts.group[winners]).sum().clamp(min=rollouts.sampling.group_size)
        return rollouts.loss_mask / (completions * rollouts.sampling.max_new_tokens)


class WAPO(Objective):
    """Winner advantage policy optimisation: ``-min(r, 1 + clip_high) A`` where A > 0, with r against the sampler.

    Built from the authors' code. Their constant divisor counts the prompt's length too, which only scales the loss.

    Args:
        clip_high: How far the ratio may rise before a token stops learning.
    """

    aggregation = WinningGroupsMean()
    advantage = UnscaledAdvantage()
    anchored_on_sampler = True

    def __init__(self, clip_high: float = 9.0) -> None:
        not_negative(clip_high=clip_high)
        self.clip_high = clip_high

    def active(self, rollouts: Rollouts) -> Bool[Tensor, "batch token"]:
        return rollouts.token_advantage > 0

    def __call__(self, logp: Float[Tensor, "batch token"], rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        winners = replace(rollouts, token_advantage=rollouts.token_advantage.clamp(min=0))
        return clipped_loss(log_ratio(logp, rollouts, against_sampler=True).exp(), winners, 1, self.clip_high)
