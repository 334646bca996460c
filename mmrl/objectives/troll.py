"""TROLL: a projection onto a trust region, in place of a clip."""

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mmrl.objectives.aggregation import SequenceMean
from mmrl.objectives.ratios import log_clipped
from mmrl.objectives.surrogate import GO_OFF_POLICY, Objective
from mmrl.objectives.top_k_bins import CurrentBins, OldBins
from mmrl.records.part import Run
from mmrl.records.rollouts import Rollouts
from mmrl.utils.errors import not_negative, positive, require

_BISECTIONS = 24


class TROLL(Objective):
    """``-A pi(y) / q(y) + alpha KL(p || pi)``, where pi is the policy p projected to within a KL of the old policy q.

    Built from third-party notes. The bound and the choice of tokens are our reading: the paper thins both
    distributions, where we keep q's likeliest tokens and pool the rest. It takes one extra forward pass per rollout,
    and a second with gradient in each update.

    Args:
        max_kl: The radius of the trust region, at each token.
        alpha: The weight of the pull toward the projection, which carries no gradient in that term.
        top_k: The most tokens that are told apart at each position, beside the sampled one.
    """

    aggregation = SequenceMean()

    def __init__(self, max_kl: float = 0.05, alpha: float = 1.0, top_k: int = 64) -> None:
        positive(max_kl=max_kl, top_k=top_k)
        not_negative(alpha=alpha)
        self.max_kl = max_kl
        self.alpha = alpha
        self.needs, self.live = (OldBins(top_k),), (CurrentBins(),)

    def check(self, module: Run) -> None:
        require(
            module.minibatches * module.passes > 1,
            f"With one update to a rollout nothing is projected, so TROLL's extra passes are wasted. {GO_OFF_POLICY}",
        )

    def active(self, rollouts: Rollouts) -> Bool[Tensor, "batch token"]:
        return rollouts.completion_mask

    def __call__(self, logp: Float[Tensor, "batch token"], rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        bins = torch.cat([logp[..., None], rollouts.signals[CurrentBins.name][..., 1:]], dim=-1)
        old = rollouts.signals[OldBins.name][:, :, 0]
        log_p, log_q = (each.where(rollouts.completion_mask[..., None], 0).log_softmax(dim=-1) for each in (bins, old))
        log_pi, outside = project(log_p, log_q, self.max_kl)
        log_clipped(rollouts, outside)
        ratio = (log_pi - log_q)[..., 0].clamp(-20, 20).exp()
        return -rollouts.token_advantage * ratio + self.alpha * _kl(log_p, log_pi.detach())


def project(
    log_p: Float[Tensor, "*shape bin"], log_q: Float[Tensor, "*shape bin"], max_kl: float
) -> tuple[Float[Tensor, "*shape bin"], Bool[Tensor, "*shape"]]:
    """``softmax(log q + a (log p - log q))`` for the largest a up to 1 within ``max_kl`` of q, and if a < 1."""
    u = log_p - log_q

    def mix(a: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape bin"]:
        return (log_q + a[..., None] * u).log_softmax(dim=-1)

    with torch.no_grad():
        outside = _kl(log_p, log_q) > max_kl
        a = torch.zeros_like(u[..., 0])
        for halving in range(1, _BISECTIONS + 1):
            further = a + 0.5**halving
            a = further.where(_kl(mix(further), log_q) <= max_kl, a)
        pi = mix(a).exp()
        slope = a * (pi * (u - (pi * u).sum(dim=-1, keepdim=True)).square()).sum(dim=-1)
    # a is the root of KL = max_kl, so it moves against that KL, by the implicit function theorem.
    kl = _kl(mix(a), log_q)
    return mix((a - (kl - kl.detach()) / slope.clamp(min=1e-12)).where(outside, 1)), outside


def _kl(log_p: Float[Tensor, "*shape bin"], log_q: Float[Tensor, "*shape bin"]) -> Float[Tensor, "*shape"]:
    return (log_p.exp() * (log_p - log_q)).sum(dim=-1)
