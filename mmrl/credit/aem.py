"""AEM's credit: the less uncertain turns of a group weigh more."""

from jaxtyping import Float
from torch import Tensor

from mmrl.credit.base import TokenCredit
from mmrl.credit.turns import unit_means
from mmrl.records.rollouts import Rollouts
from mmrl.utils.errors import require
from mmrl.utils.masked import pool_mean, pool_range

# A group whose mean entropies lie closer than this, in nats, is left as it is.
_LEAST_RANGE = 0.1


class AEMCredit(TokenCredit):
    """Weight each turn by ``exp(-strength * x)``, where x is its mean entropy, scaled from 0 to 1.

    This follows a third party's notes on the paper. Without tools a completion is one turn. Its statistics span the
    turns of one prompt's group, where the weights have mean 1.

    Args:
        strength: The most and the least certain turn differ by a factor of e to this power.
    """

    needs = ("entropy",)

    def __init__(self, strength: float = 1.0) -> None:
        require(strength > 0, f"strength must be positive, got {strength}. Try 1.")
        self.strength = strength

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        turn, group = rollouts.turn, rollouts.group[:, None]
        entropy, present = unit_means(rollouts.signals["entropy"], turn, rollouts)
        low, high = pool_range(entropy, present, group)
        weights = (-self.strength * (entropy - low) / (high - low)).exp()
        weights = (weights / pool_mean(weights, present, group)).where(present & (high - low >= _LEAST_RANGE), 1)
        return rollouts.token_advantage * weights.gather(1, turn)
