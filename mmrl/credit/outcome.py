"""What the rules that read rewards, and not only the advantage, have in common."""

from jaxtyping import Bool, Float
from torch import Tensor

from mmrl.advantages import tied
from mmrl.credit.base import TokenCredit
from mmrl.records.part import Traits
from mmrl.records.rollouts import Rollouts
from mmrl.utils.masked import pool_std


class ReplacingCredit(TokenCredit):
    """A rule that recomputes the advantage. It must be the first, and others may follow it."""

    traits: Traits = ("replaces_advantage", "assumes_z_score")


def scored(rollouts: Rollouts) -> Bool[Tensor, "batch"]:
    """The completions to which some reward applies. The others get no advantage, and enter no statistic."""
    return ~rollouts.reward.isnan()


def over_spread(values: Float[Tensor, "batch token"], rollouts: Rollouts) -> Float[Tensor, "batch token"]:
    """Amounts of reward in the units of the advantage: over the group's standard deviation, and 0 if it is tied."""
    spread = pool_std(rollouts.reward, scored(rollouts), rollouts.group)
    learning = scored(rollouts) & ~tied(rollouts.reward, rollouts.group)
    return (values / (spread[:, None] + 1e-6)).where(learning[:, None] & rollouts.completion_mask, 0)
