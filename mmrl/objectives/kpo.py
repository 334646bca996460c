"""KPO: a Kalman filter smooths the ratio along the completion."""

from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import pad

from mmrl.objectives.aggregation import SequenceMean
from mmrl.objectives.ratios import clipped_loss, log_ratio, pooled_ratio
from mmrl.objectives.surrogate import OffPolicyObjective
from mmrl.records.rollouts import Rollouts
from mmrl.utils.errors import not_negative, positive


class KPO(OffPolicyObjective):
    """PPO's clip on each token's filtered ratio. Checked against the authors' code.

    With the default noises the gain rises over the first thousand tokens, so short completions keep ratios near 1.

    Args:
        process_noise: Q. The larger it is, the closer the filter follows each token's own ratio.
        observation_noise: V.
        clip_low: How far the filtered ratio may fall before a token with negative advantage stops learning.
        clip_high: How far it may rise before a token with positive advantage does. ``.inf`` for both is the paper's
            unclipped variant.
    """

    aggregation = SequenceMean()

    def __init__(
        self,
        process_noise: float = 1e-6,
        observation_noise: float = 1.0,
        clip_low: float = 3e-4,
        clip_high: float = 4e-4,
    ) -> None:
        positive(process_noise=process_noise, observation_noise=observation_noise)
        not_negative(clip_low=clip_low, clip_high=clip_high)
        self.noises = (process_noise, observation_noise)
        self.clip_low = clip_low
        self.clip_high = clip_high

    def __call__(self, logp: Float[Tensor, "batch token"], rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        filtered = kalman_filter(log_ratio(logp.detach(), rollouts), rollouts.completion_mask, *self.noises)
        return clipped_loss(pooled_ratio(filtered, logp), rollouts, self.clip_low, self.clip_high)


def kalman_filter(
    z: Float[Tensor, "batch token"], mask: Bool[Tensor, "batch token"], q: float, v: float
) -> Float[Tensor, "batch token"]:
    """``x += gain * (z - x)`` along each row, from 0. Masked positions are skipped."""
    width = z.shape[1]
    gain = z.new_tensor(_gains(width, q, v))[mask.cumsum(dim=1) - 1] * mask
    kept, x = 1 - gain, gain * z
    # A scan that doubles its reach each time, since a step for each token would launch thousands of kernels.
    for reach in (2**power for power in range((width - 1).bit_length())):
        x = x + kept * pad(x, (reach, -reach))
        kept = kept * pad(kept, (reach, -reach), value=1)
    return x * mask


def _gains(count: int, q: float, v: float) -> list[float]:
    gains, variance = [], 0.0
    for _ in range(count):
        gains.append((variance + q) / (variance + q + v))
        variance = gains[-1] * v
    return gains
