"""What ``Distill`` takes as its ``method``, and the parts with which it runs one without a reward."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mmrl.advantages import GroupAdvantage
from mmrl.credit import TokenCredit
from mmrl.objectives import Aggregation, LossTerm, Objective
from mmrl.records.part import Part, Traits
from mmrl.records.rollouts import Rollouts
from mmrl.signals.teacher import has_teacher


class Distillation(Part):
    """A ``TokenCredit`` or a ``LossTerm`` that can train a model by itself.

    Attributes:
        objective: Under ``Distill``, the policy loss that its paper uses, unless the config names another.
        aggregation: Likewise, the average.
        learns_without_teacher: Whether a completion that no teacher scored stays in the loss.
    """

    objective: Objective | None = None
    aggregation: Aggregation | None = None
    learns_without_teacher = False


class ConstantAdvantage(GroupAdvantage):
    """What the credit rules start from where there is no reward."""

    def __init__(self, value: float) -> None:
        super().__init__()
        self.value = value

    def __call__(self, reward: Float[Tensor, "batch"], group: Int[Tensor, "batch"]) -> Float[Tensor, "batch"]:
        return torch.full_like(reward, self.value)


class OnlyTaught(TokenCredit):
    """Takes the completions that have no teacher out of the loss and its divisor."""

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        rollouts.loss_mask = rollouts.loss_mask & has_teacher(rollouts)
        return rollouts.token_advantage * rollouts.loss_mask


class Weighted(Objective):
    """A term as the whole loss. Each token's advantage starts at 1 and weighs it, so that credit rules act on it."""

    traits: Traits = ("ignores_rewards",)

    def __init__(self, term: LossTerm) -> None:
        self.term = term
        self.live = term.live
        self.anchored_on_sampler = getattr(term, "anchored_on_sampler", False)

    def __call__(self, logp: Float[Tensor, "batch token"], rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        return self.term.coef * rollouts.token_advantage * self.term(logp, rollouts)
