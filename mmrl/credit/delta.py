"""DelTA's credit: more to the tokens whose gradients set the better completions apart from the worse."""

from jaxtyping import Float
from torch import Tensor

from mmrl.credit.base import TokenCredit
from mmrl.records.part import Traits
from mmrl.records.rollouts import Rollouts
from mmrl.signals.discriminant import DiscriminantWeight
from mmrl.utils.errors import require


class DelTACredit(TokenCredit):
    """Weight a token by how much nearer ``(1 - p) h`` lies to the centre of its side than to that of the other.

    The sides are the tokens of positive and of negative advantage, before any rule. This follows the authors' code,
    which pools one rank. Here the statistics span the rollout on all ranks, or with dynamic sampling, each batch that
    it took. The weights have mean 1 there, and are all 1 if a side is empty.

    Args:
        low: The least weight, before the weights are divided by their mean.
        high: The largest.
        refinements: How often the centres are moved toward the tokens that are surely on their side.
    """

    traits: Traits = ("sorts_by_reward",)

    def __init__(self, low: float = 0.8, high: float = 1.2, refinements: int = 1) -> None:
        require(0 <= low < high, f"low must be at least 0, and below high; got {low} and {high}. Try 0.8 and 1.2.")
        require(refinements >= 0, f"refinements must not be negative, got {refinements}. Try 1.")
        self.needs = (DiscriminantWeight(refinements, low, high),)

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        return rollouts.token_advantage * rollouts.signals[DiscriminantWeight.name].where(rollouts.completion_mask, 0)
