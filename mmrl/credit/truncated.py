"""DAPO's overlong filter."""

from jaxtyping import Float
from torch import Tensor

from mmrl.credit.base import TokenCredit
from mmrl.records.part import Run, Traits
from mmrl.records.rollouts import Rollouts
from mmrl.utils.errors import require


class DropTruncatedCredit(TokenCredit):
    """Take truncated completions out of the loss, and out of the token mean's divisor. It takes no statistics.

    Their rewards stay in their group's mean and std.
    """

    traits: Traits = ("drops_truncated",)

    def check(self, module: Run) -> None:
        require(
            module.sampling.min_new_tokens < module.sampling.max_new_tokens,
            "min_new_tokens equals max_new_tokens, so every completion is truncated, and DropTruncatedCredit would "
            "leave nothing to learn from. Lower --model.min_new_tokens.",
        )

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        whole = ~rollouts.truncated[:, None]
        rollouts.loss_mask = rollouts.loss_mask & whole
        return rollouts.token_advantage * whole
