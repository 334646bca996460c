"""The loss of supervised training."""

from jaxtyping import Float
from torch import Tensor

from mmrl.objectives.surrogate import Objective
from mmrl.records.part import Traits
from mmrl.records.rollouts import Rollouts


class CrossEntropy(Objective):
    """The negative log-likelihood of each token, times its advantage, which is 1 unless a callback changes it."""

    traits: Traits = ("learns_from_responses",)

    def __call__(self, logp: Float[Tensor, "batch token"], rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        return -rollouts.token_advantage * logp
