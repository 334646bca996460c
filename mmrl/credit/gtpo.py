"""GTPO's and GRPO-S's credit: more reward if correct while uncertain, and more penalty if confidently wrong."""

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mmrl.credit.outcome import ReplacingCredit, scored
from mmrl.records.part import Traits
from mmrl.records.rollouts import Rollouts
from mmrl.utils.errors import require
from mmrl.utils.masked import pool_any, pool_mean, pool_z, row_mean


class _EntropyShaped(ReplacingCredit):
    traits: Traits = ("reads_correct", "makes_own_reward")
    needs = ("entropy",)

    def __init__(self, outcome_weight: float = 1.0, entropy_weight: float = 0.1) -> None:
        require(outcome_weight >= 0, f"outcome_weight must not be negative, got {outcome_weight}. Try 1.")
        require(entropy_weight > 0, f"entropy_weight must be positive, got {entropy_weight}. Try 0.1.")
        self.outcome_weight = outcome_weight
        self.entropy_weight = entropy_weight

    def _advantage(
        self, entropy: Float[Tensor, "batch place"], mask: Bool[Tensor, "batch place"], rollouts: Rollouts
    ) -> Float[Tensor, "batch place"]:
        """The z-score of the shaped reward, where each place is compared with the same place in other completions."""
        right, group, places = rollouts.correct[:, None], rollouts.group[:, None], mask.shape[1]
        mask, entropy = mask & scored(rollouts)[:, None], entropy.clamp(min=1e-6)
        x = entropy.where(right, 1 / entropy)
        peers = (2 * group + right) * places + torch.arange(places, device=mask.device)
        size = self.outcome_weight + self.entropy_weight * x / pool_mean(x, mask, peers)
        two_sided = pool_any(mask & right, group) & pool_any(mask & ~right, group)
        return pool_z(size.where(right, -size), mask & two_sided, group)


class GTPOCredit(_EntropyShaped):
    """The z-score of the token reward ``+-(outcome_weight + entropy_weight * x / mean x)``.

    x is the entropy in a correct completion, and its inverse in a wrong one. Its mean spans the group's tokens of that
    side and position. That follows third-party code. The z-score over all the group's tokens is our reading.
    Only correctness counts, and no other reward. A group that is all correct or all wrong gets 0.

    Args:
        outcome_weight: The part of the reward that every token gets.
        entropy_weight: The part that goes by entropy.
    """

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        return self._advantage(rollouts.signals["entropy"], rollouts.completion_mask, rollouts)


class GRPOSCredit(_EntropyShaped):
    """GRPO-S: ``GTPOCredit`` for whole completions, each with its mean entropy. This follows third-party code.

    Its statistics span one prompt's group. Only correctness counts, and no other reward. A group that is all correct
    or all wrong gets 0.

    Args:
        outcome_weight: The part of the reward that every completion gets.
        entropy_weight: The part that goes by entropy.
    """

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        mask = rollouts.completion_mask
        entropy = row_mean(rollouts.signals["entropy"], mask)
        return self._advantage(entropy, mask.any(dim=1, keepdim=True), rollouts) * mask
