"""The policy loss of each token."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal

from jaxtyping import Bool, Float
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from mmrl.advantages import GroupAdvantage, UnscaledAdvantage
from mmrl.objectives.aggregation import Aggregation, ConstantMean
from mmrl.objectives.ratios import clipped_loss, log_ratio
from mmrl.records.part import Part, Run
from mmrl.records.rollouts import Rollouts
from mmrl.signals import Signal
from mmrl.utils.errors import not_negative, require

GO_OFF_POLICY = "Set --model.minibatches or --model.passes above 1."


class Objective(Part, ABC):
    """A loss for each token. It sees a micro-batch of whole completions, so a statistic may span one at most.

    Attributes:
        spans: With ``group``, the completions of a prompt that are in the loss share a micro-batch.
        live: The signals that are recomputed under the current policy, with their gradient.
        anchored_on_sampler: Whether its ratio is against ``sampler_logp``, so that it needs no correction.
        aggregation: The average that its paper uses. It applies unless the config names another.
        advantage: Likewise, the group advantage.
    """

    spans: Literal["answer", "group"] = "answer"
    live: Sequence[str | Signal] = ()
    anchored_on_sampler = False
    aggregation: Aggregation | None = None
    advantage: GroupAdvantage | None = None

    @abstractmethod
    def __call__(self, logp: Float[Tensor, "batch token"], rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        """The loss to minimise, given the current policy's log-probs for a micro-batch."""

    def active(self, rollouts: Rollouts) -> Bool[Tensor, "batch token"]:
        """The tokens whose loss may be other than 0. A completion with none of them is not run."""
        return rollouts.token_advantage != 0


class OffPolicyObjective(Objective):
    """An objective whose gradient is plain GRPO's for as long as every ratio is 1."""

    def check(self, module: Run) -> None:
        if module.minibatches * module.passes == 1 and not self.anchored_on_sampler:
            rank_zero_warn(
                f"With one update to a rollout every ratio is 1, so {type(self).__name__} differs from GRPO in its "
                f"averaging at most. {GO_OFF_POLICY}"
            )


class ClippedObjective(Objective):
    """PPO's surrogate, ``-min(r A, clip(r, 1 - clip_low, 1 + clip_high) A)``, where r is the probability ratio.

    Args:
        clip_low: How far the ratio may fall before a token with negative advantage stops learning.
        clip_high: How far it may rise before a token with positive advantage does.
        dual_clip: If set, a token with negative advantage also stops learning above this ratio.
    """

    def __init__(self, clip_low: float = 0.2, clip_high: float = 0.2, dual_clip: float | None = None) -> None:
        not_negative(clip_low=clip_low, clip_high=clip_high)
        require(dual_clip is None or dual_clip > 1, f"dual_clip must be above 1, got {dual_clip}. Try 3.")
        self.clip_low = clip_low
        self.clip_high = clip_high
        self.dual_clip = dual_clip

    def __call__(self, logp: Float[Tensor, "batch token"], rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        return clipped_loss(log_ratio(logp, rollouts).exp(), rollouts, self.clip_low, self.clip_high, self.dual_clip)


class DrGRPO(ClippedObjective):
    """Dr. GRPO: the clipped loss, not divided by the group's std or the completion's length. Checked against verl."""

    aggregation = ConstantMean()
    advantage = UnscaledAdvantage()
