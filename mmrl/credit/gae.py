"""Generalised advantage estimation, over tokens, spans or turns."""

from typing import Literal

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import pad

from mmrl.credit.base import TokenCredit
from mmrl.credit.outcome import scored
from mmrl.credit.turns import by_unit, discounted, paid, spans_of, starts_of, step_weight, unit_means
from mmrl.records.part import Run, Traits
from mmrl.records.rollouts import Rollouts
from mmrl.utils.errors import require
from mmrl.utils.masked import pool_z

Unit = int | Literal["turn"]


class GAE(TokenCredit):
    """Takes each token's advantage from a critic's values, once for a rollout. ``PPO`` describes the options."""

    traits: Traits = ("replaces_advantage", "learns_from_ties")

    def __init__(self, gamma: float, lam: float | Literal["adaptive"], unit: Unit, whiten: bool) -> None:
        require(0 <= gamma <= 1, f"gamma must be from 0 to 1, got {gamma}.")
        require(lam == "adaptive" or 0 <= lam <= 1, f"lam must be from 0 to 1, or adaptive, got {lam}.")
        require(unit == "turn" or unit >= 1, f"gae_unit must be a number of tokens, or turn, got {unit}.")
        self.gamma = gamma
        self.lam = lam
        self.unit = unit
        self.whiten = whiten
        self._step_weight = 0.0

    def check(self, module: Run) -> None:
        self._step_weight = step_weight(module)

    def _units(self, rollouts: Rollouts) -> Int[Tensor, "batch token"]:
        return rollouts.turn if self.unit == "turn" else spans_of(rollouts, self.unit, last_apart=True)

    def values_of(
        self, values: Float[Tensor, "batch token"], rollouts: Rollouts
    ) -> tuple[Float[Tensor, "batch token"], Bool[Tensor, "batch token"]]:
        """Each unit's value on its tokens, and the first token of each that has a reward to learn.

        A span's is the mean of its tokens'. A turn's is read before its first token.
        """
        unit = self._units(rollouts)
        starts = starts_of(unit, rollouts)
        own = by_unit(values * starts, unit, rollouts) if self.unit == "turn" else unit_means(values, unit, rollouts)[0]
        return own.gather(1, unit), starts & scored(rollouts)[:, None]

    def estimate(self, rollouts: Rollouts) -> None:
        """From the signal ``value``, add ``gae`` and the critic's target, ``return``. V is 0 after any end."""
        unit, mask = self._units(rollouts), rollouts.completion_mask & scored(rollouts)[:, None]
        spread, starts = self.values_of(rollouts.signals["value"], rollouts)
        values, present = by_unit(spread * starts, unit, rollouts), by_unit(starts.float(), unit, rollouts) > 0
        rewards = by_unit(paid(rollouts, self._step_weight), unit, rollouts)
        errors = rewards + self.gamma * pad(values[:, 1:], (0, 1)) - values
        lam = 1 - 1 / (1.5 * present.sum(dim=1, keepdim=True).clamp(min=1)) if self.lam == "adaptive" else self.lam
        advantage = discounted(errors, self.gamma * lam)
        rollouts.signals["return"] = (advantage + values).gather(1, unit).where(mask, 0)
        if self.whiten:
            advantage = pool_z(advantage, present, torch.zeros_like(present, dtype=torch.long))
        rollouts.signals["gae"] = advantage.gather(1, unit).where(mask, 0)

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        return rollouts.signals["gae"]
