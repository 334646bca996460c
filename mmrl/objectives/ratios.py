"""The probability ratios and clips that objectives share."""

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mmrl.records.rollouts import Rollouts
from mmrl.utils.masked import row_mean


def log_ratio(
    logp: Float[Tensor, "batch token"], rollouts: Rollouts, against_sampler: bool = False
) -> Float[Tensor, "batch token"]:
    """``log r``, against the policy before it learnt from these completions, or the sampler. It is 0 on padding."""
    anchor = rollouts.sampler_logp if against_sampler else rollouts.old_logp
    return (logp - anchor).where(rollouts.completion_mask, 0).clamp(-20, 20)


def pooled_ratio(
    pooled: Float[Tensor, "batch #token"], logp: Float[Tensor, "batch token"]
) -> Float[Tensor, "batch token"]:
    """``exp(pooled)``, where several tokens make up that log-ratio, with a gradient to each token's own ``logp``."""
    return (pooled.detach() + (logp - logp.detach())).clamp(max=10).exp()


def sequence_ratio(logp: Float[Tensor, "batch token"], rollouts: Rollouts) -> Float[Tensor, "batch token"]:
    """The geometric mean of a completion's ratios, on each of its tokens."""
    return pooled_ratio(row_mean(log_ratio(logp, rollouts), rollouts.completion_mask), logp)


def clipped_loss(
    ratio: Float[Tensor, "batch token"],
    rollouts: Rollouts,
    low: Float[Tensor, "batch token"] | float,
    high: Float[Tensor, "batch token"] | float,
    dual: float | None = None,
) -> Float[Tensor, "batch token"]:
    """``-min(ratio A, clip(ratio, 1 - low, 1 + high) A)``. Where A < 0, the ratio also stops at ``dual``."""
    advantage = rollouts.token_advantage
    # The minimum of the two products leaves one bound in force for each sign of the advantage.
    bound = torch.where(advantage >= 0, ratio.clamp(max=1 + high), ratio.clamp(min=1 - low))
    clipped = bound if dual is None else bound.where(advantage >= 0, bound.clamp(max=dual))
    log_clipped(rollouts, clipped != ratio)
    return -clipped * advantage


def log_clipped(rollouts: Rollouts, clipped: Bool[Tensor, "batch token"]) -> None:
    """Log ``train/clipped_share``, among the tokens that have an advantage to learn from."""
    rollouts.log("clipped_share", clipped[rollouts.loss_mask & (rollouts.token_advantage != 0)])


def row_quantile(
    values: Float[Tensor, "batch token"], mask: Bool[Tensor, "batch token"], share: float
) -> Float[Tensor, "batch 1"]:
    """A quantile of each row, with linear interpolation. An empty row gives 0."""
    return values.detach().where(mask, torch.nan).nanquantile(share, dim=1, keepdim=True).nan_to_num()


def high_entropy(rollouts: Rollouts, quantile: float) -> Bool[Tensor, "batch token"]:
    """The tokens whose entropy is above that quantile of their completion's."""
    entropy = rollouts.signals["entropy"]
    return entropy > row_quantile(entropy, rollouts.completion_mask, quantile)
