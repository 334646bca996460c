"""AlignDistil: alignment as distillation from a DPO model, pushed away from one that learnt the opposite."""

from jaxtyping import Float, Int
from torch import Tensor

from mmrl.distillation.base import Distillation
from mmrl.objectives import LossTerm, SequenceMean
from mmrl.records.rollouts import Rollouts
from mmrl.signals.teacher import TEACHER, Comparison, Logp
from mmrl.teachers import Teacher
from mmrl.utils.errors import not_negative, positive


class Extrapolated(Comparison):
    """The reverse KL from the teacher's logits, moved on by a for each token, over a."""

    def __init__(self, scale: float) -> None:
        super().__init__("extrapolated_kl", (TEACHER, "reverse"))
        self.scale = scale

    def compare(self, tokens: Int[Tensor, "token"], policy: Logp, *teachers: Logp) -> Float[Tensor, "token"]:
        aligned, reverse = teachers
        step = self.scale * (aligned.exp() - reverse.exp()).abs().sum(dim=1) + 0.001
        target = (aligned + step[:, None] * (aligned - reverse)).log_softmax(dim=1)
        return (policy.exp() * (policy - target)).sum(dim=1) / step


class AlignDistil(Distillation, LossTerm):
    """The teacher is a model that was trained with DPO. Checked against the authors' code.

    Args:
        reverse_model_name: A model that was trained on the same pairs, swapped.
        beta: The weight of the loss.
        scale: a is this times the distance between the two models' distributions.
    """

    name = "aligndistil_loss"
    aggregation = SequenceMean()

    def __init__(self, reverse_model_name: str, beta: float = 0.1, scale: float = 15.0) -> None:
        positive(beta=beta)
        not_negative(scale=scale)
        self.reverse_model_name = reverse_model_name
        self.coef = beta
        self.signal = Extrapolated(scale)
        self.needs, self.live = self.signal.needs, (self.signal,)

    def teachers(self, teacher: Teacher | None) -> list[Teacher]:
        return [teacher.with_model("reverse", self.reverse_model_name)] if teacher else []

    def __call__(self, logp: Float[Tensor, "batch token"], rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        return rollouts.signals[self.signal.name]
