"""AOPD: a token that the teacher would push down is shown what to write instead."""

from jaxtyping import Bool, Float
from torch import Tensor

from mmrl.distillation.base import Distillation
from mmrl.distillation.divergence import Divergence
from mmrl.distillation.opd import policy_loss
from mmrl.objectives import LossTerm
from mmrl.records.rollouts import Rollouts
from mmrl.signals.teacher import has_teacher, teacher_gap
from mmrl.utils.errors import at_least_one, not_negative, require


class AOPD(Distillation, LossTerm):
    """The forward KL where the policy finds its token likelier than the teacher does, and OPD's loss elsewhere.

    It follows the authors' code, which does not divide the divergence by ``top_k``.

    Args:
        threshold: By how much probability. At 1 this is OPD.
        top_k: The divergence sums over this many of the teacher's likeliest tokens.
        coef: Its weight.
    """

    name = "aopd_loss"

    def __init__(self, threshold: float = 0.0, top_k: int = 32, coef: float = 1.0) -> None:
        require(-1 <= threshold <= 1, f"threshold must be from -1 to 1, got {threshold}. Try 0.")
        at_least_one(top_k=top_k)
        not_negative(coef=coef)
        self.threshold = threshold
        self.coef = coef
        self.signal = Divergence("aopd_divergence", 0.0, top_k, "teacher", "drop")
        self.needs, self.live = self.signal.needs, (self.signal,)

    def guided(self, rollouts: Rollouts) -> Bool[Tensor, "batch token"]:
        """The tokens that take the divergence."""
        excess = rollouts.old_logp.exp() - rollouts.signals["teacher_logp"].exp()
        return (excess > self.threshold) & has_teacher(rollouts)

    def __call__(self, logp: Float[Tensor, "batch token"], rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        guided = self.guided(rollouts)
        advantage = teacher_gap(rollouts, rollouts.old_logp) * ~guided
        return rollouts.signals[self.signal.name].where(guided, policy_loss(logp, rollouts, advantage))
