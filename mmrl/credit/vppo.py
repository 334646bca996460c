"""VPPO's credit: only the tokens that depend most on the image learn, and more so in completions that depend on it."""

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mmrl.credit.dependence import DependenceCredit
from mmrl.records.rollouts import Rollouts
from mmrl.signals import BlackenedPatches
from mmrl.utils.errors import require
from mmrl.utils.masked import row_mean, row_top


class VPPOCredit(DependenceCredit):
    """Keep each completion's most dependent tokens, and scale the completion by its mean dependence.

    The choice of tokens spans one completion. The scale spans the whole update, where its mean is 1. A text-only record
    keeps all its tokens at scale 1.

    Args:
        top_fraction: The share of tokens that are kept.
        scale_min: The scale of the least dependent completion.
        probability: The chance that a patch turns black.
        pattern_per_answer: Blacken afresh for each completion, as the authors do. Off, the vision encoder and the
            prefill run once per group, which is several times cheaper.
        exact_kl: Take the divergence over the whole vocabulary, in place of the authors' one-sample estimate.
    """

    def __init__(
        self,
        top_fraction: float = 0.4,
        scale_min: float = 0.9,
        probability: float = 0.5,
        pattern_per_answer: bool = True,
        exact_kl: bool = False,
    ) -> None:
        super().__init__(BlackenedPatches(probability, per_answer=pattern_per_answer), exact_kl)
        require(0 < top_fraction <= 1, f"top_fraction must be above 0 and at most 1, got {top_fraction}. Try 0.4.")
        require(0 <= scale_min <= 1, f"scale_min must be from 0 to 1, got {scale_min}. Try 0.9.")
        self.top_fraction = top_fraction
        self.scale_min = scale_min

    def kept(self, rollouts: Rollouts) -> Bool[Tensor, "batch token"]:
        """The tokens that keep their advantage."""
        counts = (self.top_fraction * rollouts.lengths.cpu().double()).ceil().to(rollouts.lengths)
        top = row_top(self.dependence(rollouts), rollouts.completion_mask, counts)
        return top.where(rollouts.has_media[:, None], rollouts.completion_mask)

    def scale(self, rollouts: Rollouts) -> Float[Tensor, "batch"]:
        """The factor on each completion."""
        pooled = rollouts.has_media & (rollouts.lengths > 0)
        means = row_mean(self.dependence(rollouts), rollouts.completion_mask)[pooled, 0]
        scale = torch.ones_like(rollouts.advantage)
        if len(means) > 1 and (spread := means.max() - means.min()) > 1e-6:
            standing = (means - means.min()) / spread
            scale[pooled] = self.scale_min + (1 - self.scale_min) * standing / (standing.mean() + 1e-8)
        return scale

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        return rollouts.token_advantage * self.scale(rollouts)[:, None] * self.kept(rollouts)
