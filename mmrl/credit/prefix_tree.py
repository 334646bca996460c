"""TEMPO's and T-SPMO's credit: a group's completions form a tree of prefixes, and credit falls where it branches."""

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mmrl.advantages import tied
from mmrl.credit.base import TokenCredit
from mmrl.credit.outcome import ReplacingCredit, over_spread, scored
from mmrl.records.part import Traits
from mmrl.records.rollouts import Rollouts


def value_steps(rollouts: Rollouts) -> tuple[Float[Tensor, "batch token"], Bool[Tensor, "batch token"]]:
    """For each token, how it changes the prefix's value, and whether no earlier completion has that prefix and token.

    A prefix's value is the mean reward of the group's completions that start with it.
    """
    steps, first = torch.zeros_like(rollouts.token_advantage), torch.zeros_like(rollouts.completion_mask)
    counted, width = scored(rollouts).tolist(), steps.shape[1]
    tokens, seen = rollouts.completion_ids.clone(), dict[tuple[bytes, int], int]()
    for row, inserts in enumerate(rollouts.inserts):
        for insert in inserts:  # after another observation, the same token is another branch
            tokens[row, insert.at] = -seen.setdefault((insert.key, int(tokens[row, insert.at])), len(seen) + 1)
    for members in rollouts.groups().values():
        if not (rows := [row for row in members if counted[row]]):
            continue
        ids, mask, reward = tokens[rows], rollouts.completion_mask[rows], rollouts.reward[rows]
        lengths = torch.arange(width + 1, device=ids.device)
        for number, row in enumerate(rows):
            common = ((ids == ids[number]) & mask & mask[number]).cumprod(dim=1).sum(dim=1)
            sharing = common[:, None] >= lengths  # [completion, length of the prefix]
            value = (reward[:, None] * sharing).sum(dim=0) / sharing.sum(dim=0).clamp(min=1)
            steps[row] = value.diff().where(mask[number] & (sharing.sum(dim=0).diff() < 0), 0)
            first[row] = mask[number] & ~sharing[:number, 1:].any(dim=0)
    return steps.masked_fill(tied(rollouts.reward, rollouts.group)[:, None], 0), first


class TEMPOCredit(TokenCredit):
    """``A + D / std``, where D is the change in the prefix's value. The exact sum is our reading of the abstract.

    Its statistics span one prompt's group. D is 0 once a completion has diverged from all others, so most tokens of a
    long one keep their advantage.
    """

    traits: Traits = ("assumes_z_score",)

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        steps, _ = value_steps(rollouts)
        rollouts.log("branching_tokens", (steps != 0)[rollouts.completion_mask])
        return rollouts.token_advantage + over_spread(steps, rollouts)


class TSPMOCredit(ReplacingCredit):
    """The change in the prefix's value alone, with each distinct prefix and token in the loss once.

    This is our reading of the abstract and a survey. Its statistics span one prompt's group, which should be large,
    with short completions. With one update for each rollout, the gradient is that of ``-mean(D log p)``.
    """

    traits: Traits = ("assumes_token_mean",)

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        steps, first = value_steps(rollouts)
        rollouts.loss_mask = rollouts.loss_mask & first
        return steps * first
