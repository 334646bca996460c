"""Importance weights for a sampler whose probabilities are not quite the trainer's."""

from abc import ABC, abstractmethod
from typing import Literal

from jaxtyping import Float
from torch import Tensor

from mmrl.records.part import Part, Traits
from mmrl.records.rollouts import Rollouts
from mmrl.utils.errors import require


class Correction(Part, ABC):
    """A factor on each token's policy loss, from the ratio of the trainer's probability to the sampler's.

    Args:
        per: Whether the ratio is each token's own, or that of its whole completion.
    """

    traits: Traits = ("corrects_sampler", "shapes_policy_loss")

    def __init__(self, per: Literal["token", "sequence"]) -> None:
        require(per in ("token", "sequence"), f"per must be token or sequence, got {per!r}.")
        self.per = per

    @abstractmethod
    def weights(self, ratio: Float[Tensor, "batch token"]) -> Float[Tensor, "batch token"]:
        """The factor for each ratio."""

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        gap = (rollouts.old_logp - rollouts.sampler_logp).where(rollouts.completion_mask, 0)
        if self.per == "sequence":
            gap = gap.sum(dim=1, keepdim=True).expand_as(gap)
        ratio = gap.clamp(-20, 20).exp()
        weights = self.weights(ratio)
        rollouts.log("corrected_share", (weights != ratio)[rollouts.completion_mask])
        return weights * rollouts.completion_mask


class TruncatedCorrection(Correction):
    """Truncated importance sampling (TIS): the ratio, up to a cap.

    Args:
        cap: The largest weight.
        per: Whether the ratio is each token's own, or that of its whole completion.
    """

    def __init__(self, cap: float = 2.0, per: Literal["token", "sequence"] = "token") -> None:
        super().__init__(per)
        require(cap >= 1, f"cap must be at least 1, got {cap}. Try 2.")
        self.cap = cap

    def weights(self, ratio: Float[Tensor, "batch token"]) -> Float[Tensor, "batch token"]:
        return ratio.clamp(max=self.cap)


class MaskedCorrection(Correction):
    """Masked importance sampling (MIS): the ratio, or 0 outside a range.

    Args:
        low: The smallest ratio that is kept.
        high: The largest.
        per: Whether the ratio is each token's own, or that of its whole completion.
    """

    def __init__(self, low: float = 0.0, high: float = 3.0, per: Literal["token", "sequence"] = "sequence") -> None:
        super().__init__(per)
        require(0 <= low <= 1 <= high, f"The range from low to high must hold 1, got {low} to {high}. Try 0 and 3.")
        self.low = low
        self.high = high

    def weights(self, ratio: Float[Tensor, "batch token"]) -> Float[Tensor, "batch token"]:
        return ratio.where((self.low <= ratio) & (ratio <= self.high), 0)


class IcePop(MaskedCorrection):
    """Each token's ratio, or 0 in either tail. Checked against verl.

    Args:
        low: The smallest ratio that is kept.
        high: The largest.
    """

    def __init__(self, low: float = 0.5, high: float = 5.0) -> None:
        super().__init__(low, high, "token")
