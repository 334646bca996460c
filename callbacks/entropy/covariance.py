"""Clip-cov and KL-cov: hold back the few tokens whose updates lower entropy most."""

import math
from typing import Any

import torch
from jaxtyping import Bool, Float
from lightning.pytorch import Trainer
from torch import Tensor

from mmrl.objectives.surrogate import GO_OFF_POLICY
from mmrl.records.rollouts import Rollouts
from mmrl.utils.errors import require
from mmrl.utils.seeds import generator

from .conflicts import KeepsEntropy
from .selection import check_fraction, top


def covariance(logp: Float[Tensor, "batch token"], rollouts: Rollouts) -> Float[Tensor, "batch token"]:
    """Centred advantage times centred log-prob, over the tokens in the loss. The others get 0."""
    advantage, mask = rollouts.token_advantage, rollouts.loss_mask
    return ((advantage - advantage[mask].mean()) * (logp - logp[mask].mean())).where(mask, 0)


def _quota(fraction: float, rollouts: Rollouts) -> int:
    return max(1, int(fraction * int(rollouts.loss_mask.sum())))


class ClipCov(KeepsEntropy):
    """Take the advantage from a few tokens of each update, picked at random among those of high covariance.

    They stay in the loss's divisor. The authors also widen both of PPO's clips to 1.

    Args:
        fraction: The share of the update's tokens that is picked. At least one is, if there is a candidate.
        low: A candidate's covariance is above this.
        high: And below this.
    """

    def __init__(self, fraction: float = 2e-4, low: float = 1.0, high: float = 5.0) -> None:
        require(0 <= low < high, f"ClipCov needs 0 <= low < high, got {low} and {high}. Try 1 and 5.")
        self.fraction = check_fraction(self, fraction, 2e-4)
        self.low = low
        self.high = high

    def on_after_credit(self, trainer: Trainer, pl_module: Any, rollouts: Rollouts) -> None:
        # Under the rollout's own policy every ratio is 1, so PPO has clipped no token.
        dropped = self._choose(rollouts.old_logp, rollouts.loss_mask, rollouts)
        rollouts.token_advantage = rollouts.token_advantage.masked_fill(dropped, 0)
        rollouts.log("clip_cov/tokens", dropped[rollouts.completion_mask])

    def _choose(
        self, logp: Float[Tensor, "batch token"], unclipped: Bool[Tensor, "batch token"], rollouts: Rollouts
    ) -> Bool[Tensor, "batch token"]:
        values = covariance(logp, rollouts)
        candidates = unclipped & (self.low < values) & (values < self.high)
        stream = generator(rollouts.sampling.seed, "clip_cov", rollouts.step)
        picked = torch.randperm(int(candidates.sum()), generator=stream) < _quota(self.fraction, rollouts)
        return candidates.masked_scatter(candidates, picked.to(candidates.device))


class KLCov(KeepsEntropy):
    """Add ``coef * |logp - old_logp|`` to the loss of each update's few tokens of highest covariance.

    The authors also switch PPO's clips off.

    Args:
        fraction: The share of the update's tokens that is chosen. At least one is.
        coef: The weight of the penalty.
    """

    def __init__(self, fraction: float = 2e-3, coef: float = 1.0) -> None:
        require(0 < coef < math.inf, f"KLCov's coef must be positive, got {coef}. Try 1.")
        self.fraction = check_fraction(self, fraction, 2e-3)
        self.coef = coef

    def check(self, trainer: Trainer, pl_module: Any) -> None:
        super().check(trainer, pl_module)
        require(
            pl_module.minibatches * pl_module.passes > 1,
            "KLCov has no effect with one update to a rollout, since the policy has not yet moved from the one that "
            f"sampled the completions. {GO_OFF_POLICY}",
        )

    def on_after_credit(self, trainer: Trainer, pl_module: Any, rollouts: Rollouts) -> None:
        chosen = top(covariance(rollouts.old_logp, rollouts), rollouts.loss_mask, _quota(self.fraction, rollouts))
        rollouts.signals["kl_cov"] = chosen.float()
        rollouts.log("kl_cov/tokens", chosen[rollouts.completion_mask])

    def loss_term(
        self, trainer: Trainer, pl_module: Any, logp: Float[Tensor, "batch token"], rollouts: Rollouts
    ) -> Float[Tensor, "batch token"]:
        return self.coef * rollouts.signals["kl_cov"] * (logp - rollouts.old_logp).abs()
