"""Perceval's credit: a penalty on the spans that a judge finds unsupported by the image."""

from jaxtyping import Float
from torch import Tensor

from mmrl.credit.spans import SpanCredit
from mmrl.records.rollouts import Rollouts
from mmrl.utils.errors import require


class PercevalCredit(SpanCredit):
    """``A - penalty |A|`` on each token that a reward scored below 0. It takes no statistics.

    Args:
        penalty: The share of the advantage's size that a flagged token loses.
        reward: The name of the reward that flags spans.
    """

    def __init__(self, penalty: float = 0.1, reward: str = "span_judge") -> None:
        super().__init__(reward)
        require(penalty > 0, f"penalty must be positive, got {penalty}. Try 0.1.")
        self.penalty = penalty

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        flagged = self.token_scores(rollouts) < 0
        rollouts.log("flagged_tokens", flagged[rollouts.completion_mask])
        return rollouts.token_advantage - self.penalty * rollouts.token_advantage.abs() * flagged
