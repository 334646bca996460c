"""How much a token depends on what a view takes away, as VPPO and PGPO measure it."""

from jaxtyping import Float
from torch import Tensor

from mmrl.credit.base import TokenCredit
from mmrl.records.rollouts import Rollouts
from mmrl.signals import View, ViewKL, ViewLogp
from mmrl.utils.kl import k3

_CAP = 10.0


class DependenceCredit(TokenCredit):
    """A rule built on the KL divergence between the policy with and without a view, capped at 10."""

    needs_media = "any"

    def __init__(self, view: View, exact_kl: bool) -> None:
        self.exact_kl = exact_kl
        self.signal = ViewKL(view) if exact_kl else ViewLogp(view)
        self.needs = (self.signal,)

    def dependence(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        """The divergence at each token."""
        values = rollouts.signals[self.signal.name]
        divergence = values.clamp(max=_CAP) if self.exact_kl else k3(values - rollouts.signals["logp"], cap=_CAP)
        return divergence.where(rollouts.completion_mask, 0)
