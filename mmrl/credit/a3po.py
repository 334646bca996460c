"""A3PO's credit: more weight on the unlikely tokens of good completions, and on the likely tokens of bad ones."""

import torch
from jaxtyping import Float
from torch import Tensor

from mmrl.credit.base import TokenCredit
from mmrl.records.rollouts import Rollouts
from mmrl.utils.errors import require
from mmrl.utils.masked import row_top, share_of


class A3POCredit(TokenCredit):
    """Scale the chosen tokens by ``max(1, weight - decay * step)``.

    The choice follows the authors' code, with the sign of the advantage for correctness, and spans one completion.
    That code has no decay, so the schedule and the defaults are our reading.

    Args:
        fraction: The share of each completion's tokens that is chosen.
        weight: Their factor at the start.
        decay: What the factor loses at each update, until it is 1.
    """

    needs = ("logp",)

    def __init__(self, fraction: float = 0.2, weight: float = 2.0, decay: float = 0.005) -> None:
        require(0 < fraction <= 1, f"fraction must be above 0 and at most 1, got {fraction}. Try 0.2.")
        require(weight > 1, f"weight must be above 1, got {weight}. Try 2.")
        require(decay >= 0, f"decay must not be negative, got {decay}. Try 0.005.")
        self.fraction = fraction
        self.weight = weight
        self.decay = decay

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        logp, advantage, mask = rollouts.signals["logp"], rollouts.token_advantage, rollouts.completion_mask
        counts = share_of(rollouts.lengths, self.fraction, round_up=False)
        chosen = torch.where(advantage > 0, row_top(-logp, mask, counts), row_top(logp, mask, counts))
        return torch.where(chosen, max(1.0, self.weight - self.decay * rollouts.step) * advantage, advantage)
