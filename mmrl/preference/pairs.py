"""A pair is a group of two completions, whose advantages are 1 and -1."""

import torch
from jaxtyping import Float
from torch import Tensor

from mmrl.credit import TokenCredit
from mmrl.objectives import Aggregation
from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Rollouts
from mmrl.sources import Recorded
from mmrl.utils.masked import pooled


class Paired(Recorded):
    """Each record's chosen response, and then its rejected one."""

    responses = "pair"

    def _taken(self, prompt: Prompt) -> list[int]:
        return sorted(range(2), key=lambda index: -self._advantage(prompt, index))

    def _advantage(self, prompt: Prompt, index: int) -> float:
        own, other = (prompt.sample.responses[place].score or 0 for place in (index, 1 - index))
        return 1.0 if own > other else -1.0


class BestAndWorst(TokenCredit):
    """Makes a pair of each sampled group. One that ties has none."""

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        rows = torch.arange(len(rollouts), device=rollouts.group.device)

        def first_highest(values: Float[Tensor, "batch"]) -> Float[Tensor, "batch"]:
            highest = (values == pooled(values, rollouts.group, "amax")) & (values > 0)
            return (rows == pooled(rows.float().where(highest, torch.inf), rollouts.group, "amin")).float()

        rollouts.set_advantage(first_highest(rollouts.advantage) - first_highest(-rollouts.advantage))
        rollouts.loss_mask = rollouts.loss_mask & (rollouts.advantage != 0)[:, None]
        return rollouts.token_advantage


class PairMean(Aggregation):
    """Every pair weighs the same."""

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        tokens = pair_sum(rollouts.loss_mask.float(), rollouts)
        return rollouts.loss_mask / tokens.clamp(min=1)[:, None] / max(len(rollouts.group[tokens > 0].unique()), 1)


def pair_sum(values: Float[Tensor, "batch token"], rollouts: Rollouts) -> Float[Tensor, "batch"]:
    """For each completion, the sum over its pair's tokens that are in the loss."""
    return pooled(values.where(rollouts.loss_mask, 0).sum(dim=1), rollouts.group, "sum")
