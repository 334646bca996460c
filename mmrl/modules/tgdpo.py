"""TGDPO: DPO whose tokens are weighed by a model that has been through DPO."""

from dataclasses import replace
from typing import Any

from jaxtyping import Float
from torch import Tensor

from mmrl.modules.dpo import DPO
from mmrl.preference.loss import DPOLoss
from mmrl.records.rollouts import Rollouts
from mmrl.signals.teacher import teacher_gap
from mmrl.teachers.teacher import Teacher, as_teacher
from mmrl.utils.errors import not_negative


class TGDPOLoss(DPOLoss):
    """A token counts for more in the chosen side, and for less in the rejected, the more the teacher rewards it."""

    needs = ("ref_logp", "teacher_logp")

    def __init__(self, beta: float, label_smoothing: float, alpha: float) -> None:
        super().__init__(beta, label_smoothing)
        not_negative(alpha=alpha)
        self.alpha = alpha

    def margins(self, logp: Float[Tensor, "batch token"], rollouts: Rollouts) -> Float[Tensor, "batch"]:
        reward = self.beta * teacher_gap(rollouts, rollouts.signals["ref_logp"])
        weights = 1 + self.alpha * rollouts.advantage[:, None] * reward
        return super().margins(logp, replace(rollouts, token_advantage=rollouts.token_advantage * weights))


class TGDPO(DPO):
    """DPO with token-level reward guidance. Checked against the authors' code.

    Args:
        model_name: A Hub id, a model's folder, a PEFT folder or an mmrl checkpoint. In Python, also a loaded model.
        teacher: A model that was trained with DPO from the same start, or its checkpoint.
        alpha: The strength of its guidance. At 0 this is DPO.
    """

    def __init__(
        self, model_name: str, *, teacher: Teacher | str | None = None, alpha: float = 0.5, **kwargs: Any
    ) -> None:
        super().__init__(model_name, **kwargs)
        self.teacher = None if teacher is None else as_teacher(teacher)
        self.loss.objective = TGDPOLoss(self.plain_loss.beta, self.plain_loss.label_smoothing, alpha)
