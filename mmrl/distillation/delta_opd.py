"""OPD²: distil what the teacher learnt after its base model, and not all that it knows."""

from jaxtyping import Float, Int
from torch import Tensor

from mmrl.credit import TokenCredit
from mmrl.distillation.base import Distillation
from mmrl.records.rollouts import Rollouts
from mmrl.signals.teacher import TEACHER, Comparison, Logp
from mmrl.teachers import Teacher
from mmrl.utils.errors import at_least_one, not_negative


class Delta(Comparison):
    """The teacher's centred gain over its base, where that has the sign of its centred gain over the policy."""

    def __init__(self, count: int) -> None:
        super().__init__("teacher_delta", (TEACHER, "base"))
        self.count = count

    def compare(self, tokens: Int[Tensor, "token"], policy: Logp, *teachers: Logp) -> Float[Tensor, "token"]:
        top, ids = policy.topk(min(self.count, policy.shape[1]))

        def centred(logp: Logp) -> Float[Tensor, "token"]:
            gain = teachers[0] - logp
            return gain.gather(1, tokens[:, None])[:, 0] - (top.exp() * gain.gather(1, ids)).sum(dim=1)

        delta = centred(teachers[1])
        return delta * (delta * centred(policy) > 0)


class DeltaOPD(Distillation, TokenCredit):
    """Adds that gain to each token's advantage. Built from two third parties' ports, and not the authors' code.

    Args:
        base_model_name: The model that the teacher was trained from. It must take the same media.
        top_k: Gains are centred over this many of the policy's likeliest tokens.
        coef: Their weight.
    """

    def __init__(self, base_model_name: str, top_k: int = 1024, coef: float = 0.1) -> None:
        at_least_one(top_k=top_k)
        not_negative(coef=coef)
        self.base_model_name = base_model_name
        self.coef = coef
        self.signal = Delta(top_k)
        self.needs = (self.signal,)

    def teachers(self, teacher: Teacher | None) -> list[Teacher]:
        return [teacher.with_model("base", self.base_model_name)] if teacher else []

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        return rollouts.token_advantage + self.coef * rollouts.signals[self.signal.name]
