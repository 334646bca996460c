"""The loss terms of PAPO and VPPO."""

from jaxtyping import Float
from torch import Tensor

from mmrl.objectives.terms import LossTerm
from mmrl.records.rollouts import Rollouts
from mmrl.signals import BlackenedPatches, ViewLogp
from mmrl.utils.errors import not_negative, require
from mmrl.utils.kl import k3


class SampledNLL(LossTerm):
    """``-logp`` of the sampled token, which VPPO's code calls an entropy penalty.

    Args:
        coef: Its weight.
    """

    name = "nll"

    def __init__(self, coef: float = 0.06) -> None:
        not_negative(coef=coef)
        self.coef = coef

    def __call__(self, logp: Float[Tensor, "batch token"], rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        return -logp


class PerceptionLoss(LossTerm):
    """PAPO: ``-gamma k3(lp_blackened - lp) - eta lp - eta_blackened lp_blackened``, and 0 for a text-only record.

    The first part pushes the policy away from what it predicts with patches blackened. The others guard against the
    collapse that this can bring, so watch ``train/perception_kl``.

    Args:
        gamma: The weight of the divergence.
        eta: The weight of the sampled token's negative log-prob.
        eta_blackened: The same under the blackened view. It needs ``through_blackened``.
        probability: The chance that a patch turns black. One pattern serves all of a prompt's completions.
        through_blackened: Let the gradient flow through the blackened view, at the cost of a second pass with gradient.
    """

    name = "perception_loss"
    coef = 1.0
    needs_media = "any"

    def __init__(
        self,
        gamma: float = 0.02,
        eta: float = 0.0,
        eta_blackened: float = 0.0,
        probability: float = 0.6,
        through_blackened: bool = False,
    ) -> None:
        not_negative(gamma=gamma, eta=eta, eta_blackened=eta_blackened)
        require(
            through_blackened or not eta_blackened,
            "eta_blackened weighs a constant, and so has no effect. Set through_blackened too, or leave it at 0.",
        )
        self.gamma = gamma
        self.eta = eta
        self.eta_blackened = eta_blackened
        signal = ViewLogp(BlackenedPatches(probability))
        self.needs, self.live = ((), (signal,)) if through_blackened else ((signal,), ())

    def __call__(self, logp: Float[Tensor, "batch token"], rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        blackened, has_media = rollouts.signals["logp_blackened"], rollouts.has_media[:, None]
        divergence = k3(blackened - logp)
        rollouts.log("perception_kl", divergence[rollouts.completion_mask & has_media])
        return -(self.gamma * divergence + self.eta * logp + self.eta_blackened * blackened) * has_media
