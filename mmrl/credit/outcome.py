"""What the rules that read rewards, and not only the advantage, have in common."""

from typing import TYPE_CHECKING

from jaxtyping import Bool, Float
from torch import Tensor

from mmrl.advantages import tied
from mmrl.credit.base import TokenCredit
from mmrl.credit.checks import require_first, require_z_score
from mmrl.records.rollouts import Rollouts
from mmrl.utils.masked import pool_std

if TYPE_CHECKING:
    from mmrl.modules import GRPO


class ReplacingCredit(TokenCredit):
    """A rule that works out the advantage afresh. It must be the first, and others may follow it."""

    def check(self, module: "GRPO") -> None:
        require_first(self, module)
        require_z_score(self, module)


def scored(rollouts: Rollouts) -> Bool[Tensor, "batch"]:
    """The answers to which some reward applies. The others get no advantage, and enter no statistic."""
    return ~rollouts.reward.isnan()


def over_spread(values: Float[Tensor, "batch token"], rollouts: Rollouts) -> Float[Tensor, "batch token"]:
    """Amounts of reward in the units of the advantage: over the group's standard deviation, and 0 if it is tied."""
    spread = pool_std(rollouts.reward, scored(rollouts), rollouts.group)
    learning = scored(rollouts) & ~tied(rollouts.reward, rollouts.group)
    return (values / (spread[:, None] + 1e-6)).where(learning[:, None] & rollouts.completion_mask, 0)
