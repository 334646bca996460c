"""From one reward per completion to one advantage per completion."""

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mmrl.records.part import Part
from mmrl.records.rollouts import Rollouts
from mmrl.utils.errors import require
from mmrl.utils.masked import ROUNDING, pooled

__all__ = ["RLOO", "GroupAdvantage", "PerRewardAdvantage", "UnscaledAdvantage"]


def tied(reward: Float[Tensor, "batch"], group: Int[Tensor, "batch"]) -> Bool[Tensor, "batch"]:
    """True on every completion of a group whose rewards do not differ. NaN rewards are left out."""
    missing = reward.isnan()
    high = pooled(reward.masked_fill(missing, -torch.inf), group, "amax")
    low = pooled(reward.masked_fill(missing, torch.inf), group, "amin")
    return high - low <= ROUNDING * torch.maximum(high.abs(), low.abs()).clamp(min=1)


class GroupAdvantage(Part):
    """``(reward - mean) / (std + eps)`` within each group, with the sample std (ddof=1).

    A tied group gets 0. So does a completion to which no reward applies, and it stays out of its group's statistics.

    Args:
        eps: Added to the standard deviation.
    """

    def __init__(self, eps: float = 1e-6) -> None:
        require(eps >= 0, f"eps must be 0 or more, got {eps}. Try 1e-6.")
        self.eps = eps

    def __call__(self, reward: Float[Tensor, "batch"], group: Int[Tensor, "batch"]) -> Float[Tensor, "batch"]:
        scored = ~reward.isnan()
        count = pooled(scored.float(), group, "sum")
        mean = pooled(reward.where(scored, 0), group, "sum") / count.clamp(min=1)
        centred = (reward - mean).where(scored, 0)
        return self._scale(centred, count, group).masked_fill(tied(reward, group), 0)

    def of(self, rollouts: Rollouts, weights: dict[str, float]) -> Float[Tensor, "batch"]:
        """The advantages of scored completions. ``weights`` has each reward's and each bonus's, by its name."""
        return self(rollouts.reward, rollouts.group)

    def _scale(
        self, centred: Float[Tensor, "batch"], count: Float[Tensor, "batch"], group: Int[Tensor, "batch"]
    ) -> Float[Tensor, "batch"]:
        std = (pooled(centred.square(), group, "sum") / (count - 1).clamp(min=1)).sqrt()
        return centred / (std + self.eps)


class PerRewardAdvantage(GroupAdvantage):
    """``sum(weight * z)``, where z is each reward or bonus normalised in its group, so that its scale does not matter.

    A reward adds nothing where it ties or does not apply. The sum is not normalised again.

    Args:
        eps: Added to each reward's standard deviation.
    """

    def of(self, rollouts: Rollouts, weights: dict[str, float]) -> Float[Tensor, "batch"]:
        unknown = rollouts.reward.isnan()
        advantage = torch.zeros_like(rollouts.reward)
        for name, weight in weights.items():
            advantage += weight * self(rollouts.rewards[name].masked_fill(unknown, torch.nan), rollouts.group)
        return advantage


class UnscaledAdvantage(GroupAdvantage):
    """``reward - mean``, as in Dr. GRPO, so that a group whose rewards barely differ teaches little."""

    def __init__(self) -> None:
        super().__init__()

    def _scale(
        self, centred: Float[Tensor, "batch"], count: Float[Tensor, "batch"], group: Int[Tensor, "batch"]
    ) -> Float[Tensor, "batch"]:
        return centred


class RLOO(UnscaledAdvantage):
    """The reward minus the mean of the group's other completions."""

    def _scale(
        self, centred: Float[Tensor, "batch"], count: Float[Tensor, "batch"], group: Int[Tensor, "batch"]
    ) -> Float[Tensor, "batch"]:
        return centred * count / (count - 1).clamp(min=1)
