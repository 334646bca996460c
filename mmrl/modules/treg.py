"""T-REG: DPO with a reward for each token, which the starting model gives under two opposite requests."""

from typing import Any

from jaxtyping import Float
from torch import Tensor

from mmrl.modules.dpo import DPO
from mmrl.preference.loss import DPOLoss
from mmrl.preference.pairs import pair_sum
from mmrl.records.rollouts import Rollouts
from mmrl.signals.teacher import TeacherLogp, has_teacher
from mmrl.teachers import Teacher
from mmrl.utils.errors import not_negative, require


class TREGLoss(DPOLoss):
    """Adds each token's likelihood, weighted by that reward and by how wrong the pair still is."""

    needs = ("ref_logp", TeacherLogp("better"), TeacherLogp("worse"))

    def __init__(self, beta: float, label_smoothing: float, alpha: float, hints: dict[str, str]) -> None:
        super().__init__(beta, label_smoothing)
        not_negative(alpha=alpha)
        self.alpha = alpha
        self.hints = hints

    def teachers(self, teacher: Teacher | None) -> list[Teacher]:
        return [Teacher(hint=hint).named(name) for name, hint in self.hints.items()]

    def __call__(self, logp: Float[Tensor, "batch token"], rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        reward = (rollouts.signals["better_logp"] - rollouts.signals["worse_logp"]).sigmoid() - 0.5
        likelihood = pair_sum(reward * has_teacher(rollouts, "better", "worse") * logp, rollouts)
        wrong = (-self.margins(logp.detach(), rollouts)).sigmoid()
        return super().__call__(logp, rollouts) - (self.alpha * self.beta * wrong * likelihood)[:, None]


class TREG(DPO):
    """DPO with token-level reward regularisation. It is built from third-party notes, which lack the two prompts.

    That the pair's weight has no gradient is our reading.

    Args:
        model_name: A Hub id, a model's folder, a PEFT folder or an mmrl checkpoint. In Python, also a loaded model.
        better_hint: Jinja that follows the question, and asks for a better rewrite of ``{{ completion }}``.
        worse_hint: The same for a worse one.
        alpha: The weight of the term. The paper tried 0.1, 0.25 and 0.5.
    """

    def __init__(
        self, model_name: str, *, better_hint: str, worse_hint: str, alpha: float = 0.25, **kwargs: Any
    ) -> None:
        super().__init__(model_name, **kwargs)
        require(bool(better_hint and worse_hint), "better_hint and worse_hint must each hold a request for a rewrite.")
        hints = {"better": better_hint, "worse": worse_hint}
        self.loss.objective = TREGLoss(self.plain_loss.beta, self.plain_loss.label_smoothing, alpha, hints)
