"""Credit by Monte Carlo: how the expected reward changes between a few points of each completion."""

from jaxtyping import Float
from torch import Tensor

from mmrl.credit.outcome import ReplacingCredit, over_spread
from mmrl.records.part import Traits
from mmrl.records.rollouts import Rollouts
from mmrl.signals.monte_carlo import ValueStep
from mmrl.utils.errors import at_least_one


class MonteCarloCredit(ReplacingCredit):
    """``(V(end) - V(start)) / std`` for each token of a segment, where V is the mean reward of branches from there.

    This is the estimate of ``mmrl audit``. Its statistics span one prompt's group, and a tied one is not branched.
    Otherwise the branches take about ``points * branches / 2`` times the group's own tokens.

    Args:
        points: Where a completion is cut, at even distances.
        branches: Continuations from each point.
    """

    traits: Traits = ("single_turn", "samples_after_rewards", "makes_own_reward")

    def __init__(self, points: int = 3, branches: int = 4) -> None:
        at_least_one(points=points, branches=branches)
        self.needs = (ValueStep(points, branches),)

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        return over_spread(rollouts.signals[ValueStep.name], rollouts)
