"""DAPO's overlong filter."""

from typing import TYPE_CHECKING

from jaxtyping import Float
from torch import Tensor

from mmrl.credit.base import TokenCredit
from mmrl.credit.r3_ranking import R3RankingCredit
from mmrl.records.rollouts import Rollouts
from mmrl.utils.errors import require

if TYPE_CHECKING:
    from mmrl.modules import GRPO


class DropTruncatedCredit(TokenCredit):
    """Take the answers that were cut off out of the loss, and out of the token mean's divisor. It takes no statistics.

    Their rewards stay in their group's mean and spread.
    """

    def check(self, module: "GRPO") -> None:
        require(
            module.sampling.min_new_tokens < module.sampling.max_new_tokens,
            "min_new_tokens equals max_new_tokens, so every answer is cut off, and DropTruncatedCredit would leave "
            "nothing to learn from. Lower --model.min_new_tokens.",
        )
        require(
            not any(isinstance(rule, R3RankingCredit) for rule in module.credit),
            "R3RankingCredit learns from the answers that DropTruncatedCredit drops. Use one of the two.",
        )

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        whole = ~rollouts.truncated[:, None]
        rollouts.loss_mask = rollouts.loss_mask & whole
        return rollouts.token_advantage * whole
