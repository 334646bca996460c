"""SCOPE: wrong completions learn from the teacher, and right ones from themselves."""

import torch
from jaxtyping import Float
from torch import Tensor

from mmrl.credit import TokenCredit
from mmrl.distillation.base import Distillation
from mmrl.objectives import ClippedObjective
from mmrl.records.part import Traits
from mmrl.records.rollouts import Rollouts
from mmrl.signals.teacher import has_teacher, teacher_gap
from mmrl.utils.errors import positive, require
from mmrl.utils.masked import pooled, row_mean


class _LikelihoodWhereCorrect(ClippedObjective):
    def __call__(self, logp: Float[Tensor, "batch token"], rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        return torch.where(
            rollouts.correct[:, None], -rollouts.token_advantage * logp, super().__call__(logp, rollouts)
        )


class SCOPE(Distillation, TokenCredit):
    """A wrong completion gets OPD, more so if the teacher finds it likely. A right one gets weighted cross-entropy.

    The second is a mean over the right completions' tokens alone. Checked against the authors' code.

    Args:
        tau: The temperature of the weights, which have mean 1 on each side of a group.
        student_sign: -1 favours the right completions that the policy finds unlikely, as the paper says. The authors'
            launch scripts come out as 1.
    """

    needs = ("teacher_logp", "logp")
    traits: Traits = ("replaces_advantage", "reads_correct", "assumes_token_mean", "learns_from_ties")
    objective = _LikelihoodWhereCorrect()
    learns_without_teacher = True

    def __init__(self, tau: float = 1.0, student_sign: int = -1) -> None:
        positive(tau=tau)
        require(student_sign in (-1, 1), f"student_sign must be -1 or 1, got {student_sign}.")
        self.tau = tau
        self.student_sign = student_sign

    def weights(self, rollouts: Rollouts) -> Float[Tensor, "batch"]:
        """The factor on each completion."""
        signals, right = rollouts.signals, rollouts.correct
        logp = torch.where(right[:, None], self.student_sign * signals["logp"], signals["teacher_logp"])
        counted = has_teacher(rollouts).any(dim=1) | (right & (rollouts.lengths > 0))
        side = 2 * rollouts.group + right
        score = (row_mean(logp, rollouts.completion_mask)[:, 0] / self.tau).where(counted, -1e30)
        odds = (score - pooled(score, side, "amax")).exp() * counted
        return pooled(counted.float(), side, "sum") * odds / pooled(odds, side, "sum").clamp(min=1)

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        right = rollouts.loss_mask & rollouts.correct[:, None]
        own_mean = right * rollouts.loss_mask.sum() / right.sum().clamp(min=1)
        return self.weights(rollouts)[:, None] * own_mean.where(rollouts.correct[:, None], teacher_gap(rollouts))
