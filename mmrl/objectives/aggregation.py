"""How the tokens' losses are averaged."""

from abc import ABC, abstractmethod

from jaxtyping import Float, Int
from torch import Tensor

from mmrl.credit.turns import by_unit
from mmrl.records.part import Part, Traits
from mmrl.records.rollouts import Rollouts
from mmrl.utils.errors import require


class Aggregation(Part, ABC):
    """An average, written as a weight for each token.

    The weights are computed over a whole update, so splitting it into micro-batches cannot change the gradient.
    """

    @abstractmethod
    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        """The weights, which are 0 outside ``rollouts.loss_mask``."""


class TokenMean(Aggregation):
    """Every token weighs the same, as in DAPO."""

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        return rollouts.loss_mask.float() / rollouts.loss_mask.sum().clamp(min=1)


class SequenceMean(Aggregation):
    """Every completion weighs the same, as in the GRPO paper. Empty completions do not count."""

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        within = rollouts.loss_mask.float() / rollouts.loss_mask.sum(dim=1, keepdim=True).clamp(min=1)
        return within / (rollouts.lengths > 0).sum().clamp(min=1)


class TurnMean(Aggregation):
    """Every turn weighs the same, as in StepPO."""

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        turn, mask = rollouts.turn, rollouts.loss_mask.float()
        counts = by_unit(mask, turn, rollouts)
        return mask / counts.gather(1, turn).clamp(min=1) / (counts > 0).sum().clamp(min=1)


class ConstantMean(Aggregation):
    """Every token weighs the same, and no completion's length enters the divisor, as in Dr. GRPO.

    Args:
        length: The sum is divided by this for each completion that is not empty. Default: ``max_new_tokens``.
    """

    def __init__(self, length: int | None = None) -> None:
        require(length is None or length >= 1, f"length must be at least 1, or null for max_new_tokens, got {length}.")
        self.length = length

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        completions = (rollouts.lengths > 0).sum().clamp(min=1)
        return rollouts.loss_mask / (completions * (self.length or rollouts.sampling.max_new_tokens))


class BalancedMean(Aggregation):
    """A token mean within each side of a group, its better completions and its worse, weighted by their number.

    Groups weigh the same. Built from third-party notes on Balanced Aggregation. It is our reading that completions
    with no advantage form a third side, which adds nothing to the policy loss and keeps them in the loss terms.
    """

    traits: Traits = ("sorts_by_reward",)

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        def total(values: Float[Tensor, "batch"], key: Int[Tensor, "batch"]) -> Float[Tensor, "batch"]:
            return values.new_zeros(3 * len(rollouts.prompts)).index_add(0, key, values)[key]

        present, group = (rollouts.lengths > 0).float(), rollouts.group
        side = 3 * group + rollouts.advantage.sign().long() + 1
        share = total(present, side) / total(present, group).clamp(min=1)
        tokens = total(rollouts.loss_mask.sum(dim=1).float(), side).clamp(min=1)
        groups = max(len(group[present > 0].unique()), 1)
        return rollouts.loss_mask * (share / tokens / groups)[:, None]
