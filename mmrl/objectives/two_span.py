"""The loss of TS-GRPO, which treats the reasoning and the final answer as two spans."""

import torch
from jaxtyping import Float
from torch import Tensor

from mmrl.objectives.aggregation import Aggregation
from mmrl.objectives.ratios import clipped_loss, log_ratio, pooled_ratio
from mmrl.objectives.surrogate import OffPolicyObjective
from mmrl.records.rollouts import Rollouts
from mmrl.signals.text import AfterReasoning, after_reasoning
from mmrl.utils.errors import not_negative
from mmrl.utils.masked import row_mean


class TwoSpanMean(Aggregation):
    """The token means of the two spans are added, and every completion weighs the same. An empty span adds 0."""

    needs = (AfterReasoning(),)

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        final = after_reasoning(rollouts)
        spans = torch.stack([rollouts.loss_mask & ~final, rollouts.loss_mask & final]).float()
        within = (spans / spans.sum(dim=2, keepdim=True).clamp(min=1)).sum(dim=0)
        return within / (rollouts.lengths > 0).sum().clamp(min=1)


class TwoSpanObjective(OffPolicyObjective):
    """PPO's clip on each token of the reasoning, and GSPO's on the final answer as a whole.

    With ``TwoSpanCredit``, this is our reading of TS-GRPO's abstract.

    Args:
        clip_low: How far the ratio of a token of the reasoning may fall.
        clip_high: How far it may rise.
        answer_clip_low: How far the geometric mean of the final answer's ratios may fall.
        answer_clip_high: How far it may rise.
    """

    needs = (AfterReasoning(),)
    aggregation = TwoSpanMean()

    def __init__(
        self,
        clip_low: float = 0.2,
        clip_high: float = 0.2,
        answer_clip_low: float = 3e-4,
        answer_clip_high: float = 4e-4,
    ) -> None:
        not_negative(clip_low=clip_low, clip_high=clip_high)
        not_negative(answer_clip_low=answer_clip_low, answer_clip_high=answer_clip_high)
        self.clips = (clip_low, clip_high)
        self.answer_clips = (answer_clip_low, answer_clip_high)

    def __call__(self, logp: Float[Tensor, "batch token"], rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        final, log_r = after_reasoning(rollouts), log_ratio(logp, rollouts)
        ratio = torch.where(final, pooled_ratio(row_mean(log_r, final), logp), log_r.exp())
        low, high = (torch.where(final, *pair) for pair in zip(self.answer_clips, self.clips, strict=True))
        return clipped_loss(ratio, rollouts, low, high)
