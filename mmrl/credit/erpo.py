"""ERPO's credit: at uncertain tokens, more of the outcome goes to those that the policy has come to favour."""

import torch
from jaxtyping import Float
from torch import Tensor

from mmrl.credit.base import TokenCredit
from mmrl.records.rollouts import Rollouts
from mmrl.utils.errors import require
from mmrl.utils.masked import pool_std, pool_z

# Below this spread, the log-ratios differ only by rounding, which a z-score would blow up.
_LEAST_SPREAD = 1e-4


class ERPOCredit(TokenCredit):
    """``A + strength * sign(A) * sigmoid(z(H)) * z(logp - ref_logp)``.

    The abstract names the three parts, and all formulas and defaults are our reading. Its statistics span one prompt's
    group: all its tokens for the entropy, and those equally far through their completions for the log-ratio. In bf16
    that ratio is rounding noise until the policy has moved, and the z-score brings it to full size.

    Args:
        buckets: Each completion is split into this many equal spans.
        strength: The weight of the tokens' term.
    """

    needs = ("entropy", "logp", "ref_logp")

    def __init__(self, buckets: int = 8, strength: float = 0.1) -> None:
        require(buckets >= 1, f"buckets must be at least 1, got {buckets}. Try 8.")
        require(strength > 0, f"strength must be positive, got {strength}. Try 0.1.")
        self.buckets = buckets
        self.strength = strength

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        mask, group, advantage = rollouts.completion_mask, rollouts.group[:, None], rollouts.token_advantage
        gate = pool_z(rollouts.signals["entropy"], mask, group).sigmoid()
        position = torch.arange(mask.shape[1], device=mask.device) * mask
        bucket = self.buckets * group + self.buckets * position // rollouts.lengths.clamp(min=1)[:, None]
        moved = rollouts.signals["logp"] - rollouts.signals["ref_logp"]
        standing = pool_z(moved, mask, bucket).where(pool_std(moved, mask, bucket) >= _LEAST_SPREAD, 0)
        return advantage + self.strength * advantage.sign() * gate * standing
