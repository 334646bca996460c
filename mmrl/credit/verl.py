"""VERL's credit, which has nothing to do with the verl library: a bonus for hidden states of high or rising rank."""

from typing import Any

import torch
from jaxtyping import Float
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from mmrl.credit.base import TokenCredit
from mmrl.records.part import Run
from mmrl.records.rollouts import Rollouts
from mmrl.signals.rank import RANK_SIGNALS, STRIDE, RankMeasure
from mmrl.utils.errors import require
from mmrl.utils.masked import row_mean

# The weight of the latest rollout in the moving averages.
_RATE = 0.3


class VERLCredit(TokenCredit):
    """``A + clamp(b tanh(rank) + (1 - b) tanh(velocity), 0, |A| / 2)``, with ``b = sigmoid(2 * acceleration)``.

    Each of the three is a completion's relative distance from a moving average over earlier rollouts, so the first
    rollout gets no bonus. This follows the authors' code, but for starting the averages at that rollout's means.
    Velocity takes a completion of more than 80 tokens, and acceleration one of more than 120.

    Args:
        last_token_only: Give the bonus to the last token alone, as that code does. Giving it to all is our reading.
    """

    needs = tuple(map(RankMeasure, RANK_SIGNALS))

    def __init__(self, last_token_only: bool = False) -> None:
        self.last_token_only = last_token_only
        self._average: list[float] = []
        self._sums, self._count = [0.0] * len(RANK_SIGNALS), 0  # over the current rollout's updates

    def check(self, module: Run) -> None:
        longest = module.sampling.max_new_tokens
        require(longest > 2, f"VERLCredit needs completions of over 2 tokens for their ranks to differ, got {longest}.")
        if longest <= 3 * STRIDE:
            rank_zero_warn(
                f"With max_new_tokens at {longest}, VERLCredit has no acceleration to steer by, nor up to "
                f"{2 * STRIDE} a velocity. Raise it above {3 * STRIDE}."
            )

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        mask, advantage = rollouts.completion_mask, rollouts.token_advantage
        measures = torch.cat([row_mean(rollouts.signals[name], mask) for name in RANK_SIGNALS], dim=1)
        self._track(measures[rollouts.lengths > 0], rollouts.first_update)
        if not self._average:
            return advantage
        average = measures.new_tensor(self._average)
        rank, velocity, acceleration = ((measures - average) / (average.abs() + 1e-8)).clamp(-5, 5).split(1, dim=1)
        share = (2 * acceleration).sigmoid()
        bonus = (share * rank.tanh() + (1 - share) * velocity.tanh()).clamp(min=0).minimum(advantage.abs() / 2)
        paid = mask & (mask.cumsum(dim=1) == rollouts.lengths[:, None]) if self.last_token_only else mask
        return advantage + bonus * paid

    def _track(self, measures: Float[Tensor, "completion 3"], new_rollout: bool) -> None:
        """The averages move between rollouts, so that all updates of one compare with the same values."""
        if new_rollout and self._count:
            means = [total / self._count for total in self._sums]
            self._average = [old + _RATE * (new - old) for old, new in zip(self._average or means, means, strict=True)]
            self._sums, self._count = [0.0] * len(means), 0
        self._sums = [old + new for old, new in zip(self._sums, measures.sum(dim=0).tolist(), strict=True)]
        self._count += len(measures)

    def state_dict(self) -> dict[str, Any]:
        return {"average": self._average, "sums": self._sums, "count": self._count}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._average, self._sums, self._count = state_dict["average"], state_dict["sums"], state_dict["count"]
