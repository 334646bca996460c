"""IW-OPD: a teacher is trusted most before the completion has drifted from it."""

from jaxtyping import Float
from torch import Tensor

from mmrl.credit import TokenCredit
from mmrl.distillation.base import Distillation
from mmrl.records.rollouts import Rollouts
from mmrl.signals.teacher import teacher_gap
from mmrl.utils.errors import require


class IWOPD(Distillation, TokenCredit):
    """Adds the teacher's gap, with a weight that falls toward 1 as the gaps before it add up. As the authors' code.

    Args:
        max_weight: That of the first token.
    """

    needs = ("teacher_logp", "logp")

    def __init__(self, max_weight: float = 1.5) -> None:
        require(max_weight >= 1, f"max_weight must be at least 1, got {max_weight}. Try 1.5.")
        self.max_weight = max_weight

    def weights(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        """The factor on each token's gap."""
        size = teacher_gap(rollouts).abs()
        behind = (size.cumsum(dim=1) - size) / (size.sum(dim=1, keepdim=True) + 1e-8)
        return (1 + (self.max_weight - 1) * (1 - behind)) * rollouts.completion_mask

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        return rollouts.token_advantage + self.weights(rollouts) * teacher_gap(rollouts)
