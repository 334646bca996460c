"""FlowTracer's credit: more to the tokens that carry the prompt's information to the final answer."""

import re

import torch
from jaxtyping import Float
from torch import Tensor

from mmrl.credit.base import TokenCredit
from mmrl.records.part import Traits
from mmrl.records.rollouts import Rollouts
from mmrl.signals.flow import AttentionFlow
from mmrl.utils.errors import ConfigError, require
from mmrl.utils.masked import row_top, share_of


class FlowTracerCredit(TokenCredit):
    """Scale the tokens through which most attention flows, on its way from the prompt to the final answer.

    This follows a third party's notes. It is our reading that the final answer absorbs flow, that vision tokens feed
    it as the rest of the prompt does, and that the choice spans one completion. A token without flow is never chosen,
    so a completion without a final answer keeps its advantage: watch ``train/traced_answers``.

    Args:
        top_fraction: The share of each completion's tokens that is chosen.
        weight: Their factor.
        answer_pattern: A regular expression whose last match, or its first group, is the final answer. Default: the
            last ``boxed`` after the reasoning, or else the ``<answer>`` element.
    """

    traits: Traits = ("reads_attention",)

    def __init__(self, top_fraction: float = 0.4, weight: float = 1.5, answer_pattern: str | None = None) -> None:
        require(0 < top_fraction < 1, f"top_fraction must be between 0 and 1, got {top_fraction}. Try 0.4.")
        require(weight > 1, f"weight must be above 1, got {weight}. Try 1.5.")
        try:
            re.compile(answer_pattern or "")
        except re.error as error:
            raise ConfigError(f"answer_pattern is not a regular expression ({error}). Try 'Answer: (.+)'.") from error
        self.top_fraction = top_fraction
        self.weight = weight
        self.needs = (AttentionFlow(answer_pattern),)

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        flow, advantage = rollouts.signals[AttentionFlow.name], rollouts.token_advantage
        carrying = rollouts.completion_mask & (flow > 0)
        rollouts.log("traced_answers", carrying.any(dim=1))
        chosen = row_top(flow, carrying, share_of(rollouts.lengths, self.top_fraction, round_up=True))
        return torch.where(chosen, self.weight * advantage, advantage)
