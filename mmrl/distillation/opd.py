"""On-policy distillation from the sampled tokens alone. With d, the teacher's log-prob less the policy's."""

from dataclasses import replace

from jaxtyping import Float
from torch import Tensor

from mmrl.credit import TokenCredit
from mmrl.credit.turns import discounted
from mmrl.distillation.base import Distillation
from mmrl.objectives import LossTerm
from mmrl.objectives.ratios import clipped_loss, log_ratio
from mmrl.records.rollouts import Rollouts
from mmrl.signals.teacher import teacher_gap
from mmrl.utils.errors import not_negative, positive, require
from mmrl.utils.kl import k3


class OPDCredit(Distillation, TokenCredit):
    """Adds ``coef`` times d to each token's advantage. Its expected gradient is that of the reverse KL divergence.

    Checked against tinker-cookbook.

    Args:
        coef: The weight of d.
        discount: A token also gets each later token's d, times this for each place between them.
    """

    needs = ("teacher_logp", "logp")

    def __init__(self, coef: float = 1.0, discount: float = 0.0) -> None:
        not_negative(coef=coef)
        require(0 <= discount <= 1, f"discount must be from 0 to 1, got {discount}.")
        self.coef = coef
        self.discount = discount

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        return rollouts.token_advantage + self.coef * discounted(teacher_gap(rollouts), self.discount)


class OPDLoss(Distillation, LossTerm):
    """verl's form: a clipped policy loss of its own, whose advantage d is taken afresh at each update.

    Args:
        coef: Its weight.
        gap_clip: d is clamped to this size.
    """

    name = "opd_loss"
    needs = ("teacher_logp",)

    def __init__(self, coef: float = 1.0, gap_clip: float | None = None) -> None:
        not_negative(coef=coef)
        positive(gap_clip=1 if gap_clip is None else gap_clip)
        self.coef = coef
        self.gap_clip = gap_clip

    def __call__(self, logp: Float[Tensor, "batch token"], rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        gap = teacher_gap(rollouts, logp.detach())
        return policy_loss(logp, rollouts, gap.clamp(-self.gap_clip, self.gap_clip) if self.gap_clip else gap)


class TeacherKL(Distillation, LossTerm):
    """``exp(d) - d - 1``: the teacher in the place of GRPO's reference. Checked against verl, where it is the default.

    It may be what dGRPO does, but only that paper's abstract was seen.

    Args:
        coef: Its weight.
        cap: The most that one token adds. null is no bound.
    """

    name = "teacher_kl"
    needs = ("teacher_logp",)

    def __init__(self, coef: float = 1.0, cap: float | None = 10.0) -> None:
        not_negative(coef=coef)
        positive(cap=1 if cap is None else cap)
        self.coef = coef
        self.cap = cap

    def __call__(self, logp: Float[Tensor, "batch token"], rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        return k3(teacher_gap(rollouts, logp), cap=self.cap)


def policy_loss(
    logp: Float[Tensor, "batch token"], rollouts: Rollouts, advantage: Float[Tensor, "batch token"]
) -> Float[Tensor, "batch token"]:
    """PPO's surrogate with a clip of 0.2, for another advantage than the rollouts'."""
    return clipped_loss(log_ratio(logp, rollouts).exp(), replace(rollouts, token_advantage=advantage), 0.2, 0.2)
