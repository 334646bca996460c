"""GSPO, and the objectives that likewise share a ratio among several tokens."""

from typing import Literal

from jaxtyping import Float, Int
from torch import Tensor

from mmrl.credit.turns import spans_of, unit_means
from mmrl.objectives.aggregation import SequenceMean, TurnMean
from mmrl.objectives.ratios import clipped_loss, log_clipped, log_ratio, pooled_ratio, sequence_ratio
from mmrl.objectives.surrogate import OffPolicyObjective
from mmrl.records.rollouts import Rollouts
from mmrl.utils.errors import not_negative, require
from mmrl.utils.masked import row_minmax


class GSPO(OffPolicyObjective):
    """Group sequence policy optimisation: PPO's clip on the geometric mean of a completion's ratios.

    This is the form that accepts one advantage per token. Checked against verl.

    Args:
        clip_low: How far that ratio may fall before tokens with negative advantage stop learning.
        clip_high: How far it may rise before tokens with positive advantage do.
    """

    aggregation = SequenceMean()

    def __init__(self, clip_low: float = 3e-4, clip_high: float = 4e-4) -> None:
        not_negative(clip_low=clip_low, clip_high=clip_high)
        self.clip_low = clip_low
        self.clip_high = clip_high

    def __call__(self, logp: Float[Tensor, "batch token"], rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        return clipped_loss(sequence_ratio(logp, rollouts), rollouts, self.clip_low, self.clip_high)


class TurnRatio(GSPO):
    """StepPO's: GSPO's ratio for each turn, with every turn weighing the same. As in the authors' code.

    Args:
        clip_low: How far that ratio may fall before tokens with negative advantage stop learning.
        clip_high: How far it may rise before tokens with positive advantage do.
    """

    aggregation = TurnMean()  # type: ignore[assignment]

    def __call__(self, logp: Float[Tensor, "batch token"], rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        return clipped_loss(_shared_ratio(logp, rollouts.turn, rollouts), rollouts, self.clip_low, self.clip_high)


class SpanRatio(OffPolicyObjective):
    """PPO's clip on the geometric mean of the ratios in each run of a few tokens.

    This is our reading of MA-RLHF's macro actions for a run without a critic. The authors' code, which ``MARLHF``
    follows, shares a critic's advantage within each span, and leaves each token its own ratio.

    Args:
        length: The tokens in a span. A turn's last span may be shorter.
        clip_low: How far a span's ratio may fall before tokens with negative advantage stop learning.
        clip_high: How far it may rise before tokens with positive advantage do.
    """

    def __init__(self, length: int = 5, clip_low: float = 0.2, clip_high: float = 0.2) -> None:
        require(length >= 1, f"length must be at least 1, got {length}. Try 5.")
        not_negative(clip_low=clip_low, clip_high=clip_high)
        self.length = length
        self.clip_low = clip_low
        self.clip_high = clip_high

    def __call__(self, logp: Float[Tensor, "batch token"], rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        ratio = _shared_ratio(logp, spans_of(rollouts, self.length), rollouts)
        return clipped_loss(ratio, rollouts, self.clip_low, self.clip_high)


def _shared_ratio(
    logp: Float[Tensor, "batch token"], unit: Int[Tensor, "batch token"], rollouts: Rollouts
) -> Float[Tensor, "batch token"]:
    return pooled_ratio(unit_means(log_ratio(logp, rollouts), unit, rollouts)[0].gather(1, unit), logp)


class DHPO(OffPolicyObjective):
    """Dynamic hybrid policy optimisation: ``w r + (1 - w) s``, where the token's ratio and GSPO's each have a clip.

    The mixing is from third-party notes. The loss around it, the scaling of entropy and the defaults are our reading.

    Args:
        token_weight: w. ``entropy`` takes the current policy's, scaled from 0 to 1 within the completion, and 0.5 where
            it is flat. The paper's averaged variant is 0.5.
        clip_low: How far the token's ratio may fall.
        clip_high: How far it may rise.
        sequence_clip_low: How far the completion's ratio may fall.
        sequence_clip_high: How far it may rise.
    """

    aggregation = SequenceMean()

    def __init__(
        self,
        token_weight: float | Literal["entropy"] = "entropy",
        clip_low: float = 0.2,
        clip_high: float = 0.28,
        sequence_clip_low: float = 0.2,
        sequence_clip_high: float = 0.28,
    ) -> None:
        require(
            token_weight == "entropy" or (not isinstance(token_weight, str) and 0 <= token_weight <= 1),
            f"token_weight must be from 0 to 1, or 'entropy', got {token_weight!r}.",
        )
        not_negative(clip_low=clip_low, clip_high=clip_high)
        not_negative(sequence_clip_low=sequence_clip_low, sequence_clip_high=sequence_clip_high)
        self.token_weight = token_weight
        self.token_range = (1 - clip_low, 1 + clip_high)
        self.sequence_range = (1 - sequence_clip_low, 1 + sequence_clip_high)
        self.live = ("entropy",) if token_weight == "entropy" else ()

    def _weight(self, rollouts: Rollouts) -> Float[Tensor, "batch token"] | float:
        if not isinstance(self.token_weight, str):
            return self.token_weight
        scaled = row_minmax(rollouts.signals["entropy"].detach(), rollouts.completion_mask, 1e-12)
        return scaled.where(scaled.any(dim=1, keepdim=True), 0.5)

    def __call__(self, logp: Float[Tensor, "batch token"], rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        w, advantage = self._weight(rollouts), rollouts.token_advantage
        r, s = log_ratio(logp, rollouts).exp(), sequence_ratio(logp, rollouts)
        free = (w * r + (1 - w) * s) * advantage
        clipped = (w * r.clamp(*self.token_range) + (1 - w) * s.clamp(*self.sequence_range)) * advantage
        log_clipped(rollouts, clipped < free)
        return -clipped.where(clipped < free, free)
