"""The loss term of SENT: a KL penalty on the tokens that the policy is already sure of."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from mmrl.objectives.terms import LossTerm
from mmrl.records.part import Traits
from mmrl.records.rollouts import Rollouts
from mmrl.signals import Models, Signal
from mmrl.utils.errors import not_negative, require
from mmrl.utils.kl import k3
from mmrl.utils.masked import share_of

# Completions that share a prefix share its entropies. This keeps rounding from parting them at a threshold.
_TIE = 1e-5


@dataclass
class Certainty(Signal):
    """1 on the tokens of low entropy, and 2 on those among them whose covariance is highest, over all ranks."""

    low_fraction: float
    marked_fraction: float

    name = "certainty_level"
    needs = ("entropy", "logp")

    def __call__(self, rollouts: Rollouts, models: Models) -> Float[Tensor, "batch token"]:
        mask, ranks = rollouts.completion_mask, models.ranks
        own = torch.stack([rollouts.signals["entropy"], rollouts.signals["logp"], rollouts.token_advantage], dim=-1)
        pooled = torch.cat(ranks.gather(own[mask].cpu()))
        if not len(pooled):
            return mask.float()
        _, mean_logp, mean_advantage = pooled.mean(dim=0).tolist()

        def covariance(tokens: Float[Tensor, "*shape 3"]) -> Float[Tensor, "*shape"]:
            return (tokens[..., 1] - mean_logp) * (tokens[..., 2] - mean_advantage)

        most = _smallest(pooled[:, 0], self.low_fraction) + _TIE
        least = -_smallest(-covariance(pooled[pooled[:, 0] <= most]), self.marked_fraction) - _TIE
        # Where every group ties all covariances are 0, and no token stands out.
        return (mask & (own[..., 0] <= most)) * (1.0 + (covariance(own) > max(least, 0)))


def _smallest(values: Float[Tensor, "token"], fraction: float) -> float:
    """The bound below which that share of the values lies, and at least one."""
    return values.kthvalue(int(share_of(torch.tensor(len(values)), fraction, round_up=False))).values.item()


class SENTLoss(LossTerm):
    """``k3`` against the reference on tokens of low entropy, and more of it on the few that lower entropy fastest.

    Those have the highest covariance of advantage and log-prob. This follows the paper, which averages per
    completion. Its curriculum is left out. The choice spans the rollout on all ranks, or with dynamic sampling, each
    batch that it took. Tokens that tie at a threshold are all chosen.

    Args:
        low_fraction: The share of tokens whose entropy counts as low.
        marked_fraction: The share of those that is marked.
        low_coef: The weight of the KL on a low token.
        marked_coef: That on a marked one.
    """

    traits: Traits = ("spares_tokens_kl",)
    name = "sent_loss"
    coef = 1.0

    def __init__(
        self, low_fraction: float = 0.8, marked_fraction: float = 2e-4, low_coef: float = 0.5, marked_coef: float = 2.0
    ) -> None:
        for name, value in {"low_fraction": low_fraction, "marked_fraction": marked_fraction}.items():
            require(0 < value <= 1, f"{name} must be above 0 and at most 1, got {value}.")
        not_negative(low_coef=low_coef, marked_coef=marked_coef)
        self.low_coef = low_coef
        self.marked_coef = marked_coef
        self.needs = ("ref_logp", Certainty(low_fraction, marked_fraction))

    def __call__(self, logp: Float[Tensor, "batch token"], rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        level, kl = rollouts.signals[Certainty.name], k3(rollouts.signals["ref_logp"] - logp)
        return (self.low_coef * (level == 1) + self.marked_coef * (level == 2)) * kl
