"""A DPO model as a reward for each token."""

from jaxtyping import Float
from torch import Tensor

from mmrl.credit import TokenCredit
from mmrl.records.rollouts import Rollouts
from mmrl.signals.teacher import teacher_gap
from mmrl.utils.errors import positive


class DPOCredit(TokenCredit):
    """Adds ``beta (teacher_logp - ref_logp)``, which sums to the completion's DPO reward.

    The teacher must have been trained with DPO from this run's starting model. The rule is our reading of an abstract,
    that of "From r to Q*", which proposes no loss.

    Args:
        beta: That of the teacher's training.
    """

    needs = ("teacher_logp", "ref_logp")

    def __init__(self, beta: float = 0.1) -> None:
        positive(beta=beta)
        self.beta = beta

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        return rollouts.token_advantage + self.beta * teacher_gap(rollouts, rollouts.signals["ref_logp"])
